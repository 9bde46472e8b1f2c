"""The commands, their --help and the Python interface have the same options, with the same defaults."""

import inspect
import subprocess
import sys
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pytest

import posenet
from posenet import api
from posenet.cli.main import COMMAND_FUNCTIONS
from posenet.config.compose import Overrides, compose_config
from posenet.config.schema import COMMANDS, PredictorSettings, StreamSettings, build_component, iterate_options
from posenet.inference.nms import SUPPRESSORS
from tests.support import CHECKOUT, run_command

# These configure the files that the predict command writes. Python returns results instead.
OUTPUT_OPTIONS = {"out", "render", "csv", "segment", "labels", "ground_truth", "ground_truth_class"}
NMS_SHORTHANDS = {"iou", "oks", "max_detections"}
ITERABLE_SOURCE_OPTIONS = {"fps"}  # a command cannot receive an iterable of frames


def list_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def capture_python_settings(load_options, stream_options):
    with mock.patch.object(api, "load_predictor") as load_spy, mock.patch.object(api, "stream_results") as stream_spy:
        list(posenet.load("model.pt", **load_options).stream("video.mp4", **stream_options))
    return load_spy.call_args.args[0], stream_spy.call_args.args[2]


def capture_command_options(*arguments):
    with mock.patch("posenet.video.predict.run_prediction") as prediction_spy:
        run_command("predict", "ckpt=model.pt", "source=video.mp4", *arguments)
    return prediction_spy.call_args.args[0]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_predict_command_has_the_options_of_load_and_stream():
    command_options = compose_config("predict", Overrides()).keys() - {"ckpt", "source", *OUTPUT_OPTIONS}
    keywords = list_keywords(posenet.load) | list_keywords(posenet.PoseModel.stream)
    accepted_fields = {*PredictorSettings.__struct_fields__, *StreamSettings.__struct_fields__}
    assert keywords - NMS_SHORTHANDS == accepted_fields == command_options | ITERABLE_SOURCE_OPTIONS
    assert compose_config("predict", Overrides(("nms=oks",)))["nms"].keys() == {"name", *NMS_SHORTHANDS}


@pytest.mark.parametrize("command", ["evaluate", "report"])
def test_evaluating_commands_have_the_options_of_load(command):
    assert list_keywords(posenet.load) - NMS_SHORTHANDS <= compose_config(command, Overrides()).keys()


@pytest.mark.parametrize("command", ["train", "evaluate", "export"])
def test_python_function_and_command_compose_equal_configs(command, monkeypatch):
    """Every declared option is passed both ways, with its default value."""
    keywords = {option.name: option.default for option in iterate_options(COMMANDS[command].schema)}
    keywords.pop("row", None)  # it requires experiment=
    spy = mock.Mock()
    monkeypatch.setattr(api, f"run_{command}", spy)
    monkeypatch.setitem(COMMAND_FUNCTIONS, command, spy)
    getattr(posenet, command)(**keywords)
    run_command(command, *(f"{name}={msgspec.json.encode(value).decode()}" for name, value in keywords.items()))
    from_python, from_command = (compose_config(command, call.args[0]) for call in spy.call_args_list)
    assert from_python == from_command == compose_config(command, Overrides())


@pytest.mark.parametrize("nms", Overrides().list_choices("nms"))
def test_load_and_stream_have_the_defaults_of_the_predict_command(nms):
    actual, actual_stream = capture_python_settings({"nms": nms}, {})
    options = capture_command_options(f"nms={nms}")
    expected = PredictorSettings(**{name: getattr(options, name) for name in PredictorSettings.__struct_fields__})
    actual_nms, expected_nms = (build_component("nms", SUPPRESSORS, settings.nms) for settings in (actual, expected))
    assert vars(actual_nms) == vars(expected_nms)
    assert (msgspec.structs.replace(actual, nms=expected.nms), actual_stream) == (expected, options.stream)


def test_max_detections_is_short_for_the_nms_option():
    short, _ = capture_python_settings({"nms": "box", "max_detections": 7}, {})
    nested, _ = capture_python_settings({"nms": {"name": "box", "max_detections": 7}}, {})
    assert short.nms == nested.nms == {"name": "box", "max_detections": 7}


def test_keywords_accept_numpy_scalars_paths_and_none(monkeypatch):
    monkeypatch.setattr("ssl.create_default_context", mock.Mock())
    stream_options = {"tracker": None, "every": np.int64(2), "refresh": np.inf, "ca_file": Path("~/ca.pem")}
    settings, stream_settings = capture_python_settings({"conf": np.float32(0.5), "imgsz": None}, stream_options)
    assert settings == PredictorSettings({"name": "auto"}, conf=0.5)
    assert stream_settings == StreamSettings(every=2, refresh=np.inf, ca_file=str(Path.home() / "ca.pem"))


@pytest.mark.parametrize(
    ("keywords", "expected"), [({"cnf": 0.5}, "cnf"), ({"conf": 2}, "option conf"), ({"conf": object()}, "not object")]
)
def test_load_rejects_invalid_keyword(keywords, expected):
    with pytest.raises(posenet.UserError, match=expected):
        posenet.load("model.pt", **keywords)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_every_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(command, "--help")
    help_text = capsys.readouterr().out
    options = list(iterate_options(COMMANDS[command].schema))
    assert all(f"  {o.name}=" in help_text and o.help in help_text for o in options if o.name != "tracker")
    undeclared_fields = set(COMMANDS[command].schema.__struct_fields__) - {option.name for option in options}
    assert undeclared_fields <= {"nms", "stream"}
    assert command in COMMAND_FUNCTIONS


def test_import_loads_no_hydra_and_help_loads_no_torch():
    code = (
        "import sys, posenet; assert 'hydra' not in sys.modules\n"
        "from posenet.cli.main import run_script\n"
        "try: run_script('train')\n"
        "except SystemExit as exit: assert exit.code == 0 and not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code, "--help"], cwd=CHECKOUT, capture_output=True, check=True)
    assert b"val_every=1" in result.stdout
