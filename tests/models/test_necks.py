import torch
import torch.nn.functional as F

from posenet.models.family import YoloV8
from posenet.models.necks.bifpn import WeightedFusion
from posenet.models.necks.gfpn import Gfpn
from posenet.models.necks.pan import build_efpn


def test_efpn_matches_equations_12_to_14():
    family = YoloV8("n")
    neck = build_efpn(family, {stride: family.width(stride) for stride in (4, 8, 16, 32)})
    inputs = {
        2**level: torch.randn(2, family.width(2**level), 2 ** (6 - level), 2 ** (6 - level)) for level in range(2, 6)
    }
    n = {level: inputs[2**level] for level in range(2, 6)}
    for layers in neck.rounds:
        p = {5: n[5]}
        for level in (4, 3, 2):
            p[level] = layers.top_down[f"p{level}"](
                torch.cat([F.interpolate(p[level + 1], scale_factor=2), n[level]], 1)
            )
        n = {2: p[2]}
        for level in (3, 4, 5):
            n[level] = layers.bottom_up[f"p{level}"](torch.cat([layers.down[f"p{level}"](n[level - 1]), p[level]], 1))
    assert len(neck.rounds) == 3
    torch.testing.assert_close(neck(inputs), {2**level: value for level, value in n.items()})


def test_bifpn_fusion_normalizes_weights_and_clamps_negative_ones():
    node, (a, b, c) = WeightedFusion(4, 3), torch.randn(3, 2, 4, 6, 6)
    node.shares.data = torch.tensor([3.0, -1, 1])
    torch.testing.assert_close(node(a, b, c), node.mix(F.silu((3 * a + c) / 4.0001)))


def test_gfpn_matches_damo_yolo_topology():
    family = YoloV8("n")
    neck = Gfpn(family, {stride: family.width(stride) for stride in (8, 16, 32)})
    x3, x4, x5 = (torch.randn(2, family.width(stride), 64 // stride, 64 // stride) for stride in (8, 16, 32))

    def run_node(node, lateral, down=(), up=()):
        reduced = [layer(x) for layer, x in zip(node.down, down, strict=True)]
        return node.fusion(torch.cat([lateral, *reduced, *(F.interpolate(x, scale_factor=2) for x in up)], 1))

    a5 = run_node(neck.top_down_p5, x5, [x4])
    a4 = run_node(neck.top_down_p4, x4, [x3], [a5])
    o3 = run_node(neck.p3, x3, up=[a4])
    o4 = run_node(neck.p4, a4, [o3])
    expected = {8: o3, 16: o4, 32: run_node(neck.p5, a5, [a4, o4])}
    torch.testing.assert_close(neck({8: x3, 16: x4, 32: x5}), expected)
