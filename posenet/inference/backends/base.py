"""The backend protocol, the loading of a backend, and the logic that backends share."""

import re
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import numpy as np

from posenet.errors import UserError, require_choice
from posenet.inference.backends.runtimes import RUNTIMES
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import Poses
from posenet.structures.skeleton import Skeleton
from posenet.system import resources

AnchorOutputs = tuple[np.ndarray, np.ndarray, np.ndarray]  # boxes (N, 4), scores (N, classes) and keypoints (N, K, 3)
MAX_UNCHECKED_PIXELS = 2048**2
# Fitted to the peak memory per input pixel of YOLO11n (97 bytes, 16 stem channels) and YOLOv8m (204 and 48).
BASE_BYTES, BYTES_PER_STEM_CHANNEL = 44, 3.4
ALLOCATION_FAILURE = re.compile(r"(?i)out of memory|insufficient memory|(can't|failed to) allocate|bad_alloc")


class Backend(Protocol):
    info: ModelInfo
    fixed_input_size: tuple[int, int] | None  # (width, height) of a static export
    batch_size: int  # with the highest throughput
    needs_nms: bool
    warm_up_calls: int  # before timings are representative

    def __call__(self, images: np.ndarray, min_score: float) -> list[Poses]:
        """Return the candidates above `min_score` in each of the (B, H, W, 3) uint8 RGB `images`, in its pixels."""

    def create_worker_pool(self) -> AbstractContextManager[Executor]:
        """Return the pool of threads from which calls reach the highest throughput."""

    def estimate_host_bytes(self, pixel_count: int) -> float:
        """Return the peak host memory of the activations for `pixel_count` input pixels, or 0 on an accelerator."""


def load_backend(
    path: Path,
    device: str = "auto",
    runtime: str = "auto",
    nms_free: bool = False,
    precision: str = "auto",
    graphs: bool = False,
) -> Backend:
    """Return the backend for a checkpoint or an export. `nms_free` selects, and requires, a one-to-one head."""
    require_choice("backend", runtime, ("auto", "torch", *RUNTIMES))
    require_choice("precision", precision, ("auto", "fp16", "bf16", "fp32"))
    is_onnx = path.suffix.lower() == ".onnx"
    if is_onnx and precision != "auto":
        raise UserError(f"The precision of {path} is fixed when it is exported. Omit precision={precision}.")
    if runtime not in ("auto", *(RUNTIMES if is_onnx else ["torch"])):
        raise UserError(f"backend={runtime} cannot run {path}. Checkpoints need torch, and exports another backend.")
    if is_onnx and graphs:
        raise UserError(f"graphs=true is for checkpoints, and {path} is an export. Omit the option.")
    # The imports are local, so that running an .onnx file never imports torch.
    if is_onnx:
        from posenet.inference.backends.onnx_backend import OnnxBackend

        backend = OnnxBackend(path, device, runtime)
        if nms_free and backend.needs_nms:
            raise UserError(f"The head in {path} needs NMS. Omit nms=none, or export a one-to-one head with nms=none.")
        return backend
    from posenet.inference.backends.torch_backend import load_torch_backend

    return load_torch_backend(path, device, nms_free, precision, graphs)


def select_candidates(outputs: AnchorOutputs, min_score: float, skeleton: Skeleton, needs_nms: bool) -> Poses:
    """Return each anchor point's top class above `min_score`. A one-to-one head gives all such, as in Ultralytics."""
    boxes, scores, keypoints = outputs
    if needs_nms:
        rows = np.flatnonzero(scores.max(1) > min_score)
        classes = scores[rows].argmax(1)
    else:
        rows, classes = np.nonzero(scores > min_score)
    return Poses(boxes[rows], scores[rows, classes], classes, keypoints[rows], skeleton)


def estimate_activation_bytes(pixel_count: int, stem_width: int) -> float:
    return pixel_count * (BASE_BYTES + BYTES_PER_STEM_CHANNEL * stem_width)


class MemoryGuard:
    """Rejects an input that does not fit in memory. On a CPU the system would kill the process without a message."""

    def __init__(self, backend: Backend, imgsz: int) -> None:
        self._backend, self._imgsz, self._checked_pixels = backend, imgsz, MAX_UNCHECKED_PIXELS
        self._lock: AbstractContextManager[object] = nullcontext()

    @contextmanager
    def guard_prediction(self, pixel_count: int) -> Iterator[None]:
        """Raise UserError if an input of `pixel_count` pixels is not expected to fit, or if an allocation fails."""
        if pixel_count > self._checked_pixels and (required := self._backend.estimate_host_bytes(pixel_count)):
            self._require_memory(required)
            self._checked_pixels = pixel_count  # the allocator retains this memory, so it will not be reported as free
        try:
            with self._lock:
                yield
        except Exception as error:  # each library has its own type for a failed allocation
            if isinstance(error, MemoryError) or ALLOCATION_FAILURE.search(str(error)):
                raise UserError(f"Prediction at imgsz={self._imgsz} ran out of memory. Reduce imgsz=.") from error
            raise

    def _require_memory(self, required_bytes: float) -> None:
        if required_bytes > (available_bytes := resources.get_available_bytes()):
            raise UserError(
                f"imgsz={self._imgsz} needs about {required_bytes / 1e9:.1f} GB of memory for this input, and "
                f"{available_bytes / 1e9:.1f} GB are free. Reduce imgsz=."
            )
        if 2 * required_bytes > available_bytes and isinstance(self._lock, nullcontext):
            self._lock = threading.Lock()  # serialises the two workers
