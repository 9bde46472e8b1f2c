import contextlib
import logging
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import absl.logging
import cv2
import matplotlib
import pytest
import torch

from posenet.checkpoints.storage import save_checkpoint
from posenet.data.readers.coco import read_coco
from posenet.models.registry import BACKBONES, NECKS
from posenet.system.resources import raise_gc_threshold
from tests.models.tiny import NoNeck, TinyBackbone
from tests.support import TINY_TRAINING, make_random_checkpoint, run_command
from tests.system.recording import Recording

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests run two at a time. Runs are compared bit for bit across processes, which needs one thread count in all.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
raise_gc_threshold()
# TensorBoard's logging library would close pytest's capture when Hydra sets up logging.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__
# pytest would give this logger a handler, which makes torch record every step of an export.
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    with mock.patch("posenet.data.cache.user_cache_path", return_value=tmp_path_factory.mktemp("cache")):
        yield


@pytest.fixture(scope="session")
def assets():
    directory = Path(os.environ.get("POSENET_TEST_ASSETS", "unset"))
    if not (directory / "data/coco-mini").is_dir():
        pytest.skip("needs real data: set POSENET_TEST_ASSETS (see docs/development.md)")
    return directory.resolve()


@pytest.fixture(scope="session")
def coco_mini(assets):
    root = assets / "data/coco-mini"
    return read_coco(root / "annotations/person_keypoints_val2017.json", root / "val2017")


@pytest.fixture(scope="session")
def ultralytics(tmp_path_factory):
    """Import Ultralytics, the test oracle, without network access."""
    home = tmp_path_factory.mktemp("ultralytics")
    (home / "Ultralytics").mkdir()
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), home / "Ultralytics/Arial.ttf")
    os.environ.update(YOLO_CONFIG_DIR=str(home), YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    environment, threads = dict(os.environ), (torch.get_num_threads(), cv2.getNumThreads())
    module = pytest.importorskip("ultralytics", reason="needs the `compare` extra: make test EXTRAS=dev,compare")
    module.settings.update(sync=False)
    # Its import changes these for the whole process.
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(threads[0])
    cv2.setNumThreads(threads[1])
    return module


@pytest.fixture(autouse=True)
def restore_thread_count():
    """Ultralytics lowers the thread count, and bit-for-bit comparisons of runs need the same count."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def disable_learning_curves():
    """Skip the plots, which take a third of a tiny run's time. `trained_run` has them."""
    with mock.patch("posenet.training.callbacks.plot_history"):
        yield


@pytest.fixture(scope="session")
def tiny_options(tmp_path_factory):
    return [*TINY_TRAINING, f"data.root={tmp_path_factory.mktemp('synthetic')}"]


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, tiny_options):
    """Return the directory of a finished four-epoch run. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("runs") / "run"
    run_command("train", *tiny_options, f"out={directory}")
    return directory


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """Return the path of a checkpoint whose detections differ between images at a low `conf`."""
    path = tmp_path_factory.mktemp("model") / "random.pt"
    save_checkpoint(path, make_random_checkpoint(imgsz=64))
    return path


@pytest.fixture(scope="session")
def published_weights(assets):
    return assets / "weights/yolo11n-pose.pt"


@pytest.fixture
def project(stored_project, tmp_path, monkeypatch):
    """Move the module's `stored_project` for one test, and make the moved copy the working directory."""
    monkeypatch.chdir(shutil.copytree(stored_project, tmp_path / "moved"))
    backup = stored_project.rename(tmp_path / "hidden")
    yield Path.cwd()
    backup.rename(stored_project)


@pytest.fixture
def tiny_network(monkeypatch):
    """Return overrides for a network that exports quickly."""
    monkeypatch.setitem(BACKBONES, "tiny", TinyBackbone)
    monkeypatch.setitem(NECKS, "none", NoNeck)
    return ["backbone.name=tiny", "neck.name=none", "~neck.rounds"]


@pytest.fixture
def disable_report_page(monkeypatch):
    """Skip the HTML report, whose plots take seconds."""
    monkeypatch.setattr("posenet.experiments.report.render_html", lambda *_: "")


@pytest.fixture
def recorded_graphs(monkeypatch):
    for name in ("Stream", "current_stream", "graph_pool_handle", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (8e9, 8e9))
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda recording, *_, **__: recording)
    monkeypatch.setattr("posenet.system.cuda_graphs.WARM_UP_CALLS", 1)
