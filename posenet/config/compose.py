"""Parsing overrides, and composing a config from a command's options, the config groups and those overrides.

Composition does not initialise Hydra's global instance, so it works in a notebook and inside another Hydra program.
That needs Hydra's internal interfaces. Only this module imports them, and tests/config/test_compose.py guards them.
"""

import difflib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf._utils import get_omega_conf_dumper
from omegaconf.errors import OmegaConfBaseException

from posenet.config.schema import COMMANDS, CommonOptions, format_option_help, iterate_options
from posenet.errors import UserError, require_choice

CONFIG_DIRECTORY = Path(__file__).resolve().parents[1] / "conf"
SPLIT_PATHS = {split: (f"data.{split}.annotations", f"data.{split}.images") for split in ("train", "val")}
DATA_PATHS = ("data.root", "data.file", *SPLIT_PATHS["train"], *SPLIT_PATHS["val"])
INPUT_PATHS = ("init", "teacher", *DATA_PATHS)  # of a training run
_ALL_OPTIONS = iterate_options(*(command.schema for command in COMMANDS.values()))
PATH_OPTIONS = {*DATA_PATHS, *(option.name for option in _ALL_OPTIONS if option.is_path)}
NAME_OPTIONS = ("data", "data.categories", "data.skeleton", "data.flip", "freeze", "baseline", "plugins", "url")
OPEN_DICTIONARIES = ("gains.", "terms.", "augment.options.")  # their keys are component names

MAX_NESTING_DEPTH = 20  # Hydra and OmegaConf recurse through nested values
INTERPOLATION_START = re.compile(r"(\\*)\$\{")
MISSING_VALUE = re.compile(r"\\*\?\?\?")


@dataclass(frozen=True)
class Overrides:
    """Overrides in Hydra's syntax, such as `neck=efpn`, and the directories that contain the config groups."""

    strings: tuple[str, ...] = ()
    config_directories: tuple[Path, ...] = (CONFIG_DIRECTORY,)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], config_dir: str | Path | None = None) -> Overrides:
        """Convert Python keywords. Nested options are dictionaries, in which `name` selects a config group's choice."""
        overrides = cls((), (CONFIG_DIRECTORY, *([check_config_directory(config_dir)] if config_dir else [])))
        for key, value in keywords.items():
            _require_shallow_value(key, value)
        strings = []
        for key, value in iterate_dotted_items(keywords):
            parent, _, leaf = key.rpartition(".")
            name = parent if leaf == "name" and overrides.list_choices(parent) else key
            if not isinstance(value, Mapping) or not value:
                is_path = name in (*PATH_OPTIONS, "data") and isinstance(value, str | os.PathLike)
                strings.append(f"{name}={quote_path(str(value)) if is_path else format_override_value(value)}")
        return overrides.with_strings(*strings)

    def with_strings(self, *strings: str) -> Overrides:
        """Return a copy with only these overrides. Of two with the same name, the later one takes precedence."""
        return replace(self, strings=tuple({get_override_name(string): string for string in strings}.values()))

    def with_defaults(self, *defaults: str) -> Overrides:
        return self.with_strings(*defaults, *self.strings)

    def exclude(self, *names: str) -> Overrides:
        return self.with_strings(*(string for string in self.strings if get_override_name(string) not in names))

    def select_group(self, group: str) -> Overrides:
        """Return the overrides of `group` and of the options nested in it."""
        return self.with_strings(*(item for item in self.strings if get_override_name(item).split(".")[0] == group))

    def exclude_group(self, group: str) -> Overrides:
        return self.exclude(*map(get_override_name, self.select_group(group).strings))

    def __contains__(self, name: str) -> bool:
        return name in map(get_override_name, self.strings)

    def get(self, name: str) -> Any:
        """Return the literal value of the override `name`, or None."""
        values = (parse_override_value(string) for string in self.strings if get_override_name(string) == name)
        return _map_strings(_unescape_string, next(values, None))

    def get_path(self, name: str) -> Path | None:
        value = self.get(name)
        return None if value is None else Path(str(value)).expanduser()

    def list_choices(self, group: str) -> list[str]:
        """Return the sorted choices of `group`, or an empty list if it is not a config group."""
        directories = self.config_directories if group.isidentifier() else ()
        return sorted({path.stem for directory in directories for path in directory.glob(f"{group}/*.yaml")})


def get_override_name(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


@functools.lru_cache(1024)  # the ANTLR parser is slow, and composition reads each override several times
def parse_override(override: str) -> Override:
    require_shallow_override(override)
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException as error:
        name = get_override_name(override)
        raise UserError(f"Cannot parse the option {name}. Write it as option=value; --help lists them.") from error


def parse_override_value(override: str) -> Any:
    return parse_override(override).value()


def count_sweep_values(override: str, limit: int) -> int:
    """Return the number of values that `override` sweeps over, counting no further than `limit`."""
    if not isinstance(sweep := parse_override_value(override), ChoiceSweep | RangeSweep):
        return 1
    return sum(1 for _ in itertools.islice(sweep.range() if isinstance(sweep, RangeSweep) else sweep.list, limit))


def list_unknown_flags(flags: list[str]) -> list[str]:
    return get_args_parser().parse_known_args(flags)[1]


def format_override_value(value: Any) -> str:
    """Return a Python value in Hydra's grammar. Strings are quoted and escaped, so that they stay literal."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return QuotedString(escape_strings(os.fspath(value)), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{format_override_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_override_value, value))}]"
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else str(value).lower()
    raise UserError(f"An option must be a number, string, path, list or dictionary, not {type(value).__name__}.")


def quote_path(path: str | os.PathLike[str]) -> str:
    return format_override_value(os.path.expanduser(path))  # noqa: PTH111 - Path would normalise a URL


def escape_override(override: str) -> str:
    """Make `${...}` literal, unless it is the entire value of an option that is neither a path nor a name."""
    name, (key, _, text) = get_override_name(override), override.partition("=")
    is_reference = re.fullmatch(r"\$\{[^{}]*\}", text) and name not in (*PATH_OPTIONS, *NAME_OPTIONS)
    if ("${" not in text and "???" not in text) or is_reference or name.startswith("hydra"):
        return override
    values = parse_override_value(f"{key}=[{text}]")  # a sweep has several
    return f"{key}={','.join(map(format_override_value, values))}"


def escape_strings(value: Any) -> Any:
    """Escape the strings nested in `value`: OmegaConf would evaluate `${...}`, and read `???` as a missing value."""
    return _map_strings(_escape_string, value)


def has_interpolation(text: str) -> bool:
    """Return whether `text` has an unescaped `${`. `OmegaConf.is_interpolation` also accepts an escaped one."""
    return any(len(backslashes) % 2 == 0 for backslashes in INTERPOLATION_START.findall(text))


def _escape_string(text: str) -> str:
    return "\\" + text if MISSING_VALUE.fullmatch(text) else INTERPOLATION_START.sub(r"\1\1\\${", text)


def _unescape_string(text: str) -> str:
    if MISSING_VALUE.fullmatch(text):
        return text.removeprefix("\\")
    return INTERPOLATION_START.sub(lambda match: match[1][: len(match[1]) // 2] + "${", text)


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def register_base_config(command: str) -> str:
    """Generate the primary config of `command` from its declared options, and return its name in Hydra's store."""
    summary, schema, defaults = COMMANDS[command]
    values = {option.name: msgspec.to_builtins(option.default) for option in iterate_options(CommonOptions, schema)}
    header = f"posenet {command}: {summary}\nUsage: option=value ...   Add -m to sweep over comma-separated values."
    node = {
        "defaults": ["common", "_self_", *defaults, {"override hydra/job_logging": "none"}],
        "hydra": {"help": {"header": f"{header}\n\n== Options ==\n{format_option_help(schema, CommonOptions)}\n"}},
    }
    name = f"posenet_{command}"  # the store is shared with any other Hydra program in this process
    ConfigStore.instance().store(name, node | values, replace=True)
    return name


def compose_config(command: str, overrides: Overrides) -> dict[str, Any]:
    """Return the resolved values of the options of `command`, with `overrides` applied."""
    config = compose_groups(command, overrides)
    apply_value_overrides(config, overrides)
    values = {key: value for key, value in to_resolved_dict(config).items() if key not in ("choices", "plugins")}
    return values | {"device": str(values["device"])} if "device" in values else values  # device=0 parses as an int


def compose_groups(command: str, overrides: Overrides) -> DictConfig:
    """Return the config with only the group overrides applied. Its key `choices` maps each group to its choice."""
    group_overrides = [override for override in overrides.strings if is_group_override(override, overrides)]
    for override in group_overrides:
        require_group_choice(get_override_name(override), parse_override_value(override), overrides)
    search_path = create_config_search_path(str(overrides.config_directories[0]))
    for directory in overrides.config_directories[1:]:
        search_path.prepend("command-line", f"file://{directory}", SearchPathQuery(provider="schema"))
    try:
        loader = ConfigLoaderImpl(search_path)
        composed = loader.load_configuration(register_base_config(command), group_overrides, RunMode.RUN)
    except (HydraException, yaml.YAMLError) as error:
        raise UserError(f"Cannot compose the config: {summarize_error(error)}") from error
    config = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    OmegaConf.set_struct(config, False)
    config.choices = {group: choice for group, choice in composed.hydra.runtime.choices.items() if "/" not in group}
    if command == "train" and "term" in overrides:  # Hydra does not record a list of choices
        config.choices.term = format_terms(list_terms(overrides.get("term")))
    return config


def read_choice(group: str, choice: str, overrides: Overrides) -> dict[str, Any]:
    """Return the unresolved values of one choice and of the choices that it extends, without composing a config."""
    choices = overrides.list_choices(group)
    require_choice(group, choice, choices)
    path = next(filter(Path.is_file, (root / group / f"{choice}.yaml" for root in overrides.config_directories)))
    values = to_unresolved_dict(read_config(path))
    names = [name.removeprefix(f"/{group}/") for name in values.pop("defaults", []) if isinstance(name, str)]
    bases = [read_choice(group, name, overrides) for name in names if name in choices]
    return to_unresolved_dict(OmegaConf.merge({}, *bases, values))


def is_group_override(override: str, overrides: Overrides) -> bool:
    group = get_override_name(override).partition("@")[0]
    return bool(overrides.list_choices(group)) and not isinstance(parse_override_value(override), dict)


def require_group_choice(group: str, value: object, overrides: Overrides) -> None:
    if isinstance(value, list) and group != "term":
        raise UserError(f"{group}= takes one choice, not a list. To run several, add -m and write {group}=A,B.")
    for choice in value if isinstance(value, list) else [value] if isinstance(value, str) else []:
        if choices := overrides.list_choices(group):
            require_choice(group, str(choice), choices)


def list_terms(choice: str | list[str] | None) -> list[str]:
    """Return the sorted names in a value of `term=`, or in a result of `format_terms`."""
    names = choice if isinstance(choice, list) else (choice or "").strip("[]").split(",")
    return sorted(set(names) - {"none", ""})


def format_terms(names: list[str]) -> str:
    return f"[{','.join(names)}]" if len(names) > 1 else names[0] if names else "none"


def apply_value_overrides(config: DictConfig, overrides: Overrides) -> None:
    """Apply the overrides that select no group choice to `config`, in place.

    A key must exist, unless it has a + or belongs to a component, whose options `build_component` validates.
    """
    missing = object()
    for override in overrides.strings:
        if is_group_override(override, overrides):
            continue
        name, value = get_override_name(override), parse_override_value(override)
        path, _, key = name.rpartition(".")
        parent = OmegaConf.select(config, path)
        is_component = path in _list_component_groups(config, overrides)
        if is_component and key != "name" and not parent.name:
            raise UserError(f"{name} has no effect, since {path} is disabled. Enable it with {path}=, or omit {name}.")
        allows_new_key = override.startswith(("+", *OPEN_DICTIONARIES)) or is_component
        if not allows_new_key and OmegaConf.select(config, name, default=missing) is missing:
            raise UserError(describe_unknown_option(name, to_unresolved_dict(config)))
        try:
            if override.startswith("~"):
                parent.pop(key, None)
            else:
                OmegaConf.update(config, name, value, merge=isinstance(value, dict), force_add=True)
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise UserError(f"Cannot set the option {name}: {summarize_error(error)}") from error


def _list_component_groups(config: DictConfig, overrides: Overrides) -> list[str]:
    keys = (str(key) for key, node in config.items_ex(resolve=False) if isinstance(node, DictConfig) and "name" in node)
    return [key for key in keys if key != "data" and overrides.list_choices(key)]


def describe_unknown_option(key: str, config: Mapping[str, Any]) -> str:
    """Return an error message that suggests the most similar keys of `config`, and lists the siblings of `key`."""
    config = {name: value for name, value in config.items() if name not in ("choices", "format_version")}
    names = [name for name, _ in iterate_dotted_items(config) if name != key]
    parent = key.rpartition(".")[0]
    siblings = [name for name in names if name.rpartition(".")[0] == parent] or list(config)
    matches = [name for name in names if name.endswith(f".{key}")] or difflib.get_close_matches(key, names, 1)
    hint = f" Did you mean {' or '.join(matches)}?" if matches else ""
    return f"There is no option {key}.{hint} The options are: {', '.join(siblings)}."


def summarize_error(error: Exception) -> str:
    return " ".join(line.strip() for line in str(error).splitlines()[:2])


def iterate_dotted_items(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield prefix + key, value
        if isinstance(value, Mapping):
            yield from iterate_dotted_items(value, f"{prefix}{key}.")


def to_resolved_dict(config: DictConfig) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve the config: {summarize_error(error)}") from error


def to_unresolved_dict(config: Container) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=False))


class _ConfigDumper(yaml.SafeDumper):
    """Writes surrogates (non-UTF-8 file names), unlike OmegaConf. Quotes strings such as 1e3, a float to OmegaConf."""


_ConfigDumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), None)


def format_config(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_ConfigDumper, allow_unicode=True, sort_keys=False)


def read_config(path: Path) -> DictConfig | ListConfig:
    """Load a YAML file. It may contain escaped surrogates, which OmegaConf's libyaml parser rejects."""
    _require_shallow_yaml(path)
    content = path.read_bytes()
    return OmegaConf.create(yaml.safe_load(content)) if b"\\uDC" in content else OmegaConf.load(path)


def escape_surrogates_for_hydra() -> None:
    """Let Hydra write a sweep's arguments and working directory to multirun.yaml, which nothing reads back."""
    dumper: Any = get_omega_conf_dumper()
    dumper.add_representer(
        str, lambda instance, text: dumper.str_representer(instance, text.encode(errors="backslashreplace").decode())
    )


def check_config_directory(directory: str | Path) -> Path:
    """Validate the nesting depth of the group files in `directory`, which Hydra does not, and return it as absolute."""
    absolute_path = Path(directory).expanduser().absolute()
    for group in filter(Path.is_dir, CONFIG_DIRECTORY.iterdir()):
        for path in (absolute_path / group.name).glob("*.yaml"):
            _require_shallow_yaml(path)
    return absolute_path


def require_shallow_override(override: str) -> None:
    name, _, text = override.partition("=")
    _require_shallow(f"The option {name[:100]}", (1 if c in "[{(" else -1 for c in re.findall(r"[][{}()]", text)))
    _require_shallow(f"The option {name[:100]}", [name.count(".")])


def _require_shallow_value(name: str, value: object, depth: int = 0) -> None:
    _require_shallow(f"The option {name}", [depth])
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _require_shallow_value(name, item, depth + 1)


def _require_shallow_yaml(path: Path) -> None:
    events = yaml.parse(path.read_bytes(), yaml.SafeLoader)
    steps = (isinstance(e, yaml.CollectionStartEvent) - isinstance(e, yaml.CollectionEndEvent) for e in events)
    try:
        _require_shallow(str(path), steps)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is corrupt or is not valid YAML: {' '.join(str(error).split())[:300]}") from error


def _require_shallow(subject: str, depth_steps: Iterable[int]) -> None:
    if any(depth > MAX_NESTING_DEPTH for depth in itertools.accumulate(depth_steps)):
        raise UserError(f"{subject} is nested deeper than the limit of {MAX_NESTING_DEPTH} levels.")
