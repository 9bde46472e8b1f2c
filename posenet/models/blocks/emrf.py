"""EMRF, the efficient multi-scale receptive field block of EE-YOLOv8, and its attention module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posenet.models.blocks.yolo import Bottleneck, C2f


class EfficientMultiScaleAttention(nn.Module):
    """EMA (Ouyang et al., 2023; EE-YOLOv8, equations 1-7). All channel groups share the same weights."""

    def __init__(self, channels: int, max_groups: int = 32) -> None:
        super().__init__()
        self.groups = max(groups for groups in range(1, min(max_groups, channels) + 1) if channels % groups == 0)
        width = channels // self.groups
        self.strip_conv = nn.Conv2d(width, width, 1)
        self.local_conv = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.GroupNorm(width, width)
        # (C, groups) one-hot. Products with it sum and broadcast within groups, much faster than strided loops.
        self.members = nn.Buffer(torch.eye(self.groups).repeat_interleave(width, 0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # A 1x1 convolution of the concatenated strips (equations 3-4) equals that convolution of each strip.
        gated = x * self._compute_gate(x.mean(3))[..., None] * self._compute_gate(x.mean(2))[:, :, None]
        scale, shift = self.norm.weight.repeat(self.groups), self.norm.bias.repeat(self.groups)
        normed = F.group_norm(gated, x.shape[1], scale, shift, self.norm.eps).flatten(2).mT
        local = self._convolve_groups(x).flatten(2).mT
        # The mean of a normalized channel equals its shift.
        attention = (local @ self._compute_weights(shift) + normed @ self._compute_weights(local.mean(1))).sigmoid()
        return x * (attention @ self.members.T).mT.reshape(x.shape)

    def _compute_gate(self, strip: Tensor) -> Tensor:
        """Return the (B, C, L) gate of a `strip`: the input averaged over one spatial axis."""
        grouped = strip.mT.unflatten(2, (self.groups, -1))
        return F.linear(grouped, self.strip_conv.weight.flatten(1), self.strip_conv.bias).flatten(2).mT.sigmoid()

    def _convolve_groups(self, x: Tensor) -> Tensor:
        """Apply `local_conv` to each group. This equals moving the groups to the batch axis (equation 1)."""
        assert self.local_conv.bias is not None
        weight, bias = self.local_conv.weight.repeat(self.groups, 1, 1, 1), self.local_conv.bias.repeat(self.groups)
        return F.conv2d(x, weight, bias, padding=1, groups=self.groups)

    def _compute_weights(self, means: Tensor) -> Tensor:
        """Return (..., C, groups) weights: the softmax of (..., C) `means` within each group, and 0 outside it."""
        return means.unflatten(-1, (self.groups, -1)).softmax(-1).flatten(-2)[..., None] * self.members


def build_emrf(channels: int, depth: int, max_groups: int) -> C2f:
    """Return a residual C2f whose entry convolution is replaced by EMA (equations 8-11)."""
    half = channels // 2
    units = [Bottleneck(half, half) for _ in range(depth)]
    return C2f(EfficientMultiScaleAttention(channels, max_groups), units, half, channels)
