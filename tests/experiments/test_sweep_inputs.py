"""A sweep and its report identify data and weights by their fingerprints."""

import csv
import os
import re
import shutil
from pathlib import Path

import pytest

from posenet.checkpoints.storage import save_checkpoint
from posenet.experiments.figures import render_html
from posenet.training.run_directory import load_run_config
from tests.support import edit_json, get_error_message, make_random_checkpoint, run_command, write_coco

SWEEP = ["-m", "data=a, b/labels.json", "init=first.pt", "imgsz=64", "epochs=1", "recipe=quick", "out=sweep"]
LATIN_1_NAME = os.fsdecode("café.jpg".encode("latin-1"))
pytestmark = pytest.mark.usefixtures("disable_report_page")


@pytest.fixture(scope="module")
def stored_project(tmp_path_factory, random_model):
    directory = tmp_path_factory.mktemp("project")
    (directory / "a, b").mkdir()
    write_coco(directory / "a, b", images=4)
    shutil.copy(random_model, directory / "first.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_command("train", *SWEEP)
    return directory


def list_run_names():
    return sorted(path.parent.name for path in Path().glob("sweep/*/last.pt"))


def get_report_rows(*overrides):
    if overrides:
        run_command("report", "runs=sweep", *overrides)
    with Path("sweep/report.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def edit_labels():
    edit_json(
        Path("a, b/labels.json"), lambda content: [annotation.update(area=99) for annotation in content["annotations"]]
    )


@pytest.mark.slow
def test_moved_project_is_not_retrained(project, capsys):
    assert [row["seeds"] for row in get_report_rows("device=cpu")] == ["1"]
    run_command("train", *SWEEP)
    assert "Already finished" in capsys.readouterr().out
    assert list_run_names() == ["run"]
    assert "sigmas" in Path("sweep/report.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_edited_labels_start_a_new_run_and_old_runs_need_explicit_data(project):
    edit_labels()
    assert "validation data have changed" in get_error_message("report", "runs=sweep")
    run_command("train", *SWEEP)
    assert list_run_names() == ["run", "run-2"]
    old, new = sorted(get_report_rows(), key=lambda row: row["seeds"])
    assert (old["seeds"], "have changed" in old["problems"], new["seeds"], new["problems"]) == ("0", True, "1", "")
    shutil.rmtree("sweep/.jobs")
    old, new = get_report_rows("data=a, b/labels.json")
    assert (old["seeds"], "other data" in old["problems"], new["seeds"]) == ("1", True, "1")
    assert old["val fingerprint"] != new["val fingerprint"]


@pytest.mark.slow
def test_changed_init_weights_at_the_same_path_start_a_new_run(project):
    save_checkpoint(project / "first.pt", make_random_checkpoint(imgsz=64, norm_bias=0.1))
    run_command("train", *SWEEP)
    shutil.rmtree("sweep/.jobs")
    first, second = get_report_rows("device=cpu")
    assert (first["seeds"], second["seeds"]) == ("1", "1")
    assert first["init fingerprint"] != second["init fingerprint"]


def test_report_accepts_a_new_data_path(project):
    Path("a, b").rename("elsewhere")
    assert "pass data=PATH" in get_error_message("report", "runs=sweep")
    (row,) = get_report_rows("data=elsewhere/labels.json")
    assert (row["seeds"], row.get("problems", "")) == ("1", "")


def test_report_flags_duplicate_runs_and_repairs_or_flags_truncated_histories(project):
    shutil.rmtree("sweep/.jobs")
    for name in ("twin", "repairable", "unreadable"):
        shutil.copytree("sweep/run", f"sweep/{name}")
    for name in ("repairable", "unreadable"):
        Path(f"sweep/{name}/metrics.jsonl").write_text('{"epoch": 1, "lr')
    Path("sweep/unreadable/last.pt").unlink()
    counted, unreadable = get_report_rows("device=cpu")
    assert (counted["seeds"], counted["problems"].count("repeats repairable")) == ("1", 2)
    assert re.search(r"Cannot parse \S+metrics\.jsonl", unreadable["problems"])


def test_sweep_supports_non_utf8_file_names(project):
    for number, split in enumerate(("train", "val")):
        for subdirectory in ("images", "labels"):
            Path(LATIN_1_NAME, subdirectory, split).mkdir(parents=True)
        shutil.copy(f"a, b/{number}.jpg", Path(LATIN_1_NAME, "images", split, LATIN_1_NAME))
        Path(LATIN_1_NAME, "labels", split, LATIN_1_NAME).with_suffix(".txt").write_text("0 .5 .5 .4 .4 .5 .5 2\n")
    Path(LATIN_1_NAME, "data.yaml").write_text("{train: images/train, val: images/val, names: [a], kpt_shape: [1, 3]}")
    shutil.rmtree("sweep")
    run_command("train", *SWEEP[:1], f"data={LATIN_1_NAME}", *SWEEP[2:])
    assert [row["seeds"] for row in get_report_rows()] == ["1"]
    assert LATIN_1_NAME in load_run_config(Path("sweep/run")).data.file


def test_report_compares_checkpoints_on_one_data_set(project, monkeypatch):
    monkeypatch.setattr("posenet.experiments.report.render_html", render_html)
    Path("invalid.pt").write_text("invalid")
    run_command("report", "ckpt=first.pt,sweep/run/best.pt,invalid.pt", "nms=box", "out=sweep")
    before, after, invalid = get_report_rows()
    assert (before["variant"], before["Δ pose AP"], after["Δ pose AP covers"]) == (
        "first.pt",
        "baseline",
        "images only",
    )
    assert "corrupt" in invalid["problems"]
    assert "nms=box at imgsz=64" in Path("sweep/report.html").read_text(encoding="utf-8")
    assert "imgsz= requires ckpt=" in get_error_message("report", "runs=sweep", "imgsz=96")
