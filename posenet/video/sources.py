"""Resolution of the `source` option to image files, video files, URLs, webcams and iterables of frames.

A URL may contain a password, and so may any text that was meant as one. Messages therefore contain only redacted
URLs, and identify an invalid line of a source list by its number.
"""

import functools
import glob
import itertools
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from posenet.errors import UserError
from posenet.media.images import CAMERA_RAW_SUFFIXES, IMAGE_SUFFIXES, ImageLike

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".avi", ".divx", ".mkv", ".webm", ".wmv", ".asf", ".flv"),
    *(".mpg", ".mpeg", ".mpe", ".m1v", ".m2v", ".vob", ".ts", ".mts", ".m2t", ".m2ts", ".mxf", ".dv", ".ogv", ".dav"),
    *(".h264", ".264", ".avc", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".ivf", ".obu", ".y4m", ".gif", ".apng"),
}
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# A file with one of these suffixes is rejected by the image decoder, and is not passed to FFmpeg as a video.
UNSUPPORTED_IMAGE_SUFFIXES = {*CAMERA_RAW_SUFFIXES, ".jxl", ".pdf", ".svg", ".dcm"}
LIST_SUFFIXES = (".txt", ".streams")
POSES_FILE = "poses.jsonl"  # its presence identifies an output directory
MAX_CAMERAS = 1000  # each has a thread, a connection and a decoder
MAX_WEBCAM_DIGITS, MAX_JPEG_SIDE = 4, 65500
MAX_LIST_BYTES, MAX_LINE_LENGTH = 50 * 10**6, 8192

REDACTED = "***"
IPV4 = r"\d+\.\d+\.\d+\.\d+"
URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
URL_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", re.IGNORECASE)
# A URL with a mistyped or missing scheme is recognised by its credentials, its query or its host.
URL_LIKE = re.compile(
    rf":.*@|://|[?;&#].*=|%3A|(^|=\W*)(({IPV4}|[\w.-]+:\d+)/|(rt[sm]p|http)s?[:/])", re.IGNORECASE | re.DOTALL
)

LIST_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*[^,\s]))""")
COMMENT_START = re.compile(r"\s#")
QUOTED_SOURCE = re.compile(r"""(?:"([^"]+)"|'([^']+)')\s*(?:#.*)?""")
NAMED_SOURCE = re.compile(r"""(?:"([^"]+)"\s*|'([^']+)'\s*|([^=]+))=(.*)""")
URL_FRAGMENT = re.compile(r"://|:\S*@|/\S*\?")  # `=` also occurs in the query of a URL that lacks its scheme


@dataclass(frozen=True)
class Source:
    type: Literal["image", "video", "url", "webcam", "frames"]
    name: str  # safe to print and store
    location: str = field(repr=False)  # may contain a password
    relative_path: Path  # from which the names of output files are derived
    images: Iterable[ImageLike] = field(default=(), repr=False)  # the caller's frames

    @property
    def is_camera(self) -> bool:
        """Whether it is read by a camera thread. That includes the URL of a recording."""
        return self.type in ("url", "webcam")


SourceGroup = list[Source]  # sources that are read sequentially, such as the files of a directory


class NameRegistry:
    """Makes the names of output files unique."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def reserve_name(self, stem: str, suffix: str = "") -> str:
        """Return `stem + suffix`, with a number between them if that name is reserved in any letter case."""
        candidates = (stem + (f"-{number}" if number > 1 else "") + suffix for number in itertools.count(1))
        name = next(name for name in candidates if name.casefold() not in self._names)
        self._names.add(name.casefold())
        return name


def select_image_suffix(source: Source, image: np.ndarray) -> str:
    is_png = source.relative_path.suffix.lower() == ".png" or max(image.shape) > MAX_JPEG_SIDE
    return ".png" if is_png else ".jpg"


def resolve_sources(source: Any, skipped_paths: dict[Path, str] | None = None, every: int = 1) -> list[SourceGroup]:
    """Return a group for each entry of `source`, with one image file in `every` and with unique source names.

    `source` is a single entry, a list, a mapping from names to entries, or the path of a source list.
    """
    entries = _list_entries(source)
    if not entries:
        raise UserError("source= is an empty list. Pass a file, a directory, a URL or a webcam number.")
    groups, name_counts = [], Counter[str]()
    for position, (name, entry) in enumerate(entries, 1):
        group = find_sources(entry, skipped_paths) if _is_location(entry) else [_create_frames_source(entry)]
        if name is not None and len(group) > 1:
            raise UserError(f"The source named {name} matches {len(group)} files. A name requires one video or camera.")
        if name is not None:
            group = [replace(group[0], name=name, relative_path=Path(f"{_sanitize_file_stem(name)}.mp4"))]
        elif group[0].type == "url" and len(entries) > 1:
            group = [replace(group[0], relative_path=Path(f"stream{position}"))]
        image_indices = itertools.count()
        group = [member for member in group if member.type != "image" or next(image_indices) % every == 0]
        groups.append([replace(member, name=_reserve_name(member.name, name_counts)) for member in group])
    if (camera_count := sum(group[0].is_camera for group in groups)) > MAX_CAMERAS:
        raise UserError(f"source= lists {camera_count} URLs and webcams, over the limit of {MAX_CAMERAS}. Split it.")
    return groups


def find_sources(location: str | Path | int, skipped_paths: dict[Path, str] | None = None) -> SourceGroup:
    """Return the sources at a file, a directory tree, a glob, a URL or a webcam number. Files are sorted by path.

    Every other path in the directory or glob is logged, and added to `skipped_paths` with the reason.
    """
    text = str(location)
    if URL_SCHEME.match(url := text.strip()):
        return [Source("url", redact_url(url), url, Path("stream"))]
    try:
        path = Path(text).expanduser() if text.startswith("~/") else Path(text)
        if path.is_file():
            return [_create_file_source(path, path.parent)]
        if text.isdecimal() and len(text) <= MAX_WEBCAM_DIGITS and not path.exists():
            return [Source("webcam", f"webcam {text}", text, Path(f"webcam{text}"))]
        root, media_paths, skip_reasons = _list_media(path)
    except OSError as error:  # its message would contain a mistyped URL
        raise UserError(f"Cannot read source={redact_url(text)}: {error.strerror}.") from None
    warning = _describe_skipped_paths(skip_reasons)
    if not media_paths:
        hint = warning or "Pass a file, a directory, a glob, a URL or a webcam number."
        raise UserError(f"source={redact_url(text)} matches no image or video. {hint}")
    if warning:
        log.warning(warning)
    if skipped_paths is not None:
        skipped_paths |= skip_reasons
    return [_create_file_source(media_path, root) for media_path in media_paths]


def redact_url(text: str) -> str:
    """Return only the scheme, host and port of a URL, because its path and query may contain secrets too.

    Text that does not resemble a URL, such as a file path, is returned unchanged.
    """
    if not URL_LIKE.search(text):
        return text
    scheme = match[0] if (match := URL_SCHEME.match(text)) else ""
    authority, path = _split_authority(text.removeprefix(scheme))
    host = authority.rpartition("@")[2]
    # A later @ may end a password that contains a /, in which case `host` is a part of the credentials.
    is_unambiguous = "@" not in path or re.fullmatch(rf"{IPV4}(:\d+)?|[^:@]+", authority)
    if not (is_unambiguous and URL_HOST.fullmatch(host)):
        return scheme + REDACTED
    return scheme + host + (f"/{REDACTED}" if path.strip("/") else "")


def _split_authority(url_without_scheme: str) -> tuple[str, str]:
    authority = re.split(r"[/?#]", url_without_scheme, maxsplit=1)[0]
    return authority, url_without_scheme.removeprefix(authority)


def _list_entries(source: Any) -> list[tuple[str | None, Any]]:
    """Return the optional name and the value of each entry of `source`."""
    if isinstance(source, Mapping):
        return [(str(name), entry) for name, entry in source.items()]
    if isinstance(source, list | tuple) and not (source and _is_image(source[0])):
        return [(None, entry) for entry in source]
    if isinstance(source, str) and source[:1] + source[-1:] == "[]" and not os.path.lexists(source):
        return [(None, entry) for entry in _split_list(source[1:-1])]
    if _is_location(source) and str(source).lower().endswith(LIST_SUFFIXES) and os.path.lexists(source):
        return list(read_source_list(Path(source)))
    return [(None, source)]


def _split_list(text: str) -> list[str]:
    """Return the comma-separated, optionally quoted items of a command-line list."""
    items = ["".join(groups) for groups in LIST_ITEM.findall(text)]
    for position, (previous, item) in enumerate(itertools.pairwise(items), 2):
        is_number_or_glob = re.fullmatch(r"\d\d?|[^@&=]*\*[^@&=]*\.\w+", item)
        if URL_SCHEME.match(previous) and not (URL_SCHEME.match(item) or os.path.lexists(item) or is_number_or_glob):
            # `item` may be the rest of a password.
            raise UserError(f"Item {position} of source= is not a file or a camera. Quote a URL that contains a comma.")
    return items


def _is_location(entry: Any) -> bool:
    return isinstance(entry, str | os.PathLike | int)


def _is_image(item: Any) -> bool:
    return isinstance(item, Image.Image) or (isinstance(item, np.ndarray) and item.ndim < 4)


def _create_file_source(path: Path, root: Path) -> Source:
    is_image = path.suffix.lower() in IMAGE_SUFFIXES or path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES
    return Source("image" if is_image else "video", str(path), str(path.absolute()), path.relative_to(root))


def _create_frames_source(images: Any) -> Source:
    if _is_image(images) or not isinstance(images, Iterable):
        raise UserError(
            "source must be a path, a URL, a webcam number or an iterable of frames, "
            f"not one {type(images).__name__}. For a single image, call the model itself."
        )
    return Source("frames", "frames", "", Path("frames"), list(images) if isinstance(images, np.ndarray) else images)


def _reserve_name(name: str, name_counts: Counter[str]) -> str:
    """Return `name`, numbered if it is already in `name_counts`."""
    name_counts[name] += 1
    return name if name_counts[name] == 1 else _reserve_name(f"{name} ({name_counts[name]})", name_counts)


def _sanitize_file_stem(name: str) -> str:
    """Return `name` as one non-hidden path component, without the characters that Windows forbids."""
    return re.sub(r'[\0-\x1f/\\:*?"<>|]', "-", name).strip(". ") or "source"


def _list_media(path: Path) -> tuple[Path, list[Path], dict[Path, str]]:
    """Return the root of the directory or glob `path`, its sorted media files, and why each other path is skipped."""
    root = next((directory for directory in (path, *path.parents) if directory.is_dir()), Path())
    entries = _walk_directory(root) if root == path else _match_glob(root, str(path.relative_to(root)))
    reasons = {
        entry: reason or ("" if entry.suffix.lower() in MEDIA_SUFFIXES else "not a supported image or video suffix")
        for entry, reason in sorted(entries)
    }
    skipped_paths = {entry: reason for entry, reason in reasons.items() if reason}
    return root, [entry for entry in reasons if entry not in skipped_paths], skipped_paths


def _walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[Path, str]]:
    """Yield each file and each skipped directory, with the reason to skip it or "". Symbolic links are followed."""
    if (resolved := directory.resolve()) in ancestors:
        yield directory, "a link to an ancestor directory"
        return
    try:
        entries = list(os.scandir(directory))
    except OSError as error:
        yield directory, str(error.strerror).lower()
        return
    for entry in entries:
        path = directory / entry.name
        if entry.name.startswith("."):  # such as macOS's ._image.jpg
            yield path, "hidden"
        elif not entry.is_dir():
            yield path, ""
        elif _is_output_directory(path):
            yield path, "earlier predictions"
        else:
            yield from _walk_directory(path, (*ancestors, resolved))


def _match_glob(root: Path, pattern: str) -> set[tuple[Path, str]]:
    """Return the matches of `pattern` under `root`, each with the reason to skip it or ""."""
    is_output_directory, entries = functools.cache(_is_output_directory), set()
    # Unlike Path.glob, this matches hidden files only if the pattern names them, as a shell does.
    for match in map(Path, glob.glob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207
        if outputs := [root / parent for parent in match.parents[:-1] if is_output_directory(root / parent)]:
            entries.add((outputs[-1], "earlier predictions"))
        elif not (root / match).is_dir():
            entries.add((root / match, ""))
        elif "**" not in pattern:
            entries.add((root / match, "a directory, and the glob is not recursive"))
    return entries


def _is_output_directory(directory: Path) -> bool:
    return os.path.isfile(directory / POSES_FILE)  # noqa: PTH113 - Path.is_file raises in an unreadable directory


def _describe_skipped_paths(skipped_paths: dict[Path, str]) -> str:
    """Return a line for each reason. It has an example of each suffix, so that label files cannot mask an image."""
    paths_by_reason = defaultdict[str, list[Path]](list)
    for path, reason in skipped_paths.items():
        paths_by_reason[reason].append(path)
    lines = []
    for reason, paths in paths_by_reason.items():
        examples = sorted({*paths[:3], *{path.suffix: path for path in reversed(paths)}.values()})[:20]
        remainder = f" and {len(paths) - len(examples)} more" if len(paths) > len(examples) else ""
        lines.append(f"Skipped ({reason}): {', '.join(map(str, examples))}{remainder}.")
    return "\n".join(lines)


def read_lines(path: Path, max_bytes: int, description: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each non-blank line. `description` names the file's role in errors."""
    prefix = f"Cannot read {path} as {description}"
    size_error = UserError(f"{prefix}: it exceeds the limit of {max_bytes // 10**6} MB.")
    try:
        if path.stat().st_size > max_bytes:
            raise size_error
        with path.open(encoding="utf-8-sig") as file:
            character_count = 0  # a pipe has no size
            for line_number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
                if (character_count := character_count + len(line)) > max_bytes:
                    raise size_error
                if len(line) > MAX_LINE_LENGTH:
                    raise UserError(f"{prefix}: line {line_number} exceeds the limit of {MAX_LINE_LENGTH} characters.")
                if line := line.strip():
                    yield line_number, line
    except UnicodeError:
        raise UserError(f"{prefix}: it is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{prefix}: {error.strerror}.") from None


def read_source_list(path: Path) -> list[tuple[str | None, str | Path]]:
    """Return the optional name and the source of each `[NAME =] SOURCE [# comment]` line."""
    entries = []
    for line_number, line in read_lines(path, MAX_LIST_BYTES, "a list of sources"):
        if not line.startswith("#"):
            try:
                entries.append(_parse_line(line, path.parent))
            except UserError as error:
                raise UserError(f"{path}, line {line_number}: {error}.") from None
    if not entries:
        raise UserError(f"{path} lists no sources. Write one file, directory, URL or webcam number on each line.")
    return entries


def _parse_line(line: str, directory: Path) -> tuple[str | None, str | Path]:
    unnamed_source = _parse_source(line, directory)
    match = (
        None if isinstance(unnamed_source, str) and URL_SCHEME.match(unnamed_source) else NAMED_SOURCE.fullmatch(line)
    )
    name = (match[1] or match[2] or match[3]).strip() if match else ""
    is_named = match and name and not URL_FRAGMENT.search(name)
    named_source = _parse_source(match[4].strip(), directory) if match and is_named else None
    if unnamed_source and named_source:
        raise UserError("it can be read both as a source and as NAME = SOURCE. Quote the name or the source")
    if named_source:
        return name, named_source
    if unnamed_source:
        return None, unnamed_source
    if URL_SCHEME.search(line):
        raise UserError("text precedes the URL. Write NAME = URL, and quote a name that contains =")
    raise UserError(
        f"{'the text after = is' if is_named else 'it is'} not a URL, a webcam number or the path of an existing "
        "image, video or directory. Write a camera as NAME = rtsp://USER:PASSWORD@HOST/PATH"
    )


def _parse_source(text: str, directory: Path) -> str | Path | None:
    """Return the URL, webcam number or existing path that `text` starts with, if only a comment follows it."""
    if quoted := QUOTED_SOURCE.fullmatch(text):
        candidates = [quoted[1] or quoted[2]]
    else:  # a file name may contain " #"
        candidates = [*(text[: comment.start()].rstrip() for comment in COMMENT_START.finditer(text)), text]
    if URL_SCHEME.match(candidates[0]):
        return _validate_url(candidates[0])
    for candidate in filter(None, reversed(candidates)):
        for path in (directory / candidate, Path(candidate)):
            if _has_files(path.expanduser() if candidate.startswith("~/") else path):
                return path
    return candidates[0] if re.fullmatch(r"[0-9]{1,3}", candidates[0]) else None


def _validate_url(url: str) -> str:
    host_and_path = url.partition("://")[2].rpartition("@")[2]
    if re.search(r"\s", host_and_path):
        raise UserError("text follows the URL. Start a comment with #, and write a space in a URL as %20")
    authority = _split_authority(url.partition("://")[2])[0]
    if not (URL_HOST.fullmatch(authority.rpartition("@")[2]) or url.lower().startswith("file:")):
        raise UserError(
            "the URL's host or port is invalid. Write rtsp://USER:PASSWORD@HOST/PATH, "
            "with / ? # in the password as %2F %3F %23"
        )
    return url


def _has_files(path: Path) -> bool:
    """Return whether `path` exists, or is a glob that matches media files."""
    try:
        return os.path.lexists(path) or bool(re.search(r"[*?[]", str(path)) and _list_media(path)[1])
    except OSError, ValueError:  # such as a name that is too long
        return False
