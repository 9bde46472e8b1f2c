from unittest import mock

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from posenet.inference.nms import SUPPRESSORS, BoxNms, OksNms
from posenet.inference.predictor import Predictor
from posenet.structures.poses import Poses
from posenet.structures.skeleton import COCO_SKELETON


@pytest.mark.parametrize(("count", "extent"), [(0, 1), (40, 30), (5000, 12), (5000, 600)])
def test_box_nms_matches_torchvision(count, extent):
    rng = np.random.default_rng(count)
    corners = rng.uniform(0, extent, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(30, 60, (count, 2))]).astype(np.float32)
    scores, classes = rng.uniform(0.01, 1, count).astype(np.float32), rng.integers(2, size=count)
    kept = BoxNms(max_detections=100)(Poses(boxes, scores, classes, np.zeros((count, 17, 3)), COCO_SKELETON))
    expected = batched_nms(*map(torch.from_numpy, (boxes, scores, classes)), 0.7)[:100].numpy()
    assert np.array_equal(kept.boxes, boxes[expected])


def test_oks_nms_suppresses_by_pose_and_not_by_box():
    boxes = np.array([[0, 0, 100, 200], [10, 0, 110, 200], [0, 0, 100, 120]], np.float32)
    keypoints = np.array([[20, 50, 1], [90, 150, 1], [21, 50, 1]], np.float32)[:, None].repeat(17, 1)
    poses = Poses(boxes, np.array([0.9, 0.8, 0.7]), np.zeros(3, int), keypoints, COCO_SKELETON)
    assert BoxNms()(poses).scores.tolist() == [0.9, 0.7]
    assert OksNms()(poses).scores.tolist() == [0.9, 0.8]


def test_inverted_box_suppresses_nothing():
    boxes = np.array([[300, 0, 200, 200], [0, 0, 50, 50]], np.float32)
    poses = Poses(boxes, np.array([0.9, 0.8]), np.zeros(2, int), np.ones((2, 17, 3)), COCO_SKELETON)
    assert len(BoxNms()(poses)) == 2


def create_separate_poses(count):
    corners = np.column_stack(np.divmod(np.arange(count), 50)).astype(np.float32) * 30
    keypoints = np.dstack([(corners + 10)[:, None].repeat(17, 1), np.ones((count, 17), np.float32)])
    scores = np.linspace(0.9, 0.3, count, dtype=np.float32)
    return Poses(np.hstack([corners, corners + 20]), scores, np.zeros(count, int), keypoints, COCO_SKELETON)


@pytest.mark.parametrize("suppressor", SUPPRESSORS.values())
def test_is_truncated_is_set_only_above_max_detections(suppressor):
    candidates = create_separate_poses(400)
    results = [suppressor(max_detections=limit)(candidates) for limit in (None, 400, 399)]
    assert [(len(poses), poses.is_truncated) for poses in results] == [(400, False), (400, False), (399, True)]


def create_predictor(instance_count, nms):
    backend = mock.Mock(return_value=[create_separate_poses(instance_count)], fixed_input_size=None, batch_size=1)
    return Predictor(backend, 0.25, nms, imgsz=64)


def test_truncation_warning_is_logged_once(caplog):
    image = np.zeros((64, 64, 3), np.uint8)
    create_predictor(3, BoxNms(max_detections=3)).predict_image(image)
    assert not caplog.messages
    predictor = create_predictor(4, BoxNms(max_detections=3))
    assert all(predictor.predict_image(image).is_truncated for _ in range(2))
    (message,) = caplog.messages
    assert "nms.max_detections=3" in message


def test_dataset_limit_replaces_only_default_max_detections():
    default, explicit = create_predictor(0, BoxNms()), create_predictor(0, BoxNms(max_detections=1000))
    assert default.with_default_limit(300).nms.max_detections == 300
    assert default.nms.max_detections == default.with_default_limit(None).nms.max_detections == 5000
    assert explicit.with_default_limit(300).nms.max_detections == 1000
