import msgspec
import pytest

from posenet.errors import UserError
from posenet.structures.presets import COCO_NAMES, COCO_SIGMAS
from posenet.structures.skeleton import COCO_SKELETON, Skeleton


@pytest.mark.parametrize(
    "pair",
    [
        ("left_eye", "right_eye"),
        ("L_Eye", "r_eye"),
        ("LeftEye", "RightEye"),
        ("eye.l", "eye.R"),
        ("LHip", "RHip"),
        ("forelegL1", "forelegR1"),
        ("leftear", "rightear"),
        ("wing2l", "wing2r"),
    ],
)
def test_flip_pairs_are_inferred_from_names(pair):
    assert Skeleton.from_names(["lip", *pair, "rib"]).flip == (0, 2, 1, 3)


@pytest.mark.parametrize("names", [["a", "b"], ["left_eye", "nose"], ["leg", "reg"], ["eyeL", "eyeR", "legL1"]])
def test_unpaired_names_disable_flipping(names):
    assert Skeleton.from_names(names).flip is None


@pytest.mark.parametrize("flip", [[1, 2, 0], [0, 1], [0, 0, 2], [0, 1, 3]])
def test_flip_that_is_not_an_involution_is_rejected(flip):
    with pytest.raises(UserError, match="undo itself"):
        Skeleton.from_names("abc", flip=flip)


def test_sigmas_of_wrong_length_are_rejected():
    with pytest.raises(UserError, match="3 positive numbers"):
        Skeleton.from_names("abc", sigmas=[0.1, 0.1])


def test_edge_index_out_of_range_is_rejected():
    with pytest.raises(UserError, match=r"keypoint number 4\. Expected 1 to 3"):
        Skeleton.from_names("abc", edges=[(0, 3)])


def test_only_coco_names_get_coco_sigmas():
    published = [26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]
    assert COCO_SKELETON.sigmas == pytest.approx([sigma / 1000 for sigma in published])
    assert Skeleton.from_names([f"point{i}" for i in range(17)]).sigmas != COCO_SIGMAS


def test_side_letter_within_a_word_is_recognised():
    assert Skeleton.from_names(["paw_FL", "paw_FR", "lwrist", "tail", "rwrist"]).flip == (1, 0, 4, 3, 2)


def test_reordered_preset_names_keep_sigmas_edges_and_flip_pairs():
    skeleton = Skeleton.from_names([name.title() for name in reversed(COCO_SKELETON.names)])
    restored = skeleton.reorder_keypoints(range(16, -1, -1))
    assert (restored.sigmas, restored.edges, restored.flip) == (COCO_SIGMAS, COCO_SKELETON.edges, COCO_SKELETON.flip)


def test_flip_message_names_the_unpaired_keypoint():
    skeleton = Skeleton.from_names(sorted(set(COCO_NAMES) - {"right_ear"}))
    assert "Flipping is off: no flip partner was found for left_ear." in skeleton.describe()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["ear", "ear", "ear_2", "ear"], ("ear", "ear_3", "ear_2", "ear_4")),
        (["1", "1", "2", "3"], ("keypoint0", "keypoint1", "keypoint2", "keypoint3")),
    ],
)
def test_stored_skeleton_with_duplicate_names_keeps_every_keypoint(names, expected):
    stored = {"names": names, "edges": [[0, 1]], "flip": [1, 0, 2, 3], "sigmas": [0.1] * 4}
    assert msgspec.convert(stored, Skeleton) == Skeleton(expected, ((0, 1),), (1, 0, 2, 3), (0.1,) * 4)


def test_duplicate_names_disable_flipping():
    skeleton = Skeleton.from_names(["left_eye", "right_eye", "ear", "ear"])
    assert skeleton.flip is None
    assert "repeat a keypoint name" in skeleton.describe()
