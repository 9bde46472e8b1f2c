"""Resolving a command's `data` options: from `data=PATH`, or from the run that a checkpoint belongs to."""

from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace
from omegaconf import DictConfig, OmegaConf

from posenet.config import compose
from posenet.config.compose import Overrides
from posenet.config.schema import convert_settings
from posenet.data.discovery import discover_data_options
from posenet.data.settings import DataSettings
from posenet.errors import UserError
from posenet.training.run_directory import is_run_directory, load_inputs, load_run_config

COMMON_DATA_OPTIONS = {f"data.{name}" for name in ("skeleton", "flip", "sigmas", "skip_bad", "held_out")}


def expand_data_options(overrides: Overrides, for_evaluation: bool = False) -> Overrides:
    """Return `overrides` with `data=PATH` replaced by the detected format and its paths. Idempotent."""
    overrides = overrides.with_strings(*map(_normalize_data_override, overrides.strings))
    value, choices = overrides.get("data"), overrides.list_choices("data")
    if value is None or isinstance(value, dict) or value in choices:
        return overrides
    path = overrides.get_path("data")
    if not (path and path.exists()):
        raise UserError(
            f"data={value} is no file or directory. Pass a data.yaml, a COCO .json file, a directory that contains "
            f"one, or one of: {', '.join(choices)}."
        )
    discovered = Overrides.from_keywords({"data": discover_data_options(path, for_evaluation)})
    return overrides.exclude("data").with_defaults(*discovered.strings)


def _normalize_data_override(override: str) -> str:
    """Add `+` to an option that any format accepts. Remove it from a path, which another format would ignore."""
    name = compose.get_override_name(override)
    if override.startswith("~") or name not in (*COMMON_DATA_OPTIONS, *compose.DATA_PATHS):
        return override
    return ("+" if name in COMMON_DATA_OPTIONS else "") + override.lstrip("+")


def convert_with_model_data[T](
    values: dict[str, Any], overrides: Overrides, schema: type[T], for_evaluation: bool = True
) -> T:
    """Convert a command's `values` to `schema`, with `data` resolved from `overrides` and `values["ckpt"]`."""
    data = resolve_model_data(Path(str(values["ckpt"])) if values["ckpt"] else None, overrides, for_evaluation)
    return convert_settings(values | {"data": to_builtins(data)}, schema)


def resolve_model_data(model: Path | None, overrides: Overrides, for_evaluation: bool = True) -> DataSettings:
    """Return the data that `overrides` name. For a `model` in a run directory, it defaults to that run's data."""
    if model and is_run_directory(model.parent):
        return resolve_run_data(model.parent, overrides, for_evaluation)
    return convert_settings(_compose_data(overrides.select_group("data"), for_evaluation), DataSettings)


def resolve_run_data(directory: Path, overrides: Overrides, for_evaluation: bool = True) -> DataSettings:
    """Return the data of the run in `directory`. `data=` replaces all of it, and `data.KEY=` only that key."""
    config, inputs, overrides = load_run_config(directory), load_inputs(directory), overrides.select_group("data")
    if config.data.name != "coco" and (root := overrides.get_path("data.root")) and (root / "val2017").is_dir():
        overrides = overrides.with_defaults("data=coco")
    if "data" in overrides:
        # Without inputs.json, the images held out of the run's training file must be sampled again.
        train_file = Path(OmegaConf.select(config, "data.train.annotations") or "")
        should_resample = not inputs and train_file.name == Path(str(overrides.get("data"))).name
        config.data = compose.escape_strings(_compose_data(overrides, for_evaluation and not should_resample))
    else:
        apply_data_overrides(directory, config, overrides)
    data = convert_settings(compose.to_resolved_dict(config.data), DataSettings)
    return replace(data, held_out=inputs.held_out) if inputs and "data.held_out" not in overrides else data


def apply_data_overrides(directory: Path, config: DictConfig, overrides: Overrides) -> None:
    try:
        compose.apply_value_overrides(config, expand_data_options(overrides.select_group("data")))
    except UserError as error:
        raise UserError(f"{directory} has data={config.choices.data}; use data= for other data. {error}") from error


def _compose_data(overrides: Overrides, for_evaluation: bool) -> dict[str, Any]:
    return dict(compose.compose_config("check", expand_data_options(overrides, for_evaluation))["data"])
