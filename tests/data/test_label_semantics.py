"""The interpretation of labels: keypoint names, flip pairs, visibilities and classes."""

import numpy as np
import pytest

from posenet.data.annotations import KEYPOINT_INSTANCES_ONLY, select_training_images
from posenet.data.loader import get_letterboxed_labels
from posenet.data.readers.coco import read_coco
from posenet.data.validation import describe_flip_asymmetry
from posenet.errors import UserError
from posenet.structures.geometry import Letterbox
from posenet.structures.presets import COCO_FLIP, COCO_NAMES
from posenet.structures.skeleton import COCO_SKELETON, UNKNOWN
from tests.support import edit_json, load_coco_split, load_yolo_split, write_coco, write_yolo

THUMB = ["wrist", "thumb_cmc", "thumb_mcp", "thumb_ip", "thumb_tip"]


@pytest.mark.parametrize("names", [["Person"], ["people"], ["player", "referee"]])
def test_coco_flip_indices_select_coco_skeleton_for_any_class_name(tmp_path, names):
    assert load_yolo_split(write_yolo(tmp_path, names=names, flip_idx=list(COCO_FLIP))).table.skeleton == COCO_SKELETON


def test_skeleton_option_overrides_flip_idx(tmp_path):
    file = write_yolo(tmp_path, flip_idx=[1, 0, *range(2, 17)])
    assert not load_yolo_split(file).table.skeleton.is_named
    assert load_yolo_split(file, skeleton="coco").table.skeleton == COCO_SKELETON
    assert load_yolo_split(file, skeleton=list(COCO_NAMES[::-1])).table.skeleton.sigmas == COCO_SKELETON.sigmas[::-1]


@pytest.mark.parametrize(
    ("names", "flip", "message"),
    [
        (THUMB, [0, 1, 2, 4, 3], "pairs thumb_ip with thumb_tip"),
        (THUMB, [4, 3, 2, 1, 0], "pairs wrist with thumb_tip"),
        (["eyeL", "eyeR", "left_paw"], [1, 0, 2], "flips left_paw, which has a side, onto itself"),
    ],
)
def test_flip_idx_that_contradicts_names_is_ignored_unless_overridden(tmp_path, names, flip, message):
    file = write_yolo(tmp_path, len(names), kpt_names=names, flip_idx=flip)
    split = load_yolo_split(file)
    assert split.table.skeleton.flip is None
    assert f"flip_idx {message}" in split.describe()
    assert load_yolo_split(file, flip=flip).table.skeleton.flip == tuple(flip)


@pytest.mark.parametrize("pair", [["ear1", "ear2"], ["oeil_gauche", "oeil_droit"], ["left_paw", "right_foot"]])
def test_valid_flip_idx_is_used_when_names_give_no_pairs(tmp_path, pair):
    file = write_yolo(tmp_path, 3, kpt_names=["nose", *pair], flip_idx=[0, 2, 1])
    assert load_yolo_split(file).table.skeleton.flip == (0, 2, 1)


def test_flip_pairs_are_inferred_from_names_when_flip_idx_is_identity(tmp_path):
    file = write_yolo(tmp_path, 2, kpt_names=["left", "right"], flip_idx=[0, 1])
    assert load_yolo_split(file).table.skeleton.flip == (1, 0)


@pytest.mark.parametrize(("flip", "expected"), [([0, 2, 1, 3], (0, 2, 1, 3)), ([3, 2, 1, 0], None)])
def test_flip_idx_that_contradicts_labels_is_ignored(tmp_path, flip, expected):
    file = write_yolo(tmp_path, 4, flip_idx=flip)
    mice = 0.5 + 0.5j + np.outer(np.exp(1j * np.arange(20)), [0.3, 0.25 + 0.05j, 0.25 - 0.05j, -0.3])
    rows = ["0 0.5 0.5 0.7 0.7 " + " ".join(f"{point.real} {point.imag} 2" for point in mouse) for mouse in mice]
    (tmp_path / "labels/val/0.txt").write_text("\n".join(rows))
    split = load_yolo_split(file)
    assert split.table.skeleton.flip == expected
    assert ("are not symmetric" in split.describe()) == (expected is None)


def test_asymmetry_check_accepts_real_flip_indices_and_rejects_reversed_ones(assets, coco_mini):
    animals = [load_yolo_split(assets / f"data/animals/{name}/data.yaml").table for name in ("bees", "openfield")]
    for table in (coco_mini, *animals):
        names = table.skeleton.names
        assert not describe_flip_asymmetry(names, table.skeleton.flip, table.keypoints)
        assert describe_flip_asymmetry(names, range(len(names))[::-1], table.keypoints)


def test_flip_indices_swap_left_and_right_legs_of_fly_skeleton(assets):
    skeleton = load_coco_split(assets / "data/other-skeletons/fly/test_fly.json").table.skeleton
    swapped = [name.translate(str.maketrans("LR", "RL")) for name in skeleton.names]
    assert [skeleton.names[index] for index in skeleton.flip] == swapped


def test_wholebody_has_133_keypoints_unless_coco_skeleton_is_requested(tmp_path):
    counts = {"keypoints": 17, "foot_kpts": 6, "face_kpts": 68, "lefthand_kpts": 21, "righthand_kpts": 21}
    annotation = {
        field: [10 + x, 20, 0.3 if "hand" in field else 1] * count for x, (field, count) in enumerate(counts.items())
    }
    labels = write_coco(tmp_path, [annotation | {"image_id": 10, "bbox": [5, 5, 30, 30]}])
    table = load_coco_split(labels).table
    x_by_name = dict(zip(table.skeleton.names, table.keypoints[0, :, 0], strict=True))
    assert [x_by_name[name] for name in ("nose", "right_heel", "face-67", "left_thumb1", "right_hand_root")] == [
        *range(10, 15)
    ]
    assert (table.keypoints[0, :, 2] == 1).sum() == 133
    assert (table.skeleton.sigmas[17], table.skeleton.sigmas[-1], table.skeleton.flip[23]) == (0.068, 0.031, 39)
    assert load_coco_split(labels, skeleton="coco").table.skeleton == COCO_SKELETON


def test_box_only_class_is_always_a_training_target(tmp_path):
    file = write_yolo(tmp_path, 1, names=["player", "ball"])
    (tmp_path / "labels/val/1.txt").write_text("1 0.5 0.5 0.1 0.1\n0 0.2 0.2 0.2 0.2")
    table = load_yolo_split(file).table
    assert select_training_images(table, KEYPOINT_INSTANCES_ONLY, with_backgrounds=False).tolist() == [0, 1]
    _, classes, keypoints = get_letterboxed_labels(table, 1, Letterbox.fit_inside(96, 64, (96, 96)))
    assert (classes.tolist(), keypoints[0, 0, 2]) == ([1], UNKNOWN)
    assert load_yolo_split(file, categories=["player"]).table.classes.tolist() == [0, 0]


def test_category_without_keypoints_is_included_when_listed(tmp_path):
    def add_ball(file):
        file["categories"].append({"id": 1, "name": "ball"})
        file["annotations"].append({"image_id": 10, "category_id": 1, "bbox": [1, 1, 5, 5]})

    labels = edit_json(write_coco(tmp_path), add_ball)
    with pytest.raises(UserError, match=r"data.categories=\[7\]"):
        load_coco_split(labels)
    assert load_coco_split(labels, categories=[7, "ball"]).table.is_box_only_class.tolist() == [False, True, False]


def test_confidences_are_thresholded_to_visibilities(tmp_path):
    file = write_yolo(tmp_path, 2)
    (tmp_path / "labels/val/0.txt").write_text("0 0.5 0.5 0.4 0.4 0.5 0.5 0.006 0.5 0.5 0.93")
    annotation = {"image_id": 10, "bbox": [9, 9, 50, 50], "keypoints": [48, 32, 0.006, 48, 32, 0.93]}
    for split in (load_yolo_split(file), load_coco_split(write_coco(tmp_path, [annotation], "ab"))):
        assert split.table.keypoints[0].tolist() == [[0, 0, 0], [48, 32, 2]]
        assert "these labels are a model's output. The 1 keypoints under 0.5" in split.describe()


def test_label_studio_box_and_keypoints_are_joined_into_one_instance(assets):
    directory = assets / "data/tool-exports/label-studio"
    table = read_coco(directory / "result.json", directory / "images")
    assert (table.class_names, table.skeleton.preset, table.has_keypoints.tolist()) == (("person",), "coco", [True])
    assert table.boxes_xywh.round().tolist() == [[84, 13, 102, 89]]


def write_label_studio_coco(directory, boxes, poses):
    categories = [{"id": 1, "name": "person"}, {"id": 2, "name": "ball"}]
    categories.append({"id": 7, "name": "default", "keypoints": ["a", "b"]})
    annotations = [{"image_id": image, "category_id": label, "bbox": [x, 5, 20, 40]} for image, label, x in boxes]
    annotations += [{"image_id": image, "keypoints": keypoints} for image, keypoints in poses.items()]
    return edit_json(write_coco(directory, annotations), lambda file: file.update(categories=categories))


@pytest.mark.parametrize("keypoints", [[9, 9, 2, 70, 20, 2], [65, 9, 2, 70, 20, 2]], ids=["mixed", "overwritten"])
def test_label_studio_coco_image_with_two_instances_is_an_error(tmp_path, keypoints):
    boxes = [(10, 1, 60), (10, 2, 5), (11, 1, 5), (11, 1, 60)]
    labels = write_label_studio_coco(tmp_path, boxes, {10: [65, 9, 2, 70, 20, 2], 11: keypoints})
    with pytest.raises(UserError, match=r"1 of the val images(?s:.*)one set of keypoints an image.*YOLO with Images"):
        load_coco_split(labels)
    assert load_coco_split(labels, skip_bad=True).table.has_keypoints.tolist() == [True, False]


def test_duplicate_keypoint_names_are_numbered_and_reported(tmp_path):
    names = ["snout", "ear", "ear", "tail"]
    for split in (
        load_coco_split(write_coco(tmp_path, names=names)),
        load_yolo_split(write_yolo(tmp_path, 4, kpt_names=names)),
    ):
        assert split.table.skeleton.names == ("snout", "ear", "ear_2", "tail")
        assert "several keypoints are called ear" in split.describe()


def test_classes_with_equivalent_names_are_rejected_unless_selected(tmp_path):
    file = write_yolo(tmp_path, 1, names=["Mouse", "mouse "])
    assert load_yolo_split(file).table.classes.tolist() == [0, 0]  # the second is unused
    (tmp_path / "labels/val/1.txt").write_text("1 0.5 0.5 0.1 0.1 0.5 0.5 2")
    with pytest.raises(UserError, match=r"0 \('Mouse'\) and 1 \('mouse '\) have equivalent names"):
        load_yolo_split(file)
    assert load_yolo_split(file, categories=[0, 1]).table.classes.tolist() == [0, 1]
