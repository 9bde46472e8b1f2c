"""Format-independent validation of a split's images, its instances and its flip pairs."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from posenet.data.annotations import NO_IMAGE, AnnotationTable, ParsedLabels, ValidationIssue
from posenet.data.cache import compute_cached_arrays
from posenet.data.files import MAX_INSTANCES_PER_IMAGE, PathResolver, find_duplicate, get_basename
from posenet.media.images import (
    MAX_IMAGE_PIXELS,
    ImageTooLargeError,
    UnsupportedImageError,
    open_image,
    read_exif_orientation,
    read_image,
)
from posenet.structures.geometry import box_xywh_to_xyxy
from posenet.structures.keypoint_matching import are_placeholders

VALID, MISSING, CORRUPT, TOO_LARGE, UNSUPPORTED = range(5)
IMAGE_ERRORS = {
    MISSING: ("the image is missing", "Restore it, or correct the path of its directory"),
    CORRUPT: ("the image is corrupt or truncated", "Replace it with a valid JPEG or PNG"),
    TOO_LARGE: (f"the image exceeds the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels", "Scale it down, or tile it"),
    UNSUPPORTED: ("the image is in a format that posenet does not read", "Convert it to JPEG or PNG"),
}
END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
MAX_EXIF_BYTES = 2**16
BORDER_TOLERANCE = 1e-4  # as a fraction of the image size

# The test of flip pairs
MIN_INSTANCES, MAX_INSTANCES, MAX_LANDMARKS = 12, 200, 32
MIN_DISTANCE_RATIO, MIN_INSTANCE_FRACTION, MAX_ASYMMETRY = 1.5, 0.8, 1 / 3


def validate_images(
    table: AnnotationTable, image_indices: np.ndarray, decode: bool, skip_bad: bool = False
) -> tuple[AnnotationTable, list[ValidationIssue]]:
    """Return `table` with the on-disk names and sizes of the images at `image_indices`, and their issues.

    Corruption inside an image is detected only by decoding: on every call with `decode`, and once with `skip_bad`.
    """
    names, indices, issues = table.file_names.tolist(), image_indices.tolist(), list[ValidationIssue]()
    directory, resolver = table.image_directory.absolute(), PathResolver()
    paths, prefix = [resolver.find_path(directory, names[index]) or "" for index in indices], f"{directory}{os.sep}"
    basename_matches = {} if all(paths) else _match_basenames(directory, names, resolver)
    for position, index in enumerate(indices):
        if not paths[position] and index in basename_matches:
            hint = f"The file of that name in {directory} is used"
            issues.append(ValidationIssue(names[index], "no such path exists", hint))
        paths[position] = paths[position] or basename_matches.get(index) or str(directory / names[index])
        names[index] = paths[position].removeprefix(prefix)
    problem, hint = f"{table.source} lists it more than once", "Each record counts as an image with its own labels"
    issues += [ValidationIssue(path, problem, hint) for path, count in Counter(paths).items() if count > 1]

    def probe_images() -> dict[str, np.ndarray]:
        progress = tqdm(paths, desc="checking images", unit="image", leave=False, disable=None, delay=1)
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images and malformed EXIF data
            return {"probes": np.array([probe_image(path, decode or skip_bad) for path in progress], np.int64)}

    cache_name = "decoded images" if skip_bad else "image headers"
    arrays = probe_images() if decode else compute_cached_arrays(cache_name, paths, probe_images)
    probes = arrays["probes"].reshape(-1, 3)
    statuses, actual, declared = probes[:, 0], probes[:, 1:], table.image_sizes[image_indices]
    issues += [ValidationIssue(paths[i], *IMAGE_ERRORS[statuses[i]], indices[i]) for i in np.flatnonzero(statuses)]
    for i in np.flatnonzero((statuses == VALID) & declared.all(1) & (declared != actual).any(1)):
        (width, height), declared_size = actual[i], "x".join(map(str, declared[i]))
        problem = f"it is {width}x{height} after EXIF rotation, but {table.source} declares {declared_size}"
        issues.append(ValidationIssue(paths[i], problem, "Use the labelled image, or export again", indices[i]))
    sizes = table.image_sizes.copy()
    sizes[image_indices] = np.where(declared.all(1, keepdims=True), declared, actual)
    return replace(table, file_names=np.array(names, np.str_), image_sizes=sizes), issues


def _match_basenames(directory: Path, names: Sequence[str], resolver: PathResolver) -> dict[int, str]:
    """Match `names` by basename if those are unique: labelling tools write an image's path on their server."""
    basenames = list(map(get_basename, names))
    if len(set(basenames)) < len(basenames):
        return {}
    return {i: path for i, name in enumerate(basenames) if name and (path := resolver.find_path(directory, name))}


def probe_image(path: str, decode: bool) -> tuple[int, int, int]:
    """Return the status, and the width and height after EXIF rotation. Without `decode`, prefer the header."""
    try:
        with Path(path).open("rb") as file, open_image(file, path) as header:
            if not decode and _is_header_sufficient(file, header.format):
                width, height = header.size
                return (VALID, height, width) if read_exif_orientation(header).transposes else (VALID, width, height)
        height, width = read_image(Path(path)).shape[:2]
        return VALID, width, height
    except FileNotFoundError:
        return MISSING, 1, 1
    except ImageTooLargeError:
        return TOO_LARGE, 1, 1
    except UnsupportedImageError:
        return UNSUPPORTED, 1, 1
    except ValueError, OSError:
        return CORRUPT, 1, 1


def _is_header_sufficient(file: BinaryIO, image_format: str | None) -> bool:
    """Return whether `file` has its format's end marker, and no EXIF chunk after the pixels, as a PNG may."""
    length = MAX_EXIF_BYTES if image_format == "PNG" else 2
    file.seek(max(file.seek(0, os.SEEK_END) - length, 0))
    tail = file.read()
    return image_format in END_MARKERS and tail.endswith(END_MARKERS[image_format]) and b"eXIf" not in tail


def convert_to_pixels(table: AnnotationTable) -> AnnotationTable:
    """Return `table` with its coordinates converted from fractions of each image's size."""
    sizes = table.image_sizes[table.image_indices].astype(np.float64)
    with np.errstate(all="ignore"):
        boxes, areas = table.boxes_xywh * np.tile(sizes, 2), table.areas * sizes.prod(1)
        keypoints = table.keypoints * np.column_stack([sizes, np.ones(len(sizes))])[:, None]
    return replace(table, boxes_xywh=boxes, areas=areas, keypoints=keypoints)


def validate_instances(labels: ParsedLabels, image_indices: np.ndarray) -> list[ValidationIssue]:
    """Return the issues of the instances in `image_indices`, at most one error each. `labels.table` is in pixels."""
    table, issues = labels.table, []
    is_pending = np.isin(table.image_indices, image_indices)

    def add_issues(mask: np.ndarray, problem: str, hint: str, is_error: bool = True) -> None:
        for row in np.flatnonzero(mask & is_pending).tolist():
            image_index = int(table.image_indices[row]) if is_error else NO_IMAGE
            issues.append(ValidationIssue(labels.get_location(row), problem, hint, image_index))
        is_pending[mask] &= not is_error

    visibility, sides = table.keypoints[..., 2], table.boxes_xywh[:, 2:]
    sizes = table.image_sizes[table.image_indices].clip(min=1)
    with np.errstate(all="ignore"):  # an overshoot is the distance beyond the border, in image sizes
        corners = box_xywh_to_xyxy(table.boxes_xywh).reshape(-1, 2, 2) / sizes[:, None]
        box_overshoot = np.abs(corners - 0.5).max((1, 2)) - 0.5
        offsets = (np.abs(table.keypoints[..., axis] / sizes[:, axis, None] - 0.5) for axis in (0, 1))
        overshoot = np.maximum(*(offset.max(1, where=visibility > 0, initial=0) for offset in offsets)) - 0.5
    unit = "fractions of the image's size, not pixels" if labels.is_normalized else "pixels of this image"
    has_valid_visibility = ((visibility >= 0) & (visibility <= 2)).all(1)
    add_issues(~np.isfinite(box_overshoot + overshoot), "it has a number that is not finite", "Correct or remove it")
    add_issues((sides < 0).any(1), "its box has a negative side", "Give the box's width and height")
    add_issues(box_overshoot > 1, "its box is far outside the image", f"Give the box in {unit}")
    add_issues(~has_valid_visibility, "a visibility is not from 0 to 2", "Give x, y, then 0, 1 or 2")
    add_issues(overshoot > 1, "a keypoint is far outside the image", f"Give keypoints in {unit}")
    if not labels.is_normalized and (sides[is_pending] <= 1).all():
        add_issues(table.has_keypoints, "no box in the file is larger than a pixel", "Give pixels, not fractions")
    if not labels.is_normalized and (table.keypoints[..., :2] <= 1).all():
        add_issues(table.has_keypoints, "every keypoint in the file is in the first pixel", "Give keypoints in pixels")
    is_first = np.diff(table.image_indices, prepend=-1) > 0
    exceeds_limit = is_first & (np.bincount(table.image_indices)[table.image_indices] > MAX_INSTANCES_PER_IMAGE)
    add_issues(exceeds_limit, f"its image exceeds the limit of {MAX_INSTANCES_PER_IMAGE:,} instances", "Tile the image")

    add_issues(overshoot > BORDER_TOLERANCE, "a keypoint is just outside the image", "It is scored unchanged", False)
    add_issues((sides == 0).any(1), "its box has no area", "Training skips it; give it a box", False)
    add_issues(_find_duplicates(table), "it duplicates an earlier instance", "One of the two scores as a miss", False)
    names = table.declared_keypoint_names
    if (name := find_duplicate(names)) is not None and not are_placeholders(names):
        hint = f"The keypoints are named {', '.join(table.skeleton.names)}; data.skeleton=[...] renames them"
        issues.append(ValidationIssue(str(table.source), f"several keypoints are called {name}", hint))
    return issues


def _find_duplicates(table: AnnotationTable) -> np.ndarray:
    """Return a (P,) mask of the instances that equal an earlier one in the same image."""
    keys = np.column_stack([table.image_indices, table.classes, table.boxes_xywh])
    order = np.lexsort(keys[:, 2::-1].T)
    positions = np.flatnonzero((keys[order[1:]] == keys[order[:-1]]).all(1))
    earlier, later = order[positions], order[positions + 1]
    return np.isin(np.arange(len(keys)), later[(table.keypoints[earlier] == table.keypoints[later]).all((1, 2))])


def describe_flip_asymmetry(names: Sequence[str], flip: Sequence[int], keypoints: np.ndarray) -> str:
    """Return a message that names a pair in `flip` that the (P, K, 3) `keypoints` contradict, or an empty string."""
    asymmetry = compute_flip_asymmetry(keypoints, flip) * (np.array(flip) != np.arange(len(flip)))
    index = int(asymmetry.argmax())
    message = f"pairs {names[index]} with {names[flip[index]]}, which are not symmetric in the labels"
    return message if asymmetry[index] > MAX_ASYMMETRY else ""


def compute_flip_asymmetry(keypoints: np.ndarray, flip: Sequence[int]) -> np.ndarray:
    """Return, for each of the K keypoints, the fraction of its distances to the others that change under `flip`.

    A left elbow is as far from the left wrist as the right elbow is from the right wrist. Single poses vary, so a
    distance counts only if it is `MIN_DISTANCE_RATIO` times longer, or shorter, in `MIN_INSTANCE_FRACTION` of them.
    """
    sample = keypoints[:: -(-len(keypoints) // MAX_INSTANCES) or 1]
    is_usable = (sample[..., 2] > 0) & (np.abs(sample) < 1e9).all(2)  # `validate_instances` reports the others
    points = np.where(is_usable[..., None], sample[..., :2], np.nan) @ np.array([1, 1j])
    indices, flip_indices = np.arange(len(flip)), np.array(flip)
    landmarks = indices[:: -(-len(indices) // MAX_LANDMARKS)]
    original, flipped = (np.abs(p[:, :, None] - p[:, None, landmarks]) for p in (points, points[:, flip_indices]))
    counts = np.isfinite(original + flipped).sum(0)
    is_longer, is_shorter = original > MIN_DISTANCE_RATIO * flipped, flipped > MIN_DISTANCE_RATIO * original
    changed = np.maximum(is_longer.sum(0), is_shorter.sum(0))
    is_tested = (counts >= MIN_INSTANCES) & (landmarks != indices[:, None]) & (landmarks != flip_indices[:, None])
    return (is_tested & (changed >= MIN_INSTANCE_FRACTION * counts)).sum(1) / is_tested.sum(1).clip(min=1)
