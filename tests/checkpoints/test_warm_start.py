import pytest
import torch
from msgspec.structs import replace

from posenet.checkpoints.storage import Checkpoint, load_checkpoint
from posenet.checkpoints.warm_start import build_warm_start
from posenet.errors import UserError
from posenet.structures.keypoint_matching import make_placeholder_names
from posenet.structures.model_info import ModelInfo
from posenet.structures.presets import COCO_NAMES
from posenet.structures.skeleton import Skeleton
from tests.support import build_settings, get_error_message, make_random_checkpoint, make_synthetic_inputs, run_command

IMAGES = make_synthetic_inputs(2, (64, 64))


@pytest.fixture(scope="module")
def source(random_model):
    return load_checkpoint(random_model)


def warm_start_from(source, *options, info=None):
    return build_warm_start(build_settings("scale=n", *options).network, info or source.info, source)


def test_added_blocks_are_initialized_to_identity(source):
    warm_start = warm_start_from(source, "model=subway")
    assert warm_start.new_layers == ["blocks.dwr", "blocks.ortho", "blocks.hferb", "blocks.mfeb"]
    assert "backbone, neck, head\n" in warm_start.format_summary()
    torch.testing.assert_close(warm_start.network.eval()(IMAGES).head.decode(), source.network(IMAGES).head.decode())


def test_pretrained_blocks_keep_their_gates(source):
    tuned = warm_start_from(source, "dwr=enabled").network.eval()
    tuned.blocks.dwr.gate.data.fill_(0.5)
    warm_start = warm_start_from(Checkpoint(tuned, source.info), "dwr=enabled", "hferb=enabled")
    assert warm_start.new_layers == ["blocks.hferb"]
    torch.testing.assert_close(warm_start.network.eval()(IMAGES).head.decode(), tuned(IMAGES).head.decode())


def test_different_neck_and_backbone_load_compatible_layers(source):
    warm_start = warm_start_from(source, "model=ee_yolov8")
    assert "backbone.stages.p3.block.entry" in warm_start.format_summary().split("new:")[1]
    assert "neck.rounds.1, neck.rounds.2, head.stride4" in warm_start.format_summary()
    for name in ("backbone.stages.p5.pool.merge.conv.weight", "head.stride8.keypoints.2.weight"):
        assert torch.equal(warm_start.network.get_parameter(name), source.network.get_parameter(name))


@pytest.mark.parametrize("new_count", [1, 30])
def test_different_skeleton_loads_keypoints_with_matching_names(source, new_count):
    new = [f"point{i}" for i in range(new_count)]
    info = ModelInfo(Skeleton.from_names(["Right_Wrist", *new, "nose"]), ("dog", "person"), 64)
    warm_start = warm_start_from(source, info=info)
    assert (warm_start.new_layers, warm_start.new_keypoints, warm_start.new_classes) == ([], new, ["dog"])
    actual, expected = warm_start.network.eval()(IMAGES).head, source.network(IMAGES).head
    source_indices = [COCO_NAMES.index("right_wrist"), 0]
    torch.testing.assert_close(actual.keypoint_logits[:, :, [0, -1]], expected.keypoint_logits[:, :, source_indices])
    torch.testing.assert_close(actual.class_logits[..., 1:], expected.class_logits)


def test_conflicting_flip_indices_reinitialize_keypoints_and_report_reason(source):
    skeleton = replace(Skeleton.from_names(make_placeholder_names(17)), flip=tuple(reversed(range(17))))
    warm_start = warm_start_from(source, info=ModelInfo(skeleton, ("person",), 64))
    assert len(warm_start.new_keypoints) == 17
    assert "contradict the model's" in warm_start.format_summary()
    name = "head.stride8.keypoints.2"
    assert name not in warm_start.fully_pretrained_layers
    assert (warm_start.network.get_submodule(name).weight != source.network.get_submodule(name).weight).all()


def test_linear_sppf_option_is_inherited_from_source(source):
    linear = Checkpoint(make_random_checkpoint("+backbone.linear_sppf=true", imgsz=64).network, source.info)
    torch.testing.assert_close(warm_start_from(linear).network.eval()(IMAGES).maps, linear.network(IMAGES).maps)


@pytest.mark.parametrize("option", ["scale=s", "model=yolo11"])
def test_incompatible_model_error_names_source_options(source, option):
    with pytest.raises(UserError, match="model=yolov8 scale=n"):
        warm_start_from(source, option)


@pytest.mark.slow
def test_frozen_modules_stay_unchanged_through_finetuning_and_resume(source, random_model, tiny_options, tmp_path):
    options = (*tiny_options, f"init={random_model}", "dwr=enabled", "epochs=1", f"out={tmp_path}")
    assert "head.keypoints" in get_error_message("train", *options, "freeze=head.kpt")
    run_command("train", *options, "freeze=backbone,head.keypoints")
    run_command("train", f"resume={tmp_path}", "epochs=2")
    before, after = source.network.state_dict(), load_checkpoint(tmp_path / "last.pt").network.state_dict()
    changed = {name for name, value in before.items() if not torch.equal(value, after[name])}
    assert not any(name.startswith("backbone") or ".keypoints." in name for name in changed)
    assert {"head.stride8.classes.2.bias", "neck.rounds.0.down.p4.norm.running_mean"} <= changed
    assert after["blocks.dwr.gate"] != 0


@pytest.mark.slow
def test_finetune_recipe_lowers_pretrained_learning_rate_and_freezes_statistics(
    source, random_model, tiny_options, tmp_path
):
    options = ("recipe=finetune", f"init={random_model}", "dwr=enabled", "epochs=1", f"out={tmp_path}")
    run_command("train", *tiny_options, *options)
    run_command("train", f"resume={tmp_path}", "epochs=2")
    before, after = source.network.state_dict(), load_checkpoint(tmp_path / "last.pt").network.state_dict()
    max_changes = {name: (after[name] - value).abs().max() for name, value in before.items()}
    assert 0 < max(max_changes.values()) < 1e-4
    assert not any(distance for name, distance in max_changes.items() if "running" in name)
    assert after["blocks.dwr.block.entry.norm.running_mean"].any()
    assert after["blocks.dwr.block.merge.norm.bias"].any()
    stored = load_checkpoint(tmp_path / "last.pt")
    groups = stored.training["optimizer"]["param_groups"]
    full_rate_groups = [group for group in groups if group["lr"] == pytest.approx(100 * groups[0]["lr"])]
    assert sum(len(group["params"]) for group in full_rate_groups) == len(list(stored.network.blocks.parameters()))
    assert full_rate_groups[0]["lr"] == pytest.approx(0.001 * (1 - 0.99 / 2))
