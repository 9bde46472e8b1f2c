"""Device selection, and the memory format and 16-bit type that are fastest on each device."""

import functools
import re
import sys
import warnings

import torch

from posenet.errors import UserError


def select_device(name: str) -> torch.device:
    """Return the device `name`. `auto` is the first usable one of CUDA, MPS and the CPU."""
    if name == "cpu":
        return torch.device(name)
    gpu_indices, cuda_error = find_usable_gpus()
    available = ["cuda"] * (0 in gpu_indices) + [f"cuda:{index}" for index in gpu_indices]
    available += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name != "auto" and name not in available:
        raise UserError(f"device={name} is not available. Choose one of: auto, {', '.join(available)}. {cuda_error}")
    if name == "auto" and cuda_error:
        _log_once(f"device:  using {available[0]}. {cuda_error}")
    return torch.device(available[0] if name == "auto" else name)


@functools.cache
def find_usable_gpus() -> tuple[tuple[int, ...], str]:
    """Return the indices of the GPUs that this build of torch can use, and a message on any that it cannot."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        gpu_count = torch.cuda.device_count()  # from NVML, which also counts GPUs whose driver is too old
        if not gpu_count:
            return (), ""
        if not torch.cuda.is_available():
            cause = f": {str(caught[-1].message).partition('. ')[0]}" if caught else ""
            return (), f"CUDA cannot be initialised{cause}. Update the driver, or install a torch build that fits it."
        capabilities = [torch.cuda.get_device_capability(index) for index in range(gpu_count)]
    usable = tuple(index for index, capability in enumerate(capabilities) if _has_kernels_for(capability))
    errors = [
        f"cuda:{index} has compute capability {major}.{minor}, for which this torch build has no kernels."
        for index, (major, minor) in enumerate(capabilities)
        if index not in usable
    ]
    return usable, " ".join(errors)


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """Return whether torch has kernels for `capability`. A ROCm build lists no such targets, and is accepted."""
    # A binary (sm_) runs on later minor versions, and PTX (compute_) on all later versions.
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(
        (int(major), int(minor)) <= capability and (code_type == "compute" or int(major) == capability[0])
        for code_type, major, minor in targets
    )


@functools.cache
def _log_once(message: str) -> None:
    print(message, file=sys.stderr)


def get_memory_format(device: torch.device) -> torch.memory_format:
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that `device` supports natively, or None. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else None
    return None
