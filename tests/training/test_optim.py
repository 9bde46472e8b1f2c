import math

import pytest
import torch

from posenet.training.ema import ModelEma
from posenet.training.optim import Schedule, build_optimizer, list_muon_parameters, orthogonalize_matrices
from tests.support import build_settings, build_test_network


def test_yolov8_schedule_warms_up_and_decays_linearly():
    settings = build_settings("recipe=yolov8")
    optimizer = build_optimizer(build_test_network("scale=n"), settings.optimizer, 16)
    schedule = Schedule(settings.optimizer, settings.schedule, epochs=100, batches_per_epoch=200, batch=16)

    def get_values(batch_number):
        weights, _, biases = schedule.compute_learning_rates(optimizer, batch_number)
        return (
            weights,
            biases,
            schedule.compute_momentum(batch_number),
            schedule.count_accumulated_batches(batch_number),
        )

    assert get_values(0) == (0, 0.1, 0.8, 1)
    assert get_values(200) == pytest.approx((0.009901 / 3, 0.1 - (0.1 - 0.009901) / 3, 0.8 + 0.137 / 3, 2))
    assert get_values(600) == pytest.approx((0.009703, 0.009703, 0.937, 4))
    assert get_values(19_999) == pytest.approx((0.000199, 0.000199, 0.937, 4))
    assert Schedule(settings.optimizer, settings.schedule, 100, 5, 16).warmup_batches == 100


def test_weight_decay_applies_only_to_weights_and_scales_with_batch():
    network = build_test_network("model=subway_lite", "backbone=emrf")
    groups = build_optimizer(network, build_settings("recipe=yolov8").optimizer, batch=24).param_groups
    assert [group["weight_decay"] for group in groups] == pytest.approx([5e-4 * 24 * 3 / 64, 0, 0])
    layers = [module for module in network.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Linear)]
    assert set(groups[0]["params"]) == {layer.weight for layer in layers}


def test_ema_decay_ramps_up_and_applies_to_buffers():
    network = build_test_network("scale=n")
    ema = ModelEma(network, build_settings("recipe=yolov8").average, run_steps=10)
    ema.updates = 1999
    network.backbone.stem.norm.running_mean.fill_(1)
    ema.update(torch.tensor(ema.advance_decay()))
    expected = 1 - 0.9999 * (1 - math.exp(-1))
    assert ema.network.backbone.stem.norm.running_mean[0].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("recipe", "expected"), [("subway_paper", (100, 32, 320, 0.937)), ("ee_paper", (500, 16, 640, 0.9))]
)
def test_paper_recipes_have_published_hyperparameters(recipe, expected):
    settings = build_settings(f"recipe={recipe}")
    assert (settings.epochs, settings.batch, settings.imgsz, settings.optimizer.momentum) == expected


@pytest.mark.parametrize("shape", [(16, 144), (64, 8)])
def test_orthogonalization_keeps_singular_vectors_and_normalizes_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    singular_values = (
        left.T @ orthogonalize_matrices(torch.stack([matrix, 1000 * torch.ones(shape)]))[0].float() @ right.T
    )
    assert (singular_values - torch.eye(len(singular_values))).abs().max() < 0.4


def test_muon_orthogonalizes_selected_updates_and_matches_adamw_elsewhere():
    networks = [build_test_network("scale=n").move_to_device(torch.device("cpu")) for _ in range(2)]
    before = networks[0].backbone.stages.p3.down.conv.weight.detach().clone()
    for network, name in zip(networks, ("muon", "adamw"), strict=True):
        settings = build_settings("recipe=quick", f"optimizer.name={name}", "optimizer.weight_decay=0").optimizer
        torch.manual_seed(0)
        for parameter in network.parameters():
            parameter.grad = torch.randn_like(parameter)
        build_optimizer(network, settings, 16, list_muon_parameters(network)).step()
    muon, adamw = networks
    for name in ("backbone.stem.conv.weight", "head.stride8.box.2.weight", "backbone.stages.p3.down.norm.bias"):
        torch.testing.assert_close(muon.get_parameter(name), adamw.get_parameter(name))
    step = (before - muon.backbone.stages.p3.down.conv.weight).flatten(1)
    assert (torch.linalg.svdvals(step) / (settings.lr * 0.2 * 288**0.5) - 1).abs().max() < 0.4
    assert (step * adamw.backbone.stages.p3.down.conv.weight.grad.flatten(1)).sum() > 0


@pytest.mark.parametrize(
    ("overrides", "included", "excluded"),
    [
        (["hferb=enabled"], ["blocks.hferb."], ["backbone.stem."]),
        (["model=yolo26"], ["head.one_to_one.stride8.box.1."], ["head.one_to_one.stride8.box.2."]),
        (["model=yolo11"], ["head.stride8.classes.0.1."], ["head.stride8.classes.0.0."]),
        (["backbone=timm", "backbone.model=resnet18"], ["backbone."], []),
    ],
    ids=["hferb", "outputs", "depthwise", "timm"],
)
def test_muon_parameters_are_selected_by_layer_type(overrides, included, excluded):
    if "backbone=timm" in overrides:
        pytest.importorskip("timm")
    network = build_test_network("scale=n", *overrides)
    actual = list_muon_parameters(network)
    filters = {name: weight for name, weight in network.named_parameters() if weight.ndim == 4}
    expected = [name for name, weight in filters.items() if name.startswith(tuple(included)) and weight.shape[1] != 3]
    assert expected and set(expected) <= set(actual)
    assert all(any(name.startswith(prefix) for name in filters) for prefix in excluded)
    assert not any(name.startswith(tuple(excluded)) or filters[name].shape[1] == 3 for name in actual)


def test_nesterov_sgd_matches_torch_sgd():
    actual, expected = (build_test_network("scale=n").head for _ in range(2))
    settings = build_settings("recipe=yolov8", "optimizer.weight_decay=0.1").optimizer
    roles = [[p for p in expected.parameters() if (p.ndim > 1) == decays] for decays in (True, False)]
    groups = [{"params": roles[0], "weight_decay": 0.1}, {"params": roles[1]}]
    optimizers = build_optimizer(actual, settings, 64), torch.optim.SGD(groups, 0.01, 0.937, nesterov=True)
    for _ in range(3):
        for parameter, reference in zip(actual.parameters(), expected.parameters(), strict=True):
            reference.grad = torch.randn_like(reference)
            parameter.grad = reference.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_default_peak_lr_and_warmup_scale_with_run_length():
    settings = build_settings()
    short, long = (Schedule(settings.optimizer, settings.schedule, epochs, 100, 16) for epochs in (2, 4000))
    assert (short.peak_lr, long.peak_lr) == pytest.approx((0.02, 0.002))
    assert (short.warmup_batches, long.warmup_batches) == (10, 20_000)
