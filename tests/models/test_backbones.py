import sys

import pytest
import torch

from posenet.checkpoints.storage import load_checkpoint, save_checkpoint
from posenet.checkpoints.warm_start import build_warm_start
from posenet.errors import UserError
from posenet.inference.backends.torch_backend import TorchBackend
from tests.models.tiny import make_tiny_checkpoint
from tests.support import build_settings, build_test_network, make_random_checkpoint, make_synthetic_inputs

IMAGES = make_synthetic_inputs(2, (96, 64))
TIMM = ("backbone=timm", "backbone.model=test_resnet")


@pytest.mark.parametrize(
    ("site", "changed_strides"), [("backbone.p3", [8, 16]), ("backbone.fine.0", [8, 16]), ("backbone.p4", [16])]
)
def test_block_is_inserted_into_backbone_without_level_modules(monkeypatch, site, changed_strides):
    baseline_maps = make_tiny_checkpoint(monkeypatch).network.extract_features(IMAGES)
    network = make_tiny_checkpoint(monkeypatch, blocks={"hferb": {"name": "hferb", "site": site}}).network
    maps, fused = network.extract_features(IMAGES), network.to_fused()
    assert [stride for stride in maps if not torch.equal(maps[stride], baseline_maps[stride])] == changed_strides
    network.blocks.hferb.block.merge.weight.data.zero_()  # the copy must have its own block
    torch.testing.assert_close(fused.extract_features(IMAGES), maps)


def test_unknown_site_error_lists_valid_sites():
    with pytest.raises(UserError, match=r"dwr\.site=backbone\.p6 .* backbone\.p5, .*neck\.p4"):
        build_test_network("scale=n", "dwr=enabled", "dwr.site=backbone.p6")


@pytest.fixture
def downloads(monkeypatch):
    """Record the model names whose pretrained weights are requested, and return weights of 0.5 instead."""
    timm = pytest.importorskip("timm", reason="needs the `timm` extra")
    requested_names, create = [], timm.create_model

    def create_model(name, pretrained, **options):
        model = create(name, pretrained=False, **options)
        if pretrained:
            requested_names.append(name)
            torch.nn.init.constant_(next(model.parameters()), 0.5)
        return model

    monkeypatch.setattr(timm, "create_model", create_model)
    return requested_names


def test_timm_weights_are_downloaded_only_by_load_pretrained(downloads, tmp_path):
    assert build_test_network(*TIMM).load_pretrained() == []
    checkpoint = make_random_checkpoint(*TIMM, "backbone.pretrained=true", imgsz=64)
    assert downloads == []
    assert checkpoint.network.load_pretrained() == ["backbone"]
    save_checkpoint(tmp_path / "a.pt", checkpoint)
    loaded = load_checkpoint(tmp_path / "a.pt")
    TorchBackend(loaded.network, loaded.info, torch.device("cpu"))
    assert (next(loaded.network.backbone.parameters()) == 0.5).all()
    assert downloads == ["test_resnet"]


def test_timm_backbone_normalizes_with_pretrained_statistics(downloads):
    backbone = build_test_network("scale=n", *TIMM).backbone.eval()
    mean, std = (torch.tensor(backbone.model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    assert std.max() < 1
    torch.testing.assert_close(list(backbone(IMAGES).values()), backbone.model((IMAGES - mean) / std)[1:])


def test_warm_start_adds_identity_blocks_to_timm_backbone(downloads):
    options = ("backbone=timm", "backbone.model=test_convnext")  # its blocks have both parameters and submodules
    source = make_random_checkpoint(*options, imgsz=64)
    warm_start = build_warm_start(build_settings("model=subway_lite", *options).network, source.info, source)
    assert "parameters): backbone, neck, head\n" in warm_start.format_summary()
    torch.testing.assert_close(
        warm_start.network.eval().extract_features(IMAGES), source.network.extract_features(IMAGES)
    )
    with pytest.raises(UserError, match=r"backbone=timm backbone\.model=test_convnext, which is incompatible"):
        build_warm_start(build_settings("scale=n").network, source.info, source)


@pytest.mark.parametrize(
    ("model", "message"),
    [("resnet19", "not one of timm's"), ("'hf-hub:timm/resnet18'", "not one of timm's"), ("test_vit", "strides")],
)
def test_unsupported_timm_model_is_rejected(downloads, model, message):
    with pytest.raises(UserError, match=message):
        build_test_network("backbone=timm", f"backbone.model={model}")


def test_missing_timm_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UserError, match=r"posenet\[timm\]"):
        build_test_network("backbone=timm")
