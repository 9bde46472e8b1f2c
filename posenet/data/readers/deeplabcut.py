"""The reader of DeepLabCut projects and their CollectedData CSV files, with one animal or several.

The rules that select files and columns are those of `merge_annotateddatasets` in DeepLabCut 3.0.
"""

import csv
import io
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import msgspec

from posenet.data import files
from posenet.data.annotations import ValidationIssue
from posenet.data.files import PathResolver, normalize_filename
from posenet.data.readers.coco import Annotation, Category, CocoFile, ConvertedLabels, Image
from posenet.data.readers.common import choose_spellings, find_keypoint_typos
from posenet.data.settings import ReaderSettings
from posenet.data.validation import VALID, probe_image
from posenet.errors import UserError
from posenet.structures.keypoint_matching import normalize_keypoint_name

CONFIG_FILE = "config.yaml"
FRAMES_DIRECTORY = "labeled-data"
FILE_PREFIX = "CollectedData"
# DeepLabCut's conversion functions save the previous labels under these suffixes.
BACKUP_SUFFIX = re.compile(r"(singleanimal|multianimal|windows|linux)$")
EMPTY_VALUES = ("", "null", "~", "MULTI!")
HEADER_ROWS = ("scorer", "individuals", "bodyparts", "coords")
UNIQUE_INDIVIDUAL = "single"  # the individual of the unique body parts: landmarks, or an animal unlike the others
UNLABELLED_CELLS = ("", "nan", "na", "n/a")
CATEGORY_IDS = {"animal": 1, UNIQUE_INDIVIDUAL: 2}
MODEL_SCORERS = ("DLC_", "DeepCut_")

Column = tuple[str, str]  # individual and body part
Point = tuple[float, float, float]


class ProjectConfig(msgspec.Struct):
    """The entries of config.yaml that select labels. An empty one selects everything."""

    scorer: str = ""
    video_sets: dict[str, Any] = {}
    multianimalproject: str = ""
    individuals: list[str] = []
    bodyparts: list[str] = []
    multianimalbodyparts: list[str] = []
    uniquebodyparts: list[str] = []
    skeleton: Any = None

    @property
    def is_multi_animal(self) -> bool:
        return self.multianimalproject.casefold() == "true" or not self.bodyparts

    @property
    def keypoint_names(self) -> list[str]:
        return self.multianimalbodyparts + self.uniquebodyparts if self.is_multi_animal else self.bodyparts


class Frame(NamedTuple):
    location: str
    image_path: str
    points: dict[Column, Point]


class CsvFile(NamedTuple):
    path: Path
    columns: list[Column]
    frames: list[Frame]


def convert_deeplabcut(source: Path, image_directory: Path, settings: ReaderSettings) -> ConvertedLabels:
    """Convert `source`, a CSV file or a directory of them, to COCO records."""
    project = find_project_directory(source)
    config = _read_legacy_config(project) if settings.is_legacy else read_project_config(project)
    paths, issues = _select_label_files(source, config, settings.is_legacy) if source.is_dir() else ([source], [])
    csv_files = [_read_csv(path, settings.is_legacy) for path in paths]
    column_names = _select_columns(csv_files, config, settings, issues)
    used_names = dict.fromkeys(name for columns in column_names for name in columns.values())
    names = [name for name in dict.fromkeys(config.keypoint_names or used_names) if name in used_names]

    resolver, frames = PathResolver(), dict[str, Frame]()
    for file, columns in zip(csv_files, column_names, strict=True):
        for frame in file.frames:
            adjacent_path = resolver.find_path(file.path.parent, files.get_basename(frame.image_path))
            name = os.path.relpath(adjacent_path, image_directory) if adjacent_path else frame.image_path
            points = {(key[0], columns[key]): point for key, point in frame.points.items() if key in columns}
            if points and not settings.is_legacy:
                points = _drop_outside_points(points, resolver.find_path(image_directory, name), frame.location, issues)
            # A frame with only unique body parts has been labelled, and is a background for the animals.
            has_unique_parts = any(individual == UNIQUE_INDIVIDUAL for individual, _ in frame.points)
            if not (points or (has_unique_parts and not settings.is_legacy)):
                issues.append(ValidationIssue(frame.location, "nothing is labelled in this frame", "It is not used"))
            elif name in frames:
                raise UserError(f"{frames[name].location} and {frame.location} both label {name}. Keep one of them.")
            else:
                frames[name] = frame._replace(points=points)

    images, annotations, locations = [], list[Annotation](), []
    for image_index, (name, frame) in enumerate(sorted(frames.items())):
        images.append(Image(image_index, name))
        for individual in dict.fromkeys(individual for individual, _ in frame.points):
            keypoints = tuple(value for part in names for value in frame.points.get((individual, part), (0.0,) * 3))
            annotations.append(Annotation(image_index, CATEGORY_IDS[_get_class_name(individual)], keypoints=keypoints))
            locations.append(f"{frame.location}, {individual}" if individual else frame.location)
        files.validate_total_keypoints(source, len(annotations), len(names))
    class_names = sorted({_get_class_name(individual) for columns in column_names for individual, _ in columns})
    categories = [Category(CATEGORY_IDS[name], name, tuple(names), _get_limbs(config, names)) for name in class_names]
    files_read = [project / CONFIG_FILE] * (config != ProjectConfig()) + paths
    return ConvertedLabels(CocoFile(images, annotations, categories), locations, issues, list(map(str, files_read)))


def _get_class_name(individual: str) -> str:
    return UNIQUE_INDIVIDUAL if individual == UNIQUE_INDIVIDUAL else "animal"


def _get_limbs(config: ProjectConfig, names: list[str]) -> tuple[tuple[int, ...], ...]:
    """Return the project's `skeleton` as 1-based indices. It is only used for drawing, so an invalid one is omitted."""
    try:
        return tuple(tuple(names.index(p) + 1 for p in limb) for limb in config.skeleton if set(limb) <= set(names))
    except TypeError:
        return ()


@files.parse_once
def read_project_config(project: Path) -> ProjectConfig:
    path = project / CONFIG_FILE
    content = files.read_yaml(path, "DeepLabCut config") if path.is_file() else {}
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a valid DeepLabCut config: it has no keys. Restore it, or delete it.")
    try:
        return msgspec.convert({key: v for key, v in content.items() if v not in EMPTY_VALUES}, ProjectConfig)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not a valid DeepLabCut config: {error}. Fix that entry.") from error


def _read_legacy_config(project: Path) -> ProjectConfig:
    try:
        return ProjectConfig(skeleton=read_project_config(project).skeleton)
    except UserError:
        return ProjectConfig()


def is_deeplabcut_source(path: Path) -> bool:
    return normalize_filename(path.suffix) == ".csv" or (path.is_dir() and bool(find_label_files(path)))


def find_project_directory(path: Path) -> Path:
    """Return the directory that the labels' image paths are relative to."""
    directory = path if path.is_dir() else path.parent
    return next((root for root in (directory, *directory.parents[:4]) if (root / FRAMES_DIRECTORY).is_dir()), directory)


def find_label_files(directory: Path, suffix: str = ".csv") -> list[Path]:
    """Return the label files of a project, of its labeled-data directory, or of one video's directory."""
    video_files = _glob_label_files(directory, f"{FRAMES_DIRECTORY}/[!.]*/", suffix)
    return _glob_label_files(directory, "", suffix) + (video_files or _glob_label_files(directory, "[!.]*/", suffix))


def _glob_label_files(directory: Path, parent_pattern: str, suffix: str) -> list[Path]:
    return sorted(directory.glob(f"{parent_pattern}{FILE_PREFIX}*{suffix}", case_sensitive=False))


def _select_label_files(root: Path, config: ProjectConfig, is_legacy: bool) -> tuple[list[Path], list[ValidationIssue]]:
    """Return the CSV files in `root` that DeepLabCut would train on, and a note for each other label file."""
    csv_paths, notes = find_label_files(root), list[ValidationIssue]()
    if is_legacy:
        return [path for path in csv_paths if path.parent == root] or csv_paths, notes
    csv_paths = sorted({*csv_paths, *_glob_label_files(root, "[!.]*/", ".csv")})
    paths = csv_paths + [path for path in find_label_files(root, ".h5") if path.with_suffix(".csv") not in csv_paths]

    def exclude_files(excluded: list[Path], problem: str, hint: str) -> None:
        notes.extend(ValidationIssue(str(path), problem, f"It is not read: {hint}") for path in excluded)
        paths[:] = [path for path in paths if path not in excluded]

    stems = {path.with_suffix("") for path in paths}
    backups = [p for p in paths if BACKUP_SUFFIX.search(p.stem) and p.parent / BACKUP_SUFFIX.sub("", p.stem) in stems]
    exclude_files(backups, "it is a backup by DeepLabCut", "the converted file replaces it")
    if config.scorer:
        expected = f"{FILE_PREFIX}_{config.scorer}"
        others = [path for path in paths if normalize_filename(path.stem) != normalize_filename(expected)]
        exclude_files(others, f"{CONFIG_FILE} has scorer: {config.scorer}", f"DeepLabCut reads only {expected}")
    has_videos = any(path.parent.parent == root / FRAMES_DIRECTORY for path in paths)
    outer_paths = [path for path in paths if path.parent.parent != (root / FRAMES_DIRECTORY if has_videos else root)]
    if video_paths := [path for path in paths if path not in outer_paths]:
        if outer_paths and not config.video_sets:
            raise UserError(
                f"{root} can be read in two ways: from {outer_paths[0]}, or from the videos' files, such as "
                f"{video_paths[0]}. Give data= the first file, or the {FRAMES_DIRECTORY} directory."
            )
        exclude_files(outer_paths, "it is outside the videos' directories", "DeepLabCut does not read it either")
        videos = {normalize_filename(PureWindowsPath(video).stem) for video in config.video_sets}
        unlisted = [path for path in paths if normalize_filename(path.parent.name) not in videos]
        if len(unlisted) < len(paths):  # if no video matches, DeepLabCut reads every directory
            exclude_files(unlisted, f"its video is not in video_sets of {CONFIG_FILE}", "list the video to include it")
    without_csv = [path for path in paths if path not in csv_paths]
    exclude_files(without_csv, "it has no CSV beside it", "save its labels in DeepLabCut, which writes one")
    if not paths:
        raise UserError(f"No label file in {root} can be read. {notes[-1]}")
    return paths, notes


def _select_columns(
    csv_files: list[CsvFile], config: ProjectConfig, settings: ReaderSettings, issues: list[ValidationIssue]
) -> list[dict[Column, str]]:
    """Return, for each file, the keypoint name of each column that is read. Append notes to `issues`."""
    parts = [list(dict.fromkeys(part for _, part in file.columns)) for file in csv_files]
    files.validate_names(csv_files[0].path, set(config.keypoint_names).union(*parts), "keypoint")
    if settings.is_legacy:
        return [{key: key[1] for key in file.columns if key[0] != UNIQUE_INDIVIDUAL} for file in csv_files]
    selection = set(map(str, settings.categories or CATEGORY_IDS))
    class_names = {name for name, number in CATEGORY_IDS.items() if selection & {name, str(number)}} or {*CATEGORY_IDS}
    individuals = {"", UNIQUE_INDIVIDUAL, *config.individuals} if config.is_multi_animal and config.individuals else ()
    column_names = []
    for file, renaming in zip(csv_files, _unify_names(csv_files, parts, config, settings), strict=True):
        unlisted_parts = [part for part, name in renaming.items() if name not in (config.keypoint_names or [name])]
        unlisted_individuals = sorted({name for name, _ in file.columns if individuals and name not in individuals})
        if unlisted := ", ".join(unlisted_parts + unlisted_individuals):
            hint = "Those columns are not read, as in DeepLabCut"
            issues.append(ValidationIssue(str(file.path), f"{CONFIG_FILE} does not list {unlisted}", hint))
        listed = [key for key in file.columns if key[0] not in unlisted_individuals and key[1] not in unlisted_parts]
        column_names.append({key: renaming[key[1]] for key in listed if _get_class_name(key[0]) in class_names})
    if len({_get_class_name(individual) for columns in column_names for individual, _ in columns}) > 1:
        problem = f"the unique body parts form a second class, {UNIQUE_INDIVIDUAL}, as in DeepLabCut"
        issues.append(ValidationIssue(str(csv_files[0].path), problem, "data.categories=[animal] excludes them"))
    return column_names


def _unify_names(
    csv_files: list[CsvFile], parts: list[list[str]], config: ProjectConfig, settings: ReaderSettings
) -> list[dict[str, str]]:
    """Map each file's body `parts` to one spelling, preferably the config's. Raise on a probable typo."""
    spellings = choose_spellings((part for file_parts in parts for part in file_parts), normalize_keypoint_name)
    configured = {normalize_keypoint_name(name): name for name in config.keypoint_names}
    renamings = []
    for file_parts in parts:
        keys = {part: normalize_keypoint_name(part) for part in file_parts}
        key_counts = Counter(keys.values())  # two equivalent names in one file are distinct on purpose
        unchanged = {part: part for part in keys if key_counts[keys[part]] > 1 or part in config.keypoint_names}
        renamings.append({part: configured.get(key, spellings[part]) for part, key in keys.items()} | unchanged)
    name_sets = [set(renaming.values()) for renaming in renamings]
    # The config's names are repeated so that they outrank every name that it does not list.
    typos = find_keypoint_typos([config.keypoint_names] * len(csv_files) + [sorted(names) for names in name_sets])
    declared = {*config.keypoint_names, *(settings.skeleton if isinstance(settings.skeleton, list) else ())}
    for file, names in zip(csv_files, name_sets, strict=True):
        for typo in sorted((names & typos.keys()) - declared):
            raise UserError(
                f"{file.path} has the body part {typo}, where the rest of the project has {typos[typo]}. Correct it, "
                f"or list both in bodyparts of {CONFIG_FILE} or in data.skeleton=[...] if they are distinct."
            )
    return renamings


def _drop_outside_points(
    points: dict[Column, Point], image_path: str | None, location: str, issues: list[ValidationIssue]
) -> dict[Column, Point]:
    """Return the `points` with 0 < x < width and 0 < y < height, as DeepLabCut does. Append notes to `issues`.

    A point beyond twice the image's size is kept, so that `validate_instances` reports frames that were resized.
    """
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images and malformed EXIF data
        probe = probe_image(image_path or "", decode=False)
    width, height = probe[1:] if probe[0] == VALID else (math.inf, math.inf)
    nearby_points = {key: (x, y) for key, (x, y, _) in points.items() if x <= 2 * width and y <= 2 * height}
    outside_keys = [key for key, (x, y) in nearby_points.items() if not (0 < x < width and 0 < y < height)]
    hint = "It counts as unlabelled, as in DeepLabCut"
    issues += [ValidationIssue(location, f"{part} is not inside the image", hint) for _, part in outside_keys]
    return {key: point for key, point in points.items() if key not in outside_keys}


@files.parse_once
def _read_csv(file: Path, is_legacy: bool) -> CsvFile:
    header: dict[str, list[str]] = {}
    rows = _read_rows(file)
    for _, cells in rows:
        if (name := cells[0].casefold()) in HEADER_ROWS and header.setdefault(name, cells) != cells:
            raise UserError(f"{file} has two different {cells[0]} rows. Delete one of them.")
        if "coords" in header:
            break
    if not {"bodyparts", "coords"} <= header.keys():
        raise UserError(f"{file} is not a DeepLabCut CSV: it needs rows that start with bodyparts and coords.")
    columns = _parse_header(file, header)
    indices = [index for axes in columns.values() for index in axes.values()]
    first, last = min(indices), max(indices)
    # Refining copies a model's likelihoods into CollectedData, where DeepLabCut drops them.
    is_collected = file.name.casefold().startswith(FILE_PREFIX.casefold())
    has_model_scorer = any(cell.startswith(MODEL_SCORERS) for cell in header.get("scorer", ()))
    if not (is_legacy or (not is_collected and (has_model_scorer or file.name.startswith("machinelabels")))):
        columns = {key: {axis: axes[axis] for axis in "xy"} for key, axes in columns.items()}

    frames = []
    for line_number, cells in rows:
        location = f"{file}, line {line_number}"
        if len(cells) <= last or any(cells[last + 1 :]):
            raise UserError(f"{location} has {len(cells)} cells, but the header has {last + 1}. Correct the row.")
        image_path = "/".join(filter(None, cells[:first])).replace("\\", "/")
        if "." not in (name := files.get_basename(image_path)):
            raise UserError(f"{location} starts with {name!r}, which names no image. Give a CollectedData file.")
        points = {}
        for (individual, part), axes in columns.items():
            if point := _parse_point({axis: cells[index] for axis, index in axes.items()}, f"{location}, {part}"):
                points[individual, part] = point
        frames.append(Frame(location, image_path, points))
    return CsvFile(file, list(columns), frames)


def _read_rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each non-empty row. A spreadsheet may have changed the delimiter."""
    text = files.read_label_text(file, "DeepLabCut CSV", files.MAX_CONVERTED_FILE_BYTES)
    match = re.search(r'coords"? *([,;\t|])', text, re.IGNORECASE)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=match[1] if match else ",", skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num} is not valid CSV: {error}. Fix it.") from error


def _parse_header(file: Path, header: dict[str, list[str]]) -> dict[Column, dict[str, int]]:
    """Return the cell indices of x, y and any likelihood, by individual and body part."""
    columns: dict[Column, dict[str, int]] = {}
    individuals, parts = dict(enumerate(header.get("individuals", ()))), dict(enumerate(header["bodyparts"]))
    for index, axis in enumerate(map(str.casefold, header["coords"][1:]), 1):
        key = individuals.get(index, ""), parts.get(index, "")
        if axis and columns.setdefault(key, {}).setdefault(axis, index) != index:
            raise UserError(f"{file} has two columns for the {axis} of {' '.join(key).strip()}. Keep one of them.")
    if not columns or any(
        not part or axes.keys() - {"likelihood"} != {"x", "y"} for (_, part), axes in columns.items()
    ):
        raise UserError(f"{file}: each body part needs its name above a column x and a column y. Fix the header.")
    return columns


def _parse_point(cells: dict[str, str], location: str) -> Point | None:
    """Return x, y and the visibility or likelihood, or None if both coordinates are empty."""
    is_missing = [cells[axis].casefold() in UNLABELLED_CELLS for axis in "xy"]
    if all(is_missing):
        return None
    try:
        # DeepLabCut writes no thousands separators, so a comma within a cell is a spreadsheet's decimal comma.
        values = {axis: float(cell.replace(",", ".")) for axis, cell in cells.items() if cell}
        if any(is_missing) or not all(map(math.isfinite, values.values())):
            raise ValueError
    except ValueError:
        raise UserError(f"{location} is at {cells['x']!r}, {cells['y']!r}. Give two numbers, or neither.") from None
    # A likelihood of exactly 0 or 1 would be read as a visibility.
    return values["x"], values["y"], min(max(values["likelihood"], 0.01), 0.99) if "likelihood" in values else 2.0
