"""Device selection and rank shutdown, with mocks of the CUDA driver and NCCL."""

import warnings
from unittest import mock

import pytest
import torch

from posenet.errors import UserError
from posenet.system import devices
from posenet.training import distributed


@pytest.fixture
def install_gpus(monkeypatch):
    def install(*capabilities, has_driver=True, architectures=("sm_75", "sm_80", "sm_100", "compute_120")):
        def is_available():
            if not has_driver:
                warnings.warn("The NVIDIA driver on your system is too old. Please update.", stacklevel=1)
            return has_driver

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        devices.find_usable_gpus.cache_clear()

    yield install
    devices.find_usable_gpus.cache_clear()


def test_auto_uses_the_cpu_when_the_driver_is_too_old(install_gpus, capsys):
    install_gpus((8, 0), has_driver=False)
    assert [devices.select_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert capsys.readouterr().err.count("driver on your system is too old") == 1
    with pytest.raises(UserError, match=r"device=cuda is not available.*driver on your system is too old"):
        devices.select_device("cuda")


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 1), "cpu"), ((7, 0), "cpu"), ((7, 5), "cuda"), ((8, 9), "cuda"), ((9, 0), "cpu"), ((13, 0), "cuda")],
)
def test_auto_requires_kernels_for_the_compute_capability(install_gpus, capability, expected):
    install_gpus(capability)
    assert devices.select_device("auto").type == expected


def test_auto_skips_an_unsupported_first_gpu(install_gpus):
    install_gpus((6, 1), (8, 6))
    assert devices.select_device("auto") == torch.device("cuda:1")
    with pytest.raises(UserError, match=r"cuda:0 has compute capability 6\.1"):
        devices.select_device("cuda:0")


def test_rocm_architectures_are_accepted(install_gpus):
    install_gpus((9, 4), architectures=["gfx942"])
    assert devices.select_device("auto").type == "cuda"


def test_process_group_is_destroyed_only_after_success(monkeypatch):
    backend = mock.Mock(**{"get_rank.return_value": 0})
    monkeypatch.setattr(distributed, "dist", backend)
    monkeypatch.setattr(distributed, "is_torchrun_process", lambda: True)
    with pytest.raises(UserError, match="one rank failed"), distributed.join_process_group("cpu"):
        raise UserError("one rank failed")
    backend.destroy_process_group.assert_not_called()
    with distributed.join_process_group("cpu"):
        pass
    backend.destroy_process_group.assert_called_once()
