"""YOLOv8's head with one heatmap per keypoint, to which the regressed keypoints are snapped.

Regression associates keypoints with an instance, but on a small dataset it learns little more than the mean pose.
A heatmap learns the keypoint's local appearance.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posenet.models.blocks.conv import ConvNormAct
from posenet.models.family import Channels, Family, FeatureMaps
from posenet.models.heads import snapping
from posenet.models.heads.output import HeadOutput
from posenet.models.heads.snapping import HEATMAP_STRIDE, MIN_SNAPPED_SCORE, SNAPPED_ANCHOR_COUNT
from posenet.models.heads.yolo import TowerWidth, YoloV8Head

Decoded = tuple[Tensor, Tensor, Tensor]  # boxes, scores and keypoints


@dataclass(frozen=True)
class HeatmapOutput(HeadOutput):
    """`keypoints()` returns the regressed keypoints, which the losses supervise. Only decoding snaps them."""

    heatmaps: Tensor = field(default_factory=Tensor)  # (B, K, H, W) logits

    def decode(self) -> Decoded:
        """Snap the top SNAPPED_ANCHOR_COUNT anchor points. All shapes are static, so a CUDA graph can capture this."""
        return snap_top_anchors(self.heatmaps, *self.decode_unsnapped(), is_count_fixed=True)

    def decode_all(self) -> Decoded:
        """Snap the top SNAPPED_ANCHOR_COUNT anchor points, and all others that score above MIN_SNAPPED_SCORE."""
        return snap_top_anchors(self.heatmaps, *self.decode_unsnapped())

    def decode_unsnapped(self) -> Decoded:
        return super().decode()


def snap_top_anchors(
    heatmaps: Tensor,
    boxes: Tensor,
    scores: Tensor,
    keypoints: Tensor,
    valid_mask: Tensor | None = None,
    is_count_fixed: bool = False,
) -> Decoded:
    """Return `boxes`, `scores`, and `keypoints` with those of the top-scoring anchor points snapped to `heatmaps`."""
    max_scores = scores.amax(2)
    count = torch.sym_min(SNAPPED_ANCHOR_COUNT, scores.shape[1]) if is_count_fixed else _count_top_anchors(max_scores)
    top_scores, indices = max_scores.topk(count)
    box_indices = indices[..., None].expand(-1, -1, 4)
    keypoint_indices = indices[..., None, None].expand(-1, -1, *keypoints.shape[2:])
    top_boxes, regressed = boxes.gather(1, box_indices), keypoints.gather(1, keypoint_indices)
    is_traced = is_count_fixed or torch.compiler.is_exporting()
    snap = snapping.snap_keypoints if is_traced else snapping.snap_keypoints_in_chunks
    snapped = snap(torch, heatmaps, top_boxes, regressed, valid_mask)
    if not is_count_fixed:  # `count` is the batch's maximum, and a result must not depend on the other images
        is_top = torch.arange(count, device=indices.device) < SNAPPED_ANCHOR_COUNT
        snapped = snapped.where((is_top | (top_scores > MIN_SNAPPED_SCORE))[..., None, None], regressed)
    return boxes, scores, keypoints.scatter(1, keypoint_indices, snapped)


def _count_top_anchors(max_scores: Tensor) -> Any:
    """Return the batch's maximum count of anchor points to snap. It is read from a shape, as ONNX runtimes require."""
    confident_count = (max_scores > MIN_SNAPPED_SCORE).float().sum(1).amax(0).clip(min=SNAPPED_ANCHOR_COUNT)
    count = (torch.arange(max_scores.shape[1], device=max_scores.device) < confident_count).nonzero().shape[0]
    torch._check(count > 0)
    torch._check(count <= max_scores.shape[1])
    return count


class HeatmapTower(nn.Module):
    """Predicts heatmaps from the sum of all levels: the finest localizes a keypoint, and coarser ones identify it."""

    def __init__(self, channels: Channels, keypoint_count: int) -> None:
        super().__init__()
        self.finest_stride, *self.coarser_strides = sorted(channels)
        width, self.upscale_factor = channels[self.finest_stride], self.finest_stride // HEATMAP_STRIDE
        self.laterals = nn.ModuleList(ConvNormAct(channels[stride], width) for stride in self.coarser_strides)
        self.hidden = ConvNormAct(width, width, 3)
        self.output = nn.Conv2d(width, keypoint_count * self.upscale_factor**2, 1)

    def forward(self, maps: FeatureMaps) -> Tensor:
        merged = maps[self.finest_stride]
        for stride, lateral in zip(self.coarser_strides, self.laterals, strict=True):
            merged = merged + F.interpolate(lateral(maps[stride]), scale_factor=stride // self.finest_stride)
        return F.pixel_shuffle(self.output(self.hidden(merged)), self.upscale_factor).float()


class HeatmapHead(YoloV8Head):
    criterion, output_type, has_heatmaps = "heatmap", HeatmapOutput, True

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
        widths = {"class_width": class_width, "keypoint_width": keypoint_width}
        super().__init__(family, channels, class_count, keypoint_count, **widths, depthwise_classes=depthwise_classes)
        self.heatmaps = HeatmapTower(channels, keypoint_count)

    def forward(self, maps: FeatureMaps) -> HeatmapOutput:
        output = super().forward(maps)
        assert isinstance(output, HeatmapOutput)
        return replace(output, heatmaps=self.compute_heatmaps(maps))

    def compute_heatmaps(self, maps: FeatureMaps) -> Tensor:
        return self.heatmaps(maps)

    def towers(self) -> dict[str, list[nn.Module]]:
        towers = super().towers()
        return towers | {"keypoints": [*towers["keypoints"], self.heatmaps]}
