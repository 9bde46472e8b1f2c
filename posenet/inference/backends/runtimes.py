"""The runtimes that execute an ONNX graph. Each starts with its telemetry disabled."""

import functools
import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from platformdirs import user_cache_path

from posenet.errors import UserError
from posenet.structures.geometry import MAX_STRIDE

UINT8_INPUT_NAME = "images_uint8"
Runner = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]  # not thread-safe
Providers = list[tuple[str, dict[str, Any]]]
RUNTIMES = ("onnxruntime", "openvino", "tensorrt")
GPU_REQUIREMENTS = {
    "CUDAExecutionProvider": '"onnxruntime-gpu[cuda,cudnn]"',
    "TensorrtExecutionProvider": '"onnxruntime-gpu[cuda,cudnn]" "tensorrt<11"',
}


class Workload(NamedTuple):
    allows_fp16: bool
    max_shape: tuple[int, int] | None  # batch size and long side; None for a static export


def start_runner(runtime: str, graph: bytes, device: str, thread_count: int, workload: Workload) -> Runner:
    """Return a function that runs the serialised `graph` on `device`, which is cpu, cuda or cuda:N."""
    if runtime == "openvino":
        return _start_openvino(graph, thread_count)
    providers = [] if device == "cpu" else _list_gpu_providers(runtime, device, graph, workload)
    return _start_onnxruntime(graph, providers, thread_count)


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _start_onnxruntime(graph: bytes, providers: Providers, thread_count: int) -> Runner:
    onnxruntime = import_onnxruntime()
    gpu = [name for name, _ in providers]
    if missing := [name for name in gpu if name not in onnxruntime.get_available_providers()]:
        raise UserError(
            f"This build of ONNX Runtime has no {missing[0]}. Run `pip uninstall onnxruntime onnxruntime-gpu`, and "
            f"then `pip install {GPU_REQUIREMENTS[missing[0]]}`."
        )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only: it warns of each FP16 node that it cannot fold
    options.intra_op_num_threads = thread_count
    if gpu:
        onnxruntime.preload_dlls()  # CUDA's libraries, where pip put them
    session = onnxruntime.InferenceSession(graph, options, providers=[*providers, "CPUExecutionProvider"])
    if failed := [name for name in gpu if name not in session.get_providers()]:  # it falls back to the CPU silently
        raise UserError(
            f"ONNX Runtime cannot load the libraries of its {failed[-1]}, or finds no usable GPU. Check the driver, "
            f"and install the libraries with `pip install {GPU_REQUIREMENTS[failed[-1]]}`."
        )
    return functools.partial(session.run, None)


def import_openvino() -> ModuleType:
    # Importing openvino sends telemetry, unless importing this package fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    # OpenVINO's kernels crash if oneDNN is limited to an older instruction set than theirs.
    if limit := os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA"):
        os.environ.setdefault("OV_CPU_MAX_ISA", limit)
    try:
        import openvino
    except ImportError as error:
        raise UserError("backend=openvino needs OpenVINO: pip install openvino.") from error
    return openvino


def _start_openvino(graph: bytes, thread_count: int) -> Runner:
    openvino = import_openvino()
    core = openvino.Core()
    # By default it would use bfloat16 where the CPU supports it, and pin both workers to the same cores.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count, "ENABLE_CPU_PINNING": False}
    first_shape = None

    @functools.cache
    def compile_request(shape: tuple[int, ...] | None) -> Any:
        model = core.read_model(graph)
        if shape:
            model.reshape({UINT8_INPUT_NAME: openvino.PartialShape(shape)})
        return core.compile_model(model, "CPU", options).create_infer_request()

    def run_request(inputs: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        """Run a static model for the first input shape, which is a sixth faster, and a dynamic one for any other."""
        nonlocal first_shape
        shape = inputs[UINT8_INPUT_NAME].shape
        first_shape = first_shape or shape
        request = compile_request(shape if shape == first_shape else None)
        return request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return run_request


def _list_gpu_providers(runtime: str, device: str, graph: bytes, workload: Workload) -> Providers:
    """Return ONNX Runtime's providers and their options, in order of preference."""
    device_option = {"device_id": int(device.partition(":")[2] or 0)}
    # By default cuDNN tries every algorithm for each new shape, and image sets have many shapes.
    search = {"cudnn_conv_algo_search": "HEURISTIC"} if workload.max_shape else {}
    cuda: Providers = [("CUDAExecutionProvider", device_option | search)]
    if runtime != "tensorrt":
        return cuda
    # One directory per graph hash, since engines are cached by node names, which two fine-tuned models share.
    cache = user_cache_path("posenet") / "tensorrt" / hashlib.sha256(graph + repr(workload).encode()).hexdigest()[:32]
    cache.mkdir(parents=True, exist_ok=True)
    options = {
        "trt_fp16_enable": workload.allows_fp16,
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(cache),
    }
    if workload.max_shape:  # without a profile, each new shape rebuilds the engine
        batch, side = workload.max_shape
        shapes = {"min": (1, MAX_STRIDE), "opt": (1, side), "max": (batch, side)}
        options |= {
            f"trt_profile_{bound}_shapes": f"{UINT8_INPUT_NAME}:{n}x{s}x{s}x3" for bound, (n, s) in shapes.items()
        }
    return [("TensorrtExecutionProvider", device_option | options), *cuda]
