"""CUDA graphs: a function's kernels are recorded once for each shape of its inputs, and then replayed with one call."""

import random
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

WARM_UP_CALLS = 3  # they create the optimiser's state, compile the kernels and let cuDNN choose its algorithms
MAX_GRAPHS = 32  # each holds its inputs and outputs; further shapes run eagerly
MEMORY_MARGIN = 1.25  # over the memory of an eager call


class GraphedFunction[T]:
    """Wrap `function`, which takes tensors. Its result is overwritten by the next call.

    A replay runs none of its Python code. So it runs eagerly, and logs why, if it reads a value from the device, draws
    a random number on the host, or changes a scalar attribute of one of `modules`.
    """

    def __init__(
        self, function: Callable[..., T], name: str, device: torch.device, modules: Sequence[nn.Module] = ()
    ) -> None:
        self.function, self.name, self.device, self.modules = function, name, device, modules
        self.is_capturable = True
        # The graphs never run concurrently and keep nothing between replays, so they share one memory pool.
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._call_counts: Counter[Any] = Counter()
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], T]] = {}

    def __call__(self, *inputs: Tensor) -> T:
        with torch.cuda.device(self.device):
            return self._run(inputs)

    def _run(self, inputs: tuple[Tensor, ...]) -> T:
        shapes = tuple(tensor.shape for tensor in inputs)
        self._call_counts[shapes] += 1
        if self.is_capturable and self._call_counts[shapes] <= WARM_UP_CALLS:
            return self._warm_up(inputs, is_checked=self._call_counts[shapes] == WARM_UP_CALLS)
        if self.is_capturable and shapes not in self.graphs and len(self.graphs) < MAX_GRAPHS:
            self._capture(shapes, [tensor.clone() for tensor in inputs])
        if shapes not in self.graphs:
            return self.function(*inputs)
        graph, static_inputs, result = self.graphs[shapes]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return result

    def _warm_up(self, inputs: tuple[Tensor, ...], is_checked: bool) -> T:
        """Run eagerly on the capture stream. These are real calls, so nothing has to be undone."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._run_checked(inputs) if is_checked and not self.graphs else self.function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _run_checked(self, inputs: tuple[Tensor, ...]) -> T:
        """Run eagerly, and disable capture if a replay would differ from this call or exhaust the memory."""
        torch.cuda.empty_cache()
        reserved_bytes, host_state = torch.cuda.memory_reserved(), self._get_host_state()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        required_bytes = MEMORY_MARGIN * (torch.cuda.memory_reserved() - reserved_bytes)
        if synchronizations := [warning for warning in caught if "called a synchronizing" in str(warning.message)]:
            self._disable(f"the host reads a value at {synchronizations[0].filename}:{synchronizations[0].lineno}")
        elif changed := [name for name, value in self._get_host_state().items() if host_state.get(name) != value]:
            self._disable(f"each call changes {changed[0]}")
        elif required_bytes > torch.cuda.mem_get_info()[0]:
            # Other shapes still run eagerly, and cannot use the graphs' pool.
            self._disable(f"the graph needs another {required_bytes / 1e9:.1f} GB of memory")
        return result

    def _get_host_state(self) -> dict[str, str]:
        generators = {
            "Python": random.getstate(),
            "NumPy": np.random.get_state(),
            "torch": torch.get_rng_state().numpy().tobytes(),
        }
        state = {f"the state of {name}'s random generator": repr(value) for name, value in generators.items()}
        for module in self.modules:
            for path, submodule in module.named_modules(prefix=type(module).__name__):
                scalars = {name: value for name, value in vars(submodule).items() if isinstance(value, int | float)}
                state |= {f"{path}.{name}": repr(value) for name, value in scalars.items()}
        return state

    def _capture(self, shapes: Any, static_inputs: list[Tensor]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            # The loader's thread keeps pinning memory during the capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = self.function(*static_inputs)
        except RuntimeError as error:  # a capture runs no kernel, so the eager call can follow any failure
            self._disable(str(error).partition("\n")[0])
        else:
            self.graphs[shapes] = graph, static_inputs, result

    def _disable(self, reason: str) -> None:
        self.is_capturable = False
        self.graphs.clear()
        print(f"graphs:  {self.name} runs eagerly, not as a CUDA graph: {reason}")
