"""Data-parallel training under torchrun. Without it there is one rank, and the collectives are no-ops."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from posenet.errors import UserError
from posenet.system.devices import select_device


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_torchrun_process() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def select_local_device(name: str) -> torch.device:
    device = select_device(name)
    if not is_torchrun_process() or device.type == "cpu":
        return device
    if device != torch.device("cuda"):
        raise UserError(f"device={name} is invalid under torchrun. Use cpu, or cuda with CUDA_VISIBLE_DEVICES.")
    return select_device(f"cuda:{os.environ['LOCAL_RANK']}")


@contextlib.contextmanager
def join_process_group(device_name: str) -> Iterator[None]:
    """Initialise the process group for the duration of the context, and silence stdout on all ranks but 0."""
    if not is_torchrun_process():
        yield
        return
    device = select_local_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with Path(os.devnull).open("w") as null, contextlib.redirect_stdout(null if get_rank() else sys.stdout):
        yield
    # Not after an exception: NCCL would wait for the other ranks, which are blocked in a collective operation.
    dist.destroy_process_group()


def gather_values[T](value: T) -> list[T]:
    """Return the `value` of every rank, on every rank."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def all_reduce_sum(tensor: Tensor) -> None:
    if get_world_size() > 1:
        dist.all_reduce(tensor)


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    if get_world_size() > 1:
        for tensor in tensors:
            buffer = tensor.detach().contiguous()
            dist.broadcast(buffer, 0)
            tensor.detach().copy_(buffer)
