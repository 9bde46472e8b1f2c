"""YOLO backbones: a stem and four stages, at strides 4 to 32."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from posenet.config.schema import Count
from posenet.models.blocks.conv import ConvNormAct
from posenet.models.blocks.emrf import build_emrf
from posenet.models.blocks.yolo import C2Psa, Sppf, build_c2f, build_c3k2
from posenet.models.family import Channels, Family, FeatureMaps, get_level_name

STAGE_DEPTHS = {4: 3, 8: 6, 16: 6, 32: 3}  # of YOLOv8 by stride, before the depth multiplier
Factory = Callable[[int], nn.Module]


class StagedBackbone(nn.Module):
    def __init__(
        self, family: Family, channels: Channels, build_block: Factory, build_pool: Factory, **tail: nn.Module
    ) -> None:
        """Build the stages. `build_block(stride)` must map `family.width(stride)` channels to `channels[stride]`."""
        super().__init__()
        self.stem, self.stages, self.channels = ConvNormAct(3, family.width(2), 3, 2), nn.ModuleDict(), channels
        for stride, width in channels.items():
            in_channels = channels.get(stride // 2, family.width(2))
            layers = OrderedDict(down=ConvNormAct(in_channels, family.width(stride), 3, 2), block=build_block(stride))
            if stride == max(channels):
                layers.update(pool=build_pool(width), **tail)
            self.stages[get_level_name(stride)] = nn.Sequential(layers)
        self.level_modules = {stride: f"stages.{get_level_name(stride)}" for stride in channels}

    def forward(self, images: Tensor) -> FeatureMaps:
        x, maps = self.stem(images), {}
        for stride, stage in zip(self.channels, self.stages.values(), strict=True):
            maps[stride] = x = stage(x)
        return maps


def build_c2f_backbone(family: Family, *, linear_sppf: bool = False) -> nn.Module:
    """Return YOLOv8's backbone. `linear_sppf` omits SPPF's first activation, as some Ultralytics 8.4 releases do."""
    return _build_yolov8(family, lambda width, depth: build_c2f(width, width, depth, residual=True), linear_sppf)


def build_emrf_backbone(family: Family, *, groups: Count = 32, linear_sppf: bool = False) -> nn.Module:
    return _build_yolov8(family, partial(build_emrf, max_groups=groups), linear_sppf)


def build_yolo11_backbone(family: Family, *, linear_sppf: bool = False) -> nn.Module:
    return _build_yolo11(family, partial(Sppf, linear_entry=linear_sppf))


def build_yolo26_backbone(family: Family) -> nn.Module:
    return _build_yolo11(family, partial(Sppf, linear_entry=True, residual=True))


def _build_yolov8(family: Family, build_csp_block: Callable[[int, int], nn.Module], linear_sppf: bool) -> nn.Module:
    channels = {stride: family.width(stride) for stride in STAGE_DEPTHS}

    def build_block(stride: int) -> nn.Module:
        return build_csp_block(channels[stride], family.scale_depth(STAGE_DEPTHS[stride]))

    return StagedBackbone(family, channels, build_block, partial(Sppf, linear_entry=linear_sppf))


def _build_yolo11(family: Family, build_pool: Factory) -> nn.Module:
    channels = {4: family.width(8), 8: family.width(16), 16: family.width(16), 32: family.width(32)}
    depth = family.scale_depth(2)

    def build_block(stride: int) -> nn.Module:
        width, use_c3k = channels[stride], stride >= 16 or family.is_large
        return build_c3k2(family.width(stride), width, width // (2 if stride >= 16 else 4), depth, use_c3k)

    return StagedBackbone(family, channels, build_block, build_pool, attention=C2Psa(channels[32], depth))
