"""BiFPN, the weighted bidirectional feature pyramid (Tan et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posenet.models.blocks.conv import ConvNormAct
from posenet.models.family import Channels, Family, FeatureMaps, get_level_name
from posenet.models.necks.pan import RoundCount, require_levels, upsample_2x

STRIDES = (8, 16, 32)


class WeightedFusion(nn.Module):
    """Fast normalized fusion: conv(act(sum w_i x_i / (sum w_i + 1e-4)))."""

    def __init__(self, width: int, input_count: int) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.ones(input_count))
        self.mix = ConvNormAct(width, width, 3, activation=nn.Identity)

    def forward(self, *maps: Tensor) -> Tensor:
        weights = self.shares.relu()
        weights = weights / (weights.sum() + 1e-4)
        weighted = [weights[index] * x for index, x in enumerate(maps)]
        return self.mix(F.silu(sum(weighted[1:], weighted[0])))


class BiFpnRound(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.top_down_p4, self.p3 = WeightedFusion(width, 2), WeightedFusion(width, 2)
        self.p4, self.p5 = WeightedFusion(width, 3), WeightedFusion(width, 2)
        self.down = nn.MaxPool2d(3, stride=2, padding=1)

    def forward(self, maps: FeatureMaps) -> FeatureMaps:
        top_down = self.top_down_p4(maps[16], upsample_2x(maps[32]))
        p3 = self.p3(maps[8], upsample_2x(top_down))
        p4 = self.p4(maps[16], top_down, self.down(p3))
        return {8: p3, 16: p4, 32: self.p5(maps[32], self.down(p4))}


class BiFpn(nn.Module):
    """Every level has P3's width. At scales n and s, three rounds then have about the cost of PAN."""

    def __init__(self, family: Family, inputs: Channels, *, rounds: RoundCount = 3) -> None:
        super().__init__()
        require_levels(inputs, STRIDES)
        width = family.width(8)
        self.channels = dict.fromkeys(STRIDES, width)
        self.level_modules = {16: "cells.0.top_down_p4", 8: "cells.0.p3"}
        self.project = nn.ModuleDict(
            {get_level_name(stride): ConvNormAct(inputs[stride], width, activation=nn.Identity) for stride in STRIDES}
        )
        self.cells = nn.Sequential(*(BiFpnRound(width) for _ in range(rounds)))

    def forward(self, maps: FeatureMaps) -> FeatureMaps:
        return self.cells({stride: self.project[get_level_name(stride)](maps[stride]) for stride in STRIDES})
