"""Comparison of a converted network with Ultralytics' reference outputs."""

import numpy as np
import torch

from tests.support import make_synthetic_inputs

IMAGES = make_synthetic_inputs(2, (96, 64)).contiguous()


@torch.no_grad()
def compute_reference_outputs(model):
    """Run `model` in float64, because deep random networks amplify rounding errors."""
    return model.double()(IMAGES.double())[0]


@torch.no_grad()
def assert_same_outputs(network, expected, nms_free=False, values_per_keypoint=3):
    """Compare all anchor points, or with `nms_free` the top (anchor point, class) pairs. Return the keypoints."""
    boxes, scores, keypoints = (
        network.double().get_prediction_head(nms_free)(network.extract_features(IMAGES.double())).decode()
    )
    assert (keypoints[0] - keypoints[1]).abs().max() > 1
    expected, flat_keypoints = (
        torch.from_numpy(np.asarray(expected)).float(),
        keypoints[..., :values_per_keypoint].flatten(2),
    )
    if nms_free:
        # Rounding may swap two scores, so the rows are paired by position.
        images, classes = torch.arange(len(IMAGES))[:, None], expected[..., 5].long()
        anchors = torch.cdist(expected[..., 6:], flat_keypoints).argmin(2)
        top_scores = scores[images, anchors, classes]
        torch.testing.assert_close(top_scores, scores.flatten(1).topk(top_scores.shape[1]).values, rtol=1e-5, atol=0)
        actual = [boxes[images, anchors], top_scores[..., None], classes[..., None], flat_keypoints[images, anchors]]
    else:
        corners, expected = boxes.unflatten(2, (2, 2)), expected.mT
        actual = [corners.mean(2), corners.diff(dim=2)[:, :, 0], scores, flat_keypoints]
    torch.testing.assert_close(torch.cat(actual, 2), expected, rtol=1e-5, atol=1e-4)
    return keypoints
