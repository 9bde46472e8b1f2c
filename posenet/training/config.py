"""Composing a training run's config from its overrides, and converting the config to validated settings."""

import contextlib
import shlex
from typing import Any

from omegaconf import DictConfig, OmegaConf

from posenet.config import compose
from posenet.config.compose import Overrides, list_terms, to_unresolved_dict
from posenet.config.experiments import read_selected_row
from posenet.config.migrations import DEFAULTS_BEFORE_3, FORMAT_VERSION, migrate_values_before_4
from posenet.config.schema import ComponentSpec, convert_settings
from posenet.errors import UserError
from posenet.losses.base import CriterionSpec
from posenet.models.network import NetworkSpec
from posenet.training.data_options import expand_data_options
from posenet.training.finetune import PAPER_MODELS, derive_overrides
from posenet.training.inputs import TrainingData, WeightFiles
from posenet.training.run_directory import NOT_STORED, make_paths_absolute
from posenet.training.settings import TrainSettings

DEFAULT_IMGSZ = 640
NESTED_SETTINGS = {"network": NetworkSpec, "criterion": CriterionSpec}  # their fields are top-level options


def compose_run(overrides: Overrides, version: int = FORMAT_VERSION, weights: WeightFiles | None = None) -> DictConfig:
    """Return a new run's config, without derived defaults. `version` is the format version whose defaults apply."""
    weights, (experiment, row) = weights or WeightFiles(), read_selected_row(overrides)
    if experiment:
        overrides = overrides.with_strings(*experiment.list_row_overrides(row, overrides.strings))
    overrides = expand_data_options(overrides if version >= 3 else overrides.with_defaults(*DEFAULTS_BEFORE_3))
    config = None if "init" in overrides else compose.compose_groups("train", overrides)  # a recipe may set `init`
    init = config.init if config else overrides.get_path("init")
    source = weights.load("init", init) if init and version >= 3 else None
    if source:
        spec = source.network.spec
        names_family = version >= 4 and overrides.get("model") == spec.family and spec.family not in PAPER_MODELS
        # An experiment's rows list all their components, so that its baseline does not inherit the weights' blocks.
        config = _compose_for_weights(spec, overrides, not experiment and ("model" not in overrides or names_family))
    config = config or compose.compose_groups("train", overrides)
    compose.apply_value_overrides(config, overrides)
    if config.imgsz is None:
        if not source and config.teacher and version >= 4:
            with contextlib.suppress(UserError):  # the builder raises it again
                source = weights.load("teacher", str(config.teacher))
        config.imgsz = source.info.imgsz if source and version >= 4 else DEFAULT_IMGSZ
    if version < 4:
        migrate_values_before_4(config)
    if version < 3 and config.loaded.update_statistics is None:
        config.loaded.update_statistics = False  # the value of recipe=default in that version
    values = to_unresolved_dict(config)
    _reject_unused_options(values)
    config = OmegaConf.create({"format_version": FORMAT_VERSION, "choices": values["choices"], **values})
    make_paths_absolute(config)
    return config


def _compose_for_weights(spec: NetworkSpec, overrides: Overrides, inherits_components: bool) -> DictConfig:
    """Return a config whose model, scale and, optionally, components default to those of the weights' `spec`."""
    config = compose.compose_groups("train", overrides.with_defaults(f"model={spec.family}"))
    if config.scale == compose.read_choice("model", config.family, overrides).get("scale"):  # unlike subway_lite's
        config.scale = spec.scale
    if inherits_components:
        head = {key: value for key, value in spec.head.items() if key != "only"}  # training needs every branch
        for group, component in {"backbone": spec.backbone, "neck": spec.neck, "head": head, **spec.blocks}.items():
            if group not in overrides and group in config and component != to_unresolved_dict(config[group]):
                config[group] = compose.escape_strings(component)
                config.choices[group] = _find_closest_choice(group, component, overrides)
    return config


def _find_closest_choice(group: str, component: ComponentSpec, overrides: Overrides) -> str:
    """Return the choice of `group` that has the name of `component` and differs from it in the fewest options."""
    difference_counts = {}
    for choice in overrides.list_choices(group):
        values = compose.read_choice(group, choice, overrides)
        spec = values.get(group, values)  # nested in a file with `@package _global_`
        if spec.get("name") == component["name"]:
            difference_counts[choice] = sum(spec.get(key) != component.get(key) for key in spec | component)
    return min(difference_counts, key=difference_counts.__getitem__, default=component["name"])


def _reject_unused_options(values: dict[str, Any]) -> None:
    """Reject options that nothing reads, which would hide a typo or make two equal runs look different."""
    fields = {field for schema in (TrainSettings, *NESTED_SETTINGS.values()) for field in schema.__struct_fields__}
    for key in values.keys() - (fields - NESTED_SETTINGS.keys()) - {"choices", *NOT_STORED}:
        if f"${{{key}" not in str(values):
            raise UserError(compose.describe_unknown_option(key, values))


def apply_derived_defaults(
    config: DictConfig,
    overrides: Overrides,
    data: TrainingData,
    version: int = FORMAT_VERSION,
    weights: WeightFiles | None = None,
) -> DictConfig:
    """Return `config` with a fine-tune's derived defaults, and print them. `overrides` take precedence."""
    if version < 3 or not config.init or "row" in overrides:
        return config
    if "recipe" in overrides or config.choices.recipe != "default":
        print(f"derived: nothing, since recipe={config.choices.recipe} is given")
        return config
    if (model := overrides.get("model")) in PAPER_MODELS:
        print(f"derived: no term, assigner or head, since model={model} uses those of its paper")
    weights, settings, derived = weights or WeightFiles(), build_train_settings(config), []
    for reason, defaults in derive_overrides(settings, data, weights.load("init", config.init), model):
        values, overridden = dict(defaults), [name for name in defaults if name in overrides]
        if version >= 4 and "term" in values and _should_keep_derived_term(values["term"], config, overrides):
            values["term"] = compose.format_terms(list_terms([str(values["term"]), *list_terms(config.choices.term)]))
            overridden = []
        if version >= 4 and "assigner" in values and config.choices.assigner not in ("task_aligned", "pose_aligned"):
            overridden = ["assigner"]  # by a custom model's file
        if applied := [f"{name}={value}" for name, value in values.items() if name not in overridden]:
            print(f"derived: {reason}: {shlex.join(applied)}")
            derived += applied
        if overridden:
            print(f"derived: your options override {shlex.join(f'{name}={values[name]}' for name in overridden)}")
    # Derived values are applied first, like defaults, and an extended `term` replaces the overridden one.
    merged = overrides.with_strings(*derived, *overrides.strings, *derived)
    return compose_run(merged, version, weights) if derived else config


def _should_keep_derived_term(name: object, config: DictConfig, overrides: Overrides) -> bool:
    """Return whether the term `name` stays: `term=NAME` adds to the derived terms; a list or `none` replaces them."""
    terms = list_terms(config.choices.get("term"))
    return name in terms or (bool(terms) and not isinstance(overrides.get("term"), list))


def build_train_settings(config: DictConfig) -> TrainSettings:
    values = compose.to_resolved_dict(config)
    values["blocks"] = {group: block for group, block in values["blocks"].items() if block["name"]}
    values["freeze"] = [values["freeze"]] if isinstance(values["freeze"], str) else values["freeze"]
    values["device"] = str(values["device"])
    values |= {name: _select_fields(schema, values) for name, schema in NESTED_SETTINGS.items()}
    return convert_settings(_select_fields(TrainSettings, values), TrainSettings)


def _select_fields(schema: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {field: values[field] for field in schema.__struct_fields__ if field in values}
