"""Paths and names are never interpolated, and nesting has a limit."""

import shutil
from pathlib import Path

import pytest

import posenet
from posenet.cli.arguments import parse_command_line
from posenet.config.compose import Overrides, compose_config
from posenet.training.config import build_train_settings, compose_run
from tests.support import get_error_message, run_command, write_coco, write_yolo

NAME = "o_${oc.env:HOME}"
FAST = ["scale=n", "imgsz=64", "epochs=1", "device=cpu"]


@pytest.fixture(autouse=True)
def use_directory_with_interpolation_in_name(tmp_path, monkeypatch):
    (tmp_path / "cwd ${epochs}").mkdir()
    monkeypatch.chdir(tmp_path / "cwd ${epochs}")


def parse_overrides(command, *arguments):
    line = parse_command_line(command, arguments)
    return line.to_overrides(line.overrides)


@pytest.mark.parametrize("text", [NAME, "${conf}", "${", r"a\${b}", r"a\\${b}", "$${a}}", "???", r"\???", "${a},'b'"])
def test_path_is_literal_from_shell_and_python(text):
    for overrides in (parse_overrides("evaluate", f"out={text}"), Overrides.from_keywords({"out": text})):
        assert compose_config("evaluate", overrides)["out"] == text
        assert overrides.get("out") == str(overrides.get_path("out")) == text


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (f"data.root='{NAME}'", NAME),
        (f"++data.root={NAME}", NAME),
        ("+data.categories=[${seed},b]", ["${seed}", "b"]),
        (f"+data.skeleton=['{NAME}',b]", [NAME, "b"]),
    ],
)
def test_quoted_paths_and_names_in_lists_are_literal(argument, expected):
    data = build_train_settings(compose_run(parse_overrides("train", argument))).data
    actual = getattr(data, argument.partition("=")[0].rpartition(".")[2])
    assert actual == (str(Path.cwd() / expected) if isinstance(expected, str) else expected)


def test_entire_value_can_interpolate_another_option():
    assert build_train_settings(compose_run(parse_overrides("train", "epochs=7", "val_every=${epochs}"))).val_every == 7


@pytest.mark.slow
def test_commands_accept_paths_with_interpolation_syntax():
    project = Path("project ${a}").absolute()
    write_yolo(project / NAME)
    (project / f"{NAME}.py").write_text("")
    run_command("train", *FAST, "data=yolo", f"data.file=project ${{a}}/{NAME}/data.yaml", f"out={project}/run")
    moved = project.rename("moved ${b}")
    run_command("train", f"resume={moved}/run", "epochs=2")
    run_command("evaluate", f"ckpt={moved}/run/best.pt", f"data={moved / NAME}", f"out={NAME}/scores")
    run_command("predict", f"ckpt={moved}/run/best.pt", f"source={moved / NAME}/images/val", f"out={NAME}/poses")
    run_command("check", f"data={moved / NAME}", f"out={NAME}/check")
    assert {path.name for path in Path(NAME).iterdir()} == {"scores", "poses", "check"}
    assert posenet.evaluate(moved / "run/best.pt", out=f"{NAME}2")["rules"]["images"] == 2
    assert {path.name for path in Path().iterdir()} == {moved.name, NAME, f"{NAME}2"}


@pytest.mark.slow
@pytest.mark.usefixtures("disable_report_page")
def test_sweeps_accept_paths_with_interpolation_syntax(random_model, capsys):
    Path(NAME).mkdir()
    labels, weights = write_coco(Path(NAME)), shutil.copy(random_model, f"{NAME}/${{seed}}.pt")
    Path("${plugin}").mkdir()
    Path("${plugin}/empty_plugin.py").touch()
    Path("${plugin}/recipe").mkdir()
    Path("${plugin}/recipe/mine.yaml").write_text("# @package _global_\ndefaults: [quick]")
    sweep = [
        "--config-dir=${plugin}",
        "recipe=mine",
        "-m",
        *FAST,
        f"data={labels}",
        f"init={weights},null",
        "plugins=${plugin}/empty_plugin.py",
        "out=s_${seed}",
    ]
    for _ in range(2):
        run_command("train", *sweep)
    assert capsys.readouterr().out.count("Already finished") == 2
    assert Path("s_${seed}/report.md").exists()
    run_command("evaluate", "-m", f"ckpt={weights}", f"data={labels}", "conf=0.1,0.2", "out=e_${conf}")
    assert len(list(Path("e_${conf}").glob("*/metrics.json"))) == 2
    assert {path.name for path in Path().iterdir()} == {NAME, "${plugin}", "s_${seed}", "e_${conf}"}


@pytest.mark.parametrize(
    "override",
    ["freeze=" + "[" * 5000 + "]" * 5000, "+a=" + "{a:" * 500 + "1" + "}" * 500, "+a" + ".a" * 900 + "=1"],
    ids=["list", "dictionary", "key"],
)
def test_deeply_nested_overrides_are_rejected(override):
    assert "nested deeper than the limit of 20" in get_error_message("train", override)


def test_deeply_nested_python_values_are_rejected():
    cycle = {}
    cycle["options"] = cycle
    with pytest.raises(posenet.UserError, match="option augment is nested deeper"):
        posenet.train(augment=cycle)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mine/recipe/deep.yaml", "--config-dir mine recipe=deep"),
        ("mine/experiment/deep.yaml", "--config-dir mine -m experiment=deep"),
        ("run/config.yaml", "resume=run"),
    ],
)
def test_deeply_nested_yaml_is_rejected(name, arguments):
    Path(name).parent.mkdir(parents=True)
    Path(name).write_text("a: " + "[" * 500 + "]" * 500)
    assert f"{name} is nested deeper" in get_error_message("train", *arguments.split())


def test_yaml_syntax_error_names_config_file():
    Path("mine/recipe").mkdir(parents=True)
    Path("mine/recipe/broken.yaml").write_text("a: [")
    assert "broken.yaml" in get_error_message("train", "--config-dir", "mine", "recipe=broken")
    with pytest.raises(posenet.UserError, match=r"broken\.yaml"):
        posenet.train(config_dir="mine", recipe="broken")
