import json

import pytest

from posenet.media.images import read_image
from tests.support import get_error_message, make_custom_data_overrides, run_command, write_coco, write_yolo

SHORT_RUN_OVERRIDES = ["scale=n", "imgsz=64", "batch=2", "epochs=1", "device=cpu"]


def run_all_commands(data, image_path, keypoints, directory, network):
    run_command("check", *data, f"out={directory}/check")
    run_command("train", *SHORT_RUN_OVERRIDES, *data, *network, f"out={directory}/run")
    run_command("export", f"ckpt={directory}/run/best.pt", "static=true")
    run_command("evaluate", f"ckpt={directory}/run/best.onnx", "conf=0.00001", "verify=true", f"out={directory}/scores")
    run_command(
        "predict", f"ckpt={directory}/run/best.onnx", f"source={image_path}", "conf=0.00001", f"out={directory}/drawn"
    )
    assert len(json.loads((directory / "scores/predictions.json").read_text())[0]["keypoints"]) == 3 * keypoints
    assert (read_image(directory / "drawn" / image_path.name) != read_image(image_path)).any()
    assert (directory / "check/val.png").exists()


@pytest.mark.parametrize(("keypoints", "values_per_keypoint"), [(1, 3), (4, 2), (13, 2), (32, 3)])
@pytest.mark.slow
def test_every_command_supports_any_keypoint_count(tmp_path, keypoints, values_per_keypoint, tiny_network):
    data = ["data=yolo", f"data.file={write_yolo(tmp_path / 'my data', keypoints, values_per_keypoint)}"]
    run_all_commands(data, tmp_path / "my data/images/val/0.jpg", keypoints, tmp_path, tiny_network)


@pytest.mark.parametrize(("name", "keypoints"), [("crowdpose", 14), ("ap10k", 17)])
@pytest.mark.slow
def test_every_command_supports_crowdpose_and_ap10k_files(assets, tmp_path, name, keypoints, tiny_network):
    directory = assets / "data/other-skeletons" / name
    data = ["data=custom", f"data.train.annotations={directory}/test_{name}.json", f"data.train.images={directory}"]
    run_all_commands(data, next(directory.glob("*.jpg")), keypoints, tmp_path, tiny_network)


@pytest.mark.slow
def test_every_command_supports_roboflow_export(assets, tmp_path, tiny_network):
    directory = assets / "data/tool-exports/roboflow-yolo"
    run_all_commands([f"data={directory}"], next(directory.rglob("*.jpg")), 32, tmp_path, tiny_network)


def test_check_lists_every_issue_and_evaluate_reports_skipped_counts(tmp_path, random_model, capsys):
    data = make_custom_data_overrides(write_coco(tmp_path, images=3))
    for name in ("1.jpg", "2.jpg"):
        (tmp_path / name).write_bytes(b"")
    assert "2 of the train images" in get_error_message("check", *data, f"out={tmp_path}/check")
    problems = (tmp_path / "check/problems.txt").read_text()
    assert (problems.count("val error"), problems.count("it is in both splits")) == (2, 1)
    assert "skip_bad" in get_error_message("evaluate", f"ckpt={random_model}", *data)
    run_command(
        "evaluate", f"ckpt={random_model}", *data, "data.skip_bad=true", "verify=true", f"out={tmp_path}/scores"
    )
    assert "Not scored: 2 invalid images with 2 instances" in capsys.readouterr().out
    assert json.loads((tmp_path / "scores/metrics.json").read_text())["skipped"] == {"images": 2, "people": 2}


def test_results_evaluation_rejects_box_with_negative_side(tmp_path):
    labels = write_coco(tmp_path, [{"image_id": 10, "bbox": [0, 0, -5, 5]}])
    (tmp_path / "results.json").write_text("[]")
    assert "negative side" in get_error_message("evaluate", f"results={tmp_path}/results.json", f"annotations={labels}")


def test_check_train_and_evaluate_print_the_files_that_they_read(tmp_path, tiny_network, capsys):
    file = write_yolo(root := tmp_path / "data")
    expected = f"  labels: {file}\n  labels: {root}/labels/val (2 .txt files)\n  images: {root}/images/val"
    for command, *options in (
        ("check", f"data={root}", f"out={tmp_path}/check"),
        ("train", *SHORT_RUN_OVERRIDES, *tiny_network, f"data={root}", f"out={tmp_path}/run"),
        ("evaluate", f"ckpt={tmp_path}/run/best.pt", f"out={tmp_path}/scores"),
    ):
        run_command(command, *options)
        assert expected in capsys.readouterr().out
