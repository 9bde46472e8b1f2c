"""Guards for the internal interfaces of Hydra and OmegaConf that config/compose.py uses."""

import re

import pytest
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from posenet.config import compose
from posenet.config.compose import Overrides, compose_groups, read_choice, to_unresolved_dict
from tests.support import CHECKOUT

INTERNAL_MODULE = re.compile(r"\b(hydra|omegaconf)\._|\bhydra\.core\.(?!hydra_config)")


def test_only_compose_imports_hydra_internals():
    paths = [path for path in (CHECKOUT / "posenet").rglob("*.py") if INTERNAL_MODULE.search(path.read_text())]
    assert paths == [CHECKOUT / "posenet/config/compose.py"]


def test_loader_composes_custom_choice_without_initializing_hydra(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/custom.yaml").write_text("# @package _global_\ndefaults: [quick, _self_]\nseed: 7\n")
    overrides = Overrides.from_keywords({"recipe": "custom", "model": "ee_yolov8"}, tmp_path)
    config = compose_groups("train", overrides)
    assert (config.seed, config.epochs, config.choices.recipe, config.choices.neck) == (7, 10, "custom", "efpn")
    assert not GlobalHydra.instance().is_initialized()
    assert read_choice("recipe", "custom", overrides)["epochs"] == 10


@pytest.mark.parametrize("group", ["backbone", "ortho", "assigner"])
def test_read_choice_equals_composed_group(group):
    for choice in Overrides().list_choices(group):
        expected = to_unresolved_dict(compose_groups("train", Overrides((f"{group}={choice}",))))[group]
        assert read_choice(group, choice, Overrides()) == expected


@pytest.mark.parametrize("value", [None, True, 1e-7, "a, 'b' \\", "${x}", [1, "2"], {"a": {"b": [0.5]}}])
def test_override_value_round_trips_through_parser(value):
    assert Overrides((f"key={compose.format_override_value(value)}",)).get("key") == value


@pytest.mark.parametrize(("override", "expected"), [("a=[1,2]", 1), ("a=1,2,3", 3), ("a=range(10000000000)", 5)])
def test_count_sweep_values_stops_at_limit(override, expected):
    assert compose.count_sweep_values(override, limit=5) == expected


def test_unknown_flags_are_those_hydra_lacks():
    assert compose.list_unknown_flags(["-m", "--config-dir", "x", "--epochs=3"]) == ["--epochs=3"]


def test_hydra_dumper_escapes_surrogates():
    compose.escape_surrogates_for_hydra()
    assert "udcff" in OmegaConf.to_yaml({"path": "a\udcff"})


def test_config_round_trips_surrogates_and_numeric_strings(tmp_path):
    for values in ({"path": "a\udcff"}, {"name": "1e3", "rate": 1e-5}):
        (tmp_path / "config.yaml").write_text(compose.format_config(values))
        assert compose.read_config(tmp_path / "config.yaml") == values
