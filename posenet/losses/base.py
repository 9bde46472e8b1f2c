"""The interface of a loss term: the context that it is built from, and the arguments that it is called with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from posenet.config.schema import ComponentSpec, NonNegative, Positive, Settings
from posenet.errors import UserError
from posenet.models.family import Channels
from posenet.structures.skeleton import UNKNOWN, Skeleton
from posenet.structures.targets import Targets


class CriterionSpec(Settings, frozen=True):
    assigner: ComponentSpec
    box_loss: ComponentSpec
    pose_loss: ComponentSpec
    gains: dict[str, NonNegative]  # by term name; the default is 1
    loss_sigmas: Positive | list[Positive] | None = None
    terms: dict[str, dict[str, Any] | None] = msgspec.field(default_factory=dict)  # options, by registered name


class LossContext(NamedTuple):
    spec: CriterionSpec
    skeleton: Skeleton
    strides: list[int]  # of the head
    channels: Channels  # of the neck's feature maps
    run_batches: int  # the length of the run

    @property
    def sigmas(self) -> list[float]:
        """The OKS sigma of each keypoint: `spec.loss_sigmas` if it is set, otherwise the skeleton's."""
        sigmas = self.skeleton.sigmas if self.spec.loss_sigmas is None else self.spec.loss_sigmas
        count = len(self.skeleton.sigmas)
        if not isinstance(sigmas, Sequence):
            return [sigmas] * count
        if len(sigmas) != count:
            raise UserError(f"loss_sigmas has {len(sigmas)} values for {count} keypoints. Give {count}, or one number.")
        return list(sigmas)


class LossBatch(NamedTuple):
    images: Tensor  # (B, 3, H, W) RGB in [0, 1]
    targets: Targets  # padded
    progress: Tensor  # scalar: the completed fraction of the run


@dataclass(frozen=True)
class Positives:
    """The anchor points that were assigned an instance, in N slots. Values are undefined where `live` is false."""

    live: Tensor  # (N,) the mask of valid slots
    anchor_indices: Tensor  # (N,)
    instance_indices: Tensor  # (N,) into the batch's targets
    quality: Tensor  # (N,) the classification target, in [0, 1]
    boxes: Tensor  # (N, 4) predicted, xyxy in input pixels
    keypoints: Tensor  # (N, K, 3) predicted x and y in input pixels, and confidence
    truth: Targets  # the ground-truth instance of each slot
    validation_batch_size: int | None  # None in training

    @property
    def labelled(self) -> Tensor:
        """(N, K) mask of the keypoints that have a ground-truth position."""
        return self.live[:, None] & (self.truth.keypoints[..., 2] > 0)

    @property
    def has_keypoints(self) -> Tensor:
        """(N,) mask of the valid slots, excluding box-only instances."""
        return self.live & (self.truth.keypoints[:, 0, 2] != UNKNOWN)

    def mean(self, losses: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the mean of (N,) `losses` over the valid slots, weighted by (N,) `weights` if given."""
        weights = self.live.float() if weights is None else weights.float().where(self.live, 0)
        normalizers = self.compute_normalizers(weights, self.truth.batch_indices)
        return ((losses * weights).where(weights > 0, 0) / normalizers).sum()

    def compute_normalizers(self, weights: Tensor, batch_indices: Tensor) -> Tensor:
        """Return the divisor of the losses in the images `batch_indices`: the sum of (N,) `weights`, at least 1.

        In validation each image is normalized separately, so that no metric depends on the batch size.
        """
        if (batch_size := self.validation_batch_size) is None:
            return weights.sum().clamp(min=1)
        totals = torch.zeros(batch_size, device=weights.device).index_add(0, self.truth.batch_indices, weights)
        return batch_size * totals.clamp(min=1)[batch_indices]
