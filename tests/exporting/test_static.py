"""A static export matches the checkpoint on images of any shape."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import posenet
from posenet.checkpoints.storage import save_checkpoint
from posenet.exporting.tracing import DecodingNetwork
from posenet.exporting.verify import draw_sample_images
from posenet.inference.backends.onnx_backend import compute_valid_anchor_mask, pad_to_size
from posenet.models.network import to_network_input
from posenet.models.registry import BLOCKS
from tests.exporting.test_end_to_end import assert_outputs_match, start_runtime
from tests.exporting.test_export import RUNTIMES
from tests.models.tiny import make_tiny_checkpoint
from tests.support import (
    assert_same_poses,
    get_error_message,
    make_custom_data_overrides,
    make_random_checkpoint,
    run_command,
    write_coco,
)

IMAGE_SIZES = [(128, 50), (40, 128), (128, 128)]


@pytest.mark.parametrize(
    "options", ["model=yolo11", "model=yolo26", "neck=bifpn head=heatmap dwr=enabled hferb=enabled"]
)
@torch.no_grad()
def test_masked_padding_changes_no_output(options):
    network = make_random_checkpoint(*options.split(), norm_bias=3.0).network
    unmasked, masked = (DecodingNetwork(network, torch.float32, masks_padding) for masks_padding in (False, True))
    images = draw_sample_images(2, (96, 64))
    padded = to_network_input(torch.from_numpy(pad_to_size(images, (128, 128), masks_padding=True)))
    is_valid = compute_valid_anchor_mask(network.head.strides, (96, 64), (128, 128))
    expected, actual = unmasked(to_network_input(torch.from_numpy(images))), masked(padded)
    for actual_values, expected_values in zip(actual, expected, strict=True):
        torch.testing.assert_close(actual_values[:, is_valid], expected_values, atol=0.02, rtol=0)
    assert not actual[1][:, ~is_valid].any()
    assert (unmasked(padded)[2][:, is_valid] - expected[2]).abs().max() > 1


@pytest.fixture
def save_tiny_checkpoint(monkeypatch, tmp_path):
    def save_checkpoint_file(head="yolov8", blocks=None):
        checkpoint = make_tiny_checkpoint(monkeypatch, head, blocks)
        for layer in checkpoint.network.head.get_output_layers("classes"):
            layer.bias.data.zero_()
        save_checkpoint(tmp_path / "a.pt", checkpoint)
        return tmp_path / "a.pt"

    return save_checkpoint_file


@pytest.mark.slow
@pytest.mark.parametrize(("head", "sparse"), [("yolov8", False), ("heatmap", False), ("heatmap", True)])
def test_static_export_matches_checkpoint(save_tiny_checkpoint, head, sparse):
    path = save_tiny_checkpoint(head)
    exported = posenet.export(path, static=True, imgsz=128, precision="fp32", postprocess=True, sparse=sparse)
    checkpoint, model = posenet.load(path, imgsz=128), posenet.load(exported)
    run_file = start_runtime("onnxruntime", exported.read_bytes())
    for size in IMAGE_SIZES:
        (image,) = draw_sample_images(1, size)
        expected = checkpoint(image)
        assert len(expected) > 5
        assert_same_poses(model(image), expected, pixels=0.01)
        assert_outputs_match(run_file(images=image[None]), expected, pixels=0.01, score=1e-4)


class SubtractMean(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, features):
        return features - features.mean((2, 3), keepdim=True)


@pytest.mark.slow
def test_network_with_global_pooling_requires_explicit_shape(save_tiny_checkpoint, monkeypatch, capsys):
    monkeypatch.setattr("posenet.inference.backends.onnx_backend.log.warning", (warnings := []).append)
    monkeypatch.setitem(BLOCKS, "subtract_mean", SubtractMean)
    path = save_tiny_checkpoint(blocks={"block": {"name": "subtract_mean", "site": "backbone.coarse"}})
    assert "not square" in get_error_message("export", f"ckpt={path}", "static=true", "precision=fp32")
    assert list(path.parent.iterdir()) == [path]
    model = posenet.load(posenet.export(path, static=True, imgsz=[64, 96], precision="fp32"))
    assert "shape [64,96]. Others differ by: scores" in capsys.readouterr().out
    (image,) = draw_sample_images(1, (96, 64))
    assert_same_poses(model(image), posenet.load(path, imgsz=96)(image), pixels=0.01)
    assert not warnings
    model(image[:32])
    assert "another shape than [32,96]" in warnings[0]


@pytest.fixture(scope="module")
def int8_end_to_end_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("int8")
    with pytest.MonkeyPatch.context() as monkeypatch:
        save_checkpoint(directory / "a.pt", make_tiny_checkpoint(monkeypatch))
        options = ("precision=int8", "postprocess=true", "conf=0", "nms=box", "nms.max_detections=3")
        run_command(
            "export", f"ckpt={directory / 'a.pt'}", *options, *make_custom_data_overrides(write_coco(directory))
        )
    return directory / "a.onnx"


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_int8_end_to_end_export_loads_in_each_runtime(int8_end_to_end_file, runtime):
    assert any(node.op_type == "QuantizeLinear" for node in onnx.load(int8_end_to_end_file).graph.node)
    (image,) = draw_sample_images(1, (64, 32))
    poses = posenet.load(int8_end_to_end_file, backend=runtime, conf=0, nms="box", max_detections=3)(image)
    assert len(poses) == 3
    np.testing.assert_allclose(
        poses.keypoints, start_runtime(runtime, int8_end_to_end_file.read_bytes())(images=image[None])[3], atol=0.1
    )
