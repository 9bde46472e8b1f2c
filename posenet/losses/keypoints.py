"""Keypoint losses. A pose loss maps (N, K, 2) predictions, (N, K, 3) targets and (N,) areas, in pixels, to (N,)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from posenet.losses.base import LossBatch, LossContext, Positives
from posenet.models.network import NetworkOutput
from posenet.structures.geometry import compute_box_areas

MIN_AREA = 64  # one feature-map pixel at stride 8; it bounds the weight of a tiny instance
SQRT_EPS = 1e-5  # the square root is not differentiable at 0


class OksLoss(nn.Module):
    """One minus the object keypoint similarity (OKS), averaged over the labelled keypoints."""

    def __init__(self, sigmas: Sequence[float]) -> None:
        super().__init__()
        self.variances = nn.Buffer(torch.tensor(sigmas).square(), persistent=False)

    def forward(self, predicted: Tensor, target: Tensor, areas: Tensor) -> Tensor:
        return average_over_keypoints(self.compute_errors(predicted, target, areas), target[..., 2] > 0)

    def compute_errors(self, predicted: Tensor, target: Tensor, areas: Tensor) -> Tensor:
        """Return the (N, K) loss of each keypoint. Unlike the OKS of `geometry`, it does not clip the exponent."""
        variances = 8 * self.variances * (areas[:, None] + 1e-9)
        return 1 - torch.exp(-_compute_squared_distances(predicted, target) / variances)


class SquaredErrorLoss(nn.Module):
    """Subway paper, equation 15. The paper gives no unit; in pixels it would dominate, so it is divided by the area."""

    def forward(self, predicted: Tensor, target: Tensor, areas: Tensor) -> Tensor:
        errors = _compute_squared_distances(predicted, target) * (target[..., 2] > 0)
        return errors.mean(1) / areas.clamp(min=MIN_AREA)


class PullLoss(nn.Module):
    """The mean keypoint distance over the square root of the box area. Unlike OKS, it does not saturate far away."""

    def __init__(self, context: LossContext) -> None:
        super().__init__()

    def forward(self, output: NetworkOutput, batch: LossBatch, positives: Positives) -> Tensor:
        squared_distances = _compute_squared_distances(positives.keypoints, positives.truth.keypoints)
        areas = compute_box_areas(positives.truth.boxes).clamp(min=MIN_AREA)
        distances = (squared_distances / areas[:, None] + SQRT_EPS).sqrt()
        return positives.mean(average_over_keypoints(distances, positives.labelled), positives.has_keypoints)


def average_over_keypoints(losses: Tensor, valid_mask: Tensor) -> Tensor:
    """Return the (N,) means of (N, K) `losses` where `valid_mask` is true, or 0 for a row with no valid entry."""
    return (losses * valid_mask).sum(1) / valid_mask.sum(1).clamp(min=1)


def _compute_squared_distances(predicted: Tensor, target: Tensor) -> Tensor:
    return (predicted[..., :2] - target[..., :2]).square().sum(-1)


# Each factory receives the skeleton's sigmas.
POSE_LOSSES: dict[str, Callable[..., nn.Module]] = {"oks": OksLoss, "squared_error": lambda _: SquaredErrorLoss()}
