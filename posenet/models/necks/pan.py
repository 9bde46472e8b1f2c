"""YOLOv8's path aggregation network (PAN), and EE-YOLOv8's EFPN, which repeats it over one more level."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posenet.errors import UserError
from posenet.models.blocks.conv import ConvNormAct
from posenet.models.family import Channels, Family, FeatureMaps, get_level_name

RoundCount = Annotated[int, msgspec.Meta(ge=1, le=64)]


def require_levels(inputs: Channels, strides: Sequence[int]) -> None:
    if not inputs.keys() >= set(strides):
        raise UserError(f"neck= requires strides {list(strides)}, but backbone= returns {sorted(inputs)}. Change one.")


def upsample_2x(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="nearest")


class PanRound(nn.Module):
    """One top-down and one bottom-up path (EE-YOLOv8, equations 12 and 13)."""

    def __init__(self, family: Family, inputs: Channels) -> None:
        super().__init__()
        self.strides = sorted(inputs)
        self.top_down, self.down, self.bottom_up = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        widths = dict(inputs)
        for stride in reversed(self.strides[:-1]):
            in_channels = widths[stride * 2] + widths[stride]
            self.top_down[get_level_name(stride)] = family.build_fusion_block(in_channels, stride)
            widths[stride] = family.width(stride)
        for stride in self.strides[1:]:
            name, finer_width = get_level_name(stride), widths[stride // 2]
            self.down[name] = ConvNormAct(finer_width, finer_width, 3, 2)
            self.bottom_up[name] = family.build_fusion_block(finer_width + widths[stride], stride)
            widths[stride] = family.width(stride)

    def forward(self, inputs: FeatureMaps) -> FeatureMaps:
        maps = {stride: inputs[stride] for stride in self.strides}
        for stride in reversed(self.strides[:-1]):
            name = get_level_name(stride)
            maps[stride] = self.top_down[name](torch.cat([upsample_2x(maps[stride * 2]), maps[stride]], 1))
        for stride in self.strides[1:]:
            name = get_level_name(stride)
            maps[stride] = self.bottom_up[name](torch.cat([self.down[name](maps[stride // 2]), maps[stride]], 1))
        return maps


class PathAggregation(nn.Module):
    def __init__(self, family: Family, inputs: Channels, strides: tuple[int, ...], rounds: int) -> None:
        super().__init__()
        require_levels(inputs, strides)
        self.channels = {stride: family.width(stride) for stride in strides}
        self.level_modules = {stride: f"rounds.0.top_down.{get_level_name(stride)}" for stride in (16, 8)}
        first = PanRound(family, {stride: inputs[stride] for stride in strides})
        self.rounds = nn.Sequential(first, *(PanRound(family, self.channels) for _ in range(rounds - 1)))

    def forward(self, maps: FeatureMaps) -> FeatureMaps:
        return self.rounds(maps)


def build_pan(family: Family, inputs: Channels, *, rounds: RoundCount = 1) -> nn.Module:
    return PathAggregation(family, inputs, (8, 16, 32), rounds)


def build_efpn(family: Family, inputs: Channels, *, rounds: RoundCount = 3) -> nn.Module:
    """Return the expanded feature pyramid network (EE-YOLOv8, equations 12-14)."""
    return PathAggregation(family, inputs, (4, 8, 16, 32), rounds)
