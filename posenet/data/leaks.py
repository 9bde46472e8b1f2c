"""Data leakage: evaluation images that a model was trained on, recognised by content rather than by path.

An image's record is a row of 48 bytes: a digest of the file, a summary of its labels, and a sketch (a random
projection of its thumbnail), which also matches re-encoded and resized copies. Checkpoints store these rows, so their
definition must never change.
"""

import contextlib
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from posenet.data.annotations import AnnotationTable, ValidationIssue
from posenet.data.cache import compute_cached_arrays
from posenet.data.settings import DataSettings
from posenet.data.splits import compute_training_digests
from posenet.errors import UserError
from posenet.structures.model_info import ImageRecord
from posenet.system.files import write_text
from posenet.system.resources import count_usable_cores

TRAINED_IMAGES_FILE = "trained_images.txt"
THUMBNAIL_SIDE, SKETCH_LENGTH = 32, 32
SKETCH_STEP = 0.25  # grey levels
MIN_DECODED_SIDE = 320  # a smaller decoded image would move the borders of the thumbnail's pixels too far
# The RMS difference of two thumbnails, in grey levels. Measured: under 0.6 for JPEG down to quality 50, and over 1.4
# for consecutive frames of walking people.
MAX_COPY_DISTANCE = 0.8
SAME_SCENE_DISTANCE = 2 * MAX_COPY_DISTANCE
MAX_SKETCHED_IMAGES = 5000  # of one training split: a larger one is not decoded, and takes 16 bytes per image

SHORT_ROW = np.dtype([("digest", ">u8"), ("labels", "<u2", 4)])
FULL_ROW = np.dtype([*SHORT_ROW.descr, ("sketch", "i1", SKETCH_LENGTH)])
_sketch_cache: dict[bytes, np.ndarray] = {}  # by digest, so that a process decodes each image once


def remove_leaked_images(
    train: AnnotationTable, image_indices: np.ndarray, val: AnnotationTable
) -> tuple[np.ndarray, AnnotationTable, list[ValidationIssue]]:
    """Return the `image_indices` of `train` that are not in `val`, the validation table, and an issue for each leak.

    If no image with keypoints would remain, the overlap is deliberate: all are kept, and `val` records the count.
    """
    is_trained_on, leaked_digests = match_images(record_images(train, image_indices), val)
    is_leaked = np.isin(train.image_digests[image_indices], leaked_digests)
    keep_indices, action = image_indices[~is_leaked], "It is excluded from training"
    if not np.isin(keep_indices, train.keypoint_image_indices).any():
        keep_indices, val = image_indices, replace(val, leaked_image_count=int(is_trained_on.sum()))
        action = "The validation metrics include training images"
    paths = map(train.get_image_path, image_indices[is_leaked].tolist())
    return keep_indices, val, [ValidationIssue(str(path), "it is in both splits", action) for path in paths]


def resample_held_out(train: AnnotationTable, val: AnnotationTable, record: ImageRecord, seed: int) -> list[str] | None:
    """Return the digests of a validation split without the images in `record`, or None to keep the held-out `val`.

    Replacements come from `train`, and take at most half of its images that are not in `record`, rounded up.
    """
    if record == ImageRecord() or not (is_trained_on := match_images(record, val)[0]).any():
        return None
    new_indices = np.intersect1d(train.keypoint_image_indices, np.flatnonzero(~match_images(record, train)[0]))
    candidates = sorted(
        train.image_digests[new_indices].tolist(), key=lambda digest: hashlib.sha256(b"%d" % seed + digest).digest()
    )
    needs_replacement = is_trained_on[val.keypoint_image_indices]
    count = min(needs_replacement.sum(), (len(candidates) + 1) // 2, len(train.keypoint_image_indices) - 1)
    if not count and needs_replacement.all():
        return None
    return sorted(digest.decode() for digest in [*val.image_digests[~is_trained_on].tolist(), *candidates[:count]])


def write_trained_digests(run_directory: Path, record: ImageRecord) -> None:
    write_text(run_directory / TRAINED_IMAGES_FILE, "".join(f"{digest}\n" for digest in list_digests(record)))


def read_trained_digests(run_directory: Path) -> ImageRecord | None:
    """Return the record in TRAINED_IMAGES_FILE, if any. Checkpoints of releases before 0.6 contain no record."""
    path = run_directory / TRAINED_IMAGES_FILE
    digests = re.findall(rb"\b[0-9a-f]{16}\b", path.read_bytes()) if path.is_file() else []
    return record_digests(np.array(digests, "S16")) if digests else None


def mark_trained_on(
    val: AnnotationTable, data: DataSettings, model_directory: Path, record: ImageRecord | None = None
) -> AnnotationTable:
    """Set `leaked_image_count` from the model's `record`, else its run directory, else the training split."""
    record = record or read_trained_digests(model_directory)
    if record is None:
        with contextlib.suppress(UserError):  # evaluation does not require a training split
            record = record_digests(compute_training_digests(data))
    return mark_recorded_images(val, record or ImageRecord())


def mark_recorded_images(val: AnnotationTable, record: ImageRecord) -> AnnotationTable:
    count = 0 if record == ImageRecord() else int(match_images(record, val)[0].sum())
    return replace(val, leaked_image_count=count) if count else val


def record_images(table: AnnotationTable, image_indices: np.ndarray) -> ImageRecord:
    if len(image_indices) > MAX_SKETCHED_IMAGES:
        return ImageRecord(without_sketches=_build_rows(table, image_indices, SHORT_ROW).tobytes())
    return ImageRecord(with_sketches=_build_rows(table, image_indices, FULL_ROW).tobytes())


def record_digests(digests: np.ndarray) -> ImageRecord:
    """Return a record that matches only byte-identical files."""
    rows = np.zeros(len(digests), SHORT_ROW)
    rows["digest"] = _pack_digests(digests)
    return ImageRecord(without_sketches=rows.tobytes())


def list_digests(record: ImageRecord) -> list[str]:
    return sorted(f"{digest:016x}" for rows in _unpack_rows(record) for digest in rows["digest"].tolist())


def merge_records(*records: ImageRecord) -> ImageRecord:
    """Return one row for each digest: the last that has a sketch, or else the last."""
    full_rows = np.frombuffer(b"".join(record.with_sketches for record in records), FULL_ROW)[::-1]
    short_rows = np.frombuffer(b"".join(record.without_sketches for record in records), SHORT_ROW)[::-1]
    short_rows = short_rows[~np.isin(short_rows["digest"], full_rows["digest"])]
    return ImageRecord(
        *(rows[np.unique(rows["digest"], return_index=True)[1]].tobytes() for rows in (full_rows, short_rows))
    )


def match_images(record: ImageRecord, table: AnnotationTable) -> tuple[np.ndarray, np.ndarray]:
    """Return an (I,) mask of the table's images that are in `record`, and the digests of the rows that they match."""
    full_rows, short_rows = _unpack_rows(merge_records(record))
    queries = _build_rows(table, np.arange(len(table.image_ids)), FULL_ROW if len(full_rows) else SHORT_ROW)
    is_identical = np.isin(queries["digest"], np.concatenate([full_rows["digest"], short_rows["digest"]]))
    pairs = [(index, queries["digest"][index]) for index in np.flatnonzero(is_identical).tolist()]
    if len(full_rows):
        pairs += _match_sketches(full_rows, queries)
    pairs += _match_labels(short_rows, queries)
    is_matched = np.isin(np.arange(len(queries)), [index for index, _ in pairs])
    return is_matched, np.array([f"{int(digest):016x}" for _, digest in pairs], "S16")


def _match_sketches(rows: np.ndarray, queries: np.ndarray) -> list[tuple[int, int]]:
    """Return (query index, row digest) pairs of copies. Frames of one static scene must also have equal labels."""
    leading_values = np.ascontiguousarray(rows["sketch"][:, :4].T)
    neighbour_counts, candidates = np.zeros(len(rows), int), []
    for index, query in enumerate(queries):
        # Prefilter at 4 standard deviations. Differences wrap around, as the values do.
        offsets = (leading_values - query["sketch"][:4, None]).astype(np.int16)
        near = np.flatnonzero((np.abs(offsets) < 4 * SAME_SCENE_DISTANCE / SKETCH_STEP).all(0))
        distances = SKETCH_STEP * np.sqrt(np.square(rows["sketch"][near] - query["sketch"], dtype=float).mean(1))
        neighbours, copies = near[distances < SAME_SCENE_DISTANCE], near[distances < MAX_COPY_DISTANCE]
        neighbour_counts[neighbours] += 1
        if len(copies):
            candidates.append((index, copies, len(neighbours)))
    pairs = []
    for index, copies, neighbour_count in candidates:
        if neighbour_count > 1 or neighbour_counts[copies[0]] > 1:
            copies = copies[_have_equal_labels(rows["labels"][copies], queries["labels"][index])]
        pairs += [(index, digest) for digest in rows["digest"][copies]]
    return pairs


def _match_labels(rows: np.ndarray, queries: np.ndarray) -> list[tuple[int, int]]:
    """Return (query index, row digest) pairs for the queries whose labels equal those of exactly one row."""
    rows = rows[np.argsort(rows["labels"][:, 0])]
    keys, query_keys = rows["labels"][:, 0].astype(int), queries["labels"][:, 0].astype(int)
    starts, ends = np.searchsorted(keys, query_keys - 1), np.searchsorted(keys, query_keys + 2)
    pairs = []
    for index in np.flatnonzero((ends > starts) & queries["labels"].any(1)):
        near = rows[starts[index] : ends[index]]
        if len(digests := near["digest"][_have_equal_labels(near["labels"], queries["labels"][index])]) == 1:
            pairs.append((int(index), digests[0]))
    return pairs


def _have_equal_labels(summaries: np.ndarray, summary: np.ndarray) -> np.ndarray:
    """Compare label summaries up to a label file's rounding. An image without keypoints matches none."""
    return (np.abs(summaries.astype(int) - summary) <= 1).all(1) & summary.any()


def _unpack_rows(record: ImageRecord) -> tuple[np.ndarray, np.ndarray]:
    if len(record.with_sketches) % FULL_ROW.itemsize or len(record.without_sketches) % SHORT_ROW.itemsize:
        raise UserError(f"The model's trained_images, {record!r}, is truncated. Copy the model file again.")
    return np.frombuffer(record.with_sketches, FULL_ROW), np.frombuffer(record.without_sketches, SHORT_ROW)


def _build_rows(table: AnnotationTable, image_indices: np.ndarray, row_type: np.dtype) -> np.ndarray:
    rows = np.zeros(len(image_indices), row_type)
    rows["digest"] = _pack_digests(table.image_digests[image_indices])
    rows["labels"] = _summarize_labels(table)[image_indices]
    if row_type == FULL_ROW:
        rows["sketch"] = _sketch_images(table, image_indices)
    return rows


def _pack_digests(digests: np.ndarray) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(digests.tobytes().decode()), ">u8")


def _summarize_labels(table: AnnotationTable) -> np.ndarray:
    """Return the (I, 4) mean and RMS of each image's labelled x and y, in units of 1/65,535 of its size."""
    is_labelled, image_count, indices = table.keypoints[..., 2] > 0, len(table.image_ids), table.image_indices
    counts = np.bincount(indices, is_labelled.sum(1), image_count).clip(1)
    columns = []
    for axis in (0, 1):
        values = np.where(is_labelled, table.keypoints[..., axis], 0) / table.image_sizes[indices, axis, None]
        mean, mean_square = (np.bincount(indices, v.sum(1), image_count) / counts for v in (values, values**2))
        columns += [mean, np.sqrt(mean_square)]
    return np.rint(np.stack(columns, 1).clip(0, 1) * 65_535)


def _sketch_images(table: AnnotationTable, image_indices: np.ndarray) -> np.ndarray:
    """Return (N, SKETCH_LENGTH) projections of grey thumbnails. They preserve small distances, irreversibly."""

    def sketch_image(index: int) -> np.ndarray:
        if (digest := digests[index]) in _sketch_cache:
            return _sketch_cache[digest]
        try:
            grey = cv2.cvtColor(table.load_image(index, MIN_DECODED_SIDE), cv2.COLOR_RGB2GRAY)
        except UserError:  # the image's consumer reports the error; this sketch matches no other
            return np.frombuffer(hashlib.shake_256(digest).digest(SKETCH_LENGTH), np.int8)
        thumbnail = cv2.resize(grey.astype(np.float32), (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
        _sketch_cache[digest] = np.rint(_get_projection() @ thumbnail.ravel() / SKETCH_STEP).astype(int).astype(np.int8)
        return _sketch_cache[digest]

    def sketch_all_images() -> dict[str, np.ndarray]:
        with ThreadPoolExecutor(count_usable_cores()) as pool:
            sketches = list(pool.map(sketch_image, image_indices.tolist()))
        return {"sketches": np.array(sketches, np.int8).reshape(-1, SKETCH_LENGTH)}

    digests = table.image_digests.tolist()
    paths = [str(table.get_image_path(index).absolute()) for index in image_indices.tolist()]
    return compute_cached_arrays(f"sketches of {len(paths)}", paths, sketch_all_images)["sketches"]


@cache
def _get_projection() -> np.ndarray:
    """Return unit rows of random signs, from a hash, since NumPy's generators may change between releases."""
    bits = np.frombuffer(hashlib.shake_256(b"posenet").digest(SKETCH_LENGTH * THUMBNAIL_SIDE**2), np.uint8) & 1
    return (2.0 * bits - 1).reshape(SKETCH_LENGTH, -1) / THUMBNAIL_SIDE
