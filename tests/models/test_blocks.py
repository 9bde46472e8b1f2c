"""Compare each block with a literal reference implementation of its equations."""

import pytest
import torch
import torch.nn.functional as F

from posenet.models.blocks.dwr import DilationWiseResidual
from posenet.models.blocks.emrf import EfficientMultiScaleAttention, build_emrf
from posenet.models.blocks.hferb import HighFrequencyResidual
from posenet.models.blocks.mfeb import CascadedMultiScale, ParallelMultiScale
from posenet.models.blocks.ortho import OrthogonalAttention, sample_orthonormal_filters


def randomize_block_and_input(block, channels, size=(13, 19)):
    torch.manual_seed(0)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return block.double(), torch.randn(2, channels, *size, dtype=torch.float64)


def apply_conv_norm(unit, x, dilation=1):
    y = F.conv2d(x, unit.conv.weight, padding="same", dilation=dilation)
    standardized = (y - y.mean((0, 2, 3), keepdim=True)) / (y.var((0, 2, 3), correction=0, keepdim=True) + 1e-3).sqrt()
    return standardized * unit.norm.weight[:, None, None] + unit.norm.bias[:, None, None]


def apply_conv_norm_silu(unit, x, dilation=1):
    return F.silu(apply_conv_norm(unit, x, dilation))


@pytest.mark.parametrize(("channels", "groups"), [(32, 32), (128, 32), (48, 24), (80, 20)])
def test_ema_attention_matches_equations_1_to_7(channels, groups):
    block, x = randomize_block_and_input(EfficientMultiScaleAttention(channels), channels)
    c, (height, width) = channels // groups, x.shape[2:]
    grouped = x.reshape(-1, c, height, width)
    strips = torch.cat([grouped.mean(3, keepdim=True), grouped.mean(2, keepdim=True).mT], 2)
    a_h, a_w = block.strip_conv(strips).split([height, width], 2)
    u = block.norm(grouped * a_h.sigmoid() * a_w.mT.sigmoid()).flatten(2)
    v = block.local_conv(grouped).flatten(2)
    weights = u.mean(2).softmax(1)[:, None] @ v + v.mean(2).softmax(1)[:, None] @ u
    torch.testing.assert_close(block(x), (grouped * weights.sigmoid().reshape(-1, 1, height, width)).reshape(x.shape))
    assert sum(parameter.numel() for parameter in block.parameters()) == 10 * c**2 + 4 * c


def test_emrf_matches_equations_8_to_11():
    block, x = randomize_block_and_input(build_emrf(16, depth=2, max_groups=4), 16)
    outputs = list(block.entry(x).chunk(2, 1))
    for unit in block.units:
        outputs.append(outputs[-1] + apply_conv_norm_silu(unit.second, apply_conv_norm_silu(unit.first, outputs[-1])))
    torch.testing.assert_close(block(x), apply_conv_norm_silu(block.merge, torch.cat(outputs, 1)))


def test_dwr_matches_equations_1_to_3():
    block, x = randomize_block_and_input(DilationWiseResidual(8), 8)
    reduced = apply_conv_norm_silu(block.entry, x)
    branches = [
        apply_conv_norm_silu(unit, reduced, dilation) for unit, dilation in zip(block.branches, (1, 3, 5), strict=True)
    ]
    assert [branch.shape[1] for branch in branches] == [8, 4, 4]
    torch.testing.assert_close(block(x), apply_conv_norm_silu(block.merge, torch.cat(branches, 1)) + x)


def test_hferb_matches_equation_4():
    block, x = randomize_block_and_input(HighFrequencyResidual(8), 8)
    local_maxima = F.pad(x[:, 4:], (1, 1, 1, 1), value=-torch.inf).unfold(2, 3, 1).unfold(3, 3, 1).amax((4, 5))
    branches = [F.gelu(block.low(x[:, :4])), F.gelu(block.high(local_maxima))]
    torch.testing.assert_close(block(x), block.merge(torch.cat(branches, 1)) + x)


@pytest.mark.parametrize("size", [(16, 16), (2, 3), (20, 24), (40, 27)])
def test_orthogonal_attention_matches_equations_5_to_7(size):
    block, x = randomize_block_and_input(OrthogonalAttention(32), 32, size)
    z = torch.einsum("bchw,chw->bc", F.adaptive_avg_pool2d(x, 16), block.filters)
    gate = ((z @ block.gate[0].weight.T).relu() @ block.gate[2].weight.T).sigmoid()
    torch.testing.assert_close(block(x), x * gate[..., None, None])
    assert "filters" in block.state_dict()


@pytest.mark.parametrize("channels", [128, 256, 640])
def test_filters_are_orthonormal_in_blocks_of_256(channels):
    for block in sample_orthonormal_filters(channels).flatten(1).split(256):
        torch.testing.assert_close(block @ block.T, torch.eye(len(block)))


def test_cascaded_mfeb_matches_reference_implementation():
    block, x = randomize_block_and_input(CascadedMultiScale(8), 8)
    y1 = apply_conv_norm(block.branches[0], x, 1).relu()
    y2 = apply_conv_norm(block.branches[1], y1 + x, 2).relu()
    y3 = apply_conv_norm(block.branches[2], y2 + x, 4).relu()
    y4 = apply_conv_norm(block.branches[3], y3 + x, 8).relu()
    scales = (y1, y2, y3, y4)
    weights = [(y.mean((2, 3)) @ a.weight.T).sigmoid().exp() for y, a in zip(scales, block.scorers, strict=True)]
    mixed = sum((weight / sum(weights))[..., None, None] * y for weight, y in zip(weights, scales, strict=True))
    torch.testing.assert_close(block(x), apply_conv_norm(block.merge, x + mixed).relu())


def test_parallel_mfeb_matches_equations_8_to_10():
    block, x = randomize_block_and_input(ParallelMultiScale(32), 32)
    scales = [
        apply_conv_norm(branch, x, dilation).relu() + x
        for branch, dilation in zip(block.branches, (1, 2, 4, 8), strict=True)
    ]
    first, second = block.scorer[0].weight, block.scorer[2].weight
    weights = [((y.mean((2, 3)) @ first.T).relu() @ second.T).sigmoid().exp() for y in scales]
    mixed = sum((weight / sum(weights))[..., None, None] * y for weight, y in zip(weights, scales, strict=True))
    torch.testing.assert_close(block(x), mixed)


def test_orthogonal_filters_are_parameters_only_if_learnable():
    assert "filters" not in dict(OrthogonalAttention(32).named_parameters())
    assert "filters" in dict(OrthogonalAttention(32, learnable=True).named_parameters())
