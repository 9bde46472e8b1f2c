import numpy as np
import pytest

from posenet.structures.poses import NO_TRACK, Poses
from posenet.structures.skeleton import Skeleton

POSES = Poses(
    np.arange(12.0).reshape(3, 4),
    np.array([0.9, 0.8, 0.7]),
    np.array([0, 1, 0]),
    np.arange(18.0).reshape(3, 2, 3),
    Skeleton.from_names(["snout", "tail"]),
    track_ids=np.array([4, NO_TRACK, 6]),
    pose_scores=np.array([0.1, 0.3, 0.2]),
)


def test_every_index_type_returns_poses():
    records = POSES.to_json()
    for index, rows in [(-1, [2]), (np.int64(1), [1]), (slice(1, None), [1, 2]), (POSES.classes == 0, [0, 2])]:
        assert POSES[index].to_json() == [records[row] for row in rows]
    assert [instance.pose_scores.item() for instance in POSES] == [0.1, 0.3, 0.2]
    with pytest.raises(IndexError):
        POSES[3]


def test_to_rows_returns_flat_records_with_keypoint_names():
    assert POSES.to_rows()[1] == {
        **{"track_id": None, "class": 1, "score": 0.8, "pose_score": 0.3, "x1": 4, "y1": 5, "x2": 6, "y2": 7},
        **{"snout_x": 6, "snout_y": 7, "snout_confidence": 8, "tail_x": 9, "tail_y": 10, "tail_confidence": 11},
    }
    assert POSES[:0].to_rows() == []


def test_supervision_indexing_filters_keypoints_with_boxes():
    detections = POSES.to_supervision()
    selected = detections[detections.confidence < 0.75]
    assert (selected.xyxy.tolist(), selected.tracker_id.tolist()) == ([[8, 9, 10, 11]], [6])
    np.testing.assert_array_equal(selected.data["keypoints"], POSES.keypoints[2:])
    assert len(POSES[:0].to_supervision()) == 0
