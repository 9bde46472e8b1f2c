import numpy as np
import pytest
import torch

from posenet.inference.consensus import Instances, compute_dense_consensus, to_instances
from posenet.inference.nms import AutoNms, BoxNms, ConsensusNms, NoNms, get_nms_name, resolve_auto_nms
from posenet.structures.poses import Poses
from posenet.structures.skeleton import COCO_SKELETON
from tests.support import build_settings

BOX, RIGHT = np.array([0, 0, 100, 200]), np.array([1, 0])
POSE, OTHER_POSE = np.random.default_rng(0).uniform(0, (100, 200), (2, 17, 2))


def make_columns(pose=POSE, count=10, noise=1.0, score=0.9, box=BOX, class_index=0, seed=0):
    """Return the columns of `count` noisy candidates for one instance."""
    rng = np.random.default_rng(seed)
    keypoints = np.dstack([pose + rng.normal(0, noise, (count, 17, 2)), np.full((count, 17), 0.9)])
    return box + rng.normal(0, 0.5, (count, 4)), score - 0.01 * np.arange(count), np.full(count, class_index), keypoints


def make_candidates(*instances):
    boxes, scores, classes, keypoints = map(np.concatenate, zip(*instances, strict=True))
    return Poses(boxes.astype("f4"), scores.astype("f4"), classes, keypoints.astype("f4"), COCO_SKELETON)


def measure_error(poses, pose=POSE):
    return np.linalg.norm(poses.keypoints[0, :, :2] - pose, axis=1).mean()


def test_consensus_halves_keypoint_error_and_keeps_boxes_and_scores():
    candidates = make_candidates(make_columns(), make_columns(OTHER_POSE + 300, box=BOX + 300, score=0.5))
    merged, unmerged = ConsensusNms()(candidates), BoxNms()(candidates)
    assert len(merged) == 2 and measure_error(merged) < 0.5 * measure_error(unmerged)
    np.testing.assert_array_equal(merged.boxes, unmerged.boxes)
    np.testing.assert_array_equal(merged.scores, unmerged.scores)
    np.testing.assert_array_equal(unmerged.pose_scores, unmerged.scores)


@pytest.mark.parametrize(
    "other",
    [
        {"pose": OTHER_POSE},
        {"pose": POSE + 20 * RIGHT, "box": BOX + 8 * np.tile(RIGHT, 2)},
        {"pose": POSE + 3, "class_index": 1},
        {"pose": POSE + 3, "box": BOX + 30 * np.tile(RIGHT, 2)},
    ],
    ids=["same box", "shifted pose", "other class", "also kept"],
)
def test_overlapping_instance_does_not_move_keypoints(other):
    isolated = ConsensusNms()(make_candidates(make_columns()))
    overlapped = ConsensusNms()(make_candidates(make_columns(), make_columns(count=30, score=0.8, seed=1, **other)))
    np.testing.assert_allclose(overlapped.keypoints[0], isolated.keypoints[0], atol=1e-4)


@pytest.mark.parametrize("weak_agreement", [{"noise": 4}, {"count": 1}], ids=["scattered", "single"])
def test_high_agreement_outranks_higher_score(weak_agreement):
    poses = ConsensusNms()(
        make_candidates(make_columns(**weak_agreement), make_columns(POSE + 300, box=BOX + 300, score=0.7))
    )
    assert poses.scores[0] > poses.scores[1] and 0 < poses.pose_scores[0] < poses.pose_scores[1] < 1


def test_duplicate_pose_ranks_below_distinct_pose_in_same_box():
    duplicate, other = (
        ConsensusNms()(make_candidates(make_columns(), make_columns(pose, box=BOX - (0, 0, 0, 80), score=0.6, seed=1)))
        for pose in (POSE, OTHER_POSE)
    )
    assert duplicate.pose_scores[1] < 0.1 * other.pose_scores[1]


def test_empty_input_and_empty_boxes_give_finite_results():
    candidates = make_candidates(make_columns())
    assert ConsensusNms()(candidates[:0]).keypoints.shape == (0, 17, 3)
    candidates.boxes[:] = 5
    poses = ConsensusNms()(candidates)
    np.testing.assert_array_equal(poses.keypoints, BoxNms()(candidates).keypoints)
    assert np.isfinite(poses.pose_scores).all()


def test_torch_with_padding_rows_matches_numpy():
    candidates = make_candidates(make_columns(), make_columns(OTHER_POSE, box=BOX + 40, score=0.5))
    expected = ConsensusNms()(candidates)
    kept, padded = (
        Instances(*(torch.from_numpy(np.concatenate([column, 0 * column[:2]])) for column in to_instances(poses)))
        for poses in (BoxNms()(candidates), candidates)
    )
    keypoints, pose_scores = compute_dense_consensus(torch, kept, padded, torch.tensor(COCO_SKELETON.sigmas), 0.7)
    np.testing.assert_allclose(keypoints[:-2], expected.keypoints, atol=1e-4)
    np.testing.assert_allclose(pose_scores, [*expected.pose_scores, 0, 0], atol=1e-5)


def test_consensus_is_default_except_for_paper_recipes_and_one_to_one_heads():
    assert build_settings().nms["name"] == "auto"
    assert [build_settings(f"recipe={paper}_paper").nms["name"] for paper in ("ee", "subway")] == ["box", "box"]
    assert build_settings("recipe=ee_paper", "nms=consensus").nms["name"] == "consensus"
    assert get_nms_name(resolve_auto_nms(AutoNms(), needs_nms=True)) == "consensus"
    assert isinstance(resolve_auto_nms(AutoNms(), needs_nms=False), NoNms)
