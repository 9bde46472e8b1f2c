"""Orthogonal channel attention (OrthoNets, 2023; subway paper, equations 5-7)."""

import torch
from torch import Tensor, nn

from posenet.config.schema import Count

FILTER_SIZE = 16


class OrthogonalAttention(nn.Module):
    def __init__(self, channels: int, *, reduction: Count = 16, learnable: bool = False) -> None:
        super().__init__()
        filters = sample_orthonormal_filters(channels)  # if learnable, they are orthonormal only at initialization
        self.filters = nn.Parameter(filters) if learnable else nn.Buffer(filters)
        self.gate = build_excitation(channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        pooled = build_pooling_matrix(x.shape[2], x) @ x @ build_pooling_matrix(x.shape[3], x).T
        return x * self.gate((pooled * self.filters).sum((2, 3))).sigmoid()[..., None, None]


def build_excitation(channels: int, reduction: int) -> nn.Sequential:
    """Return the MLP of squeeze-and-excitation (Hu et al., 2018), which maps (B, C) statistics to gate logits."""
    hidden = max(channels // reduction, 1)
    return nn.Sequential(nn.Linear(channels, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, channels, bias=False))


def sample_orthonormal_filters(channels: int) -> Tensor:
    """Return (C, 16, 16) random filters, orthonormal within each block of 256. QR equals Gram-Schmidt up to sign."""
    blocks = [torch.linalg.qr(block.T).Q.T for block in torch.randn(channels, FILTER_SIZE**2).split(FILTER_SIZE**2)]
    return torch.cat(blocks).reshape(channels, FILTER_SIZE, FILTER_SIZE).contiguous()


def build_pooling_matrix(size: int, like: Tensor) -> Tensor:
    """Return the (16, `size`) matrix of 1-D adaptive average pooling, a form that exports to ONNX at any size."""
    bin_starts = torch.arange(FILTER_SIZE, device=like.device)[:, None] * size
    pixel_starts = torch.arange(size, device=like.device) * FILTER_SIZE
    overlaps = ((pixel_starts + FILTER_SIZE > bin_starts) & (pixel_starts < bin_starts + size)).to(like.dtype)
    return overlaps / overlaps.sum(1, keepdim=True)
