"""posenet.train, evaluate and export."""

import json
from pathlib import Path

import hydra
import pytest

import posenet
from posenet.checkpoints.storage import save_checkpoint
from posenet.config.compose import Overrides
from tests.support import build_settings, make_random_checkpoint, read_history_without_timings, write_yolo


@pytest.mark.slow
def test_train_matches_command_inside_another_hydra_program(trained_run, tiny_options, tmp_path):
    keywords = {
        **{"recipe": "yolov8", "scale": "n", "box_loss": "wiou_v3", "imgsz": 64, "batch": 4, "epochs": 4},
        "device": "cpu",
        "data": {
            "name": "synthetic_easy",
            "root": Overrides(tuple(tiny_options)).get_path("data.root"),
            "synthetic": {"train_images": 10, "val_images": 4},
        },
        "augment": {"final_epochs_without_mosaic": 1},
        "optimizer": {"nominal_batch": 8},
        "schedule": {"warmup_epochs": 1, "warmup_min_batches": 0},
    }
    with hydra.initialize_config_dir(str(tmp_path)):
        run = posenet.train(**keywords, out=tmp_path / "${odd}, 'name'")
    assert (run.best, len(run.history)) == (tmp_path / "${odd}, 'name'/best.pt", 4)
    assert (run.folder / "config.yaml").read_text() == (trained_run / "config.yaml").read_text()
    assert read_history_without_timings(run.folder) == read_history_without_timings(trained_run)

    metrics = posenet.evaluate(run.best, nms="box", out=tmp_path / "scores")
    assert metrics == json.loads((tmp_path / "scores/metrics.json").read_text())
    assert metrics["coco"]["keypoints"]["AP"] == pytest.approx(max(row["pose/AP"] for row in run.history))


@pytest.mark.slow
def test_train_is_repeatable_in_one_process(tmp_path, monkeypatch, random_model):
    monkeypatch.chdir(tmp_path)
    write_yolo(tmp_path / "set")
    first, second = (posenet.train(data="set", init=random_model, imgsz=32, epochs=1) for _ in range(2))
    assert first.folder != second.folder
    assert first.folder.parent == Path("runs/train")
    assert read_history_without_timings(first.folder) == read_history_without_timings(second.folder)


def test_network_defaults_to_init_checkpoint_unless_overridden(tmp_path):
    weights = make_random_checkpoint("model=yolo11", "hferb=enabled", imgsz=32)
    save_checkpoint(tmp_path / "first.pt", weights)
    init = f"init='{tmp_path / 'first.pt'}'"
    assert build_settings(init).network == weights.network.spec
    assert build_settings(init, "scale=s", "hferb=disabled").network == build_settings("model=yolo11").network
    assert build_settings(init, "model=ee_yolov8").network == build_settings("model=ee_yolov8", "scale=n").network


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"epoch": 3}, "Did you mean epochs"),
        ({"augment": {"rotation": 3}}, "augment.rotate"),
        ({"neck": "fpn"}, "efpn"),
        ({"epochs": object()}, "not object"),
        ({"experiment": "ee_table4"}, "row="),
    ],
)
def test_error_names_invalid_keyword(keywords, expected):
    with pytest.raises(posenet.UserError, match=expected):
        posenet.train(**keywords)
