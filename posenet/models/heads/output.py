"""A head's logits, and their decoding to pixel coordinates. An anchor point is the center of a feature-map pixel."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from posenet.models.heads.layout import YOLO26_CODING, YOLOV8_CODING


@dataclass(frozen=True)
class HeadOutput:
    """Float32 logits at every anchor point of every level, finest level first."""

    box_logits: Tensor  # (B, A, 4, bins): left, top, right and bottom distances, in strides
    class_logits: Tensor  # (B, A, C)
    keypoint_logits: Tensor  # (B, A, K, 3)
    anchors: Tensor  # (A, 2) x and y, in input pixels
    strides: Tensor  # (A, 1)

    coding = YOLOV8_CODING

    @property
    def bin_count(self) -> int:
        return self.box_logits.shape[-1]

    def select_anchors(self, batch_indices: Tensor, anchor_indices: Tensor) -> Self:
        """Return the output at the given (image, anchor point) pairs. The indices' shape replaces (B, A)."""
        return replace(
            self,
            box_logits=self.box_logits[batch_indices, anchor_indices],
            class_logits=self.class_logits[batch_indices, anchor_indices],
            keypoint_logits=self.keypoint_logits[batch_indices, anchor_indices],
            anchors=self.anchors[anchor_indices],
            strides=self.strides[anchor_indices],
        )

    def distances(self) -> Tensor:
        """Return (B, A, 4) distances to the box sides, in strides. A single bin contains the distance itself."""
        logits = self.box_logits
        if self.bin_count == 1:
            return logits[..., 0]
        return (logits.softmax(-1) * torch.arange(self.bin_count, device=logits.device, dtype=logits.dtype)).sum(-1)

    def boxes(self) -> Tensor:
        """Return (B, A, 4) xyxy boxes, in input pixels."""
        distances = self.distances() * self.strides
        return torch.cat([self.anchors - distances[..., :2], self.anchors + distances[..., 2:]], -1)

    def scores(self) -> Tensor:
        """Return (B, A, C) class probabilities."""
        return self.class_logits.sigmoid()

    def keypoints(self) -> Tensor:
        """Return (B, A, K, 3) keypoints: x and y in input pixels, and confidence."""
        offsets = self.coding.gain * self.keypoint_logits[..., :2] + self.coding.shift
        positions = offsets * self.strides[..., None, :] + self.anchors[..., None, :]
        return torch.cat([positions, self.keypoint_logits[..., 2:].sigmoid()], -1)

    def decode(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.boxes(), self.scores(), self.keypoints()


class Yolo26Output(HeadOutput):
    coding = YOLO26_CODING


def cell_grid(maps: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the (A, 2) `anchors` and (A, 1) `strides` of `maps`, level by level and in row-major order."""
    anchors = [_compute_pixel_centers(feature_map) * stride for stride, feature_map in maps.items()]
    strides = [torch.full_like(level[:, :1], stride) for stride, level in zip(maps, anchors, strict=True)]
    return torch.cat(anchors), torch.cat(strides)


def by_cell(outputs: list[Tensor]) -> Tensor:
    """Concatenate each level's (B, C, H, W) output to (B, A, C), in float32: FP16 resolves only 0.5 px above 512."""
    return torch.cat([output.flatten(2).transpose(1, 2) for output in outputs], 1).float()


def _compute_pixel_centers(feature_map: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=feature_map.device).float() + 0.5 for size in feature_map.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y], -1).flatten(0, 1)
