"""The training metadata in a checkpoint, and the defaults that later commands derive from it."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import posenet
from posenet.checkpoints.storage import load_checkpoint, save_checkpoint
from posenet.config.compose import Overrides
from posenet.data.leaks import list_digests
from posenet.training.config import compose_run
from tests.support import build_settings, edit_json, make_random_checkpoint, write_coco

FAST = {"epochs": 1, "device": "cpu", "batch": 4}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Train on eight of ten images, holding out two, and copy best.pt out of the run directory."""
    directory = tmp_path_factory.mktemp("project")
    data = {"name": write_coco(directory, images=10, size=(192, 128), names=["a", "b", "c"]), "val_share": 0.2}
    run = posenet.train(data=data, scale="n", imgsz=96, out=directory / "run", **FAST)
    shutil.copy(run.best, directory / "copy.pt")
    return directory


def read_held_out(run_directory):
    return set(json.loads((run_directory / "inputs.json").read_text())["held_out"])


def test_checkpoint_records_sizes_images_and_provenance_as_builtin_types(first_run):
    info = load_checkpoint(first_run / "copy.pt").info
    assert (info.imgsz, info.instance_size_range) == (96, (25, 25))
    assert list_digests(info.trained_images) == (first_run / "run/trained_images.txt").read_text().split()
    assert len(set(list_digests(info.trained_images)) - read_held_out(first_run / "run")) == 8
    stored = torch.load(first_run / "copy.pt", weights_only=True)["info"]["provenance"]
    assert stored == json.loads((first_run / "run/inputs.json").read_text())["provenance"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", stored["version"]) and stored["plugin_hashes"] == {}
    assert bool(stored["commit"]) == (Path(posenet.__file__).parents[1] / ".git").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("init={}", 96),
        ("init={} recipe=finetune", 96),
        ("init={} recipe=yolov8", 96),
        ("init={} recipe=small_people", 96),
        ("teacher={}", 96),
        ("init={} imgsz=128", 128),
        ("init={} recipe=subway_paper", 320),
        ("epochs=1", 640),
    ],
)
def test_imgsz_defaults_to_weights_unless_override_or_recipe_sets_it(first_run, overrides, expected):
    assert build_settings(*overrides.format(first_run / "copy.pt").split()).imgsz == expected


def test_version_3_sweep_keeps_default_imgsz(first_run):
    assert compose_run(Overrides((f"init={first_run / 'copy.pt'}",)), version=3).imgsz == 640


def test_model_override_equal_to_weights_family_keeps_their_head(tmp_path):
    save_checkpoint(tmp_path / "custom.pt", make_random_checkpoint("model=yolo11", "head=heatmap", imgsz=64))
    assert build_settings(f"init={tmp_path / 'custom.pt'}", "model=yolo11").network.head["name"] == "heatmap"


def test_copied_checkpoint_detects_reencoded_training_images(first_run, tmp_path):
    for path in first_run.glob("*.jpg"):
        Image.open(path).save(tmp_path / f"{path.stem}.png")
    labels = Path(shutil.copy(first_run / "labels.json", tmp_path))
    edit_json(labels, lambda content: [image.update(file_name=f"{i}.png") for i, image in enumerate(content["images"])])
    metrics = posenet.evaluate(first_run / "copy.pt", data=labels, device="cpu", out=tmp_path / "scores")
    assert (metrics["rules"]["images"], metrics["rules"]["trained_on_images"]) == (10, 8)


def test_evaluate_and_resume_print_training_version(first_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("posenet.checkpoints.versions.identify_posenet", lambda: ("9.9.9", "abc"))
    run = posenet.train(resume=shutil.copytree(first_run / "run", tmp_path / "run"))
    posenet.evaluate(run.best, device="cpu", out=tmp_path / "scores")
    assert len(re.findall(r"trained by posenet .*, and this is 9\.9\.9 \(commit abc\)", capsys.readouterr().out)) == 2


def test_init_training_images_are_inherited_and_never_held_out(first_run, tmp_path):
    data = {"name": write_coco(tmp_path, images=14, size=(192, 128), names=["a", "b", "c"]), "val_share": 0.3}
    run = posenet.train(data=data | {"val_seed": 5}, init=first_run / "copy.pt", out=tmp_path / "run", **FAST)
    inherited = set(list_digests(load_checkpoint(first_run / "copy.pt").info.trained_images))
    info, held_out = load_checkpoint(run.last).info, read_held_out(run.folder)
    assert held_out and not held_out & inherited and "val/trained_on_images" not in run.history[0]
    assert inherited < set(list_digests(info.trained_images)) and info.imgsz == 96
    assert len({*list_digests(info.trained_images), *held_out}) == 14


def test_explicit_validation_split_counts_init_training_images(first_run, tmp_path):
    train, val = write_coco(tmp_path, names=["a", "b", "c"]), first_run / "labels.json"
    splits = {name: {"annotations": path, "images": path.parent} for name, path in (("train", train), ("val", val))}
    run = posenet.train(data={"name": "custom", **splits}, init=first_run / "copy.pt", out=tmp_path / "run", **FAST)
    assert run.history[0]["val/trained_on_images"] == 8


def test_low_learning_rate_fine_tune_keeps_instance_size_range(random_model, tmp_path):
    labels = write_coco(tmp_path, size=(320, 128))
    run = posenet.train(data=labels, init=random_model, out=tmp_path / "run", **FAST)
    assert load_checkpoint(run.last).info.instance_size_range == pytest.approx((10, 0.35 * 64))


def test_resume_with_new_imgsz_stores_scoring_size_in_best_checkpoint(first_run, tmp_path):
    run = posenet.train(resume=shutil.copytree(first_run / "run", tmp_path / "run"), imgsz=64)
    info = load_checkpoint(run.best).info
    assert (info.imgsz, info.trained_imgsz, info.instance_size_range) == (64, 96, (25, 25))
