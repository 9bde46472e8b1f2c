"""The two transform base classes and the built-in transforms. Each is stateless, and samples from `rng` only."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike


class Sample(NamedTuple):
    """An image and its N instances, in its pixels."""

    image: np.ndarray  # (H, W, 3) uint8 RGB
    boxes: np.ndarray  # (N, 4) xyxy
    classes: np.ndarray  # (N,) class indices, or CROWD
    keypoints: np.ndarray  # (N, K, 3) x, y, visibility: positive if labelled, UNKNOWN for a box-only instance


class GeometricTransform:
    """An affine transform of the image and its labels. A reflection also swaps left and right keypoints."""

    def matrix(self, rng: np.random.Generator) -> ArrayLike | None:
        """Return a 2x2 or 2x3 affine map of (x, y), or None to skip this sample.

        The origin is the sample's centre, y points down, and the unit is the sample's side.
        """
        raise NotImplementedError


class PixelTransform:
    """A transform of a sample's pixels, which may also change its labels."""

    def apply(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Return the transformed sample, with an image of the same shape. The arrays may be modified in place."""
        raise NotImplementedError


Transform = GeometricTransform | PixelTransform
# Custom transforms, by their names in `augment.transforms`. A factory's keyword-only arguments are its options.
TRANSFORMS: dict[str, Callable[..., Transform]] = {}


@dataclass(frozen=True)
class Rotate(GeometricTransform):
    max_degrees: float

    def matrix(self, rng: np.random.Generator) -> np.ndarray | None:
        return make_rotation_matrix(rng.uniform(-self.max_degrees, self.max_degrees)) if self.max_degrees else None


@dataclass(frozen=True)
class Flip(GeometricTransform):
    axis: int  # 0 reverses x, and 1 reverses y
    probability: float

    def should_flip(self, rng: np.random.Generator) -> bool:
        # Seeded runs require that the horizontal flip always consumes a random number, and a disabled vertical none.
        return bool(self.probability or self.axis == 0) and rng.random() < self.probability

    def matrix(self, rng: np.random.Generator) -> np.ndarray | None:
        return np.diag((1, -1) if self.axis else (-1, 1)) if self.should_flip(rng) else None


@dataclass(frozen=True)
class HsvJitter(PixelTransform):
    strengths: tuple[float, float, float]  # of hue, saturation and value

    def sample_gains(self, rng: np.random.Generator) -> np.ndarray:
        return 1 + rng.uniform(-1, 1, 3) * self.strengths

    def apply(self, sample: Sample, rng: np.random.Generator) -> Sample:
        gains = self.sample_gains(rng)
        if (gains != 1).any():
            hsv = cv2.transform(cv2.cvtColor(sample.image, cv2.COLOR_RGB2HSV), np.diag(gains))
            cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB, sample.image)  # a hue above 180 wraps around
        return sample


def make_rotation_matrix(degrees: float) -> np.ndarray:
    """Return the 2x2 matrix that rotates an image clockwise."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])
