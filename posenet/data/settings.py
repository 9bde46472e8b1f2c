"""The types of the `data` options. Their defaults and descriptions are in conf/data."""

from typing import Annotated, Literal

import msgspec

from posenet.config.schema import NonNegativeInt, Settings
from posenet.data.synthetic import SyntheticSettings
from posenet.structures.skeleton import SkeletonSettings

SplitName = Literal["train", "val"]


class SplitFiles(Settings, frozen=True):
    annotations: str
    images: str


class ReaderSettings(SkeletonSettings, frozen=True, kw_only=True):
    categories: list[str | int] | None = None
    # Runs stored by 0.5 or earlier have 1: their weights and held-out images depend on that version's readers.
    reader_version: Literal[1, 2] = 2

    @property
    def is_legacy(self) -> bool:
        return self.reader_version == 1


class DataSettings(ReaderSettings, frozen=True, kw_only=True):
    name: str
    train_on_backgrounds: bool
    skip_bad: bool = False
    val_share: Annotated[float, msgspec.Meta(gt=0, lt=1)] = 0.1
    val_seed: NonNegativeInt = 0
    held_out: list[str] | None = None  # stored by a run: the digests of its held-out images
    root: str | None = None
    file: str | None = None
    train: SplitFiles | None = None
    val: SplitFiles | None = None
    synthetic: SyntheticSettings | None = None
