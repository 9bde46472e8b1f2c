"""One job of a sweep: finding or creating its run directory, claiming a GPU, and training."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace
from omegaconf import DictConfig

from posenet.checkpoints.versions import describe_other_source
from posenet.config.compose import Overrides, get_override_name
from posenet.config.experiments import read_selected_row
from posenet.config.migrations import FORMAT_VERSION
from posenet.errors import UserError
from posenet.experiments.runs import (
    EXECUTION_OPTIONS,
    JOBS_DIRECTORY,
    JobRecord,
    Run,
    load_job_records,
    save_job_record,
)
from posenet.system.devices import find_usable_gpus
from posenet.system.files import LOCK_FILE, MAX_NAME_LENGTH, create_numbered_directory
from posenet.training import distributed
from posenet.training.builder import RunBuilder
from posenet.training.config import compose_run
from posenet.training.inputs import has_same_plugins, read_inputs
from posenet.training.run import resume_run
from posenet.training.run_directory import CONFIG_FILE, RunInputs, load_inputs, save_run


def run_job(sweep_directory: Path, overrides: Overrides, job_number: int, run_name: str) -> None:
    """Skip the job's run if it is finished, and otherwise resume it or start it in a directory named `run_name`."""
    if distributed.is_torchrun_process():
        raise UserError("torchrun cannot launch a sweep (-m). Use hydra/launcher=joblib or submitit_slurm.")
    experiment, row = read_selected_row(overrides)
    options = sorted(overrides.exclude("out", "plugins", *EXECUTION_OPTIONS).strings)
    previous_name = next((old.folder for old in load_job_records(sweep_directory) if old.options == options), None)
    record = JobRecord(job_number, options, experiment, row, folder=previous_name)
    save_job_record(sweep_directory, record)
    try:
        builder = RunBuilder(overrides, _find_oldest_format_version(sweep_directory))
        data, inputs = builder.load_inputs()
        config, run_name = builder.config, f"{row}_seed-{builder.config.seed}" if row else run_name
        directory = _claim_run_directory(sweep_directory, run_name, config, inputs, previous_name)
        run = Run.from_config(directory, config)
        record = replace(record, folder=directory.name, is_as_published=_is_as_published(run, overrides, builder))
        save_job_record(sweep_directory, record)
        # The lock blocks while another job with the same settings trains this run.
        with FileLock(directory / LOCK_FILE), claim_device(sweep_directory, str(config.device), job_number) as device:
            if run.is_finished:
                provenance = Run.from_directory(directory).provenance
                save_run(directory, config, replace(inputs, provenance=provenance))  # the input paths may have changed
                print(f"Already finished: {directory}\n{describe_other_source(provenance)}".strip())
            else:
                resume_run(directory, config, device, (data, inputs), builder.weights)
            run.get_detections(data.val, device)  # fills the cache, so that the report needs no GPU
    except Exception as error:
        save_job_record(sweep_directory, replace(record, error=str(error) or type(error).__name__))
        raise


def _list_run_directories(sweep_directory: Path) -> list[Path]:
    return sorted(path.parent for path in sweep_directory.glob(f"*/{CONFIG_FILE}"))


def _find_oldest_format_version(sweep_directory: Path) -> int:
    """Return the run-directory format version with which the sweep was started. Corrupt runs are skipped."""
    versions = [FORMAT_VERSION]
    for directory in _list_run_directories(sweep_directory):
        with contextlib.suppress(UserError):
            inputs = load_inputs(directory)
            versions.append(inputs.first_version if inputs else 2)
    return min(versions)


def _claim_run_directory(
    sweep_directory: Path, run_name: str, config: DictConfig, inputs: RunInputs, previous_name: str | None
) -> Path:
    """Return the directory of the run with the same `config` and `inputs`, finished or not, or else create one."""
    requested = Run.from_config(sweep_directory, config, inputs)
    with FileLock(sweep_directory / JOBS_DIRECTORY / "folders.lock"):
        for directory in sorted(_list_run_directories(sweep_directory), key=lambda path: path.name != previous_name):
            with contextlib.suppress(UserError):  # a corrupt run does not match
                run = Run.from_directory(directory)
                is_same_job = (run.configured_options, run.seed) == (requested.configured_options, requested.seed)
                is_same_code = has_same_plugins(run.provenance, inputs.provenance) or not run.history
                if is_same_job and is_same_code and _has_same_inputs(run, inputs, previous_name):
                    return directory
        directory = create_numbered_directory(sweep_directory, run_name[-MAX_NAME_LENGTH:] or "run")
        save_run(directory, config, inputs)
    return directory


def _has_same_inputs(run: Run, inputs: RunInputs, previous_name: str | None) -> bool:
    """Compare fingerprints. If `run` has none, read its input paths, or if those are missing, compare its name."""
    if not run.inputs and not all(Path(path).exists() for path in run.input_paths.values()):
        return run.directory.name == previous_name
    return (run.inputs or read_inputs(run.settings, version=2)[1]).fingerprints == inputs.fingerprints


def _is_as_published(run: Run, overrides: Overrides, builder: RunBuilder) -> bool:
    """Return whether `overrides` leave the selected row as its experiment defines it."""
    if "row" not in overrides:
        return False
    row_overrides = [text for text in overrides.strings if get_override_name(text) in ("row", "data.root")]
    config = compose_run(overrides.with_strings(*row_overrides), builder.version, builder.weights)
    published = Run.from_config(run.directory, config)
    return (run.options, run.input_paths) == (published.options, published.input_paths)


@contextlib.contextmanager
def claim_device(sweep_directory: Path, device: str, job_number: int) -> Iterator[str]:
    """Yield a GPU that no other job of the sweep is using on this host, or `device` if that names a specific one."""
    gpus = find_usable_gpus()[0] if device in ("auto", "cuda") else ()
    if len(gpus) < 2:
        yield device
        return
    with contextlib.ExitStack() as locks:
        selected_index = gpus[job_number % len(gpus)]  # used if there are more concurrent jobs than GPUs
        for index in gpus:
            with contextlib.suppress(Timeout):
                lock_path = sweep_directory / JOBS_DIRECTORY / f"{socket.gethostname()}-gpu{index}.lock"
                locks.enter_context(FileLock(lock_path, timeout=0))
                selected_index = index
                break
        yield f"cuda:{selected_index}"
