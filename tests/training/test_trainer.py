import multiprocessing
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from posenet.checkpoints.storage import load_checkpoint
from posenet.training.builder import build_trainer
from posenet.training.run_directory import find_best_epoch, read_history
from tests.support import build_settings, get_error_message, read_history_without_timings, run_command
from tests.training.kills import build_signalled_command, train_until_killed
from tests.training.support import assert_same_run, patch_before_step


def test_run_writes_checkpoints_logs_and_plots(trained_run):
    names = {"last.pt", "best.pt", "config.yaml", "inputs.json", "trained_images.txt", "metrics.jsonl"}
    names |= {"curves.png", "batch_epoch1.png", "batch_epoch4.png"}
    assert {path.name for path in trained_run.iterdir() if not path.name.startswith(("events.", ".lock"))} == names
    history = read_history_without_timings(trained_run)
    assert [row["epoch"] for row in history] == [1, 2, 3, 4]
    assert {"pose/AP", "box/AP50", "pose/P", "pose/R", "val/pose", "train/cls"} <= history[0].keys()
    logged = EventAccumulator(str(trained_run)).Reload().Scalars("val/box")
    assert [event.value for event in logged] == pytest.approx([row["val/box"] for row in history])


@pytest.mark.slow
def test_resume_after_interrupt_is_bit_identical(trained_run, tiny_options, tmp_path, monkeypatch):
    def interrupt_third_epoch(_, number):
        if number == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch_before_step(patch, interrupt_third_epoch)
        run_command("train", *tiny_options, f"out={tmp_path}")
    assert len(read_history_without_timings(tmp_path)) == 2
    run_command("train", f"resume={tmp_path}", "workers=2")
    assert_same_run(tmp_path, trained_run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "step_index", "epoch_count"), [(signal.SIGINT, 4, 1), (signal.SIGTERM, 0, 0)]
)
def test_signalled_process_prints_resume_hint_and_resumes_exactly(
    trained_run, tiny_options, tmp_path, signal_number, step_index, epoch_count
):
    command = build_signalled_command(signal_number, step_index, [*tiny_options, f"out={tmp_path}"])
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (process.returncode, len(read_history(tmp_path))) == (130, epoch_count)
    assert "Traceback" not in process.stdout
    assert f"{epoch_count} epochs are stored. Continue with: resume={tmp_path}" in process.stdout
    run_command("train", *tiny_options, f"resume={tmp_path}")
    assert_same_run(tmp_path, trained_run)


@pytest.mark.slow
def test_resume_is_exact_after_twenty_kills_including_during_checkpoint_write(tiny_options, tmp_path):
    options, directory = [*tiny_options, "epochs=16", "data.synthetic.train_images=6"], tmp_path / "interrupted"
    run_command("train", *options, f"out={tmp_path / 'uninterrupted'}")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.training.kills"])
    for event_index in [*range(15), None, *range(15, 19)]:
        overrides = [f"resume={directory}"] if (directory / "config.yaml").exists() else [*options, f"out={directory}"]
        process = context.Process(target=train_until_killed, args=(overrides, event_index))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert event_index is not None or (directory / ".last.partial.pt").exists()
    assert 0 < len(read_history(directory)) < 16
    run_command("train", f"resume={directory}")
    assert_same_run(directory, tmp_path / "uninterrupted")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_keeps_last_valid_checkpoint(trained_run, tmp_path):
    directory = shutil.copytree(trained_run, tmp_path / "run")
    (directory / ".last.partial.pt").symlink_to("/dev/full")
    assert "No space left" in get_error_message("train", f"resume={directory}", "epochs=5")
    assert (directory / "last.pt").read_bytes() == (trained_run / "last.pt").read_bytes()


def test_resume_rejects_locked_run_directory(trained_run, tmp_path):
    directory = shutil.copytree(trained_run, tmp_path / "run")
    with FileLock(directory / ".lock"):
        assert "Another process" in get_error_message("train", f"resume={directory}")


def test_resume_accepts_more_epochs_and_rejects_architecture_changes(trained_run, tmp_path):
    directory = shutil.copytree(trained_run, tmp_path / "run")
    assert "scale cannot change" in get_error_message("train", f"resume={directory}", "scale=s")
    assert "needs a new run" in get_error_message("train", f"resume={directory}", "neck=efpn")
    assert "no option optimizer.rate" in get_error_message("train", f"resume={directory}", "optimizer.rate=1")
    assert "already finished 4" in get_error_message("train", f"resume={directory}", "epochs=2")
    assert (directory / "config.yaml").read_text() == (trained_run / "config.yaml").read_text()
    run_command("train", f"resume={directory}", "epochs=5", "optimizer.lr=0.001")
    history = read_history_without_timings(directory)
    assert history[:4] == read_history_without_timings(trained_run)
    assert history[4]["lr"] == pytest.approx(0.001 * (1 - 0.8 * 0.99))


def test_best_checkpoint_is_epoch_with_highest_pose_ap(tiny_options, tmp_path, monkeypatch):
    scores, weights = iter([0.1, 0.3, 0.2]), []

    def validate(backend, *_):
        weights.append(backend.network.head.stride8.box[2].weight)
        return {"pose/AP": next(scores), "pose/AP50": 0}

    monkeypatch.setattr("posenet.training.trainer.run_validation", validate)
    run_command("train", *tiny_options, "epochs=3", f"out={tmp_path}")
    stored = load_checkpoint(tmp_path / "best.pt").network.head.stride8.box[2].weight
    assert [torch.equal(stored, epoch) for epoch in weights] == [False, True, False]


@pytest.mark.parametrize(("scores", "best"), [([0.3, 0.1, 0.2], 0), ([0.3, 0.1, 0.4], 2)])
def test_best_checkpoint_is_never_worse_than_init_weights(
    tiny_options, random_model, tmp_path, monkeypatch, scores, best
):
    remaining = iter(scores)
    monkeypatch.setattr(
        "posenet.training.trainer.run_validation", lambda *_: {"pose/AP": next(remaining), "pose/AP50": 0}
    )
    run_command("train", *tiny_options, f"init={random_model}", "epochs=1", f"out={tmp_path}")
    history = build_trainer(build_settings(*tiny_options, "epochs=2"), None, tmp_path / "last.pt").run(tmp_path)
    assert (find_best_epoch(history)["epoch"], find_best_epoch(history)["pose/AP"]) == (best, scores[best])
    expected = tmp_path / "last.pt" if best else random_model
    weights = [load_checkpoint(path).network.state_dict() for path in (tmp_path / "best.pt", expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_training_continues_without_detections(tiny_options, tmp_path):
    run_command("train", *tiny_options, "epochs=2", "conf=1", f"out={tmp_path}")
    assert [row["box/AP"] for row in read_history_without_timings(tmp_path)] == [0, 0]


def test_batch_exceeding_host_memory_is_rejected_before_training(tiny_options, tmp_path, monkeypatch):
    monkeypatch.setattr("posenet.training.builder.get_available_bytes", lambda: 8e9)
    options = ("model=ee_yolov8", "scale=s", "imgsz=640", "batch=10", "amp=false", f"out={tmp_path}/run")
    assert "Use batch=" in get_error_message("train", *tiny_options, *options)
    assert not (tmp_path / "run").exists()


def test_device_out_of_memory_error_names_batch_option(tiny_options, tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    patch_before_step(monkeypatch, raise_out_of_memory)
    assert "smaller batch=" in get_error_message("train", *tiny_options, f"out={tmp_path}")
