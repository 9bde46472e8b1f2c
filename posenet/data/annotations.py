"""The annotation table that every label format is read into, and the issues that validation reports on it."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from posenet.config.schema import Settings
from posenet.data.cache import compute_cached_arrays
from posenet.errors import UserError
from posenet.media.images import REDUCTION_FACTORS, read_image
from posenet.structures.skeleton import Skeleton

IMAGE_COLUMNS = ("image_ids", "file_names", "image_sizes", "crowd_indices")
INSTANCE_COLUMNS = ("classes", "boxes_xywh", "areas", "is_crowd", "keypoints")
NO_IMAGE = -1
# Runs store image digests, so these values must never change.
COMPRESSED_SIGNATURES = (b"\xff\xd8", b"\x89P")  # JPEG and PNG: a changed pixel alters the size or all later bytes
MAX_UNSAMPLED_BYTES, SAMPLE_COUNT, SAMPLE_BYTES = 16_384, 4, 1024


@dataclass(frozen=True)
class AnnotationTable:
    """I images sorted by id and P instances grouped by image, including crowds and instances without keypoints.

    The columns are flat arrays, which are fast to send to worker processes and do not grow in them.
    """

    source: Path
    image_directory: Path
    skeleton: Skeleton
    class_names: tuple[str, ...]
    category_ids: np.ndarray  # (C,) the file's id for each class
    image_ids: np.ndarray  # (I,)
    file_names: np.ndarray  # (I,)
    image_sizes: np.ndarray  # (I, 2) width and height after EXIF rotation
    crowd_indices: np.ndarray  # (I,) CrowdPose's measure of overlap, or NaN
    image_indices: np.ndarray  # (P,) sorted
    classes: np.ndarray  # (P,) indices into `class_names`
    boxes_xywh: np.ndarray  # (P, 4) in pixels, not clipped
    areas: np.ndarray  # (P,) in square pixels
    is_crowd: np.ndarray  # (P,)
    keypoints: np.ndarray  # (P, K, 3) x and y in pixels, and visibility: 0 unlabelled, 1 occluded, 2 visible
    files_read: tuple[str, ...] = ()  # each a path, or a directory with a file count
    declared_keypoint_names: tuple[str, ...] = ()  # as in the file, before `data.skeleton` applies
    kpt_shape: tuple[int, int] | None = None  # only for YOLO labels
    sigmas_from: str = ""  # the option or key that set the skeleton's sigmas, if any
    is_model_labelled: bool = False
    leaked_image_count: int = 0  # images that the evaluated model was trained on
    skipped_image_count: int = 0
    skipped_instance_count: int = 0
    is_unmodified_coco: bool = False  # whether `source` is a COCO file with exactly these annotations

    @cached_property
    def has_keypoints(self) -> np.ndarray:
        """Return a (P,) mask of the non-crowd instances with at least one labelled keypoint."""
        return (self.keypoints[..., 2] > 0).any(1) & ~self.is_crowd

    @cached_property
    def keypoint_image_indices(self) -> np.ndarray:
        return np.unique(self.image_indices[self.has_keypoints])

    @cached_property
    def is_box_only_class(self) -> np.ndarray:
        """Return a (P,) mask of the instances whose class never has keypoints, such as a ball among players."""
        return ~np.isin(self.classes, self.classes[self.has_keypoints]) & ~self.is_crowd

    @cached_property
    def is_scored(self) -> np.ndarray:
        """Return a (P,) mask of the instances that keypoint AP counts. CrowdPose ignores fully occluded ones."""
        if self.skeleton.preset == "crowdpose":
            return self.has_keypoints & (self.keypoints[..., 2] == 2).any(1)
        return self.has_keypoints

    @cached_property
    def image_digests(self) -> np.ndarray:
        prefix, names = f"{self.image_directory.absolute()}{os.sep}", self.file_names.tolist()
        return digest_images([name if os.path.isabs(name) else prefix + name for name in names])  # noqa: PTH117

    @cached_property
    def fingerprint(self) -> str:
        """Hash the names, images and labels, but no path, id or option. Runs store it, so it must never change."""
        digest = hashlib.sha256(json.dumps([self.declared_keypoint_names, self.class_names]).encode())
        digest.update(self.image_digests.tobytes())
        for column in (self.image_indices, self.classes, self.is_crowd, self.boxes_xywh, self.areas, self.keypoints):
            digest.update(np.ascontiguousarray(column, "<f8").data)
        return digest.hexdigest()[:16]

    def select(self, image_mask: np.ndarray) -> AnnotationTable:
        """Return the table of the images in the (I,) `image_mask`."""
        instance_mask = image_mask[self.image_indices]
        columns = {name: getattr(self, name)[image_mask] for name in IMAGE_COLUMNS}
        columns |= {name: getattr(self, name)[instance_mask] for name in INSTANCE_COLUMNS}
        columns["image_indices"] = (np.cumsum(image_mask) - 1)[self.image_indices[instance_mask]]
        return replace(self, is_unmodified_coco=False, **columns)

    def select_classes(self, indices: list[int]) -> AnnotationTable:
        """Return the table with only the classes of the sorted `indices` and their instances."""
        instance_mask, names = np.isin(self.classes, indices), tuple(self.class_names[index] for index in indices)
        columns = {name: getattr(self, name)[instance_mask] for name in ("image_indices", *INSTANCE_COLUMNS)}
        columns |= {"classes": np.searchsorted(indices, columns["classes"]), "category_ids": self.category_ids[indices]}
        return replace(self, class_names=names, is_unmodified_coco=False, **columns)

    def get_instance_indices(self, image_index: int) -> np.ndarray:
        return np.arange(*np.searchsorted(self.image_indices, [image_index, image_index + 1]))

    def get_keypoint_instance_indices(self, image_index: int) -> np.ndarray:
        rows = self.get_instance_indices(image_index)
        return rows[self.has_keypoints[rows]]

    def get_image_path(self, image_index: int) -> Path:
        return self.image_directory / str(self.file_names[image_index])

    def load_image(self, image_index: int, long_side: int | None = None) -> np.ndarray:
        """Return (H, W, 3) RGB pixels. Given `long_side`, reduce them by 2, 4 or 8, but not below that size."""
        width, height = self.image_sizes[image_index].tolist()
        max_factor = max(width, height) // long_side if long_side else 1
        factor = max((f for f in REDUCTION_FACTORS if f <= max_factor and width % f == height % f == 0), default=1)
        pixels = read_image(self.get_image_path(image_index), factor)
        if (size := (pixels.shape[1] * factor, pixels.shape[0] * factor)) != (width, height):
            raise UserError(
                f"{self.get_image_path(image_index)} is {size[0]}x{size[1]} after EXIF rotation, but {self.source} "
                f"declares {width}x{height}. Use the image that was labelled, or export the labels again."
            )
        return pixels

    def describe(self) -> str:
        crowd_count, keypoint_count = self.is_crowd.sum(), self.has_keypoints.sum()
        background_count = len(self.image_ids) - len(np.unique(self.image_indices))
        skipped = f"; {self.skipped_image_count:,} invalid images with {self.skipped_instance_count:,} instances"
        return (
            f"{len(self.image_ids):,} images ({len(self.keypoint_image_indices):,} with keypoints, "
            f"{background_count:,} backgrounds), {keypoint_count:,} instances with keypoints, "
            f"{len(self.classes) - keypoint_count - crowd_count:,} without, {crowd_count:,} crowds"
        ) + (f"{skipped} skipped" if self.skipped_image_count else "")


class LabelSettings(Settings, frozen=True):
    box_only_people: bool
    ignore_crowds: bool


KEYPOINT_INSTANCES_ONLY = LabelSettings(box_only_people=False, ignore_crowds=False)


def select_training_images(table: AnnotationTable, settings: LabelSettings, with_backgrounds: bool) -> np.ndarray:
    """Return the indices of the images that have a training target, or of all images `with_backgrounds`."""
    if with_backgrounds:
        return np.arange(len(table.image_ids))
    is_target = ~table.is_crowd if settings.box_only_people else table.has_keypoints | table.is_box_only_class
    return np.unique(table.image_indices[is_target])


def digest_images(paths: Sequence[str]) -> np.ndarray:
    """Return (I,) content digests, each 16 hexadecimal digits as bytes."""

    def compute_digests() -> dict[str, np.ndarray]:
        return {"digests": np.array([hashlib.sha256(_sample_bytes(path)).hexdigest() for path in paths], "S16")}

    return compute_cached_arrays(f"digests of {len(paths)}", paths, compute_digests)["digests"]


def _sample_bytes(path: str) -> bytes:
    """Return a large JPEG's or PNG's size and evenly spaced samples, all of any other file, or a missing one's name."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path costs more than the call
            size, header = os.fstat(file.fileno()).st_size, file.read(SAMPLE_BYTES)
            if size <= MAX_UNSAMPLED_BYTES or not header.startswith(COMPRESSED_SIGNATURES):
                return header + file.read()
            samples = [b"%d" % size, header]
            for index in range(1, SAMPLE_COUNT):
                file.seek(index * (size - SAMPLE_BYTES) // (SAMPLE_COUNT - 1))
                samples.append(file.read(SAMPLE_BYTES))
            return b"".join(samples)
    except OSError, ValueError:
        return ascii(path.rpartition(os.sep)[2]).encode()


class ValidationIssue(NamedTuple):
    """A note, or with an `image_index` an error, which stops a run unless `data.skip_bad` skips that image."""

    location: str  # the file, with a line or an id
    problem: str
    hint: str  # how to fix the problem, or how it was handled
    image_index: int = NO_IMAGE

    @property
    def is_error(self) -> bool:
        return self.image_index != NO_IMAGE

    def __str__(self) -> str:
        return f"{self.location}: {self.problem}. {self.hint}."


def summarize_issues(issues: Sequence[ValidationIssue]) -> list[str]:
    """Return one line for each distinct hint: its first issue and the count of the others."""
    groups = defaultdict(list)
    for issue in issues:
        groups[issue.hint].append(issue)
    return [f"{first}{f' ({len(others):,} more like it)' if others else ''}" for first, *others in groups.values()]


@dataclass(frozen=True)
class ParsedLabels:
    """A reader's result, before the images are validated."""

    table: AnnotationTable
    issues: list[ValidationIssue]
    get_location: Callable[[int], str]  # maps an instance's row to its file and line or id
    is_normalized: bool = False  # coordinates are fractions of the image size, which is not known yet
    is_cvat_yolo: bool = False  # its boxes can be padded only once they are in pixels
