"""The ground truth of a training batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from posenet.structures.skeleton import UNKNOWN

PADDING = -2  # the class index of a padding row
MIN_PADDED_ROWS = 16


def get_instance_mask(classes: Tensor) -> Tensor:
    """Return the mask of rows that are neither crowd nor padding. torch 2.9 cannot compile this as a property."""
    return classes >= 0


class Targets(NamedTuple):
    """All P instances of a batch, in input pixels."""

    batch_indices: Tensor  # (P,) index of each instance's image
    boxes: Tensor  # (P, 4) xyxy
    classes: Tensor  # (P,) negative for a crowd and for padding
    keypoints: Tensor  # (P, K, 3) x, y, visibility

    def select(self, rows: Tensor | slice) -> Targets:
        return Targets(*(field[rows] for field in self))

    def to(self, device: torch.device) -> Targets:
        return Targets(*(field.to(device, non_blocking=device.type == "cuda") for field in self))

    def pad_rows(self) -> Targets:
        """Return the targets padded to a power of two, so that a run has few distinct shapes."""
        row_count = len(self.batch_indices)
        padding_count = max(1 << (row_count - 1).bit_length(), MIN_PADDED_ROWS) - row_count
        padding = (
            self.batch_indices.new_zeros(padding_count),
            self.boxes.new_tensor([0, 0, 1, 1]).expand(padding_count, 4),
            self.classes.new_full((padding_count,), PADDING),
            self.keypoints.new_tensor([0, 0, UNKNOWN]).expand(padding_count, *self.keypoints.shape[1:]),
        )
        return Targets(*(torch.cat(pair) for pair in zip(self, padding, strict=True)))
