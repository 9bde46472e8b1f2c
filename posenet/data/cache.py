"""A disk cache for arrays that are computed from many files. A change to any of the files invalidates the entry."""

import contextlib
import hashlib
import os
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from posenet.system.files import write_atomically

VERSION = 2  # increment it when a cached function's result changes
MIN_FILES = 1000
CLOCK_TICK_NS = 2e9  # FAT's timestamp resolution, the coarsest: a more recent file can change and keep its mtime
CORRUPTION_ERRORS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error)


def compute_cached_arrays(name: str, files: Sequence[str], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return `compute()`, cached until one of `files` changes. `name` must identify all its other inputs."""
    if len(files) < MIN_FILES:
        return compute()
    stem = hashlib.sha256(repr((VERSION, name, files[0], files[-1])).encode()).hexdigest()[:32]
    signatures = np.array([_get_file_signature(file) for file in files], np.int64)
    if time.time_ns() - signatures[:, 1].max() <= CLOCK_TICK_NS:
        return compute()
    key = hashlib.sha256(os.fsencode("\0".join(files)) + signatures.tobytes()).hexdigest()
    return load_or_compute_arrays(user_cache_path("posenet") / f"{stem}.npz", key, compute)


def load_or_compute_arrays(path: Path, key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the arrays in `path` if it is readable and was saved with `key`. Otherwise compute and save them."""
    with contextlib.suppress(*CORRUPTION_ERRORS), np.load(path) as stored:
        if stored["key"] == key:
            return {name: stored[name] for name in stored.files if name != "key"}
    arrays = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, key=key, **arrays)
    return arrays


def _get_file_signature(file: str) -> tuple[int, int, int]:
    try:
        status = os.stat(file)  # noqa: PTH116 - a Path costs more than the call
    except OSError:
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
