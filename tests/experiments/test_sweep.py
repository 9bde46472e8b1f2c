import csv
import re
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

from posenet.config.compose import CONFIG_DIRECTORY
from posenet.config.experiments import read_experiment
from posenet.experiments import comparison
from posenet.experiments.sweep import claim_device
from posenet.models.registry import BLOCKS
from tests.support import (
    CHECKOUT,
    build_settings,
    get_error_message,
    list_group_choices,
    make_custom_data_overrides,
    read_history_without_timings,
    run_command,
    write_coco,
)
from tests.training.kills import build_signalled_command

SHORT_RUN = ["scale=n", "imgsz=64", "batch=2", "epochs=1", "device=cpu"]


@pytest.fixture
def short_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [*SHORT_RUN, *make_custom_data_overrides(write_coco(tmp_path).relative_to(tmp_path))]


def read_report_rows(directory):
    with (directory / "report.csv").open(encoding="utf-8") as file:
        return [{key: value for key, value in row.items() if "latency" not in key} for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", list_group_choices("experiment"))
def test_experiment_rows_compose_are_distinct_and_use_the_papers_recipe(name):
    experiment = read_experiment(name, [CONFIG_DIRECTORY])
    rows = [build_settings(*experiment.list_row_overrides(row, [])) for row in experiment.rows]
    assert len({repr(row) for row in rows}) == len(rows)
    assert {(row.epochs, row.batch) for row in rows} == {(500, 16) if name.startswith("ee") else (100, 32)}
    assert experiment.published.keys() <= experiment.rows.keys()


def test_scale_override_applies_only_to_rows_without_a_scale():
    experiment = read_experiment("ee_table2", [CONFIG_DIRECTORY])
    scales = [build_settings(*experiment.list_row_overrides(row, ["scale=n"])).network.scale for row in experiment.rows]
    assert scales == ["n", "m", "n"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("experiment=ee_table3", "Add -m"),
        ("experiment=ee_table3 experiment=ee_table4", "13 rows"),
        ("-m experiment=table9", "ee_table2"),
        ("-m experiment=ee_table3 row=fpn", "efpn"),
        ("-m experiment=ee_table4 neck=efpn", "set neck themselves"),
        ("row=efpn", "experiment="),
    ],
)
def test_invalid_experiment_overrides_are_rejected(overrides, expected):
    assert expected in get_error_message("train", *overrides.split())


@pytest.mark.usefixtures("disable_report_page")
def test_failed_job_is_reported_and_other_jobs_continue(short_overrides, tmp_path, capsys):
    assert "scale=q" in get_error_message(
        "train", "-m", *short_overrides[1:], "scale=n,q", "box_loss=ciou,siou", "out=my sweep"
    )
    assert capsys.readouterr().err.count("This job failed") == 2
    finished = [path.parent.name for path in tmp_path.glob("my sweep/*/best.pt")]
    assert len(finished) == 2
    assert all(re.fullmatch(r"[\w.-]+", name) for name in finished)
    rows = read_report_rows(tmp_path / "my sweep")
    actual = [(row["scale"], row["box_loss"], row["seeds"], "failed" in row["problems"]) for row in rows]
    assert actual == [
        ("n", "ciou", "1", False),
        ("n", "siou", "1", False),
        ("q", "ciou", "0", True),
        ("q", "siou", "0", True),
    ]
    assert rows[1]["Δ pose AP covers"] == "images only"


@pytest.mark.usefixtures("disable_report_page")
def test_experiments_reuse_equal_runs_and_changed_settings_start_a_new_run(short_overrides, tmp_path, capsys):
    sweep = ["-m", "experiment=ee_table4,ee_table5", "row=baseline", "out=sweep"]
    run_command("train", *sweep, *short_overrides)
    assert capsys.readouterr().out.count("Already finished") == 1
    first = (tmp_path / "sweep/baseline_seed-0/last.pt").read_bytes()
    run_command("train", *sweep, *short_overrides, "optimizer.lr=0.02")
    assert sorted(path.name for path in tmp_path.glob("sweep/base*")) == ["baseline_seed-0", "baseline_seed-0-2"]
    assert (tmp_path / "sweep/baseline_seed-0/last.pt").read_bytes() == first
    rows = read_report_rows(tmp_path / "sweep")
    assert len({row["table"] for row in rows}) == 4
    assert {row["problems"] for row in rows if row["variant"] != "baseline"} == {"not run"}
    assert "quoted" not in (tmp_path / "sweep/report.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_published_metrics_require_the_papers_recipe_and_complete_coco(short_overrides, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        f"title: <b>Mine</b>\nshared: {' '.join(short_overrides)}\n"
        "rows: {baseline: ''}\npublished: {baseline: {AP: 59.8}}"
    )

    def render_page(*overrides):
        run_command("train", "-m", "experiment=mine", "--config-dir", tmp_path, "out=sweep", *overrides)
        return (tmp_path / "sweep/report.html").read_text(encoding="utf-8")

    assert render_page().count("59.8<") == 0
    with mock.patch.object(comparison, "COCO_IMAGE_COUNTS", {"train": 2, "val": 2}):
        text = render_page("conf=0.002")
    assert text.count("59.8<") == 1  # only in the first command's table
    assert "<b>" not in text
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)"', text))


@pytest.mark.usefixtures("disable_report_page")
@pytest.mark.slow
def test_killed_sweep_resumes_to_an_identical_report(tiny_options, trained_run, tmp_path):
    sweep = ["-m", *tiny_options, "seed=1,0"]
    run_command("train", *sweep, f"out={tmp_path / 'complete'}")
    # A job has four epochs of three steps, so step 19 is in the second job's third epoch.
    command = build_signalled_command(signal.SIGKILL, 19, [*sweep, f"out={tmp_path / 'killed'}"])
    assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode == -signal.SIGKILL
    (finished,), (interrupted,) = (list(tmp_path.glob(f"killed/*seed-{seed}*")) for seed in (1, 0))
    assert [len(read_history_without_timings(run)) for run in (finished, interrupted)] == [4, 2]
    modification_time = (finished / "last.pt").stat().st_mtime_ns
    run_command("train", *sweep, f"out={tmp_path / 'killed'}")
    assert (finished / "last.pt").stat().st_mtime_ns == modification_time
    assert read_history_without_timings(interrupted) == read_history_without_timings(trained_run)
    assert read_report_rows(tmp_path / "killed") == read_report_rows(tmp_path / "complete")


@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=submitit_local"], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "workers=1"]]
)
@pytest.mark.slow
def test_sweep_runs_through_hydra_launchers(launcher, short_overrides, tmp_path):
    command = [
        sys.executable,
        CHECKOUT / "train.py",
        "-m",
        "experiment=ee_table5",
        "row=baseline,diou",
        *short_overrides,
    ]
    subprocess.run([*command, *launcher, "out=sweep"], check=True, timeout=300)
    assert [row["seeds"] for row in read_report_rows(tmp_path / "sweep")] == ["1", "1", "0", "0"]


def test_sweep_rejects_a_user_report_file_before_training(short_overrides, tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/report.tex").write_text("mine")
    assert "report.tex" in get_error_message("train", "-m", *short_overrides, "seed=0,1", "out=thesis")
    assert [(path.name, path.read_text()) for path in (tmp_path / "thesis").iterdir()] == [("report.tex", "mine")]


def test_concurrent_jobs_claim_different_gpus(tmp_path):
    usable_gpus = mock.patch("posenet.experiments.sweep.find_usable_gpus", return_value=((0, 2), ""))
    with usable_gpus, claim_device(tmp_path, "auto", 0) as first:
        with claim_device(tmp_path, "auto", 2) as second, claim_device(tmp_path, "cpu", 3) as explicit:
            assert (first, second, explicit) == ("cuda:0", "cuda:2", "cpu")
        with claim_device(tmp_path, "auto", 4) as released:
            assert released == "cuda:2"


@pytest.mark.usefixtures("disable_report_page")
def test_documented_plugin_block_can_be_ablated(short_overrides, tmp_path):
    page = (CHECKOUT / "docs/extending.md").read_text()
    (tmp_path / "mine/block").mkdir(parents=True)
    (tmp_path / "mine/spatial_gate.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    (tmp_path / "mine/block/gate.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    arguments = re.search(r"python train.py (-m .*)", page)[1].split()
    with mock.patch.dict(BLOCKS), mock.patch.object(sys, "path", list(sys.path)):
        run_command("train", *(option for option in arguments if not option.startswith("seed=")), *short_overrides)
    baseline, gated = read_report_rows(tmp_path / "SWEEP")
    assert (baseline["block"], gated["block"]) == ("none", "gate")
    assert float(gated["parameters (M)"]) > float(baseline["parameters (M)"])
    (stored,) = tmp_path.glob("SWEEP/*gate*/best.pt")
    assert "plugins=" in get_error_message("evaluate", f"ckpt={stored}")
    assert "plugins=" in get_error_message("train", f"resume={stored.parent}")


@pytest.mark.usefixtures("disable_report_page")
def test_report_reads_runs_without_job_records_and_rebuilds_a_truncated_detection_cache(trained_run, tmp_path):
    shutil.copytree(trained_run, tmp_path / "runs/first")
    run_command("report", f"runs={tmp_path / 'runs'}", f"out={tmp_path}")
    (row,) = read_report_rows(tmp_path)
    best = max(row["pose/AP"] for row in read_history_without_timings(trained_run))
    assert float(row["pose AP"]) == pytest.approx(100 * best, abs=1e-3)
    cache_path = tmp_path / "runs/first/best_detections.npz"
    cache_path.write_bytes(cache_path.read_bytes()[:-100])
    run_command("report", f"runs={tmp_path / 'runs'}", f"out={tmp_path}")
    assert read_report_rows(tmp_path) == [row]
    assert "no runs" in get_error_message("report", f"runs={tmp_path / 'nowhere'}")
