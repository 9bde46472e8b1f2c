"""The augmentation pipeline: mosaic, scale and shift lay out the sources, then the listed transforms run in order.

The geometric transforms compose into one matrix, so each source is resampled once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from posenet.config.schema import Fraction, NonNegativeInt, Settings, build_component
from posenet.data.transforms import base
from posenet.data.transforms.base import Flip, GeometricTransform, HsvJitter, PixelTransform, Sample, Transform
from posenet.data.transforms.rendering import IDENTITY, Layout, flip_in_place, render_sample
from posenet.errors import UserError
from posenet.structures.geometry import MAX_STRIDE, PAD_GREY

STRENGTH_OPTIONS = ("scale", "shrink", "shift", "hue", "saturation", "value")
MOSAIC_CORNERS = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])  # the corner of each source at the mosaic's centre
NO_FLIP_PAIRS = "reflects images, but the skeleton has no flip pairs. Set data.flip=[...]"


class AugmentSettings(Settings, frozen=True):
    mosaic: Fraction
    final_epochs_without_mosaic: NonNegativeInt
    scale: Annotated[float, msgspec.Meta(ge=0, lt=1)]
    shrink: Fraction
    shrink_to: Annotated[float, msgspec.Meta(gt=0, le=1)]
    crop: Annotated[float, msgspec.Meta(gt=0, le=1)]
    shift: Fraction
    flip: Fraction
    hue: Fraction
    saturation: Fraction
    value: Fraction
    full_strength_epochs: NonNegativeInt
    rotate: Annotated[float, msgspec.Meta(ge=0, le=180)] = 0.0
    flip_vertical: Fraction = 0.0
    focus: Fraction = 0.0
    transforms: list[str] = msgspec.field(default_factory=lambda: ["rotate", "hsv", "flip", "flip_vertical"])
    options: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)  # of custom transforms, by name

    def scale_to_run_length(self, epochs: int) -> AugmentSettings:
        """Weaken STRENGTH_OPTIONS in proportion if `epochs` < `full_strength_epochs`. Short runs do not overfit."""
        multiplier = min(epochs / max(self.full_strength_epochs, 1), 1)
        return msgspec.structs.replace(self, **{name: multiplier * getattr(self, name) for name in STRENGTH_OPTIONS})

    def get_input_side(self, imgsz: int) -> int:
        return math.ceil(self.crop * imgsz / MAX_STRIDE) * MAX_STRIDE


class Augmenter:
    """Makes square samples from sources whose long side is `imgsz`. The constructor validates `settings`."""

    def __init__(self, settings: AugmentSettings, imgsz: int, flip_indices: Sequence[int] | None) -> None:
        self.settings, self.imgsz, self.flip_indices = settings, imgsz, list(flip_indices or ())
        self.source_transforms: list[PixelTransform] = []
        self.geometric_transforms: list[GeometricTransform] = []
        self.sample_transforms: list[PixelTransform | Flip] = []
        transforms = _build_transforms(settings, has_flip_pairs=bool(flip_indices))
        for index, transform in enumerate(transforms):
            # A flip is lossless, so unless another geometric transform follows, it runs among the pixel transforms.
            is_trailing = all(isinstance(later, PixelTransform | Flip) for later in transforms[index:])
            if isinstance(transform, PixelTransform):
                is_leading = not (is_trailing or self.geometric_transforms)
                (self.source_transforms if is_leading else self.sample_transforms).append(transform)
            elif isinstance(transform, Flip) and is_trailing:
                self.sample_transforms.append(transform)
            else:
                self.geometric_transforms.append(transform)
        pixel_indices = [i for i, transform in enumerate(self.sample_transforms) if not isinstance(transform, Flip)]
        self._last_pixel_index = max(pixel_indices, default=None)

    def __call__(
        self,
        output: np.ndarray,
        sources: Sequence[Sample],
        rng: np.random.Generator,
        hsv_gains: np.ndarray | None = None,
    ) -> Sample:
        """Render one source, or a mosaic of four, into the image `output`, and return the sample.

        If the (3,) array `hsv_gains` is passed, an HSV jitter that only flips follow writes its gains there instead.
        """
        layout = self._sample_layout(sources, len(output), rng)
        for pixel_transform in self.source_transforms:  # on copies, since a source serves several samples
            sources = [_apply_in_place(pixel_transform, Sample(*map(np.copy, source)), rng) for source in sources]
        matrix = IDENTITY
        for geometric_transform in self.geometric_transforms:
            if (sampled := geometric_transform.matrix(rng)) is not None:
                matrix = self._validate_matrix(sampled, type(geometric_transform).__name__) @ matrix

        output.fill(PAD_GREY)
        sample = render_sample(output, sources, layout, matrix)
        if _compute_determinant(matrix) < 0:
            sample = self._swap_flip_pairs(sample)
        for index, transform in enumerate(self.sample_transforms):
            if hsv_gains is not None and index == self._last_pixel_index and isinstance(transform, HsvJitter):
                hsv_gains[:] = transform.sample_gains(rng)
            elif isinstance(transform, PixelTransform):
                sample = _apply_in_place(transform, sample, rng)
            elif transform.should_flip(rng):
                sample = self._swap_flip_pairs(sample)
                flip_in_place(sample, transform.axis)
        return sample

    def _sample_layout(self, sources: Sequence[Sample], side: int, rng: np.random.Generator) -> Layout:
        settings, imgsz = self.settings, self.imgsz
        scale = rng.uniform(1 - settings.scale, 1 + settings.scale)
        if settings.shrink and rng.random() < settings.shrink:
            scale = rng.uniform(min(settings.shrink_to, 1 - settings.scale), 1 - settings.scale)
        centre = side * rng.uniform(0.5 - settings.shift, 0.5 + settings.shift, 2)
        sizes = np.array([source.image.shape[1::-1] for source in sources])
        if len(sources) > 1:
            origins = rng.uniform(-imgsz / 2, imgsz / 2, 2) - sizes * MOSAIC_CORNERS
        else:
            origins = -_sample_focus_point(sources[0], settings.focus, rng)[None] if settings.focus else -sizes / 2
        # The mosaic, of side 2 * imgsz, is never rendered: its bounds only clip the sources.
        return Layout(sizes, centre + scale * origins, scale, centre + scale * np.array([[-imgsz], [imgsz]]))

    def _swap_flip_pairs(self, sample: Sample) -> Sample:
        return Sample(*sample[:3], sample.keypoints.take(self.flip_indices, 1))

    def _validate_matrix(self, sampled: ArrayLike, transform_name: str) -> np.ndarray:
        """Return a transform's matrix as 3x3, or raise UserError."""
        values, matrix = np.asarray(sampled, float), IDENTITY.copy()
        if values.shape not in ((2, 2), (2, 3)):
            raise UserError(f"{transform_name}.matrix returned the shape {values.shape}. Expected 2x2 or 2x3.")
        matrix[:2, : values.shape[1]] = values
        determinant = _compute_determinant(matrix)
        if not determinant or not math.isfinite(sum(values.flat)):
            raise UserError(
                f"{transform_name}.matrix returned {values.tolist()}. Expected a finite, invertible matrix."
            )
        if determinant < 0 and not self.flip_indices:
            raise UserError(f"{transform_name} {NO_FLIP_PAIRS}, or remove it from augment.transforms.")
        return matrix


def _build_transforms(settings: AugmentSettings, has_flip_pairs: bool) -> list[Transform]:
    """Build `settings.transforms`. Raise UserError for an option of a transform that is not listed."""
    if settings.flip_vertical and not has_flip_pairs:
        raise UserError(f"augment.flip_vertical={settings.flip_vertical:g} {NO_FLIP_PAIRS}, or use augment.rotate=180.")
    options = {name: f"augment.{name}" for name in ("rotate", "flip_vertical") if getattr(settings, name)}
    for name, option in (options | {name: f"augment.options.{name}" for name in settings.options}).items():
        if name not in settings.transforms:
            raise UserError(
                f"{option} has no effect: {name} is not in augment.transforms=[{','.join(settings.transforms)}]. "
                "Add it to that list."
            )
    built_in: dict[str, Callable[..., Transform]] = {
        "rotate": lambda: base.Rotate(settings.rotate),
        "hsv": lambda: HsvJitter((settings.hue, settings.saturation, settings.value)),
        "flip": lambda: Flip(0, settings.flip if has_flip_pairs else 0),  # Skeleton.describe logs that it is off
        "flip_vertical": lambda: Flip(1, settings.flip_vertical),
    }
    registry, transforms = built_in | base.TRANSFORMS, []
    for name in settings.transforms:
        option = f"augment.options.{name}" if name in registry else "augment.transforms"
        transforms.append(build_component(option, registry, {"name": name, **settings.options.get(name, {})}))
        if not isinstance(transforms[-1], Transform):
            raise UserError(f"The transform {name} must derive from GeometricTransform or PixelTransform.")
    return transforms


def _sample_focus_point(source: Sample, probability: float, rng: np.random.Generator) -> np.ndarray:
    """Return the centre of the instances with `probability`, and otherwise a uniformly random point of the image."""
    if len(source.boxes) and rng.random() < probability:
        return (source.boxes[:, :2].min(0) + source.boxes[:, 2:].max(0)) / 2
    return rng.uniform(0, source.image.shape[1::-1])


def _compute_determinant(matrix: np.ndarray) -> float:
    return matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0]


def _apply_in_place(transform: PixelTransform, sample: Sample, rng: np.random.Generator) -> Sample:
    """Return the validated result of `transform`, with its pixels in the array `sample.image`."""
    result = transform.apply(sample, rng)
    if not (
        isinstance(result, Sample)
        and (result.image.shape, result.image.dtype) == (sample.image.shape, np.uint8)
        and result.boxes.shape == (len(result.classes), 4)
        and result.keypoints.shape == (len(result.classes), *sample.keypoints.shape[1:])
    ):
        raise UserError(
            f"{type(transform).__name__}.apply must return a Sample with a uint8 image of shape {sample.image.shape}, "
            f"and with one box, one class and {sample.keypoints.shape[1]} keypoints per instance."
        )
    if result.image is not sample.image:
        sample.image[:] = result.image
        result = result._replace(image=sample.image)
    return result
