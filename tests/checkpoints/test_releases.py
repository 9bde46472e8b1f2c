"""Conversion of checkpoints written by earlier Ultralytics releases."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from posenet.checkpoints.storage import load_checkpoint
from tests.checkpoints.oracle import IMAGES, assert_same_outputs

MODELS = [
    "8.2.50:yolov8n-pose",  # pickled with dill
    "8.3.0:yolov8n-pose",  # with dill too, and with YOLO11's class towers
    "8.4.0:yolov8n-pose",  # SPPF's entry has no activation
    "8.4.0:yolo26n-pose",  # fusing keeps only the one-to-one branch
    "8.4.120:yolo11n-pose",
    "8.4.190:yolo26n-pose",  # predicts with the one-to-many branch, and fusing keeps only that
]
NMS_FREE_MODEL = "8.4.0:yolo26n-pose"


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    releases = os.environ.get("POSENET_TEST_RELEASES")
    if not releases:
        pytest.skip("needs older releases of Ultralytics: set POSENET_TEST_RELEASES (see docs/development.md)")
    directory = tmp_path_factory.mktemp("releases")
    np.save(directory / "images.npy", IMAGES)
    offline = {"YOLO_CONFIG_DIR": str(directory), "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    script = Path(__file__).with_name("write_with_releases.py")
    subprocess.run([sys.executable, script, releases, directory, *MODELS], env=os.environ | offline, check=True)
    return directory


@pytest.mark.parametrize("form", ["unfused", "fused"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_converted_checkpoint_matches_outputs_of_its_release(release_directory, model, form):
    stem = f"{model.replace(':', '-')}-{form}"
    assert (b"dill" in (release_directory / f"{stem}.pt").read_bytes()[:100_000]) == (model < "8.4")
    checkpoint = load_checkpoint(release_directory / f"{stem}.pt")
    assert checkpoint.fused == (form == "fused")
    assert_same_outputs(checkpoint.network, np.load(release_directory / f"{stem}.npy"), model == NMS_FREE_MODEL)
