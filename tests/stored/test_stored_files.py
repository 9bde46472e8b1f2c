"""Files of each format version must open in every later release. Never rewrite them: add a directory.

version1/best.pt is EE-YOLOv8 at scale n with the four subway blocks. It is small because its random weights are
overlapping views of one buffer. The exports are of a YOLOv8n whose weights repeat, so that they compress.
"""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest

import posenet
from posenet.data.leaks import match_images
from posenet.structures.model_info import Provenance
from tests.support import load_coco_split, read_history_without_timings, run_command

STORED = Path(__file__).parent


def assert_predicts(model, expected_file, nms="box"):
    poses = posenet.load(model, nms=nms, conf=0, max_detections=3, device="cpu")(STORED / "version1/image.png")
    expected = json.loads(expected_file.read_text())
    np.testing.assert_allclose(poses.scores, [instance["score"] for instance in expected], atol=1e-4)
    np.testing.assert_allclose(poses.boxes, [instance["box"] for instance in expected], atol=0.05)
    np.testing.assert_allclose(poses.keypoints, [instance["keypoints"] for instance in expected], atol=0.05)


def test_version_1_checkpoint_reproduces_predictions():
    assert_predicts(STORED / "version1/best.pt", STORED / "version1/expected.json")


@pytest.mark.parametrize("nms", ["box", "none"])
def test_version_2_checkpoint_reproduces_predictions_with_each_head(nms):
    """A YOLO26 at scale n."""
    assert_predicts(STORED / "version2/best.pt", STORED / f"version2/expected_{nms}.json", nms)


def test_version_2_export_reproduces_predictions(tmp_path):
    """A one-to-one head on a backbone of two layers, with postprocess=true."""
    (tmp_path / "model.onnx").write_bytes(lzma.decompress((STORED / "version2_export/model.onnx.xz").read_bytes()))
    assert_predicts(tmp_path / "model.onnx", STORED / "version2_export/expected.json", "auto")


def test_heatmap_checkpoint_and_version_3_export_reproduce_predictions(tiny_network, tmp_path):
    directory = STORED / "version3_export"
    (tmp_path / "model.onnx").write_bytes(lzma.decompress((directory / "model.onnx.xz").read_bytes()))
    for model in (directory / "best.pt", tmp_path / "model.onnx"):
        assert_predicts(model, directory / "expected.json")


def test_version_3_checkpoint_and_version_4_export_keep_training_metadata(tiny_network, tmp_path):
    """The weights of version3_export. The first image is recorded with a sketch, and the second by its digest."""
    directory, table = STORED / "version4_export", load_coco_split(STORED / "sweep_version3/data/labels.json").table
    (tmp_path / "model.onnx").write_bytes(lzma.decompress((directory / "model.onnx.xz").read_bytes()))
    for model in (directory / "best.pt", tmp_path / "model.onnx"):
        assert_predicts(model, STORED / "version3_export/expected.json")
        info = posenet.load(model, device="cpu").info
        assert info.instance_size_range == (20, 50)
        assert info.provenance == Provenance("0.6.0", "651b2728a147", {"term.limbs": "0123456789abcdef"})
        assert match_images(info.trained_images, table)[0].tolist() == [True, True, False]


@pytest.mark.parametrize("name", ["version1_export", "version1_sparse_export"])
def test_version_1_export_reproduces_predictions(name, tmp_path):
    (tmp_path / "model.onnx").write_bytes(lzma.decompress((STORED / name / "model.onnx.xz").read_bytes()))
    assert_predicts(tmp_path / "model.onnx", STORED / name / "expected.json")


@pytest.mark.parametrize("name", ["version1", "run_version2", "run_version3", "run_version4"])
@pytest.mark.usefixtures("disable_report_page")
def test_stored_run_config_resumes_and_is_reported(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    for record in (*STORED.glob(f"{name}/config.yaml"), *STORED.glob(f"{name}/inputs.json")):
        shutil.copy(record, "run")
    if (STORED / name / "jobs").exists():
        shutil.copytree(STORED / name / "jobs", ".jobs")
    run_command("train", "resume=run")
    assert len(read_history_without_timings(Path("run"))) == 1
    run_command("report", "runs=.")
    assert "| run | 1 |" in Path("report.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("root", ["datasets/synthetic", "/since/moved/synthetic"])
@pytest.mark.usefixtures("disable_report_page")
def test_stored_sweep_without_fingerprints_is_not_retrained(root, tmp_path, monkeypatch, capsys, random_model):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "run_version2/jobs", "sweep/.jobs")
    Path("sweep/run").mkdir()
    config = (STORED / "run_version2/config.yaml").read_text()
    Path("sweep/run/config.yaml").write_text(config.replace("datasets/synthetic", root))
    Path("sweep/run/metrics.jsonl").write_text('{"epoch": 1, "pose/AP": 0.1, "val/pose": 1.0, "val/box": 1.0}\n')
    shutil.copy(random_model, "sweep/run/best.pt")
    (record,) = Path("sweep/.jobs").glob("*.json")
    for _ in range(2):
        run_command("train", "-m", *json.loads(record.read_text())["options"], "out=sweep")
        assert "Already finished" in capsys.readouterr().out
    assert [path.parent.name for path in Path().glob("sweep/*/config.yaml")] == ["run"]
    assert "| run | 1 |" in Path("sweep/report.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_finished_fine_tuning_sweep_of_release_0_5_is_not_retrained(tmp_path, monkeypatch, capsys):
    """Its runs have imgsz=640, although their init= weights have another. The sample has no checkpoints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("posenet.experiments.report.write_report", lambda _: None)
    monkeypatch.setattr("posenet.experiments.runs.Run.get_detections", lambda *_: None)
    shutil.copytree(STORED / "sweep_version3", "sweep")
    Path("sweep/data").rename("data")
    Path("sweep/jobs").rename("sweep/.jobs")
    shutil.copy(STORED / "version2/best.pt", "init.pt")
    for name in ("term-none", "term-pull"):
        Path("sweep", name, "best.pt").touch()
    for _ in range(2):
        run_command("train", "-m", "data=data/labels.json", "init=init.pt", "epochs=1", "term=none,pull", "out=sweep")
        assert capsys.readouterr().out.count("Already finished") == 2
    assert sorted(path.parent.name for path in Path().glob("sweep/*/config.yaml")) == ["term-none", "term-pull"]
    assert posenet.load("init.pt").info.imgsz != 640
