"""The validated settings of a training run."""

from typing import Annotated

import msgspec

from posenet.config.schema import (
    ComponentSpec,
    Count,
    Fraction,
    ImageSize,
    NonNegativeInt,
    Positive,
    PositiveOrInfinite,
    RunOptions,
    Settings,
)
from posenet.data.annotations import LabelSettings
from posenet.data.settings import DataSettings
from posenet.data.transforms.pipeline import AugmentSettings
from posenet.losses.base import CriterionSpec
from posenet.models.network import NetworkSpec

MAX_EPOCHS = 1_000_000
MAX_MULTIPLIER = 1_000_000  # of a learning rate or a loss gain

Momentum = Annotated[float, msgspec.Meta(gt=0, lt=1)]
BatchSize = Annotated[int, msgspec.Meta(ge=1, le=65_536)]
# Frozen BatchNorm statistics fit only weights that change little. At higher learning rates the activations diverge.
MAX_LR_FOR_FROZEN_STATISTICS = 0.002


class OptimizerSettings(Settings, frozen=True):
    name: str
    lr: Annotated[float, msgspec.Meta(gt=0, le=MAX_MULTIPLIER)]
    momentum: Momentum
    weight_decay: Annotated[float, msgspec.Meta(ge=0, le=100)]
    nominal_batch: BatchSize | None
    max_gradient_norm: PositiveOrInfinite


class ScheduleSettings(Settings, frozen=True):
    final_lr_share: Fraction
    decay_by_batch: bool
    full_lr_steps: Count | None
    warmup_epochs: Annotated[float, msgspec.Meta(ge=0, le=MAX_EPOCHS)]
    warmup_min_batches: NonNegativeInt
    warmup_run_share: Fraction
    warmup_bias_lr: Annotated[float, msgspec.Meta(ge=0, le=MAX_MULTIPLIER)]
    warmup_momentum: Momentum


class AverageSettings(Settings, frozen=True):
    decay: Fraction
    ramp_steps: Positive
    ramp_run_share: Fraction | None
    batch_norm_momentum: Momentum | None = None  # None keeps each layer's default


class LoadedSettings(Settings, frozen=True):
    """The learning rate and the BatchNorm mode of the pretrained layers that `init=` loads."""

    lr_share: Annotated[float, msgspec.Meta(gt=0, le=MAX_MULTIPLIER)]
    at_full_rate: list[str]
    update_statistics: bool | None  # None decides by their learning rate


class TrainSettings(RunOptions, frozen=True, kw_only=True):
    network: NetworkSpec
    loaded: LoadedSettings
    criterion: CriterionSpec
    data: DataSettings
    labels: LabelSettings
    augment: AugmentSettings
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    average: AverageSettings
    nms: ComponentSpec
    imgsz: ImageSize
    epochs: Annotated[int, msgspec.Meta(ge=1, le=MAX_EPOCHS)]
    batch: BatchSize

    def __post_init__(self) -> None:
        for name, gain in self.criterion.gains.items():
            if gain > MAX_MULTIPLIER:
                raise ValueError(f"gains.{name}={gain:g} exceeds the limit of {MAX_MULTIPLIER}")

    def should_freeze_statistics(self, lr_multiplier: float) -> bool:
        """Return whether pretrained layers that train at `lr_multiplier` times `optimizer.lr` keep their statistics."""
        if self.loaded.update_statistics is None:
            return self.optimizer.lr * lr_multiplier <= MAX_LR_FOR_FROZEN_STATISTICS
        return not self.loaded.update_statistics
