"""Box losses. Each maps (N, 4) predicted and target xyxy boxes to (N,) losses.

The losses of empty slots are discarded. A loss with a parameter named `live` receives the (N,) mask of valid slots.
"""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor, nn

from posenet.config.schema import Positive

EPS = 1e-7


class BoxPairs:
    """The intermediate quantities of the IoU losses, for xyxy boxes whose shapes broadcast."""

    def __init__(self, predicted: Tensor, target: Tensor) -> None:
        (low, high), (target_low, target_high) = predicted.split(2, -1), target.split(2, -1)
        self.size, self.target_size = high - low, target_high - target_low
        intersection = _compute_area((high.minimum(target_high) - low.maximum(target_low)).clamp(min=0))
        self.iou = intersection / (_compute_area(self.size) + _compute_area(self.target_size) - intersection + EPS)
        self.center_offset = (low + high - target_low - target_high) / 2
        self.enclosing_size = high.maximum(target_high) - low.minimum(target_low)
        self.squared_distance = _compute_squared_norm(self.center_offset)
        self.squared_diagonal = _compute_squared_norm(self.enclosing_size) + EPS


def _compute_squared_norm(vectors: Tensor) -> Tensor:
    return vectors[..., 0].square() + vectors[..., 1].square()


def _compute_area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _compute_aspect_angle(size: Tensor) -> Tensor:
    return torch.atan(size[..., 0] / (size[..., 1] + EPS))


def compute_complete_iou(predicted: Tensor, target: Tensor) -> Tensor:
    pairs = BoxPairs(predicted, target)
    aspect = 4 / math.pi**2 * (_compute_aspect_angle(pairs.target_size) - _compute_aspect_angle(pairs.size)).square()
    trade_off = (aspect / (1 - pairs.iou + aspect + EPS)).detach()
    return pairs.iou - pairs.squared_distance / pairs.squared_diagonal - trade_off * aspect


class CompleteIouLoss(nn.Module):
    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        return 1 - compute_complete_iou(predicted, target)


class DistanceIouLoss(nn.Module):
    """DIoU (Zheng et al., 2020)."""

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        pairs = BoxPairs(predicted, target)
        return 1 - pairs.iou + pairs.squared_distance / pairs.squared_diagonal


class ScyllaIouLoss(nn.Module):
    """SIoU (Gevorgyan, 2022). The angle cost is written as sin 2a, because arcsin gives NaN for equal centers."""

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        pairs = BoxPairs(predicted, target)
        angle = 2 * pairs.center_offset.prod(1).abs() / (pairs.squared_distance + EPS)
        offsets = (pairs.center_offset / (pairs.enclosing_size + EPS)).square()
        distance = 1 - torch.exp((angle[:, None] - 2) * offsets)
        mismatch = (pairs.size - pairs.target_size).abs() / (pairs.size.maximum(pairs.target_size) + EPS)
        return 1 - pairs.iou + (distance + (1 - torch.exp(-mismatch)) ** 4).sum(1) / 2


class WiseIouLoss(nn.Module):
    """Wise-IoU (Tong et al., 2023; EE-YOLOv8, equations 15-19).

    The momentum of the running mean of 1 - IoU decays old values by 95% over the fraction `settle_share` of the run.
    """

    def __init__(
        self,
        run_batches: int,
        *,
        version: Literal[1, 2, 3] = 3,
        gamma: Positive = 0.5,
        alpha: Positive = 1.9,
        delta: Positive = 3.0,
        settle_share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.3,
    ) -> None:
        super().__init__()
        self.version, self.gamma, self.alpha, self.delta = version, gamma, alpha, delta
        self.momentum = 1 - 0.05 ** (1 / max(settle_share * run_batches, 1))
        self.mean_loss = nn.Buffer(torch.tensor(1.0))

    def forward(self, predicted: Tensor, target: Tensor, live: Tensor | None = None) -> Tensor:
        pairs = BoxPairs(predicted, target)
        iou_loss = 1 - pairs.iou
        loss = iou_loss * torch.exp(pairs.squared_distance / pairs.squared_diagonal.detach())
        if self.version == 1:
            return loss
        detached = iou_loss.detach()
        if self.training:
            # The mean is NaN for a batch that has no positives or that overflowed.
            batch_mean = detached.mean() if live is None else detached.where(live, 0).sum() / live.sum()
            self.mean_loss.lerp_(batch_mean.where(batch_mean.isfinite(), self.mean_loss), self.momentum)
        outlierness = detached / self.mean_loss
        if self.version == 2:
            return outlierness**self.gamma * loss
        return outlierness / (self.delta * self.alpha ** (outlierness - self.delta)) * loss


def compute_distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Return the (N,) cross-entropy of (N, 4, bins) `logits` on the two bins around (N, 4) `distances`, in strides."""
    bins = torch.arange(logits.shape[-1], device=logits.device)
    clamped = distances.clamp(0, len(bins) - 1.01)
    weights = (1 - (clamped[..., None] - bins).abs()).clamp(min=0)
    return -(weights * logits.log_softmax(-1)).sum(-1).mean(-1)


# Each factory receives the length of the run in batches.
BOX_LOSSES: dict[str, Callable[..., nn.Module]] = {
    "ciou": lambda _: CompleteIouLoss(),
    "diou": lambda _: DistanceIouLoss(),
    "siou": lambda _: ScyllaIouLoss(),
    "wiou": WiseIouLoss,
}
