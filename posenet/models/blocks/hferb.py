"""HFERB, the high-frequency enhancement residual block (CRAFT, 2023; subway paper, equation 4)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class HighFrequencyResidual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.low = nn.Conv2d(half, half, 3, padding=1)
        self.high = nn.Conv2d(half, half, 1)
        self.merge = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        low, high = x.chunk(2, 1)
        branches = [self.low(low), self.high(F.max_pool2d(high, 3, stride=1, padding=1))]
        return x + self.merge(F.gelu(torch.cat(branches, 1)))
