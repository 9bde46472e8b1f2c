"""YOLO heads. Each pyramid level has three towers: stacks of convolutions that predict boxes, classes and keypoints."""

import copy
import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from torch import Tensor, nn

from posenet.models.blocks.conv import ConvNormAct
from posenet.models.family import Channels, Family, FeatureMaps
from posenet.models.heads.base import Head, LabelMatch
from posenet.models.heads.output import HeadOutput, Yolo26Output, by_cell, cell_grid

TOWERS = ("box", "classes", "keypoints")
TowerWidth = Annotated[int, msgspec.Meta(ge=1, le=8192)]  # YOLO26 has 5,000 channels for 1,000 keypoints
BranchWidths = Annotated[list[TowerWidth], msgspec.Meta(min_length=2, max_length=2)]  # one-to-many, one-to-one


class TowerWidths(NamedTuple):
    box: int
    classes: int
    keypoints: int


class TowerHead(Head):
    """A head with the submodules `stride8.box`, `stride8.classes`, `stride8.keypoints`, `stride16.box` and so on."""

    output_type = HeadOutput
    bin_count: int
    box_bias: float

    def __init__(
        self, channels: Channels, class_count: int, keypoint_count: int, widths: TowerWidths, depthwise_classes: bool
    ) -> None:
        super().__init__()
        self.strides, self.widths = sorted(channels), widths
        for stride in self.strides:
            level = nn.Module()
            level.box = _build_tower(channels[stride], widths.box, 4 * self.bin_count)
            level.classes = _build_tower(channels[stride], widths.classes, class_count, depthwise_classes)
            level.keypoints = _build_tower(channels[stride], widths.keypoints, 3 * keypoint_count)
            nn.init.constant_(level.get_parameter("box.2.bias"), self.box_bias)
            # The class prior is about five instances in a 640 px image.
            nn.init.constant_(level.get_parameter("classes.2.bias"), math.log(5 / class_count / (640 / stride) ** 2))
            self.add_module(f"stride{stride}", level)

    def forward(self, maps: FeatureMaps) -> HeadOutput:
        return self.output_type(
            self.run_towers("box", maps).unflatten(2, (4, -1)),
            self.run_towers("classes", maps),
            self.run_towers("keypoints", maps).unflatten(2, (-1, 3)),
            *cell_grid({stride: maps[stride] for stride in self.strides}),
        )

    def run_towers(self, name: str, maps: FeatureMaps) -> Tensor:
        return by_cell([self.get_tower(stride, name)(maps[stride]) for stride in self.strides])

    def compute_heatmaps(self, maps: FeatureMaps) -> Tensor | None:
        """Return (B, K, H / 4, W / 4) float32 heatmap logits, or None if this head has no heatmaps."""
        return None

    def get_tower(self, stride: int, name: str) -> nn.Module:
        return self.get_submodule(f"stride{stride}.{name}")

    def towers(self) -> dict[str, list[nn.Module]]:
        return {name: [self.get_tower(stride, name) for stride in self.strides] for name in TOWERS}

    def get_inherited_options(self, matches: Mapping[str, LabelMatch]) -> dict[str, Any]:
        """Return the width of each tower whose label count changes, because default widths depend on that count."""
        options = {"classes": "class_width", "keypoints": "keypoint_width"}
        resized_towers = [name for name, match in matches.items() if match.target_count != match.source_count]
        return {options[name]: getattr(self.widths, name) for name in resized_towers}


class YoloV8Head(TowerHead):
    """The head of YOLOv8-Pose and YOLO11-Pose. A box side is the expectation of a distribution over 16 distances."""

    bin_count, box_bias = 16, 1.0

    def __init__(
        self,
        family: Family,
        channels: Channels,
        class_count: int,
        keypoint_count: int,
        *,
        class_width: TowerWidth | None = None,
        keypoint_width: TowerWidth | None = None,
        depthwise_classes: bool | None = None,
    ) -> None:
        finest_width = channels[min(channels)]
        widths = TowerWidths(
            box=max(4 * self.bin_count, finest_width // 4),
            classes=class_width or get_default_class_width(finest_width, class_count),
            keypoints=keypoint_width or max(3 * keypoint_count, finest_width // 4),
        )
        depthwise = family.DEPTHWISE_CLASSES if depthwise_classes is None else depthwise_classes
        super().__init__(channels, class_count, keypoint_count, widths, depthwise)


class DualOutput(NamedTuple):
    one_to_many: HeadOutput
    one_to_one: HeadOutput


class Yolo26Branch(TowerHead):
    output_type, bin_count, box_bias = Yolo26Output, 1, 2.0


class Yolo26Head(Head):
    """The two branches of YOLO26-Pose, without the sigma outputs and the flow that only its likelihood loss uses.

    `one_to_many` is trained with several anchor points per instance and needs NMS; `one_to_one` is trained with one.
    """

    criterion = "yolo26"

    def __init__(
        self,
        family: Family,
        channels: Channels,
        class_count: int,
        keypoint_count: int,
        *,
        class_width: TowerWidth | BranchWidths | None = None,
        keypoint_width: TowerWidth | BranchWidths | None = None,
        only: Literal["one_to_many", "one_to_one"] | None = None,  # the single branch of a fused Ultralytics file
    ) -> None:
        super().__init__()
        self.strides, finest_width = sorted(channels), channels[min(channels)]
        many_widths, one_widths = (
            TowerWidths(
                box=max(16, finest_width // 4),
                classes=_get_branch_width(class_width, index) or get_default_class_width(finest_width, class_count),
                keypoints=_get_branch_width(keypoint_width, index) or max(5 * keypoint_count, finest_width // 4),
            )
            for index in range(2)
        )
        build_branch = partial(Yolo26Branch, channels, class_count, keypoint_count, depthwise_classes=True)
        one_to_many = build_branch(many_widths)
        one_to_one = copy.deepcopy(one_to_many) if many_widths == one_widths else build_branch(one_widths)
        one_to_one.needs_nms = False
        self.one_to_many = None if only == "one_to_one" else one_to_many
        self.one_to_one = None if only == "one_to_many" else one_to_one

    def forward(self, maps: FeatureMaps) -> DualOutput:
        """Run both branches. Only the one-to-many branch propagates gradients to `maps`."""
        detached_maps = {stride: feature_map.detach() for stride, feature_map in maps.items()}
        return DualOutput(self.branch(nms_free=False)(maps), self.branch(nms_free=True)(detached_maps))

    def branch(self, nms_free: bool) -> Head:
        return self._list_branches()[-1 if nms_free else 0]

    def towers(self) -> dict[str, list[nn.Module]]:
        return {name: [tower for branch in self._list_branches() for tower in branch.towers()[name]] for name in TOWERS}

    def get_inherited_options(self, matches: Mapping[str, LabelMatch]) -> dict[str, Any]:
        first, second = (self.branch(nms_free).get_inherited_options(matches) for nms_free in (False, True))
        return {option: [width, second[option]] for option, width in first.items()}

    def adapt_weights(self, source: Head, matches: Mapping[str, LabelMatch]) -> dict[str, Tensor]:
        """Return the weights of both branches. A branch that `source` lacks is copied from its other branch."""
        if not isinstance(source, Yolo26Head):
            return {}
        return {
            f"{prefix}.{name}": weight
            for prefix, nms_free in (("one_to_many", False), ("one_to_one", True))
            for name, weight in self.branch(nms_free).adapt_weights(source.branch(nms_free), matches).items()
        }

    def _list_branches(self) -> list[Head]:
        return [branch for branch in (self.one_to_many, self.one_to_one) if branch is not None]


def get_default_class_width(finest_width: int, class_count: int) -> int:
    return max(finest_width, min(class_count, 100))


def _get_branch_width(width: int | list[int] | None, branch_index: int) -> int | None:
    return width[branch_index] if isinstance(width, list) else width


def _build_tower(in_channels: int, width: int, out_channels: int, depthwise: bool = False) -> nn.Sequential:
    def build_hidden_layer(channels: int) -> nn.Module:
        if depthwise:
            return nn.Sequential(ConvNormAct(channels, channels, 3, groups=channels), ConvNormAct(channels, width))
        return ConvNormAct(channels, width, 3)

    return nn.Sequential(build_hidden_layer(in_channels), build_hidden_layer(width), nn.Conv2d(width, out_channels, 1))
