"""The files of a run directory: config.yaml, inputs.json, metrics.jsonl and the training state in last.pt."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from omegaconf import DictConfig, OmegaConf

from posenet.config import compose
from posenet.config.migrations import FORMAT_VERSION, migrate
from posenet.config.schema import Settings
from posenet.errors import UserError
from posenet.structures.model_info import Provenance
from posenet.system.files import write_text

LAST_CHECKPOINT, BEST_CHECKPOINT, HISTORY_FILE = "last.pt", "best.pt", "metrics.jsonl"
CONFIG_FILE, INPUTS_FILE = "config.yaml", "inputs.json"
NOT_STORED = ("out", "resume", "row", "plugins")
INITIAL_PREFIX = "init/"  # of the metrics of the `init=` weights, in the first row of the history
MAX_MIGRATED_FIRST_LOSS = 1000.0  # the stored epoch from which it is estimated may have diverged
History = list[dict[str, float]]


class RunInputs(Settings, frozen=True):
    fingerprints: dict[str, str]  # of "train", "val" and their "skeleton", and of the "init" and "teacher" files
    held_out: list[str] | None = None  # digests of the validation images, if the data has no validation split
    folder: str = ""  # the run directory at the time when its paths were written
    first_version: int = FORMAT_VERSION  # the format version whose defaults the run has
    provenance: Provenance | None = None  # since version 4


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` has a config.yaml, which many programs write, and another file of a run."""
    has_run_file = any((directory / name).exists() for name in (HISTORY_FILE, INPUTS_FILE))
    return has_run_file and (directory / CONFIG_FILE).exists()


def save_run(directory: Path, config: DictConfig, inputs: RunInputs) -> None:
    record = msgspec.to_builtins(inputs) | {"folder": os.path.abspath(directory)}  # noqa: PTH100 - keeps symlinks
    values = {key: value for key, value in compose.to_unresolved_dict(config).items() if key not in NOT_STORED}
    # config.yaml is written last, since without inputs.json it is read as a run of version 1 or 2.
    write_text(directory / INPUTS_FILE, json.dumps(record, indent=2) + "\n")
    write_text(directory / CONFIG_FILE, compose.format_config(values))


def load_inputs(directory: Path) -> RunInputs | None:
    """Return the content of inputs.json, or None for a run of format version 1 or 2."""
    path = directory / INPUTS_FILE
    try:
        return msgspec.convert(json.loads(path.read_bytes()), RunInputs) if path.exists() else None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UserError(f"{path} is corrupt: {error}. Restore the file that the run wrote.") from error


def load_run_config(directory: Path) -> DictConfig:
    """Return config.yaml in the current format, with updated paths for inputs that moved together with the run."""
    path = directory / CONFIG_FILE
    if not path.is_file():
        raise UserError(f"{directory} is not a run directory: it has no {CONFIG_FILE}. Pass a training run's out=.")
    try:
        config = compose.read_config(path)
        assert isinstance(config, DictConfig) and config.format_version >= 1 and config.data and config.choices
    except UserError:
        raise
    except Exception as error:  # YAML's and OmegaConf's errors have no common base class
        raise UserError(f"{path} is corrupt, or was not written by posenet. Restore the run's file.") from error
    if config.format_version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {config.format_version}. Upgrade posenet to open it.")
    config = migrate(config)
    if inputs := load_inputs(directory):
        for name, stored_path in _iterate_input_paths(config):
            moved_path = Path(os.path.abspath(directory / os.path.relpath(stored_path, inputs.folder)))  # noqa: PTH100
            if not stored_path.exists() and moved_path.exists():
                OmegaConf.update(config, name, compose.escape_strings(str(moved_path)))
    return config


def make_paths_absolute(config: DictConfig) -> None:
    """Make the input paths absolute, so that the stored config works from any working directory."""
    for name, path in _iterate_input_paths(config):
        OmegaConf.update(config, name, compose.escape_strings(str(path.absolute())))


def _iterate_input_paths(config: DictConfig) -> Iterator[tuple[str, Path]]:
    """Yield the name and value of each input path that is set and is not an interpolation."""
    for name in compose.INPUT_PATHS:
        parent_name, _, key = name.rpartition(".")
        parent = OmegaConf.select(config, parent_name)
        if parent and parent.get(key) and not compose.has_interpolation(str(compose.to_unresolved_dict(parent)[key])):
            yield name, Path(str(parent[key]))


def fingerprint_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def fingerprint_file(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"There is no checkpoint file {path}. Pass a run's best.pt or last.pt.")
    return fingerprint_bytes(path.read_bytes())


def fingerprint_values(*values: object) -> str:
    return fingerprint_bytes(json.dumps(values).encode())


def read_history(directory: Path) -> History:
    """Return the rows of metrics.jsonl, or the copy in last.pt if that file is corrupt."""
    path, last = directory / HISTORY_FILE, directory / LAST_CHECKPOINT
    try:
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines()] if path.exists() else []
    except (ValueError, TypeError, RecursionError) as error:
        from posenet.checkpoints.storage import load_checkpoint  # imports torch

        if last.exists() and (training := load_checkpoint(last).training):
            return list(training["history"])
        raise UserError(
            f"Cannot parse {path}: {error}. The history cannot be rebuilt because {last} is missing or has no "
            "training state. Restore either file."
        ) from error


def find_best_epoch(history: History) -> dict[str, float]:
    """Return the row of the epoch in best.pt. Its `epoch` is 0 if the `init=` weights have the highest pose AP."""
    initial = {key.removeprefix(INITIAL_PREFIX): x for key, x in history[0].items() if key.startswith(INITIAL_PREFIX)}
    return max(reversed([initial | {"epoch": 0}, *history]), key=lambda row: row.get("pose/AP", -1))


def merge_scores(history: History, scores: dict[str, float]) -> History:
    """Return `history` with `scores` in the row of their `epoch`, or for epoch 0 in the first row as `init/*`."""
    epoch = scores["epoch"]
    added = {key if epoch else INITIAL_PREFIX + key: value for key, value in scores.items() if key != "epoch"}
    return [row | added if row["epoch"] == max(epoch, 1) else row for row in history]


def list_loss_names(row: Mapping[str, float]) -> list[str]:
    return [key.removeprefix("train/") for key in row if key.startswith("train/")]


def sum_training_losses(row: Mapping[str, float]) -> float:
    return sum(row[f"train/{name}"] for name in list_loss_names(row))


def migrate_training_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the training state of a last.pt with the keys that release 0.3.0 did not write."""
    if "hidden" in state:
        return state
    weights = state["network"]
    return state | {
        # That release selected Muon's parameters by name, and its optimiser state fits only that selection.
        "hidden": [name for name in weights if name.endswith(".conv.weight") and weights[name].shape[1] > 3],
        "optimized": None,  # same order as the current optimiser's
        "terms": [],
        "criterion": {f"head.{name}": value for name, value in state["criterion"].items()},
        "first_loss": min(sum_training_losses(state["history"][0]), MAX_MIGRATED_FIRST_LOSS),
    }
