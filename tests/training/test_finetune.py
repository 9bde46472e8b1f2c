import functools
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

import posenet
from posenet.cli.arguments import parse_command_line
from posenet.config.compose import Overrides
from posenet.losses.base import Positives
from posenet.losses.keypoints import OksLoss, PullLoss
from posenet.media.images import write_image
from posenet.structures.skeleton import COCO_SKELETON, Skeleton
from posenet.structures.targets import Targets
from posenet.training.config import apply_derived_defaults, build_train_settings, compose_run
from posenet.training.finetune import derive_overrides
from posenet.training.inputs import load_training_data
from posenet.training.run_directory import load_run_config
from tests.support import build_settings, get_error_message, make_random_checkpoint, run_command

MOUSE = np.array([-0.08j, -0.02 - 0.05j, 0.02 - 0.05j, 0.08j])


@pytest.fixture(scope="module")
def mice(tmp_path_factory):
    """Write nine training images and two validation images, each with one small, arbitrarily rotated instance."""
    root, rng = tmp_path_factory.mktemp("mice"), np.random.default_rng(0)
    for split, count in (("train", 9), ("val", 2)):
        for name in ("images", "labels"):
            (root / name / split).mkdir(parents=True)
        for index in range(count):
            keypoints = 0.3 + 0.6j + MOUSE * np.exp(2j * np.pi * index / count)
            row = [0, 0.3, 0.6, 0.18, 0.18, *(value for point in keypoints for value in (point.real, point.imag, 2))]
            np.savetxt(root / f"labels/{split}/{index}.txt", [row], "%.4g")
            write_image(root / f"images/{split}/{index}.png", rng.integers(0, 256, (64, 64, 3), np.uint8))
    (root / "data.yaml").write_text(
        "{train: images/train, val: images/val, names: [mouse], kpt_shape: [4, 3], flip_idx: [0, 2, 1, 3]}"
    )
    return root / "data.yaml"


@pytest.fixture(scope="module")
def settings(mice):
    return build_settings(f"data={mice}", "scale=n", "epochs=30")


@pytest.fixture(scope="module")
def data(settings):
    return load_training_data(settings.data, settings.labels)


@functools.cache
def get_weights():
    return make_random_checkpoint(imgsz=64)


def derive_values(settings, data, model=None, init=None, **table):
    rules = derive_overrides(settings, replace(data, train=replace(data.train, **table)), init or get_weights(), model)
    return {name: value for _, values in rules for name, value in values.items()}


def get_rotation(options):
    return options.get("augment.rotate"), options.get("augment.flip_vertical")


def test_pull_loss_has_gradient_on_labelled_keypoints_where_oks_loss_has_none():
    predicted = torch.tensor([[[300.0, 400, 1], [9, 9, 1]], [[0, 0, 1], [0, 0, 1]]], requires_grad=True)
    keypoints = torch.tensor([[0.0, 0, 2], [0, 0, 0]]).expand(2, 2, 3)
    zeros = torch.zeros(2, dtype=torch.long)
    targets = Targets(zeros, torch.tensor([0.0, 0, 5, 20]).expand(2, 4), zeros, keypoints)
    positives = Positives(
        torch.tensor([True, True]), zeros, zeros, torch.ones(2), targets.boxes, predicted, targets, None
    )
    loss = PullLoss(None)(None, None, positives)
    assert loss.item() == pytest.approx((500 / 10 + 0) / 2, abs=0.01)
    expected = torch.zeros_like(predicted)
    expected[0, 0, :2] = torch.tensor([0.6, 0.8]) / 10 / 2
    torch.testing.assert_close(torch.autograd.grad(loss, predicted)[0], expected)
    oks = OksLoss([0.067] * 2)(predicted[..., :2], keypoints, torch.full((2,), 100.0))
    assert not torch.autograd.grad(oks.sum(), predicted)[0].any()


def test_derived_rotation_follows_label_orientations_and_respects_overrides(settings, data):
    upright = data.train.keypoints[[0] * 9]
    two_way = np.where(np.arange(9)[:, None, None] % 2, upright, (64, 64, 4) - upright)
    assert get_rotation(derive_values(settings, data)) == (180, None)
    assert get_rotation(derive_values(settings, data, keypoints=upright)) == (0, None)
    assert get_rotation(derive_values(settings, data, keypoints=two_way)) == (0, 0.5)
    unpaired = Skeleton.from_names("abcd")
    assert get_rotation(derive_values(settings, data, keypoints=two_way, skeleton=unpaired)) == (180, None)
    overridden = build_settings("augment.transforms=[hsv]", "loaded.update_statistics=false")
    assert not {"augment.rotate", "loaded.lr_share"} & derive_values(overridden, data).keys()


def test_derived_crop_follows_instance_extent_and_last_batch_is_half_full(settings, data):
    options = derive_values(settings, data)
    assert options["augment.crop"] == 0.5 and options["augment.focus"]
    assert derive_values(settings, data, boxes_xywh=np.tile([5.0, 5, 40, 30], (9, 1)))["augment.crop"] == 0.8
    assert "augment.crop" not in derive_values(settings, data, boxes_xywh=np.tile([5.0, 5, 55, 30], (9, 1)))
    for images in (17, 33, 82, 191, 999):
        batch = derive_values(settings, replace(data, images=np.arange(images))).get("batch", 16)
        assert 6 <= batch <= 16 and (images % batch or batch) >= batch / 2
    assert (
        not {"freeze", "batch", "augment.mosaic"}
        & derive_values(settings, replace(data, images=np.arange(5000))).keys()
    )


def test_published_weights_get_lower_learning_rate_than_custom_weights(settings, data):
    options = derive_values(settings, data, skeleton=COCO_SKELETON)
    assert not {"head", "term", "freeze", "augment.rotate", "loaded.update_statistics"} & options.keys()
    assert options["optimizer.lr"] * options["loaded.lr_share"] < settings.optimizer.lr * settings.loaded.lr_share / 5
    assert "optimizer.lr" not in derive_values(settings, replace(data, images=np.arange(5000)), skeleton=COCO_SKELETON)
    custom = replace(get_weights(), info=msgspec.structs.replace(get_weights().info, skeleton=data.train.skeleton))
    options = derive_values(settings, data, init=custom)
    assert (
        not {"head", "term"} & options.keys() and options["augment.rotate"] == 180 and options["loaded.lr_share"] > 0.01
    )


def test_pretrained_lr_multiplier_decays_for_long_run_on_small_data_set(settings, data):
    long, many = msgspec.structs.replace(settings, epochs=120), replace(data, images=np.arange(5000))
    multipliers = [derive_values(*run)["loaded.lr_share"] for run in ((settings, data), (long, data), (long, many))]
    assert multipliers == [0.1, 0.05, 0.1]


def test_paper_models_derive_no_head_term_or_assigner(settings, data):
    assert "head" not in derive_values(build_settings("model=yolo26"), data, "yolo26")
    assert {"head", "term", "assigner"} <= derive_values(settings, data, "yolo11").keys()
    assert not {"head", "term", "assigner"} & derive_values(settings, data, "ee_yolov8").keys()


@pytest.mark.parametrize(
    ("strings", "version"), [(["recipe=default"], 3), (["row=ee_table5.diou"], 3), (["scale=n"], 2)]
)
def test_recipes_experiments_and_version_2_sweeps_derive_nothing(mice, data, random_model, strings, version):
    overrides = Overrides((f"data={mice}", f"init={random_model}", *strings))
    config = compose_run(overrides, version)
    assert apply_derived_defaults(config, overrides, data, version) is config


@pytest.fixture
def term_directory(tmp_path):
    (tmp_path / "term").mkdir()
    (tmp_path / "term/mine.yaml").write_text("# @package _global_\nterms: {mine: {}}\ngains: {mine: 2.0}")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("# @package _global_\ndefaults: [yolov8, override /term: mine]")
    return tmp_path


@pytest.mark.parametrize(
    ("keywords", "version", "expected_choice", "expected_terms"),
    [
        ({}, 4, "pull", {"pull"}),
        ({"term": "mine"}, 4, "[mine,pull]", {"mine", "pull"}),
        ({"model": "mine"}, 4, "[mine,pull]", {"mine", "pull"}),
        ({"term": ["pull", "mine"]}, 4, "[mine,pull]", {"mine", "pull"}),
        ({"term": ["mine"]}, 4, "mine", {"mine"}),
        ({"term": "none"}, 4, "none", set()),
        ({"term": []}, 4, "none", set()),
        ({"term": "mine"}, 3, "mine", {"mine"}),
    ],
)
def test_single_term_extends_derived_terms_and_list_replaces_them(
    mice, data, random_model, term_directory, capsys, keywords, version, expected_choice, expected_terms
):
    overrides = Overrides.from_keywords({"data": mice, "init": random_model, **keywords}, term_directory)
    config = apply_derived_defaults(compose_run(overrides, version), overrides, data, version)
    assert (config.choices.term, set(config.terms)) == (expected_choice, expected_terms)
    assert config.gains.keys() & {"mine", "pull"} == expected_terms
    assert ("your options override term=pull" in capsys.readouterr().out) == ("pull" not in expected_terms)


def test_command_line_parses_term_lists_and_sweeps_against_none(term_directory, capsys):
    run_command("train", "--config-dir", term_directory, "term=[pull,mine]", "--cfg", "job", "--package", "gains")
    assert {"pull: 24.0", "mine: 2.0"} <= set(capsys.readouterr().out.splitlines())
    arguments = ["-m", f"--config-dir={term_directory}", "term=none,mine,[pull,mine]"]
    assert parse_command_line("train", arguments).overrides[0] == "term=none,[mine],[pull,mine]"
    assert "term=[pull,mine] to combine them" in get_error_message(
        "train", "--config-dir", term_directory, "term=pull,mine"
    )
    assert "term=mien is not known" in get_error_message("train", "term=[pull,mien]")
    assert "neck= takes one choice" in get_error_message("train", "neck=[pan,efpn]")


@pytest.mark.slow
def test_run_prints_and_stores_derived_defaults_and_overrides_take_precedence(mice, random_model, tmp_path, capsys):
    keywords = {"augment": {"rotate": 10}, "gains": {"pull": 3}}
    run = posenet.train(data=mice, init=random_model, imgsz=64, epochs=1, out=tmp_path / "run", **keywords)
    output = capsys.readouterr().out
    assert "term=pull" in output and "loaded.lr_share=" in output and "augment.rotate=10" not in output
    assert "your options override augment.rotate=180\n" in output
    stored = build_train_settings(load_run_config(run.folder))
    assert (stored.augment.rotate, stored.criterion.gains["pull"], stored.loaded.at_full_rate) == (10, 3, ["head"])
    assert stored.average.batch_norm_momentum and run.history[0]["train/pull"] > 0
    assert run.history[0]["train/heatmaps"] > 0 and "loaded (" in output and "new: head.heatmaps\n" in output
    assert compose_run(Overrides((f"data={mice}", f"init={run.best}"))).head.name == "heatmap"
