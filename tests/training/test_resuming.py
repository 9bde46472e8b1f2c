import json
import shutil
from pathlib import Path

import pytest
import torch

import posenet
from posenet.training.trainer import Trainer
from tests.support import edit_json, get_error_message, read_history_without_timings, run_command, write_coco

SHORT = {"scale": "n", "imgsz": 64, "batch": 4, "device": "cpu", "recipe": "quick"}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def stored_project(tmp_path_factory, random_model):
    """Create a directory with eight images, a run that holds two of them out, and its init= weights."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "data").mkdir()
    labels, weights = write_coco(directory / "data", images=8), shutil.copy(random_model, directory / "first.pt")
    posenet.train(data={"name": labels, "val_share": 0.25}, init=weights, epochs=1, out=directory / "run", **SHORT)
    return directory


def read_scored_image_ids(directory):
    return {result["image_id"] for result in json.loads(Path(directory, "predictions.json").read_text())}


def test_resume_without_last_checkpoint_is_rejected_and_overwrites_nothing(project):
    (project / "run/last.pt").unlink()
    before = read_files(project / "run")
    for path in ("run", "run/best.pt", "run/last.pt"):
        assert "init=run/best.pt" in get_error_message("train", f"resume={path}", "epochs=2")
    assert read_files(project / "run") == before
    (project / "run/metrics.jsonl").unlink()
    assert "no last.pt" in get_error_message("train", "resume=run")


def test_resume_rejects_last_checkpoint_older_than_history(project):
    older = (project / "run/last.pt").read_bytes()
    (project / "first.pt").unlink()  # a resumed run no longer needs it
    assert len(posenet.train(resume="run", epochs=2).history) == 2
    assert not any(key.startswith("former/") for key in read_history_without_timings(project / "run")[0])
    (project / "run/last.pt").write_bytes(older)
    assert "reached epoch 2" in get_error_message("train", "resume=run", "epochs=3")


def test_resume_reselects_missing_best_checkpoint(project):
    (project / "run/best.pt").unlink()
    assert posenet.train(resume="run").best.exists()


def test_resume_rejects_different_init_and_accepts_renamed_init(project):
    assert "init cannot change" in get_error_message("train", "resume=run", "init=run/best.pt")
    run_command("train", "resume=run", f"init={(project / 'first.pt').rename('renamed.pt')}")
    assert "renamed.pt" in (project / "run/config.yaml").read_text()


def test_resume_with_edited_labels_rescores_checkpoints(project, monkeypatch, capsys):
    edit_json(project / "data/labels.json", lambda content: [a.update(area=999) for a in content["annotations"]])
    last = torch.load("run/last.pt", weights_only=True)
    last["training"]["history"][0]["pose/AP"] = 0.9
    torch.save(last, "run/last.pt")
    scores = iter([0.7, 0.6, 0.8])  # of best.pt, last.pt and the next epoch
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"pose/AP": next(scores), "pose/AP50": 0})
    run = posenet.train(resume="run", epochs=2)
    first, second = run.history
    assert (first["former/pose/AP"], first["pose/AP"], second["pose/AP"]) == (0.9, 0.7, 0.8)
    torch.testing.assert_close(*(torch.load(path, weights_only=True)["weights"] for path in (run.best, run.last)))
    assert "the training data changed" in capsys.readouterr().out
    fingerprints = json.loads((project / "run/inputs.json").read_text())["fingerprints"]
    assert "+" in fingerprints["train"]  # so that a sweep matches it with neither version of the data


def test_evaluate_uses_held_out_images_after_data_changes_and_overrides(project):
    def rename_and_add(content):
        for image in content["images"]:
            image["file_name"] = "old/" + image["file_name"]
        content["images"].append({"id": 99, "file_name": "new.jpg", "width": 90, "height": 60})
        content["annotations"].append(content["annotations"][0] | {"image_id": 99})

    posenet.evaluate("run/best.pt", conf=0, out="first")
    (project / "data/old").mkdir()
    for image in project.glob("data/*.jpg"):
        image.rename(project / "data/old" / image.name)
    (project / "other").mkdir()
    shutil.copy(write_coco(project / "other", size=(90, 60)).with_name("0.jpg"), project / "data/new.jpg")
    edit_json(project / "data/labels.json", rename_and_add)
    for number, override in enumerate(["conf=0", "data.skip_bad=true", "data=data/labels.json"]):
        run_command("evaluate", "ckpt=run/best.pt", "conf=0", override, f"out={number}")
        assert read_scored_image_ids(str(number)) == read_scored_image_ids("first")
    assert len(read_scored_image_ids("first")) == 2


def test_data_key_override_keeps_run_data_and_data_override_replaces_it(project):
    rules = posenet.evaluate("run/best.pt", data={"sigmas": 0.15})["rules"]
    assert (rules["images"], set(rules["sigmas"])) == (2, {0.15})
    run_command("train", "resume=run", "data.sigmas=0.15")
    (project / "other").mkdir()
    rules = posenet.evaluate("run/best.pt", data=write_coco(project / "other", images=3, size=(90, 60)))["rules"]
    assert (rules["images"], rules["sigmas"][0]) == (3, 0.026)
    assert "There is no option data.file" in get_error_message("evaluate", "ckpt=run/best.pt", "data.file=data.yaml")
