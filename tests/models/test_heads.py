from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import posenet
from posenet.checkpoints.storage import save_checkpoint
from posenet.errors import UserError
from posenet.exporting.tracing import export_onnx
from posenet.exporting.verify import draw_sample_images
from posenet.inference.backends.base import load_backend
from posenet.inference.backends.onnx_backend import OnnxBackend
from posenet.inference.backends.torch_backend import TorchBackend
from posenet.models.blocks.conv import ConvNormAct
from posenet.models.heads.output import HeadOutput
from posenet.models.heads.yolo import YoloV8Head
from posenet.models.network import to_network_input
from posenet.models.registry import HEADS
from tests.models.tiny import make_tiny_checkpoint
from tests.support import get_error_message, make_synthetic_inputs, run_command

IMAGES, CPU = draw_sample_images(2, (64, 64)), torch.device("cpu")


class ReluHead(YoloV8Head):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        for unit in self.modules():
            if isinstance(unit, ConvNormAct):
                unit.activation = nn.ReLU()


class CustomForwardHead(YoloV8Head):
    def forward(self, maps):
        output = super().forward(maps)
        return replace(output, keypoint_logits=2 * output.keypoint_logits)


class CustomDecodingHead(YoloV8Head):
    class Output(HeadOutput):
        def distances(self):
            return super().distances() / 2

    output_type = Output


class UnusedHeatmapsHead(YoloV8Head):
    """`forward` ignores these heatmaps, so a sparse path must not snap to them."""

    def compute_heatmaps(self, maps):
        return torch.randn(len(maps[8]), 17, 16, 16)


def make_head_factory(modify_tower):
    def build_head(*arguments):
        head = YoloV8Head(*arguments)
        modify_tower(head.stride16.keypoints)
        return head

    return build_head


CUSTOM_HEADS = {
    "ReLU": ReluHead,
    "custom forward": CustomForwardHead,
    "custom decoding": CustomDecodingHead,
    "unused heatmaps": UnusedHeatmapsHead,
    "one GELU": make_head_factory(lambda tower: setattr(tower[1], "activation", nn.GELU())),
    "GroupNorm": make_head_factory(lambda tower: setattr(tower[0], "norm", nn.GroupNorm(3, 51))),
    "reflected padding": make_head_factory(lambda tower: setattr(tower[0].conv, "padding_mode", "reflect")),
    "extra layer": make_head_factory(lambda tower: tower.append(nn.Tanh())),
    "forward hook": make_head_factory(lambda tower: tower[0].conv.register_forward_hook(lambda _, __, output: -output)),
}


def assert_matches_eager_output(backend, network, nms_free=False):
    with torch.no_grad():
        maps = network.extract_features(to_network_input(torch.from_numpy(IMAGES)))
        boxes, scores, keypoints = network.get_prediction_head(nms_free)(maps).decode()
    assert (keypoints[0] - keypoints[1]).abs().max() > 1
    for index, poses in enumerate(backend(IMAGES, -1)):
        np.testing.assert_allclose(poses.scores, scores[index, :, 0], rtol=1e-3)
        np.testing.assert_allclose(poses.boxes, boxes[index], rtol=0, atol=0.01)
        np.testing.assert_allclose(poses.keypoints, keypoints[index], rtol=0, atol=0.01)


@pytest.mark.parametrize("name", CUSTOM_HEADS)
def test_custom_head_matches_eager_output_in_torch_backend(monkeypatch, name):
    monkeypatch.setitem(HEADS, "custom", CUSTOM_HEADS[name])
    checkpoint = make_tiny_checkpoint(monkeypatch, "custom")
    for dense in (False, True):
        assert_matches_eager_output(TorchBackend(checkpoint.network, checkpoint.info, CPU, dense), checkpoint.network)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.slow
def test_custom_activation_head_matches_eager_output_in_onnx_backend(monkeypatch, tmp_path, sparse):
    monkeypatch.setitem(HEADS, "relu", ReluHead)
    checkpoint = make_tiny_checkpoint(monkeypatch, "relu")
    export_onnx(checkpoint, tmp_path / "a.onnx", "fp32", (2, 64, 64), sparse)
    for dense in (False, True):
        backend = OnnxBackend(tmp_path / "a.onnx", dense=dense)
        assert backend.has_threshold_input == sparse
        assert_matches_eager_output(backend, checkpoint.network)


def test_only_one_to_many_branch_backpropagates_to_backbone(monkeypatch):
    network = make_tiny_checkpoint(monkeypatch, "yolo26").network
    output = network(make_synthetic_inputs(2, (64, 64))).head
    for branch, expects_gradient in ((output.one_to_one, False), (output.one_to_many, True)):
        branch.keypoints().sum().backward()
        assert (network.backbone.coarse.weight.grad is not None) == expects_gradient


def test_nms_none_predicts_and_exports_one_to_one_branch(monkeypatch, tmp_path):
    checkpoint = make_tiny_checkpoint(monkeypatch, "yolo26")
    for parameter in checkpoint.network.head.one_to_one.get_output_layers("keypoints")[0].parameters():
        parameter.data.neg_()
    save_checkpoint(tmp_path / "a.pt", checkpoint)
    options = ("nms=none", "precision=fp32", "static=true", "batch=2")
    run_command("export", f"ckpt={tmp_path / 'a.pt'}", *options)
    for file, nms_free in (("a.pt", False), ("a.pt", True), ("a.onnx", True)):
        backend = load_backend(tmp_path / file, "cpu", nms_free=nms_free)
        assert backend.needs_nms != nms_free
        assert_matches_eager_output(backend, checkpoint.network, nms_free)
    # The file's metadata disables NMS by default, so every anchor point is kept.
    assert len(posenet.load(tmp_path / "a.onnx", conf=0)(IMAGES[0])) == 8 * 8 + 4 * 4


def test_nms_none_is_rejected_for_head_that_needs_nms(random_model, tmp_path):
    assert "model=yolo26" in get_error_message(
        "export", f"ckpt={random_model}", "nms=none", f"out={tmp_path / 'a.onnx'}"
    )
    with pytest.raises(UserError, match="needs NMS"):
        load_backend(random_model, nms_free=True)
