import torch

from posenet.data.loader import Batch
from posenet.exporting.verify import draw_sample_images
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import COCO_SKELETON
from posenet.training.builder import build_teacher
from posenet.training.inputs import WeightFiles
from posenet.training.step import TrainStep
from tests.losses.support import make_targets
from tests.support import build_settings, build_test_network, read_history_without_timings

BATCH = Batch(
    torch.from_numpy(draw_sample_images(2, (64, 64))), make_targets([[8, 8, 56, 60], [4, 4, 40, 60]], images=[0, 1])
)


def build_step(*overrides, device="cpu", pretrained=()):
    overrides = ("scale=n", "batch=2", "amp=false", "schedule.warmup_run_share=0", *overrides)
    info = ModelInfo(COCO_SKELETON, ("person",), 64)
    settings, device = build_settings(*overrides), torch.device(device)
    teacher = build_teacher(settings, WeightFiles(), info.skeleton, device) if settings.teacher else None
    return TrainStep(build_test_network(*overrides), info, settings, 10, device, list(pretrained), teacher=teacher)


def assert_same_run(directory, reference):
    assert read_history_without_timings(directory) == read_history_without_timings(reference)
    for name in ("last.pt", "best.pt"):
        actual, expected = (torch.load(run / name, weights_only=True) for run in (directory, reference))
        torch.testing.assert_close(actual["weights"], expected["weights"], rtol=0, atol=0)


def patch_before_step(monkeypatch, action):
    """Call `action(step, batch_number)` before each training step."""
    run_step = TrainStep.__call__
    monkeypatch.setattr(
        TrainStep, "__call__", lambda step, batch, number: action(step, number) or run_step(step, batch, number)
    )
