"""compile= and graphs= on a CPU, with a tracing backend and mock graphs. `make gpu-check` tests the real ones."""

import functools
import random
import warnings
from unittest import mock

import pytest
import torch

from posenet.system.cuda_graphs import GraphedFunction
from posenet.training.step import CompiledFunction
from tests.losses.support import make_targets
from tests.training.support import BATCH, build_step

CROWDED = BATCH._replace(targets=make_targets([[8, 8, 56, 60 - row] for row in range(20)], images=[0, 1] * 10))
JITTERED = BATCH._replace(hsv_gains=torch.tensor([[1.01, 0.5, 1.3], [1, 1.6, 0.7]]))
PARTIAL = BATCH._replace(images=BATCH.images[:1], targets=BATCH.targets.select(slice(1)))


@pytest.fixture
def traced_graphs(monkeypatch):
    """Collect the traced graphs and run them eagerly, which avoids minutes of code generation."""
    graphs = []
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g))
    return graphs


def assert_same_steps(eager, actual, batches):
    for step in (eager, actual):
        for number, batch in enumerate(batches):
            step(batch, number)
    assert actual.meter.read() == eager.meter.read()
    for get_module in (lambda step: step.network, lambda step: step.ema.network, lambda step: step.criterion):
        torch.testing.assert_close(get_module(actual).state_dict(), get_module(eager).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_network_and_criterion_compile_to_one_graph_for_any_instance_count(traced_graphs):
    overrides = ("model=subway", "backbone=emrf", "box_loss=wiou_v3", "assigner=pose_aligned", "optimizer.name=sgd")
    overrides += ("head=heatmap",)
    compiled = build_step(*overrides, "compile=true")
    assert_same_steps(build_step(*overrides), compiled, [JITTERED, JITTERED._replace(targets=CROWDED.targets), PARTIAL])
    assert compiled.losses.compiled and len(traced_graphs) == 1


def test_step_applies_deferred_hsv_jitter():
    host_jitter, device_jitter = build_step(), build_step()
    host_jitter(BATCH._replace(images=JITTERED.get_augmented_images()), 0)
    device_jitter(JITTERED, 0)
    assert host_jitter.meter.read() == device_jitter.meter.read()
    assert not torch.equal(JITTERED.get_augmented_images(), BATCH.images)


def test_uncompilable_function_runs_eagerly_and_its_errors_propagate(traced_graphs, capsys):
    compiled = CompiledFunction(lambda images: images if images.sum() > 0 else -images, batch=2)
    assert [compiled(-torch.ones(2)).tolist() for _ in range(2)] == [[1, 1]] * 2
    assert capsys.readouterr().out.count("cannot be compiled") == 1
    with pytest.raises(AttributeError, match="misspelt"):
        CompiledFunction(lambda images: images.misspelt(), batch=2)(torch.ones(2))


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_graph_replays_equal_eager_steps_with_accumulation_new_shapes_and_overflow(recorded_graphs, optimizer):
    overrides = (f"optimizer.name={optimizer}", "optimizer.nominal_batch=4", "schedule.warmup_min_batches=3")
    eager, graphed = (build_step(*overrides, "model=yolo26", "box_loss=wiou_v3") for _ in range(2))
    graphed.capture()
    flipped = BATCH._replace(images=BATCH.images.flip(0))
    non_finite = BATCH._replace(targets=make_targets([[8, 8, 56, 60]], position=torch.nan))
    assert_same_steps(eager, graphed, [BATCH, BATCH, flipped, PARTIAL, non_finite, BATCH, flipped, BATCH])
    assert (len(graphed.backward.graphs), len(graphed.update.graphs), graphed.pop_skipped_count()) == (1, 1, 1)


@pytest.mark.parametrize(
    ("side_effect", "reason"),
    [
        (lambda _: warnings.warn("called a synchronizing CUDA operation", stacklevel=1), "the host reads a value"),
        (lambda _: random.random(), "Python's random generator"),
        (lambda _: torch.rand(()), "torch's random generator"),
        (lambda module: setattr(module, "call_count", module.call_count + 1), "changes Module.call_count"),
        (lambda _: torch.cuda.memory_reserved.configure_mock(return_value=7e9), "needs another 8.8 GB"),
        (lambda _: None, "not permitted"),
    ],
)
def test_uncapturable_function_runs_eagerly_and_logs_reason(recorded_graphs, monkeypatch, capsys, side_effect, reason):
    total, module = torch.zeros(()), torch.nn.Module()
    module.call_count = 0

    def add(value):
        side_effect(module)
        total.add_(value)

    monkeypatch.setattr(torch.cuda, "memory_reserved", mock.Mock(return_value=0))
    monkeypatch.setattr(torch.cuda, "graph", mock.Mock(side_effect=RuntimeError("not permitted")))
    graphed = GraphedFunction(add, "adding", total.device, [module])
    with warnings.catch_warnings(action="ignore"):
        for value in (1.0, 2.0, 4.0):
            graphed(torch.tensor(value))
    (line,) = capsys.readouterr().out.splitlines()
    assert total == 7 and "runs eagerly" in line and reason in line
