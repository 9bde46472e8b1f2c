"""The reader of YOLO pose labels: a data.yaml, or Label Studio's notes.json, and one text file for each image."""

import json
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from posenet.data import files
from posenet.data.annotations import AnnotationTable, ParsedLabels, ValidationIssue
from posenet.data.cache import compute_cached_arrays
from posenet.data.files import PathResolver, normalize_filename, read_label_text, walk_directories
from posenet.data.layout import find_image_directories
from posenet.data.readers.coco import Category, parse_coco, validate_class_names
from posenet.data.readers.common import convert_confidences
from posenet.data.settings import ReaderSettings
from posenet.data.validation import describe_flip_asymmetry
from posenet.errors import UserError
from posenet.media.images import IMAGE_SUFFIXES
from posenet.structures.keypoint_matching import are_placeholders, describe_flip_error, make_placeholder_names
from posenet.structures.skeleton import BOX_AREA_FRACTION, Skeleton, SkeletonSettings

LABEL_STUDIO_FILE = "notes.json"
EMPTY_VALUES = ("", "null", "~")
KEY_ALIASES = {"valid": "val", "validation": "val"}
CVAT_PREFIX = "data/"  # of each line in its image lists, although its archive has no such directory
BOX_VALUE_COUNT = 5  # class, centre x and y, width, height
MAX_LABEL_FILE_BYTES = 50 * 10**6
DECIMAL_COMMA = re.compile(r"[\s;]-?\d+,\d+[\s;]")
CLASS_LIST_FILES = ("classes.txt", "labels.txt")
SEARCH_DEPTH = 3  # for misnamed label directories
MIN_MATCHING_FRACTION = 0.8  # of such a directory's files that must have the stems of an image directory's files


class LabelStudioNotes(msgspec.Struct):
    categories: list[Category]


class YoloConfig(msgspec.Struct, frozen=True):
    kpt_shape: Annotated[list[int], msgspec.Meta(min_length=2, max_length=2)]
    train: str | list[str] = ""
    val: str | list[str] = ""
    path: str = ""
    names: list[str] | dict[int, str] | None = None
    nc: Annotated[int, msgspec.Meta(ge=1, le=files.MAX_NAME_COUNTS["class"])] = 1
    flip_idx: list[int] | None = None
    kpt_names: dict[str, list[str]] | list[str] | None = None
    kpt_oks_sigmas: float | list[float] | None = None
    model_labelled: bool = False
    roboflow: Any = None

    @property
    def classes(self) -> dict[int, str]:
        names = self.names or [f"class{index}" for index in range(self.nc)]
        return dict(sorted(names.items() if isinstance(names, dict) else enumerate(names)))

    @property
    def keypoint_names(self) -> tuple[str, ...]:
        """Return the names in `kpt_names`, or none if its classes disagree."""
        name_lists = self.kpt_names.values() if isinstance(self.kpt_names, dict) else [self.kpt_names or []]
        distinct = set(map(tuple, name_lists)) - {()}
        return distinct.pop() if len(distinct) == 1 else ()


def parse_yolo(file: Path, split: str, settings: ReaderSettings) -> ParsedLabels:
    """Read one split of the data.yaml `file`. Image ids are the indices of the sorted image paths."""
    config, resolver = read_yolo_config(file), PathResolver()
    if split in (coco_files := find_coco_files(file, config)):
        labels = parse_coco(coco_files[split], find_image_directories(coco_files)[split], settings)
        return _apply_config(labels, file, config, settings)
    images, complete_directories = list_images(file, config, split, resolver)
    label_files, issues = _match_label_files(images, complete_directories, resolver)
    keypoint_count, value_count = config.kpt_shape
    cache_name = f"YOLO rows {file.absolute()} {split} {config.kpt_shape}"
    arrays = compute_cached_arrays(cache_name, label_files, lambda: read_rows(label_files, keypoint_count, value_count))
    issues += [ValidationIssue(*fields) for fields in json.loads(arrays["issues"].tobytes())]
    rows, image_indices = arrays["rows"], arrays["image_indices"]

    def get_location(row: int) -> str:
        return f"{label_files[image_indices[row]]}, line {arrays['line_numbers'][row]}"

    class_ids = np.array(list(config.classes), np.float64)
    for row in np.flatnonzero(~np.isin(rows[:, 0], class_ids)).tolist():
        problem = f"class {rows[row, 0]:g} is not in {file.name}"
        issues.append(ValidationIssue(get_location(row), problem, "Add it to names:", int(image_indices[row])))
    keypoints = rows[:, BOX_VALUE_COUNT:].reshape(-1, keypoint_count, value_count)
    if value_count == 2:  # an unlabelled keypoint is then negative, or (0, 0)
        keypoints = np.dstack([keypoints, 2.0 * ~((keypoints < 0).any(2) | (keypoints == 0).all(2))])
    keypoints[keypoints[..., 2] == 0] = 0
    skeleton, notes = _build_skeleton(file, config, settings, keypoints)
    sides = rows[:, 3:BOX_VALUE_COUNT]
    with np.errstate(all="ignore"):  # `validate_instances` reports non-finite numbers
        boxes, areas = np.hstack([rows[:, 1:3] - sides / 2, sides]), BOX_AREA_FRACTION * sides.prod(1)
    image_directory = Path(os.path.commonpath({path.rpartition(os.sep)[0] for path in images}))
    prefix = f"{image_directory}{os.sep}"
    file_counts = Counter(path.rpartition(os.sep)[0] for path in label_files if path)
    table = AnnotationTable(
        source=file,
        image_directory=image_directory,
        skeleton=skeleton,
        class_names=tuple(config.classes.values()),
        category_ids=np.array(list(config.classes)),
        image_ids=np.arange(len(images)),
        file_names=np.array([path.removeprefix(prefix) for path in images]),
        image_sizes=np.zeros((len(images), 2), np.int64),
        crowd_indices=np.full(len(images), np.nan),
        image_indices=image_indices,
        classes=np.searchsorted(class_ids, rows[:, 0]).clip(max=len(class_ids) - 1),
        boxes_xywh=boxes,
        areas=areas,
        is_crowd=np.zeros(len(rows), bool),
        keypoints=keypoints,
        files_read=(str(file), *(f"{directory} ({count:,} .txt files)" for directory, count in file_counts.items())),
        declared_keypoint_names=config.keypoint_names,
        is_model_labelled=config.model_labelled,
        kpt_shape=(keypoint_count, value_count),
        sigmas_from=_get_sigmas_source(config, settings),
    )
    validate_class_names(table, settings)
    if file.name == LABEL_STUDIO_FILE and not settings.skeleton:
        problem = f"the keypoints are named in the order of the labelling config: {', '.join(skeleton.names)}"
        notes.append(ValidationIssue(str(file), problem, "If model_index has another order, give data.skeleton=[...]"))
    is_cvat = _is_cvat_list(_resolve_entries(file, config, split, resolver)[0])
    labels = ParsedLabels(table, notes + issues, get_location, is_normalized=True, is_cvat_yolo=is_cvat)
    return convert_confidences(labels)


@files.parse_once
def read_yolo_config(file: Path) -> YoloConfig:
    content = _read_label_studio_notes(file) if file.name == LABEL_STUDIO_FILE else _read_data_yaml(file)
    try:
        config = msgspec.convert(content, YoloConfig, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is not a valid data.yaml for poses: {error}. Fix it, or export it again.") from error
    max_count = files.MAX_NAME_COUNTS["keypoint"]
    if not 1 <= config.kpt_shape[0] <= max_count or config.kpt_shape[1] not in (2, 3):
        raise UserError(f"{file}: kpt_shape is {config.kpt_shape}, but must be [1 to {max_count:,} keypoints, 2 or 3].")
    files.validate_names(file, config.classes.values(), "class")
    files.validate_names(file, config.keypoint_names, "keypoint")
    return config


def _read_data_yaml(file: Path) -> Any:
    """Return the content of `file` with lower-case keys and `KEY_ALIASES` applied."""
    if not isinstance(content := files.read_yaml(file, "data.yaml"), dict):
        return content
    original_keys: dict[str, str] = {}
    for key, value in content.items():
        name = KEY_ALIASES.get(key.lower(), key.lower())
        if value not in EMPTY_VALUES and content[first_key := original_keys.setdefault(name, key)] != value:
            raise UserError(f"{file} has both {first_key}: and {key}:, with different values. Delete one of them.")
    return {name: content[key] for name, key in original_keys.items()}


def _read_label_studio_notes(file: Path) -> dict[str, Any]:
    notes = files.read_json(file, LabelStudioNotes, "Label Studio notes.json", files.MAX_YAML_BYTES, unique_keys=True)
    if not (keypoint_names := next((category.keypoint_names for category in notes.categories), ())):
        raise UserError(f"{file} lists no keypoints. Export a project that has RectangleLabels and KeyPointLabels.")
    if not any(files.walk_files(file.parent / "images", IMAGE_SUFFIXES)):
        raise UserError(f"{file.parent / 'images'} has no images. Export as `YOLO with Images`, or copy them there.")
    names = {str(category.id): category.label for category in notes.categories}
    return {"train": "images", "names": names, "kpt_shape": [len(keypoint_names), 3], "kpt_names": keypoint_names}


def _apply_config(labels: ParsedLabels, file: Path, config: YoloConfig, settings: ReaderSettings) -> ParsedLabels:
    """Apply the YAML's keypoint names, flip indices and sigmas to the `labels` of a COCO file that it lists."""
    table, names = labels.table, labels.table.skeleton.names
    if len(names) != config.kpt_shape[0]:
        raise UserError(f"{file} has kpt_shape {config.kpt_shape}, but {table.source} has {len(names)} keypoints.")
    if not are_placeholders(table.declared_keypoint_names):
        if config.keypoint_names not in ((), table.declared_keypoint_names):
            raise UserError(f"kpt_names in {file} differs from the keypoints in {table.source}. Delete kpt_names.")
        config = msgspec.structs.replace(config, kpt_names=list(table.declared_keypoint_names))
    skeleton, notes = _build_skeleton(file, config, settings, table.keypoints)
    table = replace(
        table,
        skeleton=msgspec.structs.replace(skeleton, edges=table.skeleton.edges or skeleton.edges),
        files_read=(str(file), *table.files_read),
        declared_keypoint_names=config.keypoint_names,
        sigmas_from=_get_sigmas_source(config, settings),
        is_model_labelled=table.is_model_labelled or config.model_labelled,
    )
    return replace(labels, table=table, issues=notes + labels.issues)


def _get_sigmas_source(config: YoloConfig, settings: ReaderSettings) -> str:
    return "data.sigmas" if settings.sigmas else "kpt_oks_sigmas" if config.kpt_oks_sigmas else ""


def _build_skeleton(
    file: Path, config: YoloConfig, settings: SkeletonSettings, keypoints: np.ndarray
) -> tuple[Skeleton, list[ValidationIssue]]:
    """Build the skeleton from `config`, overridden by `settings`. Validate `flip_idx` on the (P, K, 3) `keypoints`."""
    count, issues = config.kpt_shape[0], []
    names = config.keypoint_names or make_placeholder_names(count)
    if len(names) != count:
        raise UserError(f"{file}: kpt_names has {len(names)} names, but kpt_shape has {count}. Correct one of them.")
    if config.kpt_names and not config.keypoint_names:
        hint = "A model has one list, so the keypoints count as unnamed: data.skeleton=[...] names them"
        issues.append(ValidationIssue(str(file), "its classes have different kpt_names", hint))
    defaults = {"sigmas": config.kpt_oks_sigmas} if settings.sigmas is None else {}
    # Roboflow writes the identity permutation for unpaired keypoints. Flipping with it would swap left and right.
    flip = None if settings.flip or config.flip_idx == list(range(count)) else config.flip_idx
    try:
        skeleton = msgspec.structs.replace(settings, **defaults).build(names)
        if flip is None or skeleton.flip == tuple(flip):
            return skeleton, issues
        paired_skeleton = msgspec.structs.replace(settings, flip=flip, **defaults).build(names)
    except UserError as error:
        reason = str(error) if settings.flip else str(error).replace("data.flip", "flip_idx")
        raise UserError(f"{file}: {reason.replace('data.sigmas', 'kpt_oks_sigmas') if defaults else reason}") from error
    mismatch = describe_flip_error(skeleton.names, flip) or describe_flip_asymmetry(skeleton.names, flip, keypoints)
    if not mismatch:
        return paired_skeleton, issues
    if skeleton.flip and not settings.skeleton:
        raise UserError(
            f"{file}: flip_idx disagrees with the names: it {mismatch}. Correct one of them, or override flip_idx with "
            f"the pairs from the names, data.flip={str(list(skeleton.flip)).replace(' ', '')}."
        )
    hint = "The pairs of data.skeleton are used" if skeleton.flip else "Flipping is off: data.flip=[...] overrides that"
    return skeleton, [*issues, ValidationIssue(str(file), f"flip_idx {mismatch}", hint)]


def find_coco_files(file: Path, config: YoloConfig) -> dict[str, Path]:
    """Return the COCO file of each split whose entry names one."""
    coco_files = {}
    for split in ("train", "val"):
        entries = _get_entries(config, split)
        if any(normalize_filename(entry).endswith(".json") for entry in entries):
            if len(entries) > 1:
                raise UserError(f"{file}: {split} lists a COCO file among several entries. Give one file a split.")
            coco_files[split] = _resolve_entries(file, config, split, PathResolver())[0]
    return coco_files


def list_images(file: Path, config: YoloConfig, split: str, resolver: PathResolver) -> tuple[list[str], list[Path]]:
    """Return the split's sorted image files, and the directories that it includes completely."""
    images, directories = list[str](), []
    for path in _resolve_entries(file, config, split, resolver):
        if path.is_dir():
            for directory, names in walk_directories(path, IMAGE_SUFFIXES):
                directories.append(Path(directory))
                images += [f"{directory}{os.sep}{name}" for name in names]
        else:
            images += _read_image_list(path, [path.parent, *_find_roots(file, config, resolver)], resolver)
    if not images:
        raise UserError(f"{file}: {split} is {getattr(config, split)}, which contains no images. Give their directory.")
    return sorted(set(images)), directories


def _get_entries(config: YoloConfig, split: str) -> list[str]:
    entries = getattr(config, split)
    return [entries] if entries and isinstance(entries, str) else list(entries)


def _find_roots(file: Path, config: YoloConfig, resolver: PathResolver) -> list[Path]:
    root = resolver.find_path(parent := file.absolute().parent, config.path)
    return [Path(root), parent] if root else [parent]


def _resolve_entries(file: Path, config: YoloConfig, split: str, resolver: PathResolver) -> list[Path]:
    roots, paths = _find_roots(file, config, resolver), []
    for entry in _get_entries(config, split):
        variants = [entry.removeprefix("../")] * bool(config.roboflow) + [entry]  # Roboflow adds a spurious ../
        path = next(filter(None, (resolver.find_path(root, text) for root in roots for text in variants)), None)
        if path is None:
            raise UserError(f"{file}: {split} is {entry}, which is not in {roots[0]}. Correct {split}: or path:.")
        paths.append(Path(path))
    if not paths:
        raise UserError(f"{file} has no {split}: entry. Add one that names a directory of images, or a list of them.")
    return paths


def _read_image_list(list_file: Path, roots: list[Path], resolver: PathResolver) -> Iterator[str]:
    """Yield each listed image's path. A missing one is yielded as written, for `validate_images` to report."""
    for line in read_label_text(list_file, "list of images").splitlines():
        if entry := line.strip().strip('"'):
            variants = dict.fromkeys([entry, entry.removeprefix(CVAT_PREFIX)])
            matches = (resolver.find_path(root, text) for text in variants for root in roots)
            yield next(filter(None, matches), None) or str(list_file.parent / entry)


def _is_cvat_list(path: Path) -> bool:
    has_prefix = path.is_file() and read_label_text(path, "list of images").startswith(CVAT_PREFIX)
    return has_prefix and not (path.parent / CVAT_PREFIX).exists()


def read_rows(label_files: Sequence[str], keypoint_count: int, value_count: int) -> dict[str, Any]:
    """Parse each image's label file ("" for none) into arrays that can be cached. `issues` is JSON, as bytes."""
    width = BOX_VALUE_COUNT + keypoint_count * value_count
    unlabelled = [0.0 if value_count == 3 else -1.0] * (width - BOX_VALUE_COUNT)
    hint = f"Write {BOX_VALUE_COUNT} numbers for a box only, or {width} with kpt_shape {[keypoint_count, value_count]}"
    values, locations, issues = array("d"), array("q"), []
    for image_index, file in enumerate(label_files):
        try:
            lines = read_label_text(Path(file), "label file", MAX_LABEL_FILE_BYTES).splitlines() if file else []
        except UserError as error:
            problem = str(error).replace(file, "it").rstrip(".")
            issues.append(ValidationIssue(file, problem, "Its image cannot be used", image_index))
            continue
        files.validate_total_keypoints(file, len(locations) // 2 + len(lines), keypoint_count)
        for line_number, line in enumerate(lines, 1):
            try:
                if row := _parse_row(line, width):
                    values.extend(row if len(row) == width else row + unlabelled)
                    locations.extend((image_index, line_number))
            except ValueError as error:
                issues.append(ValidationIssue(f"{file}, line {line_number}", str(error)[:100], hint, image_index))
    rows = np.array(values).reshape(-1, width)
    image_indices, line_numbers = np.array(locations, np.int64).reshape(-1, 2).T
    encoded = np.frombuffer(json.dumps(issues).encode(), np.uint8)  # json escapes a file name that is not UTF-8
    return {"rows": rows, "image_indices": image_indices, "line_numbers": line_numbers, "issues": encoded}


def _parse_row(line: str, width: int) -> list[float]:
    if "," in line and "." not in line and DECIMAL_COMMA.search(line):
        raise ValueError("it has decimal commas instead of decimal points")
    row = list(map(float, line.partition("#")[0].replace(",", " ").replace(";", " ").split()))
    if len(row) not in (0, BOX_VALUE_COUNT, width):
        raise ValueError(f"it has {len(row)} numbers")
    return row


def _match_label_files(
    images: list[str], complete_directories: list[Path], resolver: PathResolver
) -> tuple[list[str], list[ValidationIssue]]:
    """Return each image's label file, or "" for a background, and the issues of files that do not match one to one."""
    image_directories = {path.rpartition(os.sep)[0] for path in images} | set(map(str, complete_directories))
    label_directories = {directory: _find_label_directory(directory, resolver) for directory in image_directories}
    label_files, issues = [], []
    for index, path in enumerate(images):
        image_directory, _, name = path.rpartition(os.sep)
        directory, expected_name = label_directories[image_directory], f"{name.rpartition('.')[0]}.txt"
        match = resolver.find_name(directory, expected_name)
        label_files.append(f"{directory}{os.sep}{match}" if match else "")
        variants = () if match else (f"{name}.txt", f"{expected_name}.txt")
        if misnamed := next(filter(None, (resolver.find_name(directory, variant) for variant in variants)), None):
            problem = f"it matches no image, so {name} would count as a background"
            hint = "Give it the image's name, with .txt instead of the suffix"
            issues.append(ValidationIssue(f"{directory}{os.sep}{misnamed}", problem, hint, index))
    use_counts, misnamed_files = Counter(label_files), {issue.location for issue in issues}
    issues += [
        ValidationIssue(images[index], f"another image has the same labels, {file}", "Give each a unique stem", index)
        for index, file in enumerate(label_files)
        if file and use_counts[file] > 1
    ]
    for directory in sorted({label_directories[str(directory)] for directory in complete_directories}):
        for name in sorted(resolver.list_names(directory)):
            path = f"{directory}{os.sep}{name}"
            if path not in use_counts and path not in misnamed_files and _is_label_name(name):
                issues.append(ValidationIssue(path, "it matches no image", "It is not used: restore any missing image"))
    return label_files, [*issues, *_validate_unlabelled_directories(images, label_files, label_directories, resolver)]


def _validate_unlabelled_directories(
    images: list[str], label_files: list[str], label_directories: dict[str, str], resolver: PathResolver
) -> Iterator[ValidationIssue]:
    """Yield a note for each image directory without label files, or errors if its labels appear to be misnamed."""
    image_indices = defaultdict(list)
    for index, path in enumerate(images):
        image_indices[path.rpartition(os.sep)[0]].append(index)
    unmatched: dict[Path, dict[str, set[str]]] = {}
    for directory, indices in image_indices.items():
        if any(label_files[index] for index in indices):
            continue
        stems = {normalize_filename(name).rpartition(".")[0] for name in resolver.list_names(directory)}
        label_stems = _list_label_stems(label_directories[directory], resolver)
        if stems & label_stems:  # an image list selects only the backgrounds of this directory
            continue
        images_root = _find_images_root(Path(directory))
        if (root := (images_root or Path(directory)).parent) not in unmatched:
            unmatched[root] = _find_unmatched_label_directories(root, resolver)
        fractions = {path: len(others & stems) / len(others) for path, others in unmatched[root].items()}
        problem = f"none of its {len(indices):,} images has a label file"
        if match := next((path for path in fractions if fractions[path] >= MIN_MATCHING_FRACTION), None):
            problem += f", but {match} has files of their names"
            expected = root / "labels" / Path(directory).relative_to(images_root) if images_root else directory
            hint = f"Move those to {expected}"
        elif label_stems and label_directories[directory] != directory:
            problem += f", and the files in {label_directories[directory]} match no image"
            hint = "Give each the name of its image"
        else:
            yield ValidationIssue(directory, problem, "They count as backgrounds")
            continue
        hint += ", or the images would count as backgrounds"
        yield from (ValidationIssue(directory, problem, hint, index) for index in indices)


def _find_unmatched_label_directories(root: Path, resolver: PathResolver) -> dict[str, set[str]]:
    """Return the label files' stems in each directory under `root` that belongs to no image directory."""
    image_names = dict(walk_directories(root, IMAGE_SUFFIXES, lambda name: not name.startswith("__"), SEARCH_DEPTH))
    matched = {_find_label_directory(directory, resolver) for directory, names in image_names.items() if names}
    return {path: stems for path in image_names if path not in matched and (stems := _list_label_stems(path, resolver))}


def _list_label_stems(directory: str, resolver: PathResolver) -> set[str]:
    """Return the normalized stems of the label files. 0.jpg.txt, which is reported separately, counts as 0.txt."""
    stems = (normalize_filename(n).removesuffix(".txt") for n in resolver.list_names(directory) if _is_label_name(n))
    return {stem.rpartition(".")[0] if stem.endswith((".txt", *IMAGE_SUFFIXES)) else stem for stem in stems}


def _is_label_name(name: str) -> bool:
    name = normalize_filename(name)
    return name.endswith(".txt") and name not in CLASS_LIST_FILES and not name.startswith(".")


def _find_label_directory(image_directory: str, resolver: PathResolver) -> str:
    """Return `image_directory` with its last "images" replaced by "labels" if that exists, and otherwise unchanged."""
    root = _find_images_root(path := Path(image_directory))
    return (root and resolver.find_path(root.parent, str("labels" / path.relative_to(root)))) or str(path)


def _find_images_root(directory: Path) -> Path | None:
    return next((path for path in (directory, *directory.parents) if normalize_filename(path.name) == "images"), None)
