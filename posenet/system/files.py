"""Output files and directories: writes survive a crash, nothing is overwritten, and no two commands share one."""

import hashlib
import itertools
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from posenet.errors import UserError

LOCK_FILE = ".lock"
MAX_NAME_LENGTH = 100  # of a generated directory name
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield temporary_path
        publish_file(temporary_path, path, overwrite=True)
    finally:
        temporary_path.unlink(missing_ok=True)


def publish_file(source: Path, target: Path, overwrite: bool) -> None:
    """Move `source` to `target` on the same file system. Without `overwrite`, raise FileExistsError if it exists."""
    with source.open("r+b") as file:
        os.fsync(file.fileno())
    if not overwrite:
        target.touch(exist_ok=False)  # O_EXCL: exactly one concurrent caller succeeds
    source.replace(target)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8. Surrogates, which undecodable file names contain, are escaped."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


class AppendOnlyFile:
    """An unbuffered file that contains only complete records, even if the process is killed or the disk is full."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("ab", buffering=0)

    def append(self, record: bytes) -> None:
        start_offset, remaining = self._file.tell(), memoryview(record)
        try:
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            self._file.truncate(self._file.seek(start_offset))
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def close(self) -> None:
        self._file.close()


def sanitize_directory_name(text: str) -> str:
    """Return a directory name that needs no quoting in a shell or a Hydra override."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")


def quote_shell_path(path: Path) -> str:
    return shlex.quote(str(path))


def escape_csv_formula(text: str) -> str:
    """Return `text`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text


@contextmanager
def open_output_directory(
    requested: Path | None, command: str, name: str, hint: str, reuse: bool = False
) -> Iterator[Path]:
    """Reserve and lock an output directory. Without `reuse`, raise UserError with `hint` unless it is empty."""
    if requested and not requested.is_dir():
        require_empty_directory(requested, hint)
    with reserve_directory(requested, command, name) as directory, lock_directory(directory, LOCK_FILE):
        if not reuse:
            require_empty_directory(directory, hint)
        yield directory


@contextmanager
def reserve_directory(requested: Path | None, command: str, name: str = "") -> Iterator[Path]:
    """Create an output directory. On exit, remove the created directories that are still empty."""
    base = requested or Path("runs", command)
    missing = [directory for directory in (base, *base.parents) if not directory.exists()]
    directory = create_output_directory(requested, command, name)
    try:
        yield directory
    finally:
        with suppress(OSError):  # stops at the first non-empty directory
            for created in missing if requested else [directory, *missing]:
                created.rmdir()


def create_output_directory(requested: Path | None, command: str, name: str = "") -> Path:
    """Create and return `requested` or, if it is None, runs/COMMAND/NAME-TIMESTAMP."""
    if requested is None:
        return create_numbered_directory(Path("runs", command), f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    requested.mkdir(parents=True, exist_ok=True)
    return requested


def create_numbered_directory(parent: Path, name: str) -> Path:
    """Create and return the first of `name`, `name-2`, `name-3`... that does not exist."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        directory = parent / (sanitize_directory_name(name) + (f"-{number}" if number > 1 else ""))
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def require_empty_directory(directory: Path | None, hint: str) -> None:
    """Raise UserError unless `directory` is missing or empty. Dotfiles, such as a stale lock file, are ignored."""
    if directory and directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*"))):
        raise UserError(f"The output directory {directory} is in use and is not overwritten. Change out=, or {hint}.")


@contextmanager
def hold_lock_file(directory: Path, lock_name: str = LOCK_FILE, wait: bool = False) -> Iterator[None]:
    """Hold the lock file `lock_name` in `directory`. Without `wait`, raise UserError if another process holds it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / lock_name, timeout=-1 if wait else 0))
        except Timeout as error:
            raise UserError(f"Another process is writing in {directory}. Stop it, or change out=.") from error
        yield


@contextmanager
def lock_directory(directory: Path, lock_name: str, wait: bool = False) -> Iterator[None]:
    """Hold a lock file as `hold_lock_file` does, and delete it on exit."""
    with hold_lock_file(directory, lock_name, wait):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                (directory / lock_name).unlink()


class _ManifestContent(msgspec.Struct):
    digests: dict[str, str] = {}  # SHA-256, by file name
    request: str = ""


@dataclass(frozen=True)
class OutputManifest:
    """The file `.COMMAND.json`, which lists the files that a command wrote, so that it replaces no others.

    The caller holds a lock on `directory` while it writes.
    """

    directory: Path
    command: str
    file_names: Sequence[str]  # all that the command may write
    is_unlisted_output: Callable[[Path], bool]  # recognises outputs of releases up to 0.5, which wrote no manifest

    @property
    def path(self) -> Path:
        return self.directory / f".{self.command}.json"

    def require_replaceable(self) -> None:
        """Raise UserError if any of `file_names` exists and is not as the command wrote it."""
        digests = self._read_content().digests
        for path in filter(os.path.lexists, (self.directory / name for name in self.file_names)):
            if path.is_file() and path.name in digests:
                problem = "" if _compute_digest(path) == digests[path.name] else "was modified after posenet wrote it"
            else:
                problem = "" if path.is_file() and self.is_unlisted_output(path) else "was not written by posenet"
            if problem:
                raise UserError(f"{path} {problem}, so {self.command} does not replace it. Move it, or change out=.")

    def get_request(self) -> str:
        """Return the `request` that was last recorded."""
        return self._read_content().request

    def list_existing_files(self) -> list[Path]:
        return [path for name in self.file_names if (path := self.directory / name).is_file()]

    def record(self, request: str = "") -> None:
        """Record the existing files as the command's. `request` identifies the options that produced them."""
        if digests := {path.name: _compute_digest(path) for path in self.list_existing_files()}:
            write_text(self.path, msgspec.json.encode(_ManifestContent(digests, request)).decode())

    def _read_content(self) -> _ManifestContent:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=_ManifestContent)
        except FileNotFoundError, NotADirectoryError, msgspec.DecodeError:
            return _ManifestContent()


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
