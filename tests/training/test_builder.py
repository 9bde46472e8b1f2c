"""The builder opens each input once, and the trainer reports a run's events to its callbacks."""

import builtins
import io
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from posenet.checkpoints import storage
from posenet.checkpoints.warm_start import build_warm_start
from posenet.training.builder import build_trainer
from posenet.training.callbacks import Callback
from posenet.training.run_directory import fingerprint_file, load_inputs, load_run_config
from posenet.training.trainer import Trainer
from tests.support import build_settings, make_random_checkpoint, run_command, write_yolo
from tests.training.support import patch_before_step


@pytest.fixture
def open_counts(monkeypatch):
    """Count the calls of `open` and `Path.open`, by file name."""
    counts, open_file = Counter(), io.open

    def count_and_open(file, *arguments, **keywords):
        if isinstance(file, str | os.PathLike):
            counts[Path(file).name] += 1
        return open_file(file, *arguments, **keywords)

    for module in (builtins, io):
        monkeypatch.setattr(module, "open", count_and_open)
    return counts


def test_fine_tune_opens_each_file_once_and_composes_twice(tmp_path, open_counts, monkeypatch):
    data, init, teacher = write_yolo(tmp_path / "data"), tmp_path / "x.pt", tmp_path / "teacher.pt"
    for path in (init, teacher):
        storage.save_checkpoint(path, make_random_checkpoint("head=heatmap", imgsz=64))
    monkeypatch.setattr(Trainer, "run", lambda *_: [{"epoch": 1}])
    overrides = f"data={data}", "data.skeleton=coco", f"init={init}", f"teacher={teacher}"
    open_counts.clear()
    compose = ConfigLoaderImpl.load_configuration
    with (
        mock.patch.object(ConfigLoaderImpl, "load_configuration", autospec=True, side_effect=compose) as composition,
        mock.patch.object(torch, "load", wraps=torch.load) as parsing,
    ):
        run_command("train", *overrides, "device=cpu", f"out={tmp_path}/run")
    assert [open_counts[path.name] for path in (data, init, teacher)] == [1, 1, 1]
    assert parsing.call_count == 2
    # Hydra's launcher composes too, with hydra.* options; posenet's calls pass only the choices of config groups.
    choices = [call.args[2] for call in composition.call_args_list if len(call.args) > 2]
    assert len(choices) == 2 and "assigner=pose_aligned" in choices[1]
    assert load_inputs(tmp_path / "run").fingerprints["init"] == fingerprint_file(init)
    assert load_run_config(tmp_path / "run").choices.head == "heatmap"


def test_new_layers_equal_those_from_loading_init_after_seeding(tiny_options, random_model):
    """That was the order in release 0.5."""
    settings = build_settings(*tiny_options, f"init={random_model}", "head=heatmap", "seed=3")
    trainer = build_trainer(settings)
    torch.manual_seed(3)
    expected = build_warm_start(settings.network, trainer.info, storage.load_checkpoint(random_model)).network
    torch.testing.assert_close(trainer.step.network.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_callback_receives_events_in_order_including_run_end_after_exception(tiny_options, tmp_path, monkeypatch):
    events = []

    class RecordingCallback(Callback):
        def on_run_start(self, run):
            events.append(("run_start", len(run.history)))

        def on_epoch_start(self, run, batch):
            events.append(("epoch_start", len(run.history), len(batch.images)))

        def on_epoch_end(self, run):
            events.append(("epoch_end", run.history[-1]["epoch"], (run.directory / "last.pt").exists()))

        def on_run_end(self, run):
            events.append(("run_end", len(run.history)))

    def interrupt_second_epoch(_, batch_number):
        if batch_number == 3:
            raise KeyboardInterrupt

    trainer = build_trainer(build_settings(*tiny_options))
    trainer.callbacks = [RecordingCallback()]
    patch_before_step(monkeypatch, interrupt_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        trainer.run(tmp_path)
    assert events == [
        ("run_start", 0),
        ("epoch_start", 0, 4),
        ("epoch_end", 1, True),
        ("epoch_start", 1, 4),
        ("run_end", 1),
    ]
    assert {path.name for path in tmp_path.iterdir()} == {"best.pt", "last.pt"}  # every log is a callback's
