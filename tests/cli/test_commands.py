import json
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from posenet.training import validation
from tests.support import (
    CHECKOUT,
    build_settings,
    get_error_message,
    make_custom_data_overrides,
    run_command,
    write_coco,
)

SHORT_RUN = ("scale=n", "imgsz=64", "epochs=1", "device=cpu")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_overrides_take_precedence_over_model_and_recipe():
    settings = build_settings("neck=pan", "scale=m", "epochs=7", "model=ee_yolov8", "recipe=ee_paper")
    assert (settings.network.neck["name"], settings.network.scale, settings.epochs) == ("pan", "m", 7)
    assert (settings.network.backbone["name"], settings.criterion.box_loss["version"]) == ("emrf", 3)


@pytest.mark.slow
def test_evaluate_reproduces_run_validation(tiny_options, random_model, tmp_path):
    with mock.patch.object(validation, "evaluate_detections", wraps=validation.evaluate_detections) as evaluation_spy:
        run_command("train", *tiny_options, f"init={random_model}", "epochs=1", "out=run")
    table, detections = evaluation_spy.call_args.args
    run_command("evaluate", "ckpt=run/last.pt", "verify=true", "device=cpu", "out=scores")
    metrics = read_metrics(tmp_path / "scores")
    assert list(metrics) == ["coco", "coco_labelled", "ultralytics", "rules", "errors"]
    assert json.loads((tmp_path / "scores/predictions.json").read_text()) == detections.to_coco_results(table) != []
    expected_files = {"metrics.json", "predictions.json", "pr_curves.png", "predictions.png", "worst.png", "errors.png"}
    assert {path.name for path in (tmp_path / "scores").iterdir()} == expected_files | {".evaluate.json"}

    run_command("evaluate", "results=scores/predictions.json", f"annotations={table.source}", "out=again")
    assert read_metrics(tmp_path / "again") == metrics | {"rules": metrics["rules"] | {"decoding": None}}
    assert "overwrite=true" in get_error_message("evaluate", "ckpt=run/last.pt", "out=scores")


@pytest.mark.parametrize(("keypoints", "static"), [(1, True), (13, True), (32, False)])
def test_custom_skeleton_trains_exports_and_evaluates(tmp_path, capsys, keypoints, static, tiny_network):
    data = tmp_path / "données (1), v=2"
    data.mkdir()
    labels = write_coco(data, names=[f"point{i}" for i in range(keypoints)], images=3)
    original_content = {path: path.read_bytes() for path in data.iterdir()}
    run_command("train", *SHORT_RUN, *tiny_network, *make_custom_data_overrides(labels.relative_to(tmp_path)))
    stdout = capsys.readouterr().out
    assert "Flipping is off" in stdout
    option = re.search(r"ckpt=[\w/.-]+$", stdout, re.MULTILINE)[0]
    shape = ("static=true", "batch=2", "imgsz=[64,64]", "precision=fp32") if static else ()
    run_command("export", option, *shape)
    assert "overwrite=true" in get_error_message("export", option)
    run_command("evaluate", option.replace(".pt", ".onnx"), "verify=true", "out=scores")
    assert len(json.loads((tmp_path / "scores/predictions.json").read_text())[0]["keypoints"]) == 3 * keypoints
    assert {path: path.read_bytes() for path in data.iterdir()} == original_content


def test_train_rejects_existing_run_directory(trained_run, tiny_options):
    original_content = (trained_run / "last.pt").read_bytes()
    assert f"resume={trained_run}" in get_error_message("train", *tiny_options, f"out={trained_run}")
    assert (trained_run / "last.pt").read_bytes() == original_content


@pytest.mark.parametrize(
    ("command", "options", "expected"),
    [
        ("train", "", ["data.root=", "make coco", "data=synthetic"]),
        ("train", "model=ee_yolo", ["ee_yolov8, subway, subway_lite"]),
        ("train", "epoch=3", ["Did you mean epochs?"]),
        ("train", "lr=0.1", ["optimizer.lr"]),
        ("train", "neck=efpn neck.round=2", ["neck.rounds"]),
        ("train", "neck=pan,efpn", ["-m"]),
        ("train", "seed=0,1", ["-m"]),
        ("train", "epochs=many", ["epochs", "int"]),
        ("train", "imgsz=100", ["imgsz", "multiple of 32"]),
        ("train", "batch=0", ["batch", ">= 1"]),
        ("train", "device=tpu", ["device=tpu", "cpu"]),
        ("train", "epochs", ["option=value"]),
        ("train", "data=custom", ["data.train.annotations="]),
        ("train", "resume=nowhere", ["nowhere is not a run directory"]),
        ("evaluate", "", ["ckpt="]),
        ("evaluate", "ckpt=absent.pt", ["absent.pt"]),
        ("evaluate", "ckpt=absent.onnx", ["absent.onnx"]),
        ("evaluate", "ckpt=junk.onnx", ["junk.onnx is corrupt"]),
        ("evaluate", "results=junk.pt annotations=junk.pt", ["junk.pt is not a valid COCO"]),
        ("export", "ckpt=junk.pt", ["junk.pt is corrupt"]),
        ("export", "ckpt=junk.pt precision=fp8", ["fp16, fp32"]),
        ("export", "ckpt=junk.pt batch=4", ["static=true"]),
    ],
)
def test_invalid_options_raise_short_error_and_write_no_files(tmp_path, command, options, expected):
    for name in ("junk.pt", "junk.onnx"):
        (tmp_path / name).write_text("junk")
    message = get_error_message(command, *options.split())
    assert all(fragment in message for fragment in expected), message
    assert len(list(tmp_path.iterdir())) == 2


def test_error_names_missing_or_corrupt_data_file(tmp_path):
    labels = write_coco(tmp_path)
    assert "neck.rounds=0" in get_error_message(
        "train", *SHORT_RUN, *make_custom_data_overrides(labels), "neck.rounds=0"
    )
    (tmp_path / "1.jpg").write_text("junk")
    assert "1.jpg: the image is corrupt" in get_error_message("train", *SHORT_RUN, *make_custom_data_overrides(labels))
    (tmp_path / "1.jpg").unlink()
    assert "1.jpg: the image is missing" in get_error_message("train", *SHORT_RUN, *make_custom_data_overrides(labels))
    labels.write_text(labels.read_text()[:-40])
    assert "labels.json is not a valid" in get_error_message("train", *SHORT_RUN, *make_custom_data_overrides(labels))


@pytest.mark.slow
def test_installed_wheel_trains_outside_checkout(tmp_path, tiny_options):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", tmp_path / "site", CHECKOUT], check=True)
    (tmp_path / "site/posenet/conf/model/yolov8.yaml").rename(tmp_path / "site/posenet/conf/model/installed.yaml")
    command = [
        shutil.which("posenet", path=tmp_path / "site/bin"),
        "train",
        *tiny_options,
        "model=installed",
        "epochs=1",
    ]
    subprocess.run([*command, "out=run"], check=True, env={"PYTHONPATH": str(tmp_path / "site")})
    assert (tmp_path / "run/best.pt").exists()
