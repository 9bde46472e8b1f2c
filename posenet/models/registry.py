"""Registries of components. Configs and checkpoints refer to a component by its key, which is stable."""

from collections.abc import Callable

from torch import nn

from posenet.models.backbones import timm, yolo
from posenet.models.blocks.dwr import DilationWiseResidual
from posenet.models.blocks.hferb import HighFrequencyResidual
from posenet.models.blocks.mfeb import CascadedMultiScale, ParallelMultiScale
from posenet.models.blocks.ortho import OrthogonalAttention
from posenet.models.heads.base import Head
from posenet.models.heads.heatmap import HeatmapHead
from posenet.models.heads.yolo import Yolo26Head, YoloV8Head
from posenet.models.necks.bifpn import BiFpn
from posenet.models.necks.gfpn import Gfpn
from posenet.models.necks.pan import build_efpn, build_pan

BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "c2f": yolo.build_c2f_backbone,
    "emrf": yolo.build_emrf_backbone,
    "yolo11": yolo.build_yolo11_backbone,
    "yolo26": yolo.build_yolo26_backbone,
    "timm": timm.TimmBackbone,
}
NECKS: dict[str, Callable[..., nn.Module]] = {"pan": build_pan, "efpn": build_efpn, "bifpn": BiFpn, "gfpn": Gfpn}
HEADS: dict[str, Callable[..., Head]] = {"yolov8": YoloV8Head, "yolo26": Yolo26Head, "heatmap": HeatmapHead}
BLOCKS: dict[str, Callable[..., nn.Module]] = {
    "dwr": DilationWiseResidual,
    "ortho": OrthogonalAttention,
    "hferb": HighFrequencyResidual,
    "mfeb": CascadedMultiScale,
    "parallel_mfeb": ParallelMultiScale,
}
