"""MFEB, the multi-scale feature enhancement block (subway paper, section 2.4)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from posenet.config.schema import Count
from posenet.models.blocks.conv import ConvNormAct
from posenet.models.blocks.ortho import build_excitation

DILATIONS = (1, 2, 4, 8)


class CascadedMultiScale(nn.Module):
    """Each dilated branch takes the input plus the previous branch's output. Channel attention sums the branches."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branches = _build_dilated_branches(channels)
        self.scorers = nn.ModuleList(nn.Linear(channels, channels, bias=False) for _ in DILATIONS)
        self.merge = ConvNormAct(channels, channels, activation=nn.ReLU)

    def forward(self, x: Tensor) -> Tensor:
        scales: list[Tensor] = []
        for branch in self.branches:
            scales.append(branch(scales[-1] + x if scales else x))
        return self.merge(x + fuse_scales(scales, self.scorers))


class ParallelMultiScale(nn.Module):
    """Equations 8-10 as written: every branch takes only the input, and one shared excitation scores them."""

    def __init__(self, channels: int, *, reduction: Count = 16) -> None:
        super().__init__()
        self.branches = _build_dilated_branches(channels)
        self.scorer = build_excitation(channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        return fuse_scales([branch(x) + x for branch in self.branches], [self.scorer] * len(DILATIONS))


def _build_dilated_branches(channels: int) -> nn.ModuleList:
    return nn.ModuleList(
        ConvNormAct(channels, channels, 3, dilation=dilation, activation=nn.ReLU) for dilation in DILATIONS
    )


def fuse_scales(scales: list[Tensor], scorers: Iterable[nn.Module]) -> Tensor:
    """Return the sum of `scales`, weighted per channel by a softmax over their gated means (equations 9-10)."""
    scores = torch.stack([scorer(scale.mean((2, 3))) for scorer, scale in zip(scorers, scales, strict=True)])
    weights = scores.sigmoid().softmax(0)[..., None, None]
    weighted = [weights[index] * scale for index, scale in enumerate(scales)]
    return sum(weighted[1:], weighted[0])
