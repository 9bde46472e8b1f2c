"""Boxes, IoU, object keypoint similarity (OKS), letterboxing and pose orientation.

Coordinates are continuous: pixel i covers [i, i + 1). Functions of `Array` take NumPy arrays or torch tensors, with
`xp` as the matching module. They keep the dtype and have no data-dependent shape, so they can be traced into ONNX.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import cv2
import numpy as np

Array = Any
PAD_GREY = 114
MAX_STRIDE = 32
TINY = 1e-12  # divisors are clipped to it, since the ONNX exporter drops an added epsilon
MAX_HEADING_POSES = 5000  # a larger sample does not change the statistics


def box_xywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def box_xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)


def compute_box_areas(boxes: Array) -> Array:
    """Return the areas of (..., 4) xyxy boxes. An inverted box has an area of 0."""
    return (boxes[..., 2] - boxes[..., 0]).clip(min=0) * (boxes[..., 3] - boxes[..., 1]).clip(min=0)


def compute_intersection_areas(xp: ModuleType, boxes: Array, others: Array) -> Array:
    """Return the intersection areas of (..., 4) xyxy boxes whose shapes broadcast."""
    width = xp.minimum(boxes[..., 2], others[..., 2]) - xp.maximum(boxes[..., 0], others[..., 0])
    height = xp.minimum(boxes[..., 3], others[..., 3]) - xp.maximum(boxes[..., 1], others[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def compute_pairwise_iou(xp: ModuleType, boxes: Array, others: Array) -> Array:
    """Return the (N, M) IoU of (N, 4) and (M, 4) xyxy boxes."""
    intersections = compute_intersection_areas(xp, boxes[:, None], others)
    unions = compute_box_areas(boxes)[:, None] + compute_box_areas(others) - intersections
    return intersections / unions.clip(min=TINY)


def compute_paired_iou_xywh(boxes: np.ndarray, others: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    """Return pycocotools' (N,) row-wise IoU. Where `others` is a crowd, the divisor is the area of `boxes`."""
    intersections = compute_intersection_areas(np, box_xywh_to_xyxy(boxes), box_xywh_to_xyxy(others))
    areas = boxes[:, 2] * boxes[:, 3]
    unions = np.where(is_crowd, areas, areas + others[:, 2] * others[:, 3] - intersections)
    return np.divide(intersections, unions, out=np.zeros_like(intersections), where=intersections > 0)


def compute_oks_variances(areas: Array, sigmas: Array) -> Array:
    """Return the (N, K) squared distances at which an OKS term is 1 / e, from (N,) areas and (K,) sigmas."""
    return (8 * areas[:, None] * sigmas**2).clip(min=TINY)


def compute_oks_terms(xp: ModuleType, errors: Array, max_error: float = 20) -> Array:
    """Return OKS terms from squared distances divided by their variances. `max_error` avoids slow underflow."""
    return xp.exp(-errors.clip(max=max_error))


def compute_keypoint_similarity(
    squared_distances: np.ndarray, sigmas: Sequence[float], areas: np.ndarray
) -> np.ndarray:
    """Return the (N, K) OKS terms of instances with (N,) `areas`, in float64."""
    variances = compute_oks_variances(areas + np.spacing(1), np.array(sigmas))
    return compute_oks_terms(np, squared_distances / variances, max_error=50)


def transform_instances(
    transform: Callable[[np.ndarray], np.ndarray], boxes: np.ndarray, keypoints: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return copies of (N, 4) xyxy boxes and (N, K, 3) keypoints, mapped by a `transform` of (..., 2) points."""
    transformed = keypoints.copy()
    transformed[..., :2] = transform(keypoints[..., :2])
    return transform(boxes.reshape(-1, 2, 2)).reshape(-1, 4), transformed


def crop_image(image: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return a view of `image` within the integer `corners` [[left, top], [right, bottom]]."""
    (left, top), (right, bottom) = corners.tolist()
    return image[top:bottom, left:right]


def scale_to_long_side(width: int, height: int, long_side: int) -> tuple[int, int]:
    scale = long_side / max(width, height)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return image if image.shape[1::-1] == size else cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


@dataclass(frozen=True)
class Letterbox:
    """Scales an image and centres it in a padded network input. Sizes are (width, height)."""

    source: tuple[int, int]
    scaled_size: tuple[int, int]
    input_size: tuple[int, int]

    @classmethod
    def fit(cls, width: int, height: int, imgsz: int) -> Letterbox:
        """Scale the long side to `imgsz`, and pad each side to a multiple of MAX_STRIDE."""
        scaled_size = scale_to_long_side(width, height, imgsz)
        input_width, input_height = (math.ceil(side / MAX_STRIDE) * MAX_STRIDE for side in scaled_size)
        return cls((width, height), scaled_size, (input_width, input_height))

    @classmethod
    def fit_inside(cls, width: int, height: int, input_size: tuple[int, int]) -> Letterbox:
        """Use the largest scale at which the image fits in `input_size`."""
        long_side = round(min(input_size[0] / width, input_size[1] / height) * max(width, height))
        return cls((width, height), scale_to_long_side(width, height, long_side), input_size)

    @property
    def offset(self) -> np.ndarray:
        return np.subtract(self.input_size, self.scaled_size) // 2

    @property
    def scale(self) -> np.ndarray:
        """The x and y scale factors, which differ because `scaled_size` is rounded."""
        return np.divide(self.scaled_size, self.source)

    def apply(self, image: np.ndarray) -> np.ndarray:
        left, top = self.offset
        right, bottom = np.subtract(self.input_size, self.scaled_size) - self.offset
        scaled = resize_image(image, self.scaled_size)
        return cv2.copyMakeBorder(scaled, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(PAD_GREY,) * 3)

    def to_input(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points from source pixels to input pixels."""
        return points * self.scale + self.offset

    def to_source(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points from input pixels to source pixels, clipped to the image."""
        return np.clip((points - self.offset) / self.scale, 0, self.source)


class Headings(NamedTuple):
    uprightness: float  # 1 if all poses have the same keypoints on top, 0 if each is on top as often as below
    axis_std_degrees: float  # circular standard deviation of the body axes, modulo 180 degrees


def measure_headings(keypoints: np.ndarray) -> Headings | None:
    """Return orientation statistics of (N, K, 3) keypoints, or None if no instance has two distinct labelled ones."""
    keypoints = keypoints[:: len(keypoints) // MAX_HEADING_POSES + 1]
    is_labelled = keypoints[..., 2] > 0
    points = np.where(is_labelled, keypoints[..., 0] + 1j * keypoints[..., 1], 0).astype(complex)
    poses = (points - points.sum(1, keepdims=True) / is_labelled.sum(1, keepdims=True).clip(min=1)) * is_labelled
    sizes = np.linalg.norm(poses, axis=1)
    has_direction = sizes > 1e-6
    if not has_direction.any():
        return None
    poses, is_labelled = poses[has_direction] / sizes[has_direction, None], is_labelled[has_direction]

    heights = poses.imag
    explained = (heights.sum(0) ** 2 / is_labelled.sum(0).clip(min=1)).sum()  # sum of squares, by the mean pose
    uprightness = np.sqrt(explained / total) if (total := (heights**2).sum()) > 1e-9 else 1.0

    # The Procrustes mean shape (Kent, 1994). A pose's inner product with it has the pose's angle as its argument.
    mean_shape = np.linalg.eigh(poses.T @ poses.conj()).eigenvectors[:, -1]
    doubled_angles = (poses @ mean_shape.conj()) ** 2
    concentration = abs(doubled_angles.sum()) / abs(doubled_angles).sum()
    return Headings(float(uprightness), float(np.degrees(np.sqrt(2 * np.log(1 / concentration.clip(1e-9, 1))) / 2)))
