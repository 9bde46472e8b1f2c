import re

import pytest

from posenet.structures.keypoint_matching import (
    describe_keypoint_mismatch,
    is_same_layout,
    make_placeholder_names,
    match_class_names,
    match_keypoints,
    match_keypoints_for_evaluation,
)
from posenet.structures.presets import COCO_FLIP, COCO_NAMES
from posenet.structures.skeleton import COCO_SKELETON, Skeleton, infer_skeleton

IDENTITY_MATCHES = {index: index for index in range(17)}
OTHER_FLIP = (1, 0, *range(2, 17))


def make_unnamed_skeleton(count=17, flip=None):
    return Skeleton.from_names(make_placeholder_names(count), flip=flip)


@pytest.mark.parametrize(
    "data",
    [
        Skeleton.from_names(["_".join(name.split("_")[::-1]) for name in COCO_NAMES]),
        make_unnamed_skeleton(flip=COCO_FLIP),
    ],
)
def test_skeletons_match_by_normalised_names_or_by_count_and_flip_pairs(data):
    assert match_keypoints(data, COCO_SKELETON) == match_keypoints(COCO_SKELETON, data) == IDENTITY_MATCHES
    assert is_same_layout(data, COCO_SKELETON)
    assert not describe_keypoint_mismatch(data, COCO_SKELETON)


def test_reordered_names_map_to_model_indices():
    data = Skeleton.from_names(COCO_NAMES[::-1])
    assert match_keypoints_for_evaluation(data, COCO_SKELETON) == list(range(16, -1, -1))
    assert not is_same_layout(data, COCO_SKELETON)
    assert match_keypoints_for_evaluation(Skeleton.from_names(["RWrist", "nose"]), COCO_SKELETON) == [10, 0]


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        (make_unnamed_skeleton(flip=OTHER_FLIP), COCO_SKELETON, "contradict the model's. .* data.skeleton=coco"),
        (
            make_unnamed_skeleton(3, (1, 0, 2)),
            make_unnamed_skeleton(3, (0, 2, 1)),
            r"contradict the model's. .* data.flip=\[0,2,1\]",
        ),
        (Skeleton.from_names("ab"), Skeleton.from_names("cd"), r"a, b, where the model has c, d.*skeleton=\[c,d\]"),
        (make_unnamed_skeleton(4), make_unnamed_skeleton(32), "has 32 keypoints and the data 4"),
    ],
)
def test_conflicting_skeletons_do_not_match_and_message_names_the_override(data, model, message):
    assert (match_keypoints(data, model), match_keypoints_for_evaluation(data, model)) == ({}, None)
    assert re.search(message, describe_keypoint_mismatch(data, model))


def test_count_alone_matches_for_evaluation_or_for_an_unnamed_model():
    assert match_keypoints(make_unnamed_skeleton(), COCO_SKELETON) == {}
    assert match_keypoints_for_evaluation(make_unnamed_skeleton(), COCO_SKELETON) == [*range(17)]
    assert "data.skeleton=coco" in describe_keypoint_mismatch(make_unnamed_skeleton(), COCO_SKELETON)
    assert match_keypoints(COCO_SKELETON, make_unnamed_skeleton()) == IDENTITY_MATCHES
    assert "assumed to be the data's" in describe_keypoint_mismatch(COCO_SKELETON, make_unnamed_skeleton())


@pytest.mark.parametrize(("name", "is_coco"), [("Person", True), ("people", True), ("dog", False)])
def test_seventeen_unnamed_keypoints_of_a_person_class_are_coco(name, is_coco):
    assert (infer_skeleton([*map(str, range(17))], 17, (name,)) == COCO_SKELETON) == is_coco


def test_classes_match_by_name_or_by_index_if_numbered():
    assert match_class_names(["dog", "People"], ["person"]) == {1: 0}
    assert match_class_names(["class0", "class1"], ["cat", "dog"]) == {0: 0, 1: 1}
    assert match_class_names(["person", "people"], ["people", "person"]) == {0: 1, 1: 0}
