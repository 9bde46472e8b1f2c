"""File access for all label formats: size limits, parsing, directory walks, and paths written on other machines."""

import contextlib
import functools
import json
import math
import os
import unicodedata
from collections import Counter
from collections.abc import Buffer, Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import yaml

from posenet.errors import UserError

MAX_ANNOTATION_BYTES = 4 * 10**9  # COCO's training file has 0.24 GB
MAX_CONVERTED_FILE_BYTES = 500 * 10**6  # a DeepLabCut CSV, or a labelme file with its embedded image
MAX_YAML_BYTES = 5 * 10**6
MAX_INSTANCES_PER_IMAGE = 2000
MAX_NAME_COUNTS = {"keypoint": 1000, "class": 10_000, "label": 11_000}  # a labelme label names either of the two
MAX_NAME_LENGTH = 200
MAX_TOTAL_KEYPOINTS = 250 * 10**6  # instances times keypoints; COCO-WholeBody has 35 million
MAX_FLOW_DEPTH = 50
MAX_FULLY_CHECKED_CHARACTERS = 10**6  # a search of a longer JSON file for duplicate keys would slow down start-up
SECTION_KEYS = ('"images"', '"annotations"', '"categories"', '"shapes"')

parse_cache = ContextVar[dict[object, Any] | None]("parse_cache", default=None)


def validate_names(source: Path, names: Collection[str], name_type: str) -> None:
    if len(names) > (max_count := MAX_NAME_COUNTS[name_type]):
        raise UserError(f"{source} has {len(names):,} {name_type} names. The limit is {max_count:,}.")
    if len(longest := max(names, key=len, default="")) > MAX_NAME_LENGTH:
        raise UserError(f"{source}: the {name_type} name {longest[:40]}... exceeds {MAX_NAME_LENGTH} characters.")


def validate_total_keypoints(source: Path | str, instance_count: int, keypoint_count: int) -> None:
    if instance_count * keypoint_count > MAX_TOTAL_KEYPOINTS:
        raise UserError(
            f"{source}: {instance_count:,} instances of {keypoint_count:,} keypoints exceed the limit of "
            f"{MAX_TOTAL_KEYPOINTS:,} keypoints in a split."
        )


@contextlib.contextmanager
def reuse_parsed_files() -> Iterator[None]:
    """Let discovery and all splits share each parsed file. The cache ends with the outermost block."""
    outer_cache = parse_cache.get()
    token = parse_cache.set({} if outer_cache is None else outer_cache)
    try:
        yield
    finally:
        parse_cache.reset(token)


def parse_once[*Arguments, T](parse: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """Memoize `parse` inside `reuse_parsed_files`. Callers must not modify its result."""

    @functools.wraps(parse)
    def parse_cached(*arguments: *Arguments) -> T:
        if (cache := parse_cache.get()) is None:
            return parse(*arguments)
        if (parse, arguments) not in cache:
            cache[parse, arguments] = parse(*arguments)
        return cache[parse, arguments]

    return parse_cached


def cache_content(path: Path, content: Buffer) -> None:
    """Inside `reuse_parsed_files`, store the content of an open file for the next `read_label_text` of `path`."""
    if (cache := parse_cache.get()) is not None and path.stat().st_size <= MAX_ANNOTATION_BYTES:
        cache[path] = bytes(content)


def read_label_text(path: Path, file_type: str, max_bytes: int = MAX_ANNOTATION_BYTES) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path} exceeds the limit of {max_bytes // 10**6:,} MB for a {file_type}. Split it.")
        text = ((parse_cache.get() or {}).pop(path, None) or path.read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Give the path of a {file_type}.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save the {file_type} as UTF-8.")
    return text


def find_duplicate[T](values: Iterable[T]) -> T | None:
    return next((value for value, count in Counter(values).items() if count > 1), None)


class UniqueKeyLoader(yaml.BaseLoader):
    """Rejects duplicate keys, and loads every scalar as a string: YAML would resolve a class named "no" to false."""

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level >= MAX_FLOW_DEPTH:  # the scanner's time grows with the square of the depth
            raise RecursionError
        super().fetch_flow_collection_start(token_class)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            key = find_duplicate(key_node.value for key_node, _ in node.value)
            first, second, *_ = (key_node.start_mark.line + 1 for key_node, _ in node.value if key_node.value == key)
            raise yaml.YAMLError(f"the key {key} occurs on both line {first} and line {second}")
        return mapping


def read_yaml(path: Path, file_type: str) -> Any:
    try:
        return yaml.load(read_label_text(path, file_type, MAX_YAML_BYTES), UniqueKeyLoader)
    except RecursionError:
        reason = "it is nested too deeply"
    except yaml.MarkedYAMLError as error:
        marked_messages = ((error.context, error.context_mark), (error.problem, error.problem_mark))
        reason = ", ".join(f"{message} at line {mark.line + 1}" for message, mark in marked_messages if mark)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
    raise UserError(f"{path} is not a valid {file_type}: {reason[:400]}. Fix it, or export it again.")


def read_json[T](
    path: Path, schema: type[T], file_type: str, max_bytes: int = MAX_ANNOTATION_BYTES, unique_keys: bool = False
) -> T:
    """Decode `path` as `schema`. With `unique_keys`, reject duplicate keys, of which msgspec keeps only the last.

    A long file is searched for duplicate keys only if one of `SECTION_KEYS` repeats.
    """

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) < len(pairs):
            key = find_duplicate(key for key, _ in pairs)
            raise UserError(f'{path} has the key "{key}" twice in one object. Merge the two values, or delete one.')

    text = read_label_text(path, file_type, max_bytes)
    try:
        content = msgspec.json.decode(text, type=schema, strict=False)
        if unique_keys and (len(text) <= MAX_FULLY_CHECKED_CHARACTERS or max(map(text.count, SECTION_KEYS)) > 1):
            json.loads(text, object_pairs_hook=reject_duplicate_keys, parse_int=len, parse_float=len)
    except RecursionError:
        raise UserError(f"{path} is not a valid {file_type}: it is nested too deeply.") from None
    except msgspec.DecodeError as error:
        hint = "" if isinstance(error, msgspec.ValidationError) else " JSON allows no NaN, Infinity or comments."
        raise UserError(f"{path} is not a valid {file_type}: {error}.{hint} Fix it, or export it again.") from error
    return content


def walk_directories(
    top: Path, suffixes: Collection[str] = (), should_enter: Callable[[str], bool] = bool, max_depth: float = math.inf
) -> Iterator[tuple[str, list[str]]]:
    """Yield `top` and its subdirectories in sorted order, each with the names of its files that have `suffixes`.

    `should_enter` filters subdirectories by name. Hidden entries and links to an ancestor directory are skipped.
    """
    endings = tuple(suffixes)
    for directory, subdirectories, names in os.walk(top, followlinks=True):
        is_deepest = len(Path(directory).parts) - len(top.parts) >= max_depth
        entered = (name for name in subdirectories if not name.startswith((".", "__MACOSX")) and should_enter(name))
        subdirectories[:] = [] if is_deepest else sorted(n for n in entered if not _is_link_cycle(Path(directory, n)))
        yield directory, sorted(name for name in names if name.lower().endswith(endings) and not name.startswith("."))


def _is_link_cycle(path: Path) -> bool:
    return path.is_symlink() and any(map(path.samefile, path.parents))


def walk_files(top: Path, suffixes: Collection[str], should_enter: Callable[[str], bool] = bool) -> Iterator[str]:
    for directory, names in walk_directories(top, suffixes, should_enter):
        yield from (f"{directory}{os.sep}{name}" for name in names)


def normalize_filename(name: str) -> str:
    """Return `name` case-folded and in NFC: Windows ignores letter case, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", name).casefold()


def get_basename(path_text: str) -> str:
    """Return the last segment of a path with either separator."""
    return path_text.replace("\\", "/").rpartition("/")[2]


class PathResolver:
    """Resolves paths that were written on another machine, listing each directory once."""

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = {}
        self._normalized_names: dict[str, dict[str, str]] = {}
        self._directories: dict[tuple[Path, str], Path | None] = {}

    def list_names(self, directory: Path | str) -> set[str]:
        if (key := str(directory)) not in self._names:
            self._names[key] = set(os.listdir(key) if Path(key).is_dir() else ())  # noqa: PTH208 - Paths are slow to make
        return self._names[key]

    def find_name(self, directory: Path | str, name: str) -> str | None:
        """Return the entry of this name, or else one that differs only in letter case or Unicode normalization."""
        if name in (names := self.list_names(key := str(directory))):
            return name
        if key not in self._normalized_names:
            self._normalized_names[key] = {normalize_filename(entry): entry for entry in sorted(names)}
        return name if (name := normalize_filename(name)) in names else self._normalized_names[key].get(name)

    def find_path(self, base: Path, path_text: str) -> str | None:
        """Return the existing path that `path_text` denotes, with either separator and in any letter case.

        An absolute or `..` path that does not exist is matched by its longest tail that exists under `base`.
        """
        head, slash, name = path_text.replace("\\", "/").rstrip("/").rpartition("/")
        if name in ("", ".", ".."):
            head, name = f"{head}{slash}{name}", ""
        head = head or slash
        if (base, head) not in self._directories:
            self._directories[base, head] = self._find_directory(base, head)
        directory = self._directories[base, head]
        if directory is None or not name:
            return str(directory) if directory else None
        entry = self.find_name(directory, name)
        return entry and f"{directory}{os.sep}{entry}"

    def _find_directory(self, base: Path, path_text: str) -> Path | None:
        if (base / path_text).is_dir():
            return base / path_text
        segments = [segment for segment in path_text.split("/") if segment not in ("", ".")]
        is_external = bool(PureWindowsPath(path_text).anchor) or segments[:1] == [".."]
        for start in range(len(segments) if is_external else 1):
            directory: Path | None = base
            for segment in segments[start:]:
                name = directory and self.find_name(directory, segment)
                directory = directory / name if directory and name else None
            if directory and directory.is_dir():
                return directory
        return None
