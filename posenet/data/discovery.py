"""Discovery of the `data` options from `data=PATH`. A directory that can be read in two ways is rejected."""

import filecmp
import mmap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from posenet.data.files import cache_content, normalize_filename, parse_once, walk_files
from posenet.data.layout import (
    find_image_directories,
    find_split_directories,
    find_splits,
    format_paths,
    get_split_name,
)
from posenet.data.readers.deeplabcut import CONFIG_FILE, find_label_files, find_project_directory, read_project_config
from posenet.data.readers.yolo import LABEL_STUDIO_FILE, find_coco_files, read_yolo_config
from posenet.errors import UserError
from posenet.media.images import IMAGE_SUFFIXES

YAML_SUFFIXES = (".yaml", ".yml")
COCO_FILES = ("person_keypoints_train2017.json", "person_keypoints_val2017.json")
COCO_OTHER_TASKS = {f"{task}_{split}2017.json" for task in ("instances", "captions") for split in ("train", "val")}
# These can contain 100,000 files, and a search for further label files would slow down start-up.
YOLO_DIRECTORIES, COCO_DIRECTORIES = ("images", "labels"), ("train2017", "val2017", "test2017")
FORMATS = "a YOLO data.yaml, a COCO .json file, DeepLabCut's CSV or a directory of labelme's JSON"


def discover_data_options(path: Path, for_evaluation: bool = False) -> dict[str, Any]:
    """Return the `data` options for a label file or a directory of labels. `name` is a choice of conf/data.

    Labels without a second split are the training split, or with `for_evaluation` the validation split.
    """
    path, default_split = path.expanduser().absolute(), "val" if for_evaluation else "train"
    suffix = normalize_filename(path.suffix)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give data= {FORMATS}, or a directory that contains one.")
    if path.is_dir():
        return _discover_directory(path, default_split)
    if path.name == CONFIG_FILE and find_label_files(path.parent):
        return _get_deeplabcut_options(path.parent, default_split)
    if suffix == ".csv":
        return _get_custom_options(find_splits(path, default_split), find_project_directory)
    if suffix in YAML_SUFFIXES:
        return {"name": "yolo", "file": str(path)}
    if suffix != ".json":
        raise UserError(f"{path} is of a type that posenet does not read. Give {FORMATS}.")
    if _detect_format(path) == "labelme":
        return _get_labelme_options(path.parent, _classify_files(path.parent)["labelme"], default_split)
    return _get_json_options(path, default_split)


def _discover_directory(directory: Path, default_split: str) -> dict[str, Any]:
    files = _classify_files(directory)
    yaml_files = _drop_copies(files["yolo"], directory)
    # A data.yaml beside Label Studio's notes.json describes the same label files.
    exports = [file for file in files["label_studio"] if file.parent not in {other.parent for other in yaml_files}]
    csv_files = find_label_files(directory)
    has_labels = yaml_files or exports or csv_files or files["labelme"] or files["coco"]
    json_files = files["coco"] + exports if has_labels else files["image_list"]
    json_files, unread_files = _select_json_files(json_files, yaml_files, directory)
    sources = [*yaml_files, *json_files, *csv_files[:1], *files["labelme"][:1]]
    if len(sources) > 1:
        raise UserError(
            f"{directory} contains several label sets: {format_paths(sources, directory)}. Give data= one of these "
            "files, or data=custom with data.train.annotations and data.val.annotations for a pair."
        )
    if not sources:
        others = f" (not {format_paths(files['other'], directory)})" if files["other"] else ""
        raise UserError(f"{directory} contains no labels that posenet reads{others}. Give data= {FORMATS}.")
    _print_unread_paths(unread_files)
    if csv_files:
        return _get_deeplabcut_options(directory, default_split)
    if files["labelme"]:
        return _get_labelme_options(directory, files["labelme"], default_split)
    return {"name": "yolo", "file": str(sources[0])} if yaml_files else _get_json_options(sources[0], default_split)


def _classify_files(directory: Path) -> dict[str, list[Path]]:
    """Return the JSON and YAML files under `directory` by format, shallowest first."""
    top_yamls = [file for file in directory.iterdir() if normalize_filename(file.suffix) in YAML_SUFFIXES]
    is_coco = any((directory / "annotations" / name).exists() for name in COCO_FILES)
    skipped = (YOLO_DIRECTORIES if "yolo" in map(_detect_format, top_yamls) else ()) + COCO_DIRECTORIES * is_coco
    paths = map(Path, walk_files(directory, (".json", *YAML_SUFFIXES), lambda name: name not in skipped))
    files = defaultdict(list)
    for file in sorted(paths, key=lambda path: len(path.parts)):
        if not (is_coco and file.name in COCO_OTHER_TASKS):
            files[_detect_format(file)].append(file)
    return files


@parse_once
def _detect_format(file: Path) -> str:
    """Identify the format by its keys without parsing, so that a corrupt label file is not skipped."""
    if not file.is_file() or not file.stat().st_size:
        return "other"
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:

        def contains_key(key: str) -> bool:
            encoding = "utf-16-le" if b"\0" in content[:4] else "ascii"  # the reader rejects UTF-16 with a hint
            return content.find(key.encode(encoding).rstrip(b"\0")) >= 0

        if normalize_filename(file.suffix) in YAML_SUFFIXES:
            label_format = "yolo" if any(map(contains_key, ("kpt_shape", "Kpt_shape", "KPT_SHAPE"))) else "other"
        elif contains_key('"file_name"'):
            label_format = "coco" if contains_key('"keypoints"') else "image_list"
        elif file.name == LABEL_STUDIO_FILE and contains_key('"categories"'):
            label_format = "label_studio"
        else:
            return "labelme" if contains_key('"shapes"') and contains_key('"imagePath"') else "other"
        if label_format in ("yolo", "coco", "label_studio"):
            cache_content(file, content)
        return label_format


def _drop_copies(files: Sequence[Path], root: Path) -> list[Path]:
    """Keep the first of equal files, unless they belong to different splits or to sibling directories."""

    def is_copy(file: Path, original: Path) -> bool:
        is_nearby = original.parent in (file.parent, file.parent.parent)
        is_same_split = _get_split(file, root) == _get_split(original, root)
        return is_nearby and is_same_split and filecmp.cmp(file, original, shallow=False)

    return [file for index, file in enumerate(files) if not any(is_copy(file, other) for other in files[:index])]


def _get_split(file: Path, root: Path) -> str | None:
    """Return the split that `file`'s path names. The name of `root`, such as open_field_test, does not count."""
    return next(filter(None, map(get_split_name, reversed(file.relative_to(root).parts))), None)


def _select_json_files(files: Sequence[Path], yaml_files: Sequence[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """Return one file for each data set, and the evaluation-only files that accompany another data set."""
    files = _drop_copies(files, root)
    for yaml_file in yaml_files if files else ():
        listed = {file.resolve() for file in find_coco_files(yaml_file, read_yolo_config(yaml_file)).values()}
        files = [file for file in files if file.resolve() not in listed]
    train_files = [file for file in files if _get_split(file, root) == "train"]
    paired = {val.resolve() for file in train_files if (val := find_splits(file, "train").get("val"))}
    files = [file for file in files if file in train_files or file.resolve() not in paired]
    auxiliary_splits = ("val", "test") if yaml_files else ("test",) if train_files else ()
    unread_files = [file for file in files if _get_split(file, root) in auxiliary_splits]
    return [file for file in files if file not in unread_files], unread_files


def _print_unread_paths(paths: Sequence[Path]) -> None:
    for path in paths:
        print(f"data:    {path} is not read. Give it as data= to evaluate on it.")


def _get_custom_options(splits: Mapping[str, Path], find_images: Callable[[Path], Path]) -> dict[str, Any]:
    options = {split: {"annotations": "", "images": ""} for split in ("train", "val")}
    options |= {split: {"annotations": str(path), "images": str(find_images(path))} for split, path in splits.items()}
    return {"name": "custom", **options}


def _get_json_options(file: Path, default_split: str) -> dict[str, Any]:
    if file.name in COCO_FILES and file.parent.name == "annotations" and (file.parents[1] / "val2017").is_dir():
        return {"name": "coco", "root": str(file.parents[1])}
    splits = find_splits(file, default_split)
    if file.name == LABEL_STUDIO_FILE:
        return _get_custom_options(splits, lambda path: path.parent / "images")
    directories = {splits[split]: directory for split, directory in find_image_directories(splits).items()}
    return _get_custom_options(splits, directories.__getitem__)


def _select_split_directories(root: Path, label_files: Sequence[Path], default_split: str) -> dict[str, Path]:
    splits = find_split_directories(root, label_files, default_split)
    _print_unread_paths([splits.pop("test")] if "test" in splits else [])
    return splits


def _get_deeplabcut_options(directory: Path, default_split: str) -> dict[str, Any]:
    splits = {default_split: directory}
    if not read_project_config(find_project_directory(directory)).video_sets:
        splits = _select_split_directories(directory, find_label_files(directory), default_split)
    return _get_custom_options(splits, find_project_directory)


def _get_labelme_options(directory: Path, label_files: Sequence[Path], default_split: str) -> dict[str, Any]:
    return _get_custom_options(_select_split_directories(directory, label_files, default_split), _find_labelme_images)


def _find_labelme_images(directory: Path) -> Path:
    """Return the image directory, which is `directory` unless labelme was given a separate output directory."""
    candidates = (directory, directory.parent / "images", directory.parent.parent / "images" / directory.name)
    return next((path for path in candidates if any(walk_files(path, IMAGE_SUFFIXES))), directory)
