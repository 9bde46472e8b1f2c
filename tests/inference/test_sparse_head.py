import numpy as np
import pytest
import torch

from posenet.exporting.verify import draw_sample_images
from posenet.inference.backends.torch_backend import TorchBackend, fuse_convolutions
from posenet.models.network import to_network_input
from tests.support import assert_same_poses, make_random_checkpoint


def estimate_rounding_error(backend, images):
    """Return the position error, in pixels, that a different float32 summation order can cause.

    Each of a logit's n products adds a rounding error relative to the logit, and the total grows as sqrt(n).
    A box's side is an expectation over 16 bins, so an error of e in its logits moves it by at most 7.5 e strides.
    """
    head = backend.head
    output = head(backend.compute_features(to_network_input(torch.from_numpy(images))))
    largest_logit = max(output.box_logits.abs().max(), output.keypoint_logits.abs().max()).item()
    towers = head.towers()["box"] + head.towers()["keypoints"]
    products = max(sum(weight[0].numel() for weight in tower.parameters()) for tower in towers)
    return np.finfo(np.float32).eps * products**0.5 * largest_logit * 7.5 * max(head.strides)


@pytest.mark.parametrize(("model", "nms_free"), [("yolo11", False), ("ee_yolov8", False), ("yolo26", True)])
def test_sparse_candidates_match_dense_head(model, nms_free):
    checkpoint, images = make_random_checkpoint(f"model={model}", imgsz=96), draw_sample_images(2, (96, 64))
    sparse, dense = (
        TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"), dense, nms_free)
        for dense in (False, True)
    )
    assert sparse.sparse_levels
    fuse_convolutions(dense.network)  # the same features, since random weights amplify any rounding
    scores, tolerance = dense(images, -1)[0].scores, estimate_rounding_error(dense, images)
    assert tolerance < 0.05
    for min_score in (-1, *np.quantile(scores, [0.5, 0.97]), 1):
        actual, expected = sparse(images, min_score), dense(images, min_score)
        assert len(actual[0]) == (scores > min_score).sum()
        for pair in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(pair[0].scores, pair[1].scores)
            assert_same_poses(*pair, pixels=tolerance)
