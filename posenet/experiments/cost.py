"""The cost of running a model: parameters, floating-point operations and latency."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import (
    TorchDispatchMode,  # no public form exists; test_cost.py guards it
)
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from posenet.checkpoints.storage import load_checkpoint
from posenet.experiments.statistics import MeanStd
from posenet.inference.predictor import Predictor
from posenet.models.network import count_parameters
from posenet.system.cuda_graphs import WARM_UP_CALLS

TIMED_ROUNDS = 7
# By convention FLOPs cover convolutions and matrix products, and exclude the operators whose cost is linear in their
# input. These are ATen's that have none of NEGLIGIBLE_TAGS, by a substring of their names or by the complete name.
NEGLIGIBLE_TAGS = {torch.Tag.pointwise, torch.Tag.reduction, torch.Tag.inplace_view, torch.Tag.view_copy}
NEGLIGIBLE_SUBSTRINGS = (
    *("pool", "upsample", "_norm", "softmax", "pad", "dropout", "shuffle", "index", "scatter", "_like", "new_"),
    *("empty", "elu", "hard", "sigmoid", "fill", "copy", "rand"),
)
NEGLIGIBLE_NAMES = {
    *("cat", "stack", "repeat", "roll", "flip", "gather", "embedding", "im2col", "col2im", "tril", "triu", "glu"),
    *("zeros", "zero_", "ones", "full", "eye", "arange", "linspace", "scalar_tensor", "_local_scalar_dense"),
    *("_unsafe_view", "unsafe_split", "sort", "topk", "cumsum", "floor_divide"),
}


class Cost(NamedTuple):
    milliseconds: MeanStd  # over the timed rounds
    parameter_count: int | None = None  # None for an export, like `gflops`
    gflops: float | None = None
    uncounted_operators: tuple[str, ...] = ()

    def to_cells(self) -> dict[str, MeanStd]:
        sizes = {"parameters (M)": self.parameter_count and self.parameter_count / 1e6, "GFLOPs": self.gflops}
        cells = {heading: MeanStd.from_values([size], 2) for heading, size in sizes.items() if size is not None}
        return cells | {"latency (ms)": self.milliseconds}


class Workload(NamedTuple):
    predictor: Predictor
    images: Sequence[np.ndarray]


def measure_costs(workloads: Mapping[Path, Workload], device: str) -> dict[Path, Cost]:
    """Return the cost of each model file. FLOPs are those of a square input."""
    # CUDA captures a graph on the call after its warm-up calls.
    latencies = measure_latencies(list(workloads.values()), 1 if device == "cpu" else WARM_UP_CALLS + 1)
    costs = {}
    for (model_path, (predictor, _)), latency in zip(workloads.items(), latencies, strict=True):
        if model_path.suffix.lower() == ".onnx":
            costs[model_path] = Cost(latency)
        else:
            network = load_checkpoint(model_path).network
            flops, uncounted_operators = count_flops(network, torch.zeros(1, 3, predictor.imgsz, predictor.imgsz))
            costs[model_path] = Cost(latency, count_parameters(network), flops / 1e9, uncounted_operators)
    return costs


def measure_latencies(workloads: Sequence[Workload], warm_up_rounds: int) -> list[MeanStd]:
    """Return the mean and standard deviation over rounds of the median milliseconds from pixels to poses.

    Every round runs every workload, starting with a different one, so that a change in the machine's load affects all.
    """
    medians: list[list[float]] = [[] for _ in workloads]
    for round_index in range(warm_up_rounds + TIMED_ROUNDS):
        for index in np.roll(np.arange(len(workloads)), -round_index).tolist():
            predictor, images = workloads[index]
            medians[index].append(statistics.median(_time_prediction(predictor, image) for image in images))
    return [MeanStd.from_values(values[warm_up_rounds:]) for values in medians]


def _time_prediction(predictor: Predictor, image: np.ndarray) -> float:
    start_time = time.perf_counter()
    predictor.predict_image(image)
    return 1000 * (time.perf_counter() - start_time)


def count_flops(network: nn.Module, inputs: torch.Tensor) -> tuple[int, tuple[str, ...]]:
    """Return twice the multiply-adds of one forward pass, and the names of the operators that the count omits."""
    # The recorder is entered first, so it receives the operators after the counter has decomposed them.
    with _UncountedOperatorRecorder() as recorder, FlopCounterMode(display=False) as counter, _unfuse_attention():
        network(inputs)
    return counter.get_total_flops(), tuple(sorted(recorder.names))


@contextlib.contextmanager
def _unfuse_attention() -> Iterator[None]:
    """Run attention as matrix products. The counter has no formula for the CPU's fused kernels."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class _UncountedOperatorRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in flop_registry and not _is_negligible(func):
            self.names.add(str(func.overloadpacket))
        return func(*args, **(kwargs or {}))


def _is_negligible(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    is_listed = name in NEGLIGIBLE_NAMES or any(substring in name for substring in NEGLIGIBLE_SUBSTRINGS)
    return operator.namespace == "aten" and bool(is_listed or operator.is_view or NEGLIGIBLE_TAGS & set(operator.tags))
