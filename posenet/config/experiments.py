"""Experiments: named rows of overrides, each of which becomes a job of a sweep."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from posenet.config.compose import Overrides, escape_override, get_override_name
from posenet.config.schema import Settings
from posenet.errors import UserError, get_choice, require_choice


class Experiment(Settings, frozen=True):
    """A file in conf/experiment. `shared` and the rows are space-separated overrides. The first row is the baseline."""

    title: str
    rows: Annotated[dict[Annotated[str, msgspec.Meta(pattern=r"^\w+$")], str], msgspec.Meta(min_length=1)]
    shared: str = ""
    published: dict[str, dict[str, float]] = {}  # noqa: RUF012 - msgspec copies it
    published_note: str = ""

    def list_row_overrides(self, row: str, user_overrides: Sequence[str]) -> list[str]:
        """Return the overrides of one job. The row's take precedence over the user's, and those over `shared`."""
        row_overrides = map(escape_override, get_choice("row", row, self.rows).split())
        shared_overrides = map(escape_override, self.shared.split())
        return list(Overrides().with_strings(*shared_overrides, *user_overrides, *row_overrides).strings)


def read_selected_row(overrides: Overrides) -> tuple[Experiment | None, str]:
    """Return the experiment and the row name in `row=EXPERIMENT.ROW`, or (None, "") without that override."""
    name, _, row = str(overrides.get("row") or "").rpartition(".")
    return (read_experiment(name, overrides.config_directories) if name else None), row


def read_experiment(name: str, config_directories: Sequence[Path]) -> Experiment:
    paths = {path.stem: path for root in config_directories[::-1] for path in sorted(root.glob("experiment/*.yaml"))}
    path = get_choice("experiment", name, paths)
    try:
        return msgspec.yaml.decode(path.read_bytes(), type=Experiment)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is not a valid experiment: {error}.") from error


def expand_experiments(overrides: Sequence[str], is_sweep: bool, config_directories: Sequence[Path]) -> list[str]:
    """Replace `experiment=A,B` with `row=A.first,A.second,B.first...`, since a sweep is a Cartesian product."""
    selected: dict[str, list[str]] = {"experiment": [], "row": []}
    other_overrides = [override for override in overrides if get_override_name(override) not in selected]
    for override in overrides:
        if get_override_name(override) in selected:
            selected[get_override_name(override)] += re.findall(r"[^,'\"]+", override.partition("=")[2])
    if not selected["experiment"]:
        if selected["row"]:
            raise UserError("row= selects rows of an experiment, so it requires experiment=.")
        return other_overrides
    experiments = {name: read_experiment(name, config_directories) for name in selected["experiment"]}
    for name, experiment in experiments.items():
        _reject_conflicting_overrides(name, experiment, other_overrides)
    all_rows = [(name, row) for name, experiment in experiments.items() for row in experiment.rows]
    for row in selected["row"]:
        require_choice("row", row, dict.fromkeys(row for _, row in all_rows))
    rows = [f"{name}.{row}" for name, row in all_rows if row in (selected["row"] or [row])]
    if len(rows) > 1 and not is_sweep:
        raise UserError(f"experiment= is a sweep. Add -m to run its {len(rows)} rows, or select one with row=.")
    return [*other_overrides, f"row={','.join(rows)}"]


def _reject_conflicting_overrides(name: str, experiment: Experiment, overrides: Sequence[str]) -> None:
    varied_names = {get_override_name(item) for row in experiment.rows.values() for item in row.split()} - {"scale"}
    for override in overrides:
        if (option := get_override_name(override)) in varied_names:
            raise UserError(f"The rows of experiment={name} set {option} themselves. Omit {override} or experiment=.")
