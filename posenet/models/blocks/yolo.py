"""The blocks of YOLOv8 (C2f, SPPF), and those that YOLO11 and YOLO26 add (C3k2, C2PSA)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posenet.models.blocks.conv import ConvNormAct

KEY_WIDTH, VALUE_WIDTH = 32, 64  # channels per attention head
# The attention matrix grows as imgsz^4: 17 GB per head at imgsz=8192. 4096 queries correspond to imgsz=2048.
MAX_UNCHUNKED_QUERIES, QUERIES_PER_CHUNK = 4096, 256


class Bottleneck(nn.Module):
    """Two 3x3 convolutions with an optional residual connection (EE-YOLOv8, equation 10)."""

    def __init__(self, channels: int, hidden_channels: int, residual: bool = True) -> None:
        super().__init__()
        self.first = ConvNormAct(channels, hidden_channels, 3)
        self.second = ConvNormAct(hidden_channels, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.residual else y


class C2f(nn.Module):
    """Chains `units` on the second half of `entry`'s output channels, and merges all intermediate outputs."""

    def __init__(self, entry: nn.Module, units: Sequence[nn.Module], unit_channels: int, out_channels: int) -> None:
        super().__init__()
        self.entry, self.units = entry, nn.ModuleList(units)
        self.merge = ConvNormAct((len(units) + 2) * unit_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [self.entry(x)]
        x = outputs[0][:, outputs[0].shape[1] // 2 :]
        for unit in self.units:
            x = unit(x)
            outputs.append(x)
        return self.merge(torch.cat(outputs, 1))


class C3k(nn.Module):
    """Two half-width 1x1 projections, with two residual bottlenecks after the first."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.entry, self.bypass = ConvNormAct(channels, half), ConvNormAct(channels, half)
        self.units = nn.Sequential(Bottleneck(half, half), Bottleneck(half, half))
        self.merge = ConvNormAct(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.units(self.entry(x)), self.bypass(x)], 1))


class PsaBlock(nn.Module):
    """Multi-head self-attention with a depthwise positional encoding, followed by a feed-forward network."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_count = channels // VALUE_WIDTH
        self.qkv = ConvNormAct(channels, self.head_count * (2 * KEY_WIDTH + VALUE_WIDTH), activation=nn.Identity)
        self.position = ConvNormAct(channels, channels, 3, groups=channels, activation=nn.Identity)
        self.projection = ConvNormAct(channels, channels, activation=nn.Identity)
        self.feed_forward = nn.Sequential(
            ConvNormAct(channels, 2 * channels), ConvNormAct(2 * channels, channels, activation=nn.Identity)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).flatten(2).unflatten(1, (self.head_count, -1))
        queries, keys, values = qkv.split([KEY_WIDTH, KEY_WIDTH, VALUE_WIDTH], 2)
        if torch.compiler.is_compiling() or queries.shape[3] <= MAX_UNCHUNKED_QUERIES:
            attended = self._compute_attention(queries, keys, values)
        else:
            chunks = queries.split(QUERIES_PER_CHUNK, 3)
            attended = torch.cat([self._compute_attention(chunk, keys, values) for chunk in chunks], 3)
        x = x + self.projection(attended.reshape(x.shape) + self.position(values.reshape(x.shape)))
        return x + self.feed_forward(x)

    def _compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return values @ ((queries * KEY_WIDTH**-0.5).mT @ keys).softmax(-1).mT


class C2Psa(nn.Module):
    """Partial self-attention (PSA): `depth` attention blocks on half of the channels."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.entry = ConvNormAct(channels, channels)
        self.units = nn.Sequential(*(PsaBlock(channels // 2) for _ in range(depth)))
        self.merge = ConvNormAct(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        bypass, attended = self.entry(x).chunk(2, 1)
        return self.merge(torch.cat([bypass, self.units(attended)], 1))


class Sppf(nn.Module):
    """Fast spatial pyramid pooling. YOLO26 sets both `linear_entry` and `residual`."""

    def __init__(self, channels: int, linear_entry: bool = False, residual: bool = False) -> None:
        super().__init__()
        self.entry = ConvNormAct(channels, channels // 2, activation=nn.Identity if linear_entry else nn.SiLU)
        self.merge = ConvNormAct(channels * 2, channels)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        outputs = [self.entry(x)]
        for _ in range(3):
            outputs.append(F.max_pool2d(outputs[-1], 5, stride=1, padding=2))
        y = self.merge(torch.cat(outputs, 1))
        return x + y if self.residual else y


def build_c2f(in_channels: int, out_channels: int, depth: int, residual: bool) -> C2f:
    half = out_channels // 2
    units = [Bottleneck(half, half, residual) for _ in range(depth)]
    return C2f(ConvNormAct(in_channels, out_channels), units, half, out_channels)


def build_c3k2(in_channels: int, out_channels: int, unit_channels: int, depth: int, use_c3k: bool) -> C2f:
    units = [C3k(unit_channels) if use_c3k else Bottleneck(unit_channels, unit_channels // 2) for _ in range(depth)]
    return C2f(ConvNormAct(in_channels, 2 * unit_channels), units, unit_channels, out_channels)


def build_attention_c3k2(in_channels: int, out_channels: int) -> C2f:
    """Return a C3k2 whose single unit is a bottleneck followed by self-attention."""
    half = out_channels // 2
    unit = nn.Sequential(Bottleneck(half, half // 2), PsaBlock(half))
    return C2f(ConvNormAct(in_channels, out_channels), [unit], half, out_channels)
