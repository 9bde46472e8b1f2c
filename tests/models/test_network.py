import itertools

import pytest
import torch

from posenet.models.network import count_parameters
from tests.support import build_test_network, calibrate_batch_norm, make_synthetic_inputs

FROZEN_DFL_WEIGHTS = 16  # Ultralytics counts them as parameters
BLOCKS = ["dwr=enabled", "ortho=enabled", "hferb=enabled", "mfeb=enabled"]


@pytest.mark.parametrize(
    ("options", "unfused_count", "fused_count"),
    [
        ("scale=n", 3_295_470, 3_289_964),
        ("scale=s", 11_626_046, 11_615_724),
        ("scale=m", 26_464_462, 26_447_596),
        ("scale=l", 44_489_196, 44_465_580),
        ("scale=x", 69_491_724, 69_462_204),
        ("neck=efpn", 19_458_392, None),
        ("model=ee_yolov8", 19_111_832, None),
        ("model=subway", 14_445_310, 14_433_484),
        ("model=subway_lite", 4_001_102, 3_994_844),
        ("model=subway_lite mfeb=disabled", 3_328_078, None),
        ("scale=n dwr=enabled ortho=enabled", 3_313_614, None),
        ("scale=n dwr=enabled", 3_311_566, None),
        ("model=yolo11 scale=n", 2_874_462, None),
    ],
)
def test_parameter_count_before_and_after_fusion(options, unfused_count, fused_count):
    network = build_test_network(*options.split())
    assert count_parameters(network) + FROZEN_DFL_WEIGHTS == unfused_count
    if fused_count:
        assert count_parameters(network.to_fused()) + FROZEN_DFL_WEIGHTS == fused_count


@pytest.mark.parametrize(("backbone", "neck"), list(itertools.product(["c2f", "emrf", "yolo11"], ["pan", "efpn"])))
def test_every_backbone_and_neck_combination_backpropagates_to_all_parameters(backbone, neck):
    network = build_test_network("scale=n", f"backbone={backbone}", f"neck={neck}", *BLOCKS)
    output = network(make_synthetic_inputs(2, (96, 64))).head
    sum(
        logits.square().mean() for logits in (output.box_logits, output.class_logits, output.keypoint_logits)
    ).backward()
    anchor_count = sum(96 * 64 // stride**2 for stride in (8, 16, 32, *[4] * (neck == "efpn")))
    assert output.keypoint_logits.shape == (2, anchor_count, 17, 3)
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("scale", "mx")
def test_emrf_builds_at_widths_not_divisible_by_32(scale):
    network = build_test_network("backbone=emrf", f"scale={scale}")
    assert network(make_synthetic_inputs(1, (64, 64))).head.class_logits.shape == (1, 84, 1)


def test_inserted_blocks_leave_other_weights_unchanged():
    baseline, extended = build_test_network("scale=n").state_dict(), build_test_network("scale=n", *BLOCKS).state_dict()
    assert all(torch.equal(value, extended[name]) for name, value in baseline.items())
    assert {name.split(".")[1] for name in extended.keys() - baseline.keys()} == {"dwr", "ortho", "hferb", "mfeb"}


def test_each_block_runs_once_in_three_round_neck():
    network, calls = build_test_network("scale=n", "neck=efpn", *BLOCKS), []
    for name, block in network.blocks.items():
        block.register_forward_hook(lambda _, inputs, __, name=name: calls.append((name, 64 // inputs[0].shape[-1])))
    network(make_synthetic_inputs(2, (64, 64)))
    assert calls == [("dwr", 4), ("mfeb", 16), ("ortho", 16), ("hferb", 8)]


def test_batch_norm_fusion_preserves_outputs():
    images = make_synthetic_inputs(4, (128, 128))
    network = calibrate_batch_norm(build_test_network("model=subway_lite"), images).double()
    with torch.no_grad():
        before, after = (variant(images.double()).head.keypoint_logits for variant in (network, network.to_fused()))
    assert (before[0] - before[1]).abs().max() > 0.1
    torch.testing.assert_close(after, before)
