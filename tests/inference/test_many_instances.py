"""No fixed count limits the decoding of an image with hundreds of instances."""

from unittest import mock

import numpy as np
import torch

from posenet.exporting.verify import draw_sample_images
from posenet.inference.backends.torch_backend import TorchBackend
from posenet.inference.consensus import compute_consensus, compute_dense_consensus, to_instances
from posenet.inference.dataset import predict_table
from posenet.inference.nms import BoxNms
from posenet.inference.predictor import Predictor
from posenet.models.heads.snapping import SNAPPED_ANCHOR_COUNT, snap_keypoints
from posenet.models.network import to_network_input
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import Poses
from posenet.structures.skeleton import COCO_SKELETON
from tests.inference.test_nms import create_separate_poses
from tests.models.tiny import make_tiny_checkpoint
from tests.support import load_coco_split, write_coco


def test_blockwise_consensus_matches_dense_consensus(monkeypatch):
    rng = np.random.default_rng(0)
    corners = (rng.uniform(0, 600, (400, 2)).repeat(5, 0) + rng.normal(0, 2, (2000, 2))).astype(np.float32)
    boxes = np.hstack([corners, corners + rng.uniform(35, 45, (2000, 2))]).astype(np.float32)
    keypoints = np.dstack([corners[:, None] + rng.normal(20, 1, (2000, 17, 2)), rng.random((2000, 17))])
    scores, classes = rng.random(2000, np.float32), rng.integers(2, size=2000)
    candidates = Poses(boxes, scores, classes, keypoints.astype(np.float32), COCO_SKELETON)
    arguments = to_instances(BoxNms()(candidates)), to_instances(candidates), np.float32(COCO_SKELETON.sigmas), 0.7
    monkeypatch.setattr("posenet.inference.consensus.MAX_UNBLOCKED_PAIRS", 0)
    for actual, expected in zip(compute_consensus(*arguments), compute_dense_consensus(np, *arguments), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_evaluation_keeps_ten_detections_per_labelled_instance(tmp_path):
    annotation = {"image_id": 10, "bbox": [10, 10, 50, 45], "keypoints": [20, 20, 2] * 17}
    table = load_coco_split(write_coco(tmp_path, [annotation] * 50, images=1)).table
    backend = mock.Mock(return_value=[create_separate_poses(600)], fixed_input_size=None, batch_size=1)
    backend.info = ModelInfo(COCO_SKELETON, ("person",), 64)
    assert len(predict_table(Predictor(backend, 0.001, BoxNms()), table).scores) == 500


@torch.no_grad()
def test_every_confident_anchor_point_is_snapped(monkeypatch):
    checkpoint, images = make_tiny_checkpoint(monkeypatch, "heatmap"), draw_sample_images(1, (192, 160))
    for layer in checkpoint.network.head.get_output_layers("classes"):
        layer.bias.zero_()
    output = checkpoint.network(to_network_input(torch.from_numpy(images))).head
    expected = snap_keypoints(torch, output.heatmaps, output.boxes(), output.keypoints())[0].numpy()
    assert len(expected) > SNAPPED_ANCHOR_COUNT
    for dense in (False, True):
        (actual,) = TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"), dense)(images, 0.02)
        np.testing.assert_allclose(actual.keypoints, expected, atol=0.01)
