"""The models that a report compares, the run directories that contain them, and the records of a sweep's jobs."""

import json
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from omegaconf import DictConfig

from posenet.config.compose import INPUT_PATHS, iterate_dotted_items
from posenet.config.experiments import Experiment
from posenet.config.schema import NESTED_SETTINGS_PREFIX, PredictorSettings, Settings
from posenet.data.annotations import AnnotationTable
from posenet.data.cache import load_or_compute_arrays
from posenet.data.settings import DataSettings
from posenet.errors import UserError
from posenet.evaluation.detections import Detections
from posenet.inference.dataset import predict_table
from posenet.inference.predictor import Predictor, load_predictor
from posenet.structures.model_info import Provenance
from posenet.system.files import write_text
from posenet.training import run_directory
from posenet.training.config import build_train_settings
from posenet.training.run_directory import BEST_CHECKPOINT, History, RunInputs
from posenet.training.settings import TrainSettings

DETECTIONS_FILE = "best_detections.npz"
JOBS_DIRECTORY = ".jobs"  # in the sweep directory
HASH_SUFFIX = ".source_hash"
EXECUTION_OPTIONS = ("device", "workers", "compile", "graphs")
UNCOMPARED_OPTIONS = ("seed", "data.held_out", "data.reader_version", *EXECUTION_OPTIONS, *INPUT_PATHS)


@dataclass(frozen=True)
class ReportEntry:
    """A model file, its prediction settings, and the data on which it is scored."""

    model_path: Path
    predictor_settings: PredictorSettings
    data: DataSettings

    @property
    def history(self) -> History:
        return []

    @property
    def seed(self) -> int | None:
        return None

    def load_predictor(self, **settings: Any) -> Predictor:
        return load_predictor(replace(self.predictor_settings, **settings), self.model_path)

    def get_detections(self, table: AnnotationTable, device: str) -> Detections:
        return predict_table(self.load_predictor(device=device), table)


@dataclass(frozen=True)
class Run(ReportEntry):
    """A run directory, whose model is its best checkpoint."""

    directory: Path
    settings: TrainSettings
    choices: dict[str, str]  # by config group
    inputs: RunInputs | None  # None before format version 3

    @classmethod
    def from_config(cls, directory: Path, config: DictConfig, inputs: RunInputs | None = None) -> Run:
        settings = build_train_settings(config)
        choices = {group: choice for group, choice in sorted(config.choices.items()) if group != "model"}
        data = replace(settings.data, held_out=inputs.held_out) if inputs else settings.data
        predictor_settings = PredictorSettings(nms=settings.nms, conf=settings.conf)
        return cls(directory / BEST_CHECKPOINT, predictor_settings, data, directory, settings, choices, inputs)

    @classmethod
    def from_directory(cls, directory: Path) -> Run:
        config = run_directory.load_run_config(directory)
        return cls.from_config(directory, config, run_directory.load_inputs(directory))

    @cached_property
    def values(self) -> dict[str, Any]:
        """Every option by its dotted name, and the source hash of each plugin."""
        hashes = self.provenance.plugin_hashes if self.provenance else {}
        return {name + HASH_SUFFIX: source_hash[:8] for name, source_hash in hashes.items()} | {
            NESTED_SETTINGS_PREFIX.sub("", name).removeprefix("blocks."): value
            for name, value in iterate_dotted_items(msgspec.to_builtins(self.settings))
            if not isinstance(value, dict) and value is not None
        }

    @cached_property
    def options(self) -> dict[str, Any]:
        """The `values` that, with the input fingerprints and the seed, determine the result."""
        return {name: value for name, value in self.values.items() if name not in UNCOMPARED_OPTIONS}

    @cached_property
    def configured_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if not name.endswith(HASH_SUFFIX)}

    @cached_property
    def input_paths(self) -> dict[str, str]:
        return {name: self.values[name] for name in INPUT_PATHS if self.values.get(name)}

    @property
    def provenance(self) -> Provenance | None:
        return self.inputs.provenance if self.inputs else None

    @property
    def seed(self) -> int:
        return self.settings.seed

    @cached_property
    def history(self) -> History:
        return run_directory.read_history(self.directory)

    @property
    def is_finished(self) -> bool:
        return len(self.history) >= self.settings.epochs and self.model_path.exists()

    def get_detections(self, table: AnnotationTable, device: str) -> Detections:
        """Return the best checkpoint's detections on `table`, which are cached in the run directory."""
        model = [run_directory.fingerprint_file(self.model_path), self.settings.nms, self.settings.conf]
        key = json.dumps([model, table.fingerprint, table.skeleton.names, [field.name for field in fields(Detections)]])
        path, predict = self.directory / DETECTIONS_FILE, super().get_detections
        return Detections(**load_or_compute_arrays(path, key, lambda: vars(predict(table, device))))


class JobRecord(Settings, frozen=True):
    """A job's overrides and the name of its run directory, as stored. Jobs with equal settings use the same run."""

    number: int
    options: list[str]
    experiment: Experiment | None = None
    row: str = ""
    is_as_published: bool = False
    folder: str | None = None
    error: str = ""


def save_job_record(sweep_directory: Path, record: JobRecord) -> None:
    """Write `record`, replacing any record with the same `options`."""
    paths = (path for path, other in _read_job_files(sweep_directory).items() if other.options == record.options)
    path = next(paths, sweep_directory / JOBS_DIRECTORY / f"{run_directory.fingerprint_values(*record.options)}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(msgspec.to_builtins(record)))


def load_job_records(sweep_directory: Path) -> list[JobRecord]:
    return sorted(_read_job_files(sweep_directory).values(), key=lambda record: (record.number, record.options))


def _read_job_files(sweep_directory: Path) -> dict[Path, JobRecord]:
    records = {}
    for path in sweep_directory.glob(f"{JOBS_DIRECTORY}/[!.]*.json"):
        try:
            records[path] = msgspec.convert(json.loads(path.read_bytes()), JobRecord)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise UserError(f"Cannot parse {path}: {error}. Delete {path.parent} and run the sweep again.") from error
    return records
