"""Converting shell arguments to overrides that Hydra's grammar accepts, and a job's overrides back to the user's."""

import itertools
import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from posenet.config import compose
from posenet.config.compose import PATH_OPTIONS, Overrides, escape_override, get_override_name, require_group_choice
from posenet.config.experiments import expand_experiments
from posenet.errors import UserError, require_choice

MAX_JOBS = 10_000
SOURCE_VARIABLE = "POSENET_SOURCE"
DATA_PLACEHOLDER = "data_path"  # Hydra would read a path after data= as the name of a choice
FLAGS_WITH_VALUE = ("--config-dir", "-cd", "--cfg", "-c", "--package", "-p", "--info", "-i")
# The files that these name determine which nested options exist, so Hydra must accept any nested key.
SCHEMA_CHANGING_OPTIONS = ("resume", "init", "ckpt", "runs", "row", DATA_PLACEHOLDER)
URL_PATTERN = re.compile(r"://|:[^/]*@|\?.*=")  # also without a scheme, if it may contain a password


@dataclass(frozen=True)
class CommandLine:
    flags: list[str]
    overrides: list[str]  # as passed to Hydra
    original_keys: dict[str, str]  # maps each key in `overrides` to the user's key
    config_directories: tuple[Path, ...]

    @property
    def is_sweep(self) -> bool:
        return bool({"-m", "--multirun"} & set(self.flags))

    def to_overrides(self, job_overrides: Sequence[str]) -> Overrides:
        """Return Hydra's overrides of one job with the user's keys restored."""
        partitions = (override.partition("=") for override in job_overrides)
        strings = [self.original_keys.get(key, key) + equals + value for key, equals, value in partitions]
        return Overrides((), self.config_directories).with_strings(*strings)


def parse_command_line(command: str, arguments: Sequence[str]) -> CommandLine:
    """Separate flags from overrides, expand experiments into rows, and validate and quote the overrides."""
    flags, originals, directories = list[str](), list[str](), [compose.CONFIG_DIRECTORY]
    for previous, argument in itertools.pairwise(["", *arguments]):
        _reject_misplaced_url(command, argument)
        is_flag = argument.startswith("-") or (previous in FLAGS_WITH_VALUE and "=" not in argument)
        (flags if is_flag else originals).append(argument)
        if previous in ("--config-dir", "-cd") or argument.startswith("--config-dir="):
            directories.append(compose.check_config_directory(argument.removeprefix("--config-dir=")))
    if unknown := compose.list_unknown_flags(flags):
        raise UserError(f"There is no flag {get_override_name(unknown[0])}. Write options as option=value.")
    for original in originals:
        compose.require_shallow_override(original)
    line = CommandLine(flags, [], {}, tuple(directories))
    originals = expand_experiments(originals, line.is_sweep, directories) if command == "train" else originals
    overrides = [_prepare_override(command, original, line) for original in originals]
    allows_nested_keys = any(get_override_name(override) in SCHEMA_CHANGING_OPTIONS for override in overrides)
    for original, override in zip(originals, overrides, strict=True):
        is_nested = re.match(r"(?!hydra\.)\w+\.[\w.]+=", override)
        should_force_add = (allows_nested_keys and is_nested) or override.startswith(compose.OPEN_DICTIONARIES)
        line.overrides.append(f"++{override}" if should_force_add else override)
        line.original_keys[line.overrides[-1].partition("=")[0]] = original.partition("=")[0]
    if line.is_sweep:
        if math.prod(compose.count_sweep_values(override, MAX_JOBS + 1) for override in line.overrides) > MAX_JOBS:
            raise UserError(f"The sweep has more than the limit of {MAX_JOBS:,} jobs. Sweep over fewer values.")
        line.overrides.extend(_build_sweep_directory_overrides(line.overrides) if command == "train" else [])
    return line


def _reject_misplaced_url(command: str, argument: str) -> None:
    """Raise without echoing the URL. Any later error message would include its password."""
    key, _, value = argument.partition("=")
    is_path = get_override_name(key) in (*PATH_OPTIONS, "data", "plugins", "--config-dir") and "://" not in value
    url_option = "url" if command == "download" else "source"
    if URL_PATTERN.search(argument) and key != url_option and not is_path and not key.startswith("hydra"):
        prefix = f"{key} does not accept a URL. " if re.fullmatch(r"[-+~\w.]+", key) and value else ""
        raise UserError(f"{prefix}Pass a camera or a stream as source=URL. All other inputs must be local paths.")


def _prepare_override(command: str, override: str, line: CommandLine) -> str:
    """Validate the choices of a config group, and quote paths, which may contain spaces, brackets or accents."""
    key, has_value, text = override.partition("=")
    if not has_value:
        return override
    is_quoted, choices = text.startswith(("'", '"')), line.to_overrides([]).list_choices(key)
    values = _split_at_commas(text) if line.is_sweep and key != "out" and not is_quoted else [text]
    if key == "source" and (URL_PATTERN.search(text) or "@" in text):
        # Hydra logs and stores its arguments, so a value that may contain a password goes through the environment.
        os.environ[SOURCE_VARIABLE] = text.strip("'\"")
        return f"source=${{oc.env:{SOURCE_VARIABLE}}}"
    if key in ("freeze", "data.categories") and not line.is_sweep and not text.startswith("["):
        return escape_override(f"{key}=[{text}]")
    if key == "plugins" or (command, key) == ("report", "ckpt"):
        return f"{key}=[{','.join(map(_quote_argument, _split_at_commas(text.strip('[]'))))}]"
    if key == "data" and (command == "report" or not set(text.split(",")) <= set(choices)):
        return f"+{DATA_PLACEHOLDER}={','.join(map(_quote_argument, values))}"
    if get_override_name(key) in (*PATH_OPTIONS, "baseline"):
        return f"{key}={','.join(map(_quote_argument, values))}"
    if key == "term" and "(" not in text:
        return _prepare_term_override(text, line)
    if choices and "(" not in text:
        if text.startswith("["):
            require_group_choice(key, [text], line.to_overrides([]))
        if "," in text and not line.is_sweep:
            raise UserError(f"{override} has several choices. Add -m to run each of them.")
        for value in values:
            require_choice(key, value, choices)
    return escape_override(override)


def _prepare_term_override(text: str, line: CommandLine) -> str:
    """Validate `term=`. If `none` is swept too, names become lists, since a bare name adds to the derived terms."""
    values = compose.parse_override_value(f"term=[{text}]")
    for value in values:
        require_group_choice("term", value, line.to_overrides([]))
    if len(values) > 1 and not line.is_sweep:
        raise UserError(f"term={text} has several choices. Add -m to run each, or write term=[{text}] to combine them.")
    if "none" not in values:
        return f"term={text}"
    name_lists = (value if isinstance(value, list) else [value] for value in values)
    return "term=" + ",".join("none" if names == ["none"] else f"[{','.join(names)}]" for names in name_lists)


def _split_at_commas(text: str) -> list[str]:
    """Split `text` at its commas, except at those inside a path that exists."""
    segments, values = text.split(","), []
    while segments:
        prefixes = (",".join(segments[:count]) for count in range(len(segments), 1, -1))
        existing_paths = (path for path in prefixes if os.path.lexists(os.path.expanduser(path)))  # noqa: PTH111
        values.append(next(existing_paths, segments[0]))
        del segments[: values[-1].count(",") + 1]
    return values


def _quote_argument(path: str) -> str:
    if path.startswith(("'", '"')):
        return escape_override(f"out={path}").removeprefix("out=")
    return path if path == "null" else compose.quote_path(path)


def _build_sweep_directory_overrides(overrides: list[str]) -> list[str]:
    """Return the overrides that let each training job create its run directory, named after the swept options."""
    fixed_keys = [item.key_or_group for item in map(compose.parse_override, overrides) if not item.is_sweep_override()]
    out = [] if "out" in fixed_keys else [f"out=runs/sweep/{time.strftime('%Y%m%d-%H%M%S')}"]
    excluded_keys = ",".join([*fixed_keys, "out"])
    return [*out, "hydra.sweep.subdir=.", f"hydra.job.config.override_dirname.exclude_keys=[{excluded_keys}]"]


def describe_config_error(error: Exception, command: str, arguments: Sequence[str]) -> str:
    """Return a short message for an error that Hydra raised while it composed the config."""
    if match := re.match(r"Ambiguous value for argument '\+*([^'=]+)", str(error)):
        return f"{match[1]} has several values. Add -m to run each of them, or write a list as [a,b]."
    if match := re.match(r"Could not override '([^']+)'", str(error)):
        pairs = (argument.split(",")[0].partition("=") for argument in arguments)
        choices = [f"{k}={value}" for k, _, value in pairs if value in Overrides().list_choices(k) and k != match[1]]
        config = compose.compose_groups(command, Overrides().with_strings(*choices))
        return compose.describe_unknown_option(match[1], compose.to_unresolved_dict(config))
    return f"Cannot compose the config: {compose.summarize_error(error)}. Write option=value; --help lists the options."
