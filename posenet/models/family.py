"""Model families. A family is a YOLO generation at one scale: it sets widths, depths and the neck's fusion block."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from posenet.models.blocks.yolo import build_attention_c3k2, build_c2f, build_c3k2

FeatureMaps = dict[int, Tensor]  # by stride
Channels = dict[int, int]  # by stride


def get_level_name(stride: int) -> str:
    """Return the name of the pyramid level at `stride`: "p3" for 8."""
    return f"p{stride.bit_length() - 1}"


@dataclass(frozen=True)
class YoloV8:
    # depth multiplier, width multiplier, maximum base width
    SCALES: ClassVar[dict[str, tuple[float, float, int]]] = {
        "n": (0.33, 0.25, 1024),
        "s": (0.33, 0.50, 1024),
        "m": (0.67, 0.75, 768),
        "l": (1.00, 1.00, 512),
        "x": (1.00, 1.25, 512),
    }
    DEPTHWISE_CLASSES: ClassVar[bool] = False  # whether the class towers use depthwise convolutions
    scale: str

    @property
    def is_large(self) -> bool:
        return self.scale not in ("n", "s")

    def width(self, stride: int) -> int:
        """Return the default channel count of the pyramid level at `stride`."""
        _, multiplier, max_width = self.SCALES[self.scale]
        return math.ceil(min(32 * stride, max_width) * multiplier / 8) * 8

    def scale_depth(self, base_depth: int) -> int:
        return max(round(base_depth * self.SCALES[self.scale][0]), 1)

    def build_fusion_block(self, in_channels: int, stride: int) -> nn.Module:
        """Return the block that maps a neck's concatenated feature maps to `width(stride)` channels."""
        return build_c2f(in_channels, self.width(stride), self.scale_depth(3), residual=False)


class Yolo11(YoloV8):
    SCALES: ClassVar[dict[str, tuple[float, float, int]]] = {
        "n": (0.5, 0.25, 1024),
        "s": (0.5, 0.50, 1024),
        "m": (0.5, 1.00, 512),
        "l": (1.0, 1.00, 512),
        "x": (1.0, 1.50, 512),
    }
    DEPTHWISE_CLASSES = True

    def build_fusion_block(self, in_channels: int, stride: int) -> nn.Module:
        width = self.width(stride)
        return build_c3k2(in_channels, width, width // 2, self.scale_depth(2), use_c3k=stride == 32 or self.is_large)


class Yolo26(Yolo11):
    def build_fusion_block(self, in_channels: int, stride: int) -> nn.Module:
        width = self.width(stride)
        if stride == 32:
            return build_attention_c3k2(in_channels, width)
        return build_c3k2(in_channels, width, width // 2, self.scale_depth(2), use_c3k=True)


Family = YoloV8
FAMILIES: dict[str, type[Family]] = {"yolov8": YoloV8, "yolo11": Yolo11, "yolo26": Yolo26}
