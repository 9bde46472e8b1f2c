"""Drawing of skeletons and captions on RGB images, and image grids."""

import colorsys
import math
from collections.abc import Sequence
from typing import Protocol

import cv2
import numpy as np

Colour = tuple[int, int, int]
SIDE_COLOURS: dict[str | None, Colour] = {"l": (60, 230, 90), "r": (255, 140, 30), None: (70, 170, 255)}
BOX_COLOUR: Colour = (255, 235, 60)
MIN_DRAWN_CONFIDENCE = 0.5  # of a keypoint
MIN_DRAWN_SCORE = 0.25  # of an instance, in evaluation images
MIN_UNCONNECTED_RADIUS = 2.5  # in pixels, of the keypoints of a skeleton without edges
GOLDEN_RATIO = 0.618
SUBPIXEL_BITS = 4


class SkeletonLike(Protocol):
    """The properties of `Skeleton` that drawing needs. That class is in a higher layer."""

    @property
    def edges(self) -> Sequence[tuple[int, int]]: ...
    @property
    def sides(self) -> Sequence[str | None]: ...


def to_fixed_point(points: np.ndarray) -> np.ndarray:
    """Convert continuous coordinates to the int32 pixel centres that OpenCV draws with `shift=SUBPIXEL_BITS`."""
    return np.rint((np.asarray(points) - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)


def draw_instances(
    image: np.ndarray,
    boxes: np.ndarray,
    keypoints: np.ndarray,
    skeleton: SkeletonLike,
    captions: Sequence[str] | None = None,
) -> None:
    """Draw (N, 4) xyxy `boxes` and (N, K, 3) `keypoints` on `image` in place, the left side green and the right orange.

    If the skeleton has no edges, keypoints are larger and outlined, and each one without a side has a distinct colour.
    """
    sides, edges = skeleton.sides, skeleton.edges
    colours = [SIDE_COLOURS[side] if side or edges else _compute_colour(index) for index, side in enumerate(sides)]
    for instance_index, (box, instance_keypoints) in enumerate(zip(boxes, keypoints, strict=True)):
        size = math.sqrt(max(float((box[2] - box[0]) * (box[3] - box[1])), 0))
        thickness = max(round(size / 90), 1)
        x1, y1, x2, y2 = (round(float(value)) for value in box)
        cv2.rectangle(image, (x1, y1), (x2, y2), BOX_COLOUR, max(thickness // 2, 1))
        points = to_fixed_point(instance_keypoints[:, :2]).tolist()
        is_drawn = instance_keypoints[:, 2] >= MIN_DRAWN_CONFIDENCE
        for start, end in edges:
            if is_drawn[start] and is_drawn[end]:
                colour = SIDE_COLOURS[sides[start] if sides[start] == sides[end] else None]
                cv2.line(image, points[start], points[end], colour, thickness, cv2.LINE_AA, SUBPIXEL_BITS)
        radius = max(size / 70, 1) if edges else max(size / (16 + len(sides)), MIN_UNCONNECTED_RADIUS)
        for index in np.flatnonzero(is_drawn):
            if not edges:
                _draw_dot(image, points[index], radius + 1, (0, 0, 0))
            _draw_dot(image, points[index], radius, colours[index])
        if captions and captions[instance_index]:
            draw_caption(image, captions[instance_index], x1, y1, max(size / 450, 0.38))


def draw_caption(image: np.ndarray, text: str, left: int, bottom: int, scale: float = 0.45) -> None:
    (width, height), descent = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
    bottom = max(bottom, height + descent)
    cv2.rectangle(image, (left, bottom - height - descent), (left + width, bottom), BOX_COLOUR, cv2.FILLED)
    cv2.putText(image, text, (left, bottom - descent), cv2.FONT_HERSHEY_SIMPLEX, scale, (0, 0, 0), 1, cv2.LINE_AA)


def build_image_grid(tiles: Sequence[np.ndarray], columns: int = 4) -> np.ndarray:
    """Return equally sized (H, W, 3) `tiles` as one image, in row-major order and with white borders."""
    columns = min(columns, len(tiles))
    tiles = [*tiles, *[np.full_like(tiles[0], 255)] * (-len(tiles) % columns)]
    padded = [np.pad(tile, ((2, 2), (2, 2), (0, 0)), constant_values=255) for tile in tiles]
    return np.vstack([np.hstack(padded[start : start + columns]) for start in range(0, len(padded), columns)])


def _draw_dot(image: np.ndarray, centre: Sequence[int], radius: float, colour: Colour) -> None:
    cv2.circle(image, centre, round(radius * 2**SUBPIXEL_BITS), colour, cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS)


def _compute_colour(keypoint_index: int) -> Colour:
    """Return a hue between cyan and red, which excludes the sides' colours. Consecutive indices get distant hues."""
    red, green, blue = colorsys.hsv_to_rgb(0.5 + 0.5 * (keypoint_index * GOLDEN_RATIO % 1), 0.75, 255)
    return round(red), round(green), round(blue)
