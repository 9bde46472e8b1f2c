"""Reports, evaluations and exports replace only the files that posenet wrote."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import posenet
from posenet.errors import UserError
from posenet.experiments.report import SIGNATURES, open_report, require_replaceable_report
from posenet.system.files import publish_file
from tests.support import get_error_message, write_coco

# The beginning of each file as releases 0.1 to 0.5 wrote it.
STORED_REPORT = {
    "md": "## Sweep\n\n### Variants and cost\n\n| variant | neck | seeds |\n|---|---|---|\n",
    "tex": "\\begin{table*}\\centering\n\\caption{Sweep. Variants and cost.}\n",
    "csv": "table,variant,neck,seeds,parameters (M)\n",
    "html": '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
    '<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>posenet report</title>\n',
}


def write_report(directory, text, request="", overwrite=False):
    with open_report(directory, request, overwrite) as (_, write_documents):
        write_documents(dict.fromkeys(STORED_REPORT, text))


@pytest.mark.parametrize("name", SIGNATURES)
@pytest.mark.parametrize("options", [(), ("overwrite=true",)])
def test_a_report_rejects_a_user_file_before_it_scores(tmp_path, name, options):
    (tmp_path / name).write_text("my thesis")
    assert f"{name} was not written by posenet" in get_error_message(
        "report", "ckpt=missing.pt", f"out={tmp_path}", *options
    )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "my thesis"}


def test_a_report_of_an_earlier_release_is_refreshed(tmp_path):
    for suffix, text in STORED_REPORT.items():
        (tmp_path / f"report.{suffix}").write_text(text)
    write_report(tmp_path, "second")
    write_report(tmp_path, "third")
    assert {(tmp_path / name).read_text() for name in SIGNATURES} == {"third"}


def test_an_edited_report_is_not_replaced(tmp_path):
    write_report(tmp_path, STORED_REPORT["tex"])
    (tmp_path / "report.tex").write_text(STORED_REPORT["tex"] + "% my caption")
    with pytest.raises(UserError, match=r"report\.tex was modified"):
        require_replaceable_report(tmp_path)


def test_a_user_file_that_appears_during_scoring_is_not_replaced(tmp_path):
    with open_report(tmp_path, "", False) as (_, write_documents):
        (tmp_path / "report.md").write_text("my notes")
        with pytest.raises(UserError, match="not written by posenet"):
            write_documents(STORED_REPORT)
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]


def test_a_report_with_other_options_needs_overwrite(tmp_path):
    write_report(tmp_path, "first", "a")
    write_report(tmp_path, "repeated", "a")
    with pytest.raises(UserError, match="overwrite=true"):
        write_report(tmp_path, "other", "b")
    assert (tmp_path / "report.md").read_text() == "repeated"
    write_report(tmp_path, "other", "b", overwrite=True)
    assert (tmp_path / "report.md").read_text() == "other"


def test_a_concurrent_report_is_rejected_and_that_of_a_sweep_waits(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with open_report(tmp_path, "a", False) as (_, write_documents):
            assert "Another process" in str(pool.submit(write_report, tmp_path, "second", "b").exception())
            sweep_report = pool.submit(write_report, tmp_path, "sweep")
            write_documents(STORED_REPORT)
        sweep_report.result()
    assert (tmp_path / "report.md").read_text() == "sweep"


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Score an empty results file into tmp_path/out, with overwrite=true."""
    for name in ("plot_precision_recall", "plot_errors"):
        monkeypatch.setattr(f"posenet.evaluation.outputs.{name}", lambda _, path: path.write_text("plot"))
    (tmp_path / "results.json").write_text("[]")
    (tmp_path / "out").mkdir()
    inputs = {"results": tmp_path / "results.json", "annotations": write_coco(tmp_path)}
    return lambda: posenet.evaluate(**inputs, out=tmp_path / "out", overwrite=True)


@pytest.mark.parametrize("name", ["metrics.json", "predictions.json", "errors.png"])
@pytest.mark.parametrize("is_after_evaluation", [False, True])
def test_evaluate_with_overwrite_keeps_a_user_file(evaluate, tmp_path, name, is_after_evaluation):
    if is_after_evaluation:
        evaluate()
    (tmp_path / "out" / name).write_text('{"loss": 1}')
    with pytest.raises(UserError, match=f"{name} was (modified|not written)"):
        evaluate()
    assert (tmp_path / "out" / name).read_text() == '{"loss": 1}'


def test_evaluate_replaces_all_of_an_earlier_releases_evaluation_and_nothing_else(evaluate, tmp_path):
    out = tmp_path / "out"
    (out / "metrics.json").write_text(json.dumps({"coco": {}, "coco_labelled": {}, "ultralytics": {}}))
    for name in ("worst.png", "errors.png", "notes.txt"):
        (out / name).write_text("old")
    assert evaluate() == evaluate()
    assert (out / "errors.png").read_text() == "plot"
    assert (out / "notes.txt").read_text() == "old"
    assert not (out / "worst.png").exists()


def test_export_with_overwrite_keeps_a_file_that_posenet_did_not_write(random_model, tmp_path):
    (path := tmp_path / "model.onnx").write_text("another tool's")
    assert "not a readable posenet export" in get_error_message(
        "export", f"ckpt={random_model}", f"out={path}", "overwrite=true"
    )
    assert path.read_text() == "another tool's"


def test_of_two_concurrent_exports_the_second_to_finish_fails(random_model, tmp_path):
    path = tmp_path / "model.onnx"

    def write_network(_settings, _checkpoint, temporary_path, _shape):
        temporary_path.write_text("second")
        path.write_text("first")

    with mock.patch("posenet.exporting.export._write_network", write_network):
        assert "exists" in get_error_message("export", f"ckpt={random_model}", f"out={path}")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


def test_publishing_without_overwrite_is_exclusive(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).write_text(name)
    publish_file(tmp_path / "first", tmp_path / "target", overwrite=False)
    with pytest.raises(FileExistsError):
        publish_file(tmp_path / "second", tmp_path / "target", overwrite=False)
    assert (tmp_path / "target").read_text() == "first"
