"""The entry points: `posenet COMMAND ...`, and the scripts in the repository's root."""

import hashlib
import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from posenet import api
from posenet.cli.arguments import DATA_PLACEHOLDER, describe_config_error, parse_command_line
from posenet.config.compose import (
    CONFIG_DIRECTORY,
    Overrides,
    escape_surrogates_for_hydra,
    quote_path,
    register_base_config,
)
from posenet.config.plugins import import_plugins
from posenet.config.schema import COMMANDS
from posenet.errors import UserError
from posenet.system.files import MAX_NAME_LENGTH, sanitize_directory_name
from posenet.system.resources import raise_gc_threshold, tune_allocator

STOP_SIGNALS = ("SIGTERM", "SIGHUP")  # handled like Ctrl-C
COMMAND_FUNCTIONS: dict[str, Callable[[Overrides], object]] = {
    "check": api.run_check,
    "train": api.run_train,
    "report": api.run_report,
    "evaluate": api.run_evaluate,
    "export": api.run_export,
    "predict": api.run_predict,
    "download": api.run_download,
}


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if command in COMMANDS:
        return run_script(command)
    summaries = "".join(f"  {name:<10}{entry.summary}\n" for name, entry in COMMANDS.items())
    print(f"usage: posenet COMMAND [option=value ...]\n\n{summaries}\nposenet COMMAND --help lists its options.")
    sys.exit(0 if command in ("-h", "--help") else 2)


def run_script(command: str) -> None:
    """Set up the process and run `command` with the arguments in `sys.argv`. Invalid input exits with a message."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then re-raises exceptions
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any library loads ONNX Runtime
    escape_surrogates_for_hydra()
    tune_allocator()
    raise_gc_threshold()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page cannot encode Δ
    for name in STOP_SIGNALS:
        # Windows has no SIGHUP, and nohup sets it to be ignored.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    arguments = sys.argv[1:]
    try:
        _launch_jobs(command, arguments)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        sys.exit(f"error: {describe_config_error(error, command, arguments)}")
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(130)


def _launch_jobs(command: str, arguments: list[str]) -> None:
    """Run the command through Hydra, which provides --help, sweeps and launchers."""
    command_line = parse_command_line(command, arguments)

    def run_job(config: DictConfig) -> None:
        is_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
        try:
            import_plugins(config.plugins)
            job_overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False)
            if is_sweep:
                _run_sweep_job(command, command_line.to_overrides(job_overrides))
            else:
                COMMAND_FUNCTIONS[command](command_line.to_overrides(job_overrides))
        except Exception as error:
            if is_sweep:  # Hydra reports a failed job only after all the others
                print(f"This job failed: {error}", file=sys.stderr, flush=True)
            elif isinstance(error, UserError | OSError):  # Hydra would print the entire command line
                sys.exit(f"error: {error}")
            raise

    sys.argv[1:] = command_line.flags + command_line.overrides
    overrides = command_line.to_overrides(command_line.overrides)
    sweep_directory = overrides.get_path("out") if command == "train" and command_line.is_sweep else None
    with api.report_after_sweep(sweep_directory, overrides) if sweep_directory else nullcontext():
        hydra.main(str(CONFIG_DIRECTORY), register_base_config(command))(run_job)()


def _run_sweep_job(command: str, overrides: Overrides) -> None:
    """Run one job of a sweep, with its output in a subdirectory of the sweep's."""
    sweep = HydraConfig.get().sweep
    if command == "train" and not overrides.get("resume"):
        swept_overrides = OmegaConf.create({"overrides": "${hydra_override_dirname:}"}).overrides
        run_name = swept_overrides.replace(",", "_").replace(DATA_PLACEHOLDER, "data")
        return api.run_sweep_job(Path(sweep.dir), overrides, HydraConfig.get().job.num, run_name)
    if command in ("check", "evaluate", "predict"):
        overrides = overrides.with_strings(*overrides.strings, f"out={quote_path(Path(sweep.dir, sweep.subdir))}")
    COMMAND_FUNCTIONS[command](overrides.exclude("out") if command == "train" else overrides)


def _format_job_directory(overrides: str) -> str:
    """Return a directory name for a job's overrides. Its digest separates those that differ only in punctuation."""
    digest = hashlib.sha256(os.fsencode(overrides)).hexdigest()[:6]
    return sanitize_directory_name(f"{sanitize_directory_name(overrides.replace(',', '_'))[:MAX_NAME_LENGTH]}-{digest}")


# For conf/common.yaml.
OmegaConf.register_resolver("job_directory", _format_job_directory, replace=True)
OmegaConf.register_resolver("coalesce", lambda value, default: value or default, replace=True)
