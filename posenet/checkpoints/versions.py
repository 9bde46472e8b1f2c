"""The version and commit of posenet that is running, and of the one that trained a model."""

import contextlib
import hashlib
import importlib.metadata
import subprocess
import tomllib
from functools import cache
from pathlib import Path

from posenet.structures.model_info import Provenance

CHECKOUT = Path(__file__).resolve().parents[2]


def describe_other_source(stored: Provenance | None) -> str:
    """Return a message if `stored` names a different posenet version or commit than the running one, otherwise ""."""
    if not stored or (stored.version, stored.commit) == identify_posenet():
        return ""
    trained, running = (
        f"{version} (commit {commit})" if commit else version
        for version, commit in ((stored.version, stored.commit), identify_posenet())
    )
    return f"It was trained by posenet {trained}, and this is {running}."


@cache
def identify_posenet() -> tuple[str, str | None]:
    """Return the version and the commit. A checkout may not be installed, or have stale package metadata."""
    project_file = CHECKOUT / "pyproject.toml"
    project = tomllib.loads(project_file.read_text("utf-8")).get("project", {}) if project_file.is_file() else {}
    version, commit = project["version"] if project.get("name") == "posenet" else "unknown", None
    if version == "unknown":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version("posenet")
    if (CHECKOUT / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            head, changes = _run_git("rev-parse", "HEAD"), _run_git("diff-index", "--patch", "HEAD", "--", "posenet")
            commit = head.decode()[:12] + (f"+{hashlib.sha256(changes).hexdigest()[:6]}" if changes else "")
    return version, commit


def _run_git(*arguments: str) -> bytes:
    return subprocess.run(["git", "-C", CHECKOUT, *arguments], capture_output=True, check=True).stdout
