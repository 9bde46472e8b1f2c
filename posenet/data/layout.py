"""Inference of a data set's layout from path names: its splits, and the image directory of a COCO file."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from posenet.data.files import PathResolver, get_basename, normalize_filename, walk_directories
from posenet.data.readers.coco import read_image_names
from posenet.errors import UserError

SPLIT_WORDS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLIT_PATTERNS = {
    split: re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])", re.IGNORECASE) for split, words in SPLIT_WORDS.items()
}
GENERIC_WORDS = re.compile(r"images?|imgs?|frames?|(?<![a-z])data(?![a-z])")
MAX_LISTED_PATHS = 6
SAMPLE_SIZE = 50  # image names that are looked up in each candidate directory
MAX_DEPTH = 3  # as in data/images/val
CUSTOM_HINT = "Give data=custom data.{0}.annotations=FILE data.{0}.images=DIR, and likewise for the other split."


class ImageMatch(NamedTuple):
    path: str
    is_exact: bool  # false if only the basename of `file_name` exists


def get_split_name(name: str) -> str | None:
    """Return the split that a word of `name` denotes."""
    return next((split for split, pattern in SPLIT_PATTERNS.items() if pattern.search(name)), None)


def find_splits(path: Path, default_split: str) -> dict[str, Path]:
    """Return `path` and its counterpart in the other split, or only `path`, as `default_split`."""
    if val := _find_counterpart(path, "train", "val"):
        return {"train": path, "val": val}
    if train := _find_counterpart(path, "val", "train"):
        return {"train": train, "val": path}
    return {default_split: path}


def _find_counterpart(path: Path, split: str, other_split: str) -> Path | None:
    """Return the path whose name or parent has a word for `other_split` instead of the word for `split`."""
    pattern, tail, resolver = SPLIT_PATTERNS[split], f"{path.parent.name}/{path.name}", PathResolver()
    tails = {f"{path.parent.name}/{pattern.sub(word, path.name)}" for word in SPLIT_WORDS[other_split]}
    tails |= {pattern.sub(word, tail) for word in SPLIT_WORDS[other_split]}
    matches = sorted(filter(None, {resolver.find_path(path.parent.parent, name) for name in tails - {tail}}))
    if len(matches) > 1:
        hint = CUSTOM_HINT.format(other_split)
        raise UserError(f"Both {matches[0]} and {matches[1]} could be the {other_split} split. {hint}")
    return Path(matches[0]) if matches else None


def find_split_directories(root: Path, label_files: Iterable[Path], default_split: str) -> dict[str, Path]:
    """Return the directory of each split, for a format with many `label_files` under `root`.

    Subdirectories are pooled only if no name suggests a split. The result may include "test".
    """
    members = defaultdict(set)
    for directory in {file.parent for file in label_files}:
        segments = directory.relative_to(root).parts
        depth = next((index + 1 for index, segment in enumerate(segments) if get_split_name(segment)), 0)
        split = get_split_name(segments[depth - 1]) if depth else None
        members[split].add(root.joinpath(*segments[:depth]) if depth else directory)
    has_train = any(normalize_filename(path.name) in SPLIT_WORDS["train"] for path in members.get("train", ()))
    if not (has_train or members.keys() & {"val", "test"}):
        return find_splits(root, default_split)
    if None not in members and all(len(paths) == 1 for paths in members.values()):
        splits = {str(split): paths.pop() for split, paths in members.items()}
        if splits.keys() >= {"train", "val"}:
            return splits
        if "train" in splits or len(splits) == 1:
            path = splits.pop("train") if "train" in splits else splits.popitem()[1]
            return splits | find_splits(path, default_split)
    directories = set().union(*members.values())
    train, val = (min(members[split]) if split in members else "DIR" for split in ("train", "val"))
    raise UserError(
        f"{root} has labels in {format_paths(directories, root)}, and can be read in two ways. "
        f"To train on one directory, give data={train}. To train on all except the validation directory, give "
        f"data=custom with data.train.annotations and data.train.images set to {root}, and data.val.annotations and "
        f"data.val.images set to {val}."
    )


def format_paths(paths: Iterable[Path], root: Path) -> str:
    names = sorted(str(path.relative_to(root)) for path in paths)
    remainder = f" and {len(names) - MAX_LISTED_PATHS:,} more" if len(names) > MAX_LISTED_PATHS else ""
    return ", ".join(names[:MAX_LISTED_PATHS]) + remainder


def find_image_directories(files: Mapping[str, Path]) -> dict[str, Path]:
    """Return the image directory of each split's COCO file. Raise if a `file_name` matches two different images."""
    resolver, directories = PathResolver(), {}
    names = {split: read_image_names(file) for split, file in files.items()}
    for split, file in files.items():
        sample = names[split][:SAMPLE_SIZE]
        words = _split_words(file.stem.replace("test-dev", "test"))  # COCO's test-dev images are in test2017
        words |= _split_words(file.parent.name) if get_split_name(file.parent.name) else set()
        candidates = [file.parent, *_list_candidates(file.parent, words)]
        if not any(all(_match_image(candidate, name, resolver) for name in sample) for candidate in candidates):
            candidates += [file.parent.parent, *_list_candidates(file.parent.parent, words)]
        directories[split] = _choose_directory(file, split, candidates, sample, resolver)
    # Names that both splits resolve in one directory may refer to a sibling directory of any name.
    if len(files) == 2 and (directory := directories["val"]) == directories["train"]:
        shared_names = sorted(set(names["train"]) & set(names["val"]))[:SAMPLE_SIZE]
        parent = directory if directory == files["val"].parent else directory.parent
        siblings = [Path(path) for path, _ in walk_directories(parent, max_depth=1)][1:] if shared_names else []
        _choose_directory(files["val"], "val", [directory, *siblings], shared_names, resolver)
    return directories


def _split_words(name: str) -> set[str]:
    name = GENERIC_WORDS.sub(" ", normalize_filename(name))
    for split, pattern in SPLIT_PATTERNS.items():
        name = pattern.sub(split, name)
    return set(re.findall(r"[^\W_]+", name))


def _list_candidates(directory: Path, words: set[str]) -> list[Path]:
    """Return the subdirectories of `directory` whose names consist of `words` and generic words."""
    walk = walk_directories(directory, should_enter=lambda name: _split_words(name) <= words, max_depth=MAX_DEPTH)
    return [Path(path) for path, _ in walk][1:]


def _match_image(directory: Path, name: str, resolver: PathResolver) -> ImageMatch | None:
    exact_path = resolver.find_path(directory, name)
    path = exact_path or resolver.find_path(directory, get_basename(name))
    return ImageMatch(path, bool(exact_path)) if path and Path(path).is_file() else None


def _choose_directory(
    file: Path, split: str, candidates: list[Path], names: Sequence[str], resolver: PathResolver
) -> Path:
    """Return the first of the `candidates` that match the most `names`. Raise if another has different images."""
    matches = {candidate: [_match_image(candidate, name, resolver) for name in names] for candidate in candidates}

    def count_matches(candidate: Path) -> tuple[int, int]:
        return sum(map(bool, matches[candidate])), sum(match.is_exact for match in matches[candidate] if match)

    best, hint = max(candidates, key=count_matches), CUSTOM_HINT.format(split)
    if names and not any(matches[best]):
        raise UserError(f"Cannot find the images of {file}, such as {names[0]}, in the directories near it. {hint}")
    for alternatives in matches.values():
        for name, match, other in zip(names, matches[best], alternatives, strict=True):
            is_alternative = match and other and other.is_exact >= match.is_exact and other.path != match.path
            if match and other and is_alternative and not filecmp.cmp(match.path, other.path, shallow=False):
                raise UserError(f"{file} lists {name}, which can be {match.path} or {other.path}; they differ. {hint}")
    return best
