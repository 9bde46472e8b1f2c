import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from posenet.exporting.verify import draw_sample_images
from posenet.inference.backends.torch_backend import TorchBackend, fuse_convolutions, is_fusion_supported
from posenet.models.blocks.conv import ConvNormAct
from posenet.system.devices import get_autocast_dtype
from tests.support import make_random_checkpoint


def make_unfused_and_fused(unit):
    unit.norm.running_mean.normal_()
    unit.eval().fuse_batch_norm()
    fused = copy.deepcopy(unit.to(memory_format=torch.channels_last).requires_grad_(False))
    fuse_convolutions(fused)
    return unit, fused


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": 3, "stride": 2},
        {"kernel": 3, "dilation": 8, "activation": nn.ReLU},
        {"kernel": 3, "groups": 8},
        {"activation": nn.Identity},
    ],
)
def test_fused_layer_matches_unfused_at_any_size_and_layout(options):
    unfused, fused = make_unfused_and_fused(ConvNormAct(8, 24, **options))
    assert "forward" in vars(fused)
    wide = torch.randn(2, 16, 31, 20).contiguous(memory_format=torch.channels_last)
    for x in (wide[:, 8:], wide[:1, :8, :1, :1], torch.randn(3, 8, 64, 96)):
        torch.testing.assert_close(fused(x), unfused(x))
    torch.testing.assert_close(fused.conv(x), unfused.conv(x))


@pytest.mark.parametrize(
    ("attribute", "replacement"),
    [
        ("activation", nn.Hardswish()),
        ("conv", nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")),
        ("conv", nn.Conv2d(8, 8, 3, padding="same")),
    ],
)
def test_layer_with_replaced_submodule_is_not_fused(attribute, replacement):
    unit, x = ConvNormAct(8, 8, 3), torch.randn(1, 8, 9, 9)
    setattr(unit, attribute, replacement)
    unfused, fused = make_unfused_and_fused(unit)
    assert torch.equal(fused(x), unfused(x))


@pytest.mark.skipif(not get_autocast_dtype(torch.device("cpu")), reason="needs a CPU with AVX-512 BF16")
@pytest.mark.parametrize("model", ["yolo11", "ee_yolov8", "subway_lite"])
def test_bfloat16_differs_from_float32_only_by_rounding(model):
    checkpoint, images = make_random_checkpoint(f"model={model}", norm_bias=3.0), draw_sample_images(2, (128, 128))
    exact, rounded = (
        [
            poses.keypoints
            for poses in TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"), bf16=bf16)(images, -1)
        ]
        for bf16 in (False, True)
    )
    assert 0 < np.abs(rounded[0] - exact[0]).mean() < np.abs(exact[1] - exact[0]).mean() / 2


@pytest.mark.parametrize(
    "operators",
    [
        {},
        {"_reorder_convolution_weight": lambda weight: weight},
        {"_reorder_convolution_weight": lambda weight, *_: weight, "_convolution_pointwise": lambda x, *_: x},
    ],
    ids=["removed", "changed signature", "changed result"],
)
def test_fusion_is_disabled_if_private_onednn_operators_change(monkeypatch, operators):
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    monkeypatch.setattr("posenet.inference.backends.torch_backend.is_fusion_supported", is_fusion_supported.__wrapped__)
    _, unit = make_unfused_and_fused(ConvNormAct(8, 8))
    assert "forward" not in vars(unit)
