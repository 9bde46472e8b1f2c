"""Regions of interest (ROIs), and the packing of several into one network input."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from posenet.structures.geometry import PAD_GREY, Letterbox, crop_image

Size = tuple[int, int]  # width, height
PACKED_ASPECT_RATIO = 4  # the maximum, if the backend accepts any input size
PACKED_WIDTH_STEP = 64  # limits the number of input shapes, since runtimes compile kernels for each


class Roi(NamedTuple):
    """An axis-aligned region of an image, and the size at which the network receives it."""

    region: tuple[int, int, int, int]  # x1, y1, x2, y2 in image pixels, inside the image
    scaled_size: Size

    @classmethod
    def from_box(cls, box: np.ndarray, scale: float, image_size: Size, max_side: int | None = None) -> Roi:
        """Return the ROI that covers the part of an xyxy `box` inside the image, resized by `scale`."""
        corners = np.array([np.floor(box[:2]), np.ceil(box[2:])]).clip(0, image_size).astype(int)
        scaled_size = np.rint((corners[1] - corners[0]) * scale).clip(1, max_side).astype(int)
        return cls(tuple(corners.ravel().tolist()), tuple(scaled_size.tolist()))

    @property
    def letterbox(self) -> Letterbox:
        """The transform from the cropped region to a network input that contains only this ROI."""
        left, top, right, bottom = self.region
        input_size = Letterbox.fit(*self.scaled_size, max(self.scaled_size)).input_size
        return Letterbox((right - left, bottom - top), self.scaled_size, input_size)

    @property
    def scale(self) -> np.ndarray:
        """The (x, y) scale factors, in input pixels per image pixel."""
        return np.divide(self.scaled_size, np.subtract(self.region[2:], self.region[:2]))

    def crop_region(self, image: np.ndarray) -> np.ndarray:
        return crop_image(image, np.reshape(self.region, (2, 2)))

    def to_input(self, image: np.ndarray) -> np.ndarray:
        return self.letterbox.apply(self.crop_region(image))

    def to_image(self, points: np.ndarray) -> np.ndarray:
        """Return (..., 2) points of the letterboxed input in image pixels, clipped to the region."""
        return self.letterbox.to_source(points) + self.region[:2]


class Tile(NamedTuple):
    """The position of an ROI in a packed input."""

    roi: Roi
    input_index: int
    offset: np.ndarray  # x, y of its top-left corner in input pixels

    def to_image(self, points: np.ndarray) -> np.ndarray:
        """Return (..., 2) points of the packed input in image pixels, without clipping."""
        return (points - self.offset) / self.roi.scale + self.roi.region[:2]


def pack_rois(
    image: np.ndarray, rois: Sequence[Roi], row_height: int, fixed_input_size: Size | None
) -> tuple[list[np.ndarray], list[Tile]]:
    """Return (H, W, 3) inputs with the ROIs in rows, and each ROI's tile. No scaled side may exceed `row_height`."""
    width, height = fixed_input_size or (PACKED_ASPECT_RATIO * row_height, row_height)
    inputs, tiles = list[np.ndarray](), []
    left, top = 0, height
    for roi in rois:
        if left + roi.scaled_size[0] > width:
            left, top = 0, top + row_height
        if top + row_height > height:
            inputs.append(np.full((height, width, 3), PAD_GREY, np.uint8))
            top = 0
        offset = np.array([left, top + (row_height - roi.scaled_size[1]) // 2])
        destination = crop_image(inputs[-1], np.array([offset, offset + roi.scaled_size]))
        interpolation = cv2.INTER_CUBIC if roi.scale.min() > 1 else cv2.INTER_AREA
        cv2.resize(roi.crop_region(image), roi.scaled_size, destination, 0, 0, interpolation)
        tiles.append(Tile(roi, len(inputs) - 1, offset))
        left += roi.scaled_size[0]
    if not fixed_input_size:
        used_widths = {tile.input_index: tile.offset[0] + tile.roi.scaled_size[0] for tile in tiles}
        for index, used_width in used_widths.items():
            inputs[index] = inputs[index][:, : math.ceil(used_width / PACKED_WIDTH_STEP) * PACKED_WIDTH_STEP].copy()
    return inputs, tiles
