"""Sizes beyond the limits of models, exports and prediction are rejected with a message that names the option."""

from unittest import mock

import numpy as np
import pytest
import torch

import posenet
from posenet.errors import UserError
from posenet.models.blocks.yolo import PsaBlock
from posenet.system.resources import get_available_bytes
from tests.support import build_test_network, get_error_message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("neck.rounds=100000", r"neck\.rounds=100000 .* <= 64"),
        ("neck=bifpn neck.rounds=100000", r"neck\.rounds=100000 .* <= 64"),
        ("head.class_width=1000000", r"head\.class_width=1000000 .* <= 8192"),
        ("head=yolo26 head.keypoint_width=[64,1000000]", r"head\.keypoint_width=.* <= 8192"),
        ("dwr=enabled dwr.site=[backbone.p3,backbone.p4]", r"dwr\.site=.* must be one module name"),
        ("dwr=enabled dwr.gated=no", r"dwr\.gated=no must be true or false"),
    ],
)
def test_invalid_network_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        build_test_network("scale=n", *options.split())


def test_the_group_count_of_emrf_is_bounded_by_its_channels():
    network = build_test_network("scale=n", "backbone=emrf", f"backbone.groups={10**15}")
    assert {module.groups for module in network.modules() if hasattr(module, "members")} <= {32, 64, 128, 256}


def test_a_static_batch_over_the_limit_is_rejected(random_model, tmp_path):
    options = ("static=true", "batch=1000000", "imgsz=640", f"out={tmp_path / 'a.onnx'}")
    assert "Use batch=327 or less" in get_error_message("export", f"ckpt={random_model}", *options)


def test_an_input_that_exceeds_the_free_memory_is_rejected(random_model):
    model = posenet.load(random_model, imgsz=8192, device="cpu")
    with (
        mock.patch("posenet.system.resources.get_available_bytes", return_value=10**9),
        pytest.raises(UserError, match=r"imgsz=8192 needs about 1\.7 GB of memory for this input, and 1\.0 GB"),
    ):
        model(np.zeros((16, 64, 3), np.uint8))
    assert get_available_bytes() > 0


@pytest.mark.parametrize(
    "error",
    [MemoryError(), torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("Allocator: can't allocate memory")],
)
def test_a_failed_allocation_names_imgsz(random_model, error):
    model = posenet.load(random_model)
    model._predictor.backend = mock.Mock(side_effect=error, fixed_input_size=None, batch_size=1)
    with pytest.raises(UserError, match="imgsz=64 ran out of memory"):
        model(np.zeros((8, 8, 3), np.uint8))


@torch.no_grad()
def test_attention_in_chunks_equals_attention_in_one_product(monkeypatch):
    block, features = PsaBlock(128).eval(), 10 * torch.randn(2, 128, 20, 30)
    expected = block(features)
    monkeypatch.setattr("posenet.models.blocks.yolo.MAX_UNCHUNKED_QUERIES", 0)
    with mock.patch.object(block, "_compute_attention", wraps=block._compute_attention) as attend:
        torch.testing.assert_close(block(features), expected, atol=1e-4, rtol=0)
    assert attend.call_count == 3
