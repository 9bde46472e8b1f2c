"""Rendering source images and their labels into one square sample, by resizing or by an affine warp.

A tile is the region of the output that one source covers. Rectangles are (2, 2) arrays: top left, then bottom right.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from posenet.data.transforms.base import Sample
from posenet.structures.geometry import crop_image
from posenet.structures.skeleton import CROWD, UNKNOWN

IDENTITY = np.eye(3)
MIN_BOX_SIDE = 2
MAX_BOX_ASPECT = 100
MIN_VISIBLE_FRACTION = 0.1  # of a box's area
MIN_BILINEAR_SCALE = 0.5  # below it, bilinear sampling aliases
# The p-norm that rounds an instance's corners: 1 leaves them square, and 2 makes them elliptical.
# benchmarks/rotated_boxes.py compares these values against COCO's segmentation masks.
KEYPOINT_HULL_NORM = 2.0
BOX_ONLY_NORM = 1.6
CROWD_NORM = 1.0  # the whole ignored region must stay covered


class Layout(NamedTuple):
    """The positions of S sources in output pixels, before any geometric transform."""

    sizes: np.ndarray  # (S, 2) width and height, in source pixels
    origins: np.ndarray  # (S, 2) top left corners
    scale: float
    window: np.ndarray  # the rectangle to which the sources are clipped


def render_sample(output: np.ndarray, sources: Sequence[Sample], layout: Layout, matrix: np.ndarray) -> Sample:
    """Render `sources` into the image `output`. `matrix` is 3x3, in the coordinates of `GeometricTransform.matrix`."""
    is_axis_aligned = not (matrix[0, 1] or matrix[1, 0])  # then resizing suffices, and is faster
    return (_resize_sources if is_axis_aligned else _warp_sources)(output, sources, layout, matrix)


def flip_in_place(sample: Sample, axis: int) -> None:
    """Reverse x (`axis` 0) or y (1) of a square sample. The caller swaps left and right keypoints."""
    side, edges = len(sample.image), sample.boxes[:, axis::2]
    cv2.flip(sample.image, 1 - axis, sample.image)
    edges[:] = side - edges[:, ::-1]
    sample.keypoints[..., axis] = side - sample.keypoints[..., axis]


def transform_boxes(boxes: np.ndarray, classes: np.ndarray, keypoints: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Return tight (N, 4) xyxy boxes of the instances under the 2x2 matrix `linear`.

    An instance is modelled as the convex hull of its labelled keypoints (or else its box's centre), padded to each
    side of its box, with rounded corners. The result is exact for flips, scaling and rotations by 90 degrees.
    """
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    is_labelled = keypoints[..., 2] > 0
    has_keypoints = np.count_nonzero(is_labelled, axis=1) > 0
    points = np.where(has_keypoints[:, None, None], keypoints[..., :2].clip(low, high), (low + high) / 2)
    is_in_hull = (is_labelled | ~has_keypoints[:, None])[..., None]

    def compute_support(directions: np.ndarray) -> np.ndarray:
        return (points @ directions.T).max(1, where=is_in_hull, initial=-np.inf)

    # The source directions that map to left, up, right and down.
    directions, axes = np.concatenate([-linear, linear]), np.eye(2)
    low_padding, high_padding = -compute_support(-axes)[:, None] - low, high - compute_support(axes)[:, None]
    padding = np.abs(np.where(directions > 0, high_padding, low_padding) * directions)  # (N, 4, 2)
    norms = np.where(classes == CROWD, CROWD_NORM, np.where(has_keypoints, KEYPOINT_HULL_NORM, BOX_ONLY_NORM))[:, None]
    return (compute_support(directions) + (padding ** norms[..., None]).sum(2) ** (1 / norms)) * (-1, -1, 1, 1)


def _resize_sources(output: np.ndarray, sources: Sequence[Sample], layout: Layout, matrix: np.ndarray) -> Sample:
    side, diagonal = len(output), matrix.diagonal()[:2].tolist()
    sizes, origins, scale, window = layout
    scales = np.abs(diagonal) * scale
    if matrix is not IDENTITY:
        # The tiles are rendered unflipped, and the output is flipped afterwards, which is lossless.
        stretch, offset = np.abs(diagonal), side * (0.5 + np.sign(diagonal) * matrix[:2, 2])
        origins, window = ((points - side / 2) * stretch + offset for points in (origins, window))
    tiles, crops = _compute_tiles(sizes, origins, scales, window.clip(0, side))
    is_rendered = ((tiles[:, 1] > tiles[:, 0]) & (crops[:, 1] > crops[:, 0])).all(1)
    interpolation = cv2.INTER_AREA if min(scales.tolist()) < MIN_BILINEAR_SCALE else cv2.INTER_LINEAR
    for index in is_rendered.nonzero()[0].tolist():
        tile = crop_image(output, tiles[index])
        cv2.resize(crop_image(sources[index].image, crops[index]), tile.shape[1::-1], tile, 0, 0, interpolation)

    source_indices, boxes, classes, keypoints = _concatenate_labels(sources)
    crops, tiles = crops[source_indices], tiles[source_indices]
    start, low, high = crops[:, :1], tiles[:, :1], tiles[:, 1:]
    scales = (high - low) / np.maximum(crops[:, 1:] - start, 1)
    boxes = (boxes - start) * scales + low
    keypoints[..., :2] = (keypoints[..., :2] - start) * scales + low
    areas = (boxes[:, 1] - boxes[:, 0]).prod(1)
    sample = _clip_labels(Sample(output, boxes, classes, keypoints), low, high, areas, is_rendered[source_indices])
    for axis in (0, 1):
        if diagonal[axis] < 0:
            flip_in_place(sample, axis)
    return sample


def _warp_sources(output: np.ndarray, sources: Sequence[Sample], layout: Layout, matrix: np.ndarray) -> Sample:
    side, crops = len(output), _compute_tiles(*layout)[1]
    # A source point p maps to linear @ p + offset.
    linear = matrix[:2, :2] * layout.scale
    offsets = (layout.origins - side / 2) @ matrix[:2, :2].T + side * (0.5 + matrix[:2, 2])
    for source, crop, offset in zip(sources, crops, offsets, strict=True):
        _warp_tile(output, crop_image(source.image, crop), linear, linear @ crop[0] + offset)

    source_indices, boxes, classes, keypoints = _concatenate_labels(sources)
    # Labels are first clipped to their source's crop, so that none extends into an adjacent tile.
    start, end, offsets = crops[source_indices, :1], crops[source_indices, 1:], offsets[source_indices, None]
    cropped = boxes.clip(start, end)
    _unlabel_outside(keypoints, start, end)
    warped = transform_boxes(cropped.reshape(-1, 4), classes, keypoints, linear).reshape(-1, 2, 2) + offsets
    keypoints[..., :2] = keypoints[..., :2] @ linear.T + offsets
    source_areas, cropped_areas, warped_areas = np.diff([boxes, cropped, warped], axis=2).prod((2, 3))
    areas = warped_areas * source_areas / np.where(cropped_areas > 0, cropped_areas, 1)
    return _clip_labels(Sample(output, warped, classes, keypoints), 0, side, areas, cropped_areas > 0)


def _warp_tile(output: np.ndarray, image: np.ndarray, linear: np.ndarray, offset: np.ndarray) -> None:
    """Warp `image` onto the pixels of `output` whose centres it covers."""
    size = np.array(image.shape[1::-1])
    spans = linear * size
    bounds = np.array([np.floor(offset + spans.clip(max=0).sum(1)), np.ceil(offset + spans.clip(min=0).sum(1))])
    bounds = bounds.clip(0, len(output)).astype(int)
    tile = crop_image(output, bounds)
    if not tile.size or not image.size:
        return
    scales = np.hypot(*linear)
    if scales.min() < MIN_BILINEAR_SCALE:  # warpAffine has no area interpolation
        reduced_size = np.ceil(size * scales.clip(max=1)).astype(int)
        image, linear = cv2.resize(image, reduced_size.tolist(), interpolation=cv2.INTER_AREA), spans / reduced_size
    # OpenCV's integer coordinates are pixel centres.
    affine = np.column_stack([linear, offset - bounds[0] + linear.sum(1) / 2 - 0.5])
    pixels = cv2.warpAffine(image, affine, tile.shape[1::-1], flags=cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    mask = cv2.warpAffine(np.ones(image.shape[:2], np.uint8), affine, tile.shape[1::-1], flags=cv2.INTER_NEAREST)
    cv2.copyTo(pixels, mask, tile)


def _compute_tiles(
    sizes: np.ndarray, origins: np.ndarray, scale: np.ndarray | float, window: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each source's visible rectangle as (S, 2, 2) integers: in output pixels, and in source pixels."""
    tiles = np.array([origins, origins + scale * sizes]).swapaxes(0, 1).clip(window[0], window[1])
    crops = ((tiles - origins[:, None]) / scale).clip(0, sizes[:, None])
    return (tiles + 0.5).astype(int), (crops + 0.5).astype(int)


def _concatenate_labels(sources: Sequence[Sample]) -> tuple[np.ndarray, ...]:
    """Return each instance's source index, and copies of the (N, 2, 2) boxes, the classes and the keypoints."""
    source_indices = np.arange(len(sources)).repeat([len(source.boxes) for source in sources])
    boxes, classes, keypoints = map(np.concatenate, zip(*(source[1:] for source in sources), strict=True))
    return source_indices, boxes.reshape(-1, 2, 2), classes, keypoints


def _clip_labels(
    sample: Sample, low: np.ndarray | int, high: np.ndarray | int, full_areas: np.ndarray, is_rendered: np.ndarray
) -> Sample:
    """Clip (N, 2, 2) boxes and keypoints to [`low`, `high`], and drop instances that retain too little area."""
    image, boxes, classes, keypoints = sample
    _unlabel_outside(keypoints, low, high)
    boxes = boxes.clip(low, high)
    short, long = np.sort(boxes[:, 1] - boxes[:, 0]).T
    keep = (short > MIN_BOX_SIDE) & (long < MAX_BOX_ASPECT * short) & (short * long > MIN_VISIBLE_FRACTION * full_areas)
    keep = is_rendered & (keep | (classes == CROWD) & (short > 0))
    return Sample(image, boxes[keep].reshape(-1, 4), classes[keep], keypoints[keep])


def _unlabel_outside(keypoints: np.ndarray, low: np.ndarray | int, high: np.ndarray | int) -> None:
    is_inside = ((keypoints[..., :2] > low) & (keypoints[..., :2] < high)).all(-1)
    keypoints[..., 2] *= is_inside | (keypoints[..., 2] == UNKNOWN)
