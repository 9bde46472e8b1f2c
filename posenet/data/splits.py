"""Loading of a split from the `data` options: choice of the reader, validation, and held-out validation images."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from posenet.data.annotations import (
    KEYPOINT_INSTANCES_ONLY,
    AnnotationTable,
    LabelSettings,
    ParsedLabels,
    ValidationIssue,
    digest_images,
    select_training_images,
    summarize_issues,
)
from posenet.data.files import PathResolver
from posenet.data.readers import coco, deeplabcut, labelme, yolo
from posenet.data.readers.common import pad_cvat_boxes
from posenet.data.settings import DataSettings, SplitFiles, SplitName
from posenet.data.synthetic import ensure_synthetic_set
from posenet.data.validation import convert_to_pixels, validate_images, validate_instances
from posenet.errors import UserError

MAX_LISTED_ERRORS = 3
MAX_LISTED_FILES = 20


@dataclass(frozen=True)
class Split:
    name: SplitName
    table: AnnotationTable  # without the images that have an error
    issues: list[ValidationIssue]
    held_out: list[str] | None = None  # digests of the validation images, if the data has no validation split

    def describe(self, max_files: int | None = MAX_LISTED_FILES) -> str:
        files = self.table.files_read
        lines = [f"{self.name}:".ljust(9) + self.table.describe(), *(f"labels: {file}" for file in files[:max_files])]
        if max_files and len(files) > max_files:
            lines.append(f"labels: {len(files) - max_files:,} more, which `posenet check` lists")
        return "\n  ".join([*lines, f"images: {self.table.image_directory}", *summarize_issues(self.issues)])

    def raise_if_invalid(self, skip_bad: bool) -> None:
        errors = [issue for issue in self.issues if issue.is_error]
        is_empty = not len(self.table.keypoint_image_indices)
        if errors and (is_empty or not skip_bad):
            summary = "".join(f"  {line}\n" for line in summarize_issues(errors)[:MAX_LISTED_ERRORS])
            raise UserError(
                f"{self.table.skipped_image_count:,} of the {self.name} images have errors:\n{summary}"
                f"`posenet check` lists every issue{'' if is_empty else ', and data.skip_bad=true skips those images'}."
            )
        if is_empty:
            raise UserError(
                f"No instance in the {self.name} split of {self.table.source} has labelled keypoints. Give keypoint "
                f"labels{', in a directory named labels beside the one named images' if self.table.kpt_shape else ''}."
            )


def load_split(data: DataSettings, name: SplitName, labels: LabelSettings = KEYPOINT_INSTANCES_ONLY) -> Split:
    """Read and validate a split. Raise if it has no keypoints, or has errors and `data.skip_bad` is false."""
    split = validate_split(data, name, labels)
    split.raise_if_invalid(data.skip_bad)
    return split


def validate_split(data: DataSettings, name: SplitName, labels: LabelSettings, decode: bool = False) -> Split:
    """Read a split and return it with its issues. Of the training images, validate only those that `labels` selects."""
    has_train, has_val = get_declared_splits(data)
    holds_out = has_train and not has_val
    parsed = read_labels(data, "train" if holds_out else name)
    all_indices = np.arange(len(parsed.table.image_ids))
    used = all_indices if name == "val" else select_training_images(parsed.table, labels, data.train_on_backgrounds)
    table, image_issues = validate_images(parsed.table, all_indices if holds_out else used, decode, data.skip_bad)
    is_member, held_out, notes = np.ones(len(all_indices), bool), None, list[ValidationIssue]()
    # A single file that is given for evaluation may be the one that the run held its validation images out of.
    if holds_out or (not has_train and data.held_out and find_held_out(table, data.held_out).any()):
        is_member, held_out, notes = _hold_out_images(parsed.table, table, data, name)
    used = used[is_member[used]]
    is_used = np.isin(all_indices, used)
    image_issues = [issue for issue in image_issues if not issue.is_error or is_used[issue.image_index]]

    parsed = replace(parsed, table=convert_to_pixels(table) if parsed.is_normalized else table)
    if parsed.is_cvat_yolo and not data.is_legacy:
        parsed = pad_cvat_boxes(parsed)
    readable = np.setdiff1d(used, [issue.image_index for issue in image_issues])
    issues = parsed.issues + notes + image_issues + validate_instances(parsed, readable)
    issues = [issue for issue in issues if not issue.is_error or is_member[issue.image_index]]
    table = _skip_invalid_images(parsed.table, issues, is_member)
    if data.categories and table.kpt_shape:  # the other readers select classes before they build their table
        ids = table.category_ids.tolist()
        table = table.select_classes(coco.select_class_indices(table.class_names, ids, data.categories))
    return Split(name, table, issues, held_out)


def validate_unlabelled_images(table: AnnotationTable, skip_bad: bool) -> AnnotationTable:
    """Return a table that has no instances with its image sizes, and with `skip_bad` without its invalid images."""
    table, issues = validate_images(table, np.arange(len(table.image_ids)), False, skip_bad)
    errors = [issue for issue in issues if issue.is_error]
    table = _skip_invalid_images(table, errors, np.ones(len(table.image_ids), bool))
    if not len(table.image_ids) or (errors and not skip_bad):
        summary = " ".join(summarize_issues(errors)[:MAX_LISTED_ERRORS])
        raise UserError(f"Not every image of {table.source} can be read. {summary}")
    return table


def _skip_invalid_images(table: AnnotationTable, issues: list[ValidationIssue], mask: np.ndarray) -> AnnotationTable:
    """Return the table of the images in the (I,) `mask` that have no error, with the counts of those that have one."""
    is_invalid = np.isin(np.arange(len(mask)), [issue.image_index for issue in issues])
    if (mask & ~is_invalid).all():
        return table
    image_count, row_count = int(is_invalid.sum()), int(is_invalid[table.image_indices].sum())
    return replace(table.select(mask & ~is_invalid), skipped_image_count=image_count, skipped_instance_count=row_count)


def get_declared_splits(data: DataSettings) -> tuple[bool, bool]:
    """Return whether `data` declares a training split, and whether it declares a validation split."""
    if data.name == "yolo":
        config = yolo.read_yolo_config(_get_yolo_file(data))
        return bool(config.train), bool(config.val)
    undeclared = (None, SplitFiles("", ""))
    return (True, True) if data.synthetic else (data.train not in undeclared, data.val not in undeclared)


def read_labels(data: DataSettings, split: SplitName) -> ParsedLabels:
    if data.name == "yolo":
        return yolo.parse_yolo(_get_yolo_file(data), split, data)
    annotations, image_directory = _get_split_paths(data, split)
    if data.name == "coco" and not annotations.exists():
        raise UserError(
            f"COCO is not in {data.root}: there is no {annotations}. Either\n"
            "  point at your copy:     data.root=DIR\n"
            "  download it (20 GB):    make coco   (or: posenet download)\n"
            "  use the built-in set:   data=synthetic"
        )
    if not image_directory.is_dir():
        raise UserError(f"data.{split}.images={image_directory} is not a directory. Give the image directory.")
    if annotations.name != yolo.LABEL_STUDIO_FILE:
        return read_annotations(annotations, image_directory, data)
    if image_directory.resolve() != (expected_directory := annotations.parent / "images").resolve():
        raise UserError(f"data.{split}.images must be {expected_directory} for Label Studio's YOLO export.")
    return yolo.parse_yolo(annotations, "train", data)


def read_annotations(path: Path, image_directory: Path, data: DataSettings) -> ParsedLabels:
    """Read a COCO file, a DeepLabCut CSV or a directory of them, or a directory of labelme files."""
    if deeplabcut.is_deeplabcut_source(path):
        converted = deeplabcut.convert_deeplabcut(path, image_directory, data)
    elif path.is_dir():
        paths = {Path(files.annotations) for files in (data.train, data.val) if files and files.annotations}
        converted = labelme.convert_labelme(path, image_directory, sorted(filter(Path.is_dir, paths - {path})), data)
    else:
        return coco.parse_coco(path, image_directory, data)
    return coco.build_converted_labels(converted, path, image_directory, data)


def compute_training_digests(data: DataSettings) -> np.ndarray:
    """Return the image digests of the training split, or none if it cannot overlap the validation split."""
    if data.name == "coco" or data.synthetic or not all(get_declared_splits(data)):
        return np.zeros(0, "S16")
    if data.name == "yolo":
        file = _get_yolo_file(data)
        if "train" not in yolo.find_coco_files(file, config := yolo.read_yolo_config(file)):
            return digest_images(yolo.list_images(file, config, "train", PathResolver())[0])
    table = read_labels(data, "train").table
    return validate_images(table, np.arange(len(table.image_ids)), decode=False)[0].image_digests


def _get_yolo_file(data: DataSettings) -> Path:
    if not data.file:
        raise UserError("data=yolo needs data.file=DIR/data.yaml.")
    return Path(data.file)


def _get_split_paths(data: DataSettings, split: SplitName) -> tuple[Path, Path]:
    if data.synthetic and data.root:
        return ensure_synthetic_set(Path(data.root), data.synthetic, split)
    files: SplitFiles | None = getattr(data, split)
    if files is None or not files.annotations or not files.images:
        raise UserError(f"data={data.name} needs data.{split}.annotations=FILE.json and data.{split}.images=DIR.")
    return Path(files.annotations), Path(files.images)


def _hold_out_images(
    declared: AnnotationTable, resolved: AnnotationTable, data: DataSettings, name: SplitName
) -> tuple[np.ndarray, list[str], list[ValidationIssue]]:
    """Return the (I,) mask of split `name`, the digests of the held-out images, and notes.

    `declared` has the file names as in the labels, and `resolved` as on disk.
    """
    source, digests = str(declared.source), resolved.image_digests
    if data.held_out:
        is_val = find_held_out(resolved, data.held_out)
        problem = f"{is_val.sum():,} of the {len(data.held_out):,} images that the run held out are in it"
        if not is_val.any() or (is_val.sum() < len(data.held_out) and not data.skip_bad):
            alternative = ", or continue without the others with data.skip_bad=true" if is_val.any() else ""
            raise UserError(
                f"{source}: only {problem}. Restore them{alternative}. data.held_out=null samples a new split, which "
                "may contain images that the run was trained on."
            )
    else:
        is_val = sample_held_out(declared, data)
        problem = f"there is no validation split, so {data.val_share:.0%} of the images are held out"
        problem += " (data.val_share, data.val_seed)"
    held_out = data.held_out or sorted(digests[is_val].astype(str).tolist())
    if name == "val":
        hint = "Frames of one video then occur in both splits and inflate the metrics: give a validation split"
        return is_val, held_out, [ValidationIssue(source, problem, hint)]
    is_train = ~np.isin(digests, digests[is_val])
    copies = map(resolved.get_image_path, np.flatnonzero(~is_train & ~is_val).tolist())
    notes = [ValidationIssue(str(path), "it is a copy of a held-out image", "It is not used") for path in copies]
    return is_train, held_out, notes


def sample_held_out(table: AnnotationTable, data: DataSettings) -> np.ndarray:
    """Return an (I,) mask, by a seeded hash of each file name. Runs that stored no digests rely on this algorithm."""
    if len(table.keypoint_image_indices) < 2:
        raise UserError(f"{table.source} has fewer than 2 images with keypoints to split. Give a validation split.")
    names = table.file_names.tolist()
    order = np.argsort([hashlib.sha256(ascii((data.val_seed, name)).encode()).hexdigest() for name in names])
    keypoint_ranks = np.flatnonzero(np.isin(order, table.keypoint_image_indices))
    count = np.clip(round(data.val_share * len(keypoint_ranks)), 1, len(keypoint_ranks) - 1)
    return np.isin(np.arange(len(names)), order[: keypoint_ranks[count]])


def find_held_out(table: AnnotationTable, digests: list[str]) -> np.ndarray:
    """Return an (I,) mask with one image for each of `digests`. Among copies, prefer those with keypoints."""
    remaining, is_held_out = Counter(digests), np.zeros(len(table.image_ids), bool)
    candidates = np.flatnonzero(np.isin(table.image_digests, np.array(digests, "S")))
    for index in candidates[np.argsort(~np.isin(candidates, table.keypoint_image_indices), kind="stable")]:
        digest = table.image_digests[index].decode()
        is_held_out[index] = remaining[digest] > 0
        remaining[digest] -= 1
    return is_held_out
