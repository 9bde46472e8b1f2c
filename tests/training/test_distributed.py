import json
import os
import subprocess
import sys

import pytest
import torch

from posenet.checkpoints.storage import load_checkpoint
from tests.support import CHECKOUT, make_custom_data_overrides, read_history_without_timings, write_coco
from tests.training.two_ranks import score_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory, random_model):
    directory = tmp_path_factory.mktemp("ranks")
    for name, images in (("three", 3), ("one", 1)):
        (directory / name).mkdir()
        write_coco(directory / name, images=images)
    annotations = [{"image_id": 10, "bbox": [10, 10, 50, 45], "keypoints": [30, 30, 2] * 17}]
    data = make_custom_data_overrides(write_coco(directory, annotations))
    overrides = ["scale=n", "imgsz=64", "batch=2", "epochs=3", "device=cpu", "box_loss=wiou_v3", "augment.mosaic=0"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [
        sys.executable,
        *launch,
        "--local-addr=127.0.0.1",
        "-m",
        "tests.training.two_ranks",
        random_model,
        *overrides,
        *data,
    ]
    subprocess.run(command, cwd=directory, env=os.environ | {"PYTHONPATH": str(CHECKOUT)}, check=True, timeout=300)
    return directory


def read_reports(directory):
    return [json.loads((directory / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def test_ranks_end_with_equal_weights_and_one_directory_when_one_has_no_instances(directory):
    first, second = read_reports(directory)
    assert sorted([first["instance_count"], second["instance_count"]]) == [0, 1]
    assert first["weights"] == second["weights"]
    assert len(list(directory.glob("runs/train/*"))) == 1


def test_two_ranks_resume_exactly(directory):
    (uninterrupted,) = directory.glob("runs/train/*")
    assert read_reports(directory)[0]["stopped"]
    assert read_history_without_timings(directory / "interrupted") == read_history_without_timings(uninterrupted)
    weights = [
        load_checkpoint(run / "last.pt").network.state_dict() for run in (uninterrupted, directory / "interrupted")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_sharded_validation_matches_single_process(directory, random_model):
    expected = [score_model(random_model, directory / name / "labels.json") for name in ("three", "one")]
    assert expected[0] != expected[1]
    for report in read_reports(directory):
        assert report["scores"] == [pytest.approx(row, rel=1e-4) for row in expected]
