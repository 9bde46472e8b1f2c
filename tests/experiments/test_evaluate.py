"""The evaluate command takes its scoring rules from the data set, and ignores the model's metadata."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from posenet.checkpoints.storage import Checkpoint, load_checkpoint, save_checkpoint
from posenet.structures.presets import COCO_NAMES
from posenet.structures.skeleton import Skeleton
from tests.support import edit_json, get_error_message, make_custom_data_overrides, run_command, write_coco, write_yolo


@pytest.fixture(autouse=True)
def disable_images(monkeypatch):
    monkeypatch.setattr("posenet.evaluation.outputs.write_example_images", lambda *_: None)
    monkeypatch.setattr("posenet.evaluation.outputs.plot_precision_recall", lambda *_: None)
    monkeypatch.setattr("posenet.evaluation.outputs.plot_errors", lambda *_: None)


def run_evaluate(directory, *overrides):
    run_command("evaluate", *overrides, "conf=0.00001", f"out={directory}")
    return json.loads((directory / "metrics.json").read_text())


@pytest.fixture
def labels(tmp_path, random_model):
    """Return the path of labels that are 4 px from the model's highest-scoring pose in each image."""
    path = write_coco(tmp_path)
    run_evaluate(tmp_path / "first", f"ckpt={random_model}", *make_custom_data_overrides(path))
    results = sorted(json.loads((tmp_path / "first/predictions.json").read_text()), key=lambda result: result["score"])
    annotations = list({result["image_id"]: result for result in results}.values())
    for annotation in annotations:
        annotation["keypoints"] = [
            2 if index % 3 == 2 else value + 4 for index, value in enumerate(annotation["keypoints"])
        ]
    return edit_json(path, lambda file: file.update(annotations=annotations))


def test_model_and_its_results_file_have_equal_metrics_with_any_model_sigmas(tmp_path, random_model, labels, capsys):
    checkpoint = load_checkpoint(random_model)
    info = replace(checkpoint.info, skeleton=Skeleton.from_names(COCO_NAMES, sigmas=[0.15] * 17))
    save_checkpoint(tmp_path / "wide.pt", Checkpoint(checkpoint.network, info))
    expected = run_evaluate(tmp_path / "a", f"ckpt={tmp_path}/wide.pt", *make_custom_data_overrides(labels))
    assert "with COCO's sigmas" in capsys.readouterr().out
    assert (expected["rules"]["sigmas"][0], expected["rules"]["trained_on_images"]) == (0.026, 2)
    assert 0 < expected["coco"]["keypoints"]["AP"] < 1
    for name, label_options in (("b", [f"annotations={labels}"]), ("c", make_custom_data_overrides(labels))):
        actual = run_evaluate(tmp_path / name, f"results={tmp_path}/a/predictions.json", *label_options)
        assert [actual[key] for key in ("coco", "ultralytics")] == [expected["coco"], expected["ultralytics"]]


def test_permuting_named_keypoints_changes_no_metric(tmp_path, random_model, labels):
    def reverse_keypoints(file):
        file["categories"][0]["keypoints"].reverse()
        for annotation in file["annotations"]:
            annotation["keypoints"] = np.reshape(annotation["keypoints"], (17, 3))[::-1].ravel().tolist()

    before = run_evaluate(tmp_path / "a", f"ckpt={random_model}", *make_custom_data_overrides(labels))["coco"]
    after = run_evaluate(
        tmp_path / "b",
        f"ckpt={random_model}",
        *make_custom_data_overrides(edit_json(labels, reverse_keypoints)),
        "verify=true",
    )
    assert after["coco"] == before


def test_unpredicted_class_is_reported_and_has_an_ap_of_0(tmp_path, random_model, labels, capsys):
    def add_dog(file):
        file["categories"].append(file["categories"][0] | {"id": 8, "name": "dog"})
        file["annotations"].append(file["annotations"][0] | {"category_id": 8})

    overrides = f"ckpt={random_model}", *make_custom_data_overrides(edit_json(labels, add_dog))
    both_classes = run_evaluate(tmp_path / "a", *overrides)
    assert "Nothing is predicted as dog" in capsys.readouterr().out
    single_class_ap = run_evaluate(tmp_path / "b", *overrides, "data.categories=[7]")["coco"]["keypoints"]["AP"]
    assert [ap["keypoints"] for ap in both_classes["classes"].values()] == [single_class_ap, 0]
    assert single_class_ap > 0


def test_conflicting_flip_indices_are_rejected_unless_data_skeleton_is_set(tmp_path, random_model):
    overrides = f"ckpt={random_model}", "data=yolo", f"data.file={write_yolo(tmp_path, flip_idx=[1, 0, *range(2, 17)])}"
    assert "data.skeleton=coco" in get_error_message("evaluate", *overrides, f"out={tmp_path}/a")
    assert run_evaluate(tmp_path / "b", *overrides, "data.skeleton=coco")["rules"]["sigmas_from"] == "preset"


def test_unlabelled_images_produce_a_test_server_submission(tmp_path, random_model):
    for directory in ("annotations", "test2017"):
        (tmp_path / directory).mkdir()
    labels = write_coco(tmp_path / "test2017")
    run_evaluate(tmp_path / "a", f"ckpt={random_model}", f"data={labels}")
    image_list = {"images": json.loads(labels.read_text())["images"], "categories": [{"id": 7, "name": "person"}]}
    image_list["categories"].append({"id": 1, "name": "bicycle"})
    (path := tmp_path / "annotations/image_info_test-dev2017.json").write_text(json.dumps(image_list))
    run_command("evaluate", f"ckpt={random_model}", f"data={path}", "conf=0.00001", f"out={tmp_path}/b")
    scored, submitted = (json.loads((tmp_path / name / "predictions.json").read_text()) for name in "ab")
    best = [sorted((r for r in scored if r["image_id"] == i), key=lambda r: -r["score"])[:20] for i in (10, 11)]
    fields = ("image_id", "category_id", "keypoints", "score")
    assert submitted
    assert sorted(map(str, submitted)) == sorted(str({key: r[key] for key in fields}) for r in best[0] + best[1])
    assert "has no annotations" in get_error_message("check", f"data={path}", f"out={tmp_path}/c")
