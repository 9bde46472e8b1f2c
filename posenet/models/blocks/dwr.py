"""DWR, the dilation-wise residual block (subway paper, equations 1-3)."""

import torch
from torch import Tensor, nn

from posenet.models.blocks.conv import ConvNormAct


class DilationWiseResidual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.entry = ConvNormAct(channels, half, 3)
        self.branches = nn.ModuleList(
            ConvNormAct(half, width, 3, dilation=dilation) for dilation, width in ((1, channels), (3, half), (5, half))
        )
        self.merge = ConvNormAct(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.entry(x)
        return x + self.merge(torch.cat([branch(reduced) for branch in self.branches], 1))
