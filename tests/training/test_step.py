"""No tensor shape in a step depends on the data, and the host reads no device value."""

import contextlib
import copy
import sys

import pytest
import torch

from posenet.losses.criterion import TERMS
from tests.training.support import BATCH, build_step


@pytest.fixture
def meta(monkeypatch):
    """Return the meta device, on which reading a value or deriving a shape from one raises an error."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # neither supports that device
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *_, **__: None)  # has no meta kernel
    return "meta"


@pytest.mark.parametrize(
    "overrides",
    ["head=heatmap box_loss=wiou_v3 assigner=pose_aligned teacher={}", "model=yolo26 recipe=yolov8 box_loss=siou"],
    ids=["muon", "sgd"],
)
def test_step_runs_on_meta_device(overrides, meta, random_model):
    step = build_step(*overrides.format(random_model).split(), device=meta)
    step(BATCH._replace(hsv_gains=torch.ones(2, 3)), 0)
    assert step.ema.updates == 1 and len(step.optimizer.state) == len(step.gradients.parameters)


def test_meta_device_rejects_data_dependent_shape(meta, monkeypatch):
    class Selecting(torch.nn.Module):
        def forward(self, output, batch, positives):
            return positives.quality[positives.live].sum()

    monkeypatch.setitem(TERMS, "selecting", lambda _: Selecting())
    with pytest.raises((NotImplementedError, RuntimeError), match="nonzero"):
        build_step("+terms.selecting={}", device=meta)(BATCH, 0)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_overflow_leaves_weights_unchanged_and_state_finite(optimizer):
    step = build_step(f"optimizer.name={optimizer}", "box_loss=wiou_v3")
    step(BATCH, 0)
    before = copy.deepcopy(dict(step.network.named_parameters()))
    with step.network.backbone.stem.register_forward_hook(lambda _, __, x: x * torch.inf):
        step(BATCH, 1)
    torch.testing.assert_close(dict(step.network.named_parameters()), before, rtol=0, atol=0)
    assert (step.meter.read().batches, step.consecutive_skips) == (1, 1)
    step(BATCH, 2)
    assert (step.meter.read().batches, step.consecutive_skips, step.pop_skipped_count()) == (1, 0, 1)
    assert step.is_finite() and all(tensor.isfinite().all() for tensor in step.ema.network.state_dict().values())


def test_loss_scale_cancels_out_and_halves_on_overflow():
    unscaled, scaled = build_step("optimizer.name=sgd"), build_step("optimizer.name=sgd")
    scaled.gradients.scaled = True
    scaled.gradients.loss_scale.fill_(1024)
    for step in (unscaled, scaled):
        step(BATCH, 0)
    torch.testing.assert_close(scaled.network.state_dict(), unscaled.network.state_dict())
    scaled.gradients.flat[0] = torch.inf
    scaled(BATCH, 1)
    assert 512 < scaled.gradients.loss_scale < 513
