import math

import pytest
import torch

from posenet.losses.box import (
    CompleteIouLoss,
    DistanceIouLoss,
    ScyllaIouLoss,
    WiseIouLoss,
    compute_distribution_focal_loss,
)

# Intersection 2, union 18, center offset (2, 1.5), enclosing box 6 x 4.
PREDICTED, TARGET = torch.tensor([[0.0, 0, 4, 2]]), torch.tensor([[2.0, 1, 6, 4]])
IOU_LOSS, SQUARED_DISTANCE, SQUARED_DIAGONAL = 1 - 2 / 18, 2**2 + 1.5**2, 6**2 + 4**2
WISE_V1 = IOU_LOSS * math.exp(SQUARED_DISTANCE / SQUARED_DIAGONAL)


def build_wise_iou(version, mean_loss=1.0, run_batches=100):
    loss = WiseIouLoss(run_batches, version=version).eval()
    loss.mean_loss.fill_(mean_loss)
    return loss


def compute_gradient(loss):
    predicted = PREDICTED.clone().requires_grad_()
    return torch.autograd.grad(loss(predicted, TARGET).sum(), predicted)[0][0]


def test_ciou_matches_analytic_value():
    v = 4 / math.pi**2 * (math.atan(4 / 3) - math.atan(2)) ** 2
    expected = IOU_LOSS + SQUARED_DISTANCE / SQUARED_DIAGONAL + v / (IOU_LOSS + v) * v
    assert CompleteIouLoss()(PREDICTED, TARGET).item() == pytest.approx(expected)


def test_diou_matches_analytic_value():
    assert DistanceIouLoss()(PREDICTED, TARGET).item() == pytest.approx(IOU_LOSS + SQUARED_DISTANCE / SQUARED_DIAGONAL)


def test_siou_matches_arcsine_form_and_has_finite_gradient_at_equal_centers():
    gamma = 2 - (1 - 2 * math.sin(math.asin(1.5 / 2.5) - math.pi / 4) ** 2)
    distance = 2 - math.exp(-gamma * (2 / 6) ** 2) - math.exp(-gamma * (1.5 / 4) ** 2)
    shape = (1 - math.exp(-1 / 3)) ** 4
    assert ScyllaIouLoss()(PREDICTED, TARGET).item() == pytest.approx(IOU_LOSS + (distance + shape) / 2)
    same = TARGET.clone().requires_grad_()
    assert torch.autograd.grad(ScyllaIouLoss()(same, TARGET).sum(), same)[0].isfinite().all()


def test_wise_iou_v1_and_v2_match_analytic_values():
    assert build_wise_iou(1)(PREDICTED, TARGET).item() == pytest.approx(WISE_V1)
    assert build_wise_iou(2, IOU_LOSS / 4)(PREDICTED, TARGET).item() == pytest.approx(2 * WISE_V1)


@pytest.mark.parametrize(("outlierness", "gain"), [(3, 1), (1, 1.2033), (1.558, 1.3104)])
def test_wise_iou_v3_gain_scales_loss_and_is_detached(outlierness, gain):
    loss = build_wise_iou(3, IOU_LOSS / outlierness)
    assert loss(PREDICTED, TARGET).item() / WISE_V1 == pytest.approx(gain, abs=1e-4)
    assert compute_gradient(loss).tolist() == pytest.approx(
        (gain * compute_gradient(build_wise_iou(1))).tolist(), abs=1e-4
    )


def test_wise_iou_detaches_enclosing_box():
    # Moving x1 right shrinks the union by 2 per pixel, and moves the center half as far.
    iou_loss_slope, distance_slope = -2 * 2 / 18**2, -2
    expected = WISE_V1 * (iou_loss_slope / IOU_LOSS + distance_slope / SQUARED_DIAGONAL)
    assert compute_gradient(build_wise_iou(1))[0].item() == pytest.approx(expected, rel=1e-5)


def test_wise_iou_running_mean_converges_over_settle_share_in_training_only():
    loss = build_wise_iou(3, run_batches=100)
    loss(PREDICTED, TARGET)
    loss.train()(PREDICTED[:0], TARGET[:0])
    assert loss.state_dict()["mean_loss"] == 1
    for _ in range(30):
        value = loss(PREDICTED, TARGET)
    assert loss.mean_loss.item() == pytest.approx(0.05 + 0.95 * IOU_LOSS)
    assert value == loss.eval()(PREDICTED, TARGET)  # the mean is updated before it is used


def test_dfl_weights_adjacent_bins_and_clamps_distances():
    logits = torch.randn(1, 4, 16, generator=torch.Generator().manual_seed(0))
    cost = -logits[0].log_softmax(-1)
    sides = [0.75 * cost[0, 2] + 0.25 * cost[0, 3], cost[1, 0], 0.01 * cost[2, 14] + 0.99 * cost[2, 15], cost[3, 7]]
    actual = compute_distribution_focal_loss(logits, torch.tensor([[2.25, -1, 40, 7]]))
    assert actual.item() == pytest.approx(sum(sides).item() / 4, rel=1e-5)
