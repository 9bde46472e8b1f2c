import math

import pytest
import torch

from posenet.errors import UserError
from posenet.losses.criterion import TERMS
from posenet.losses.keypoints import OksLoss, SquaredErrorLoss
from posenet.models.network import NetworkOutput
from posenet.structures.skeleton import CROWD, UNKNOWN
from tests.losses.support import build_criterion, make_loss_batch, make_targets
from tests.support import LOSS_OPTIONS, build_test_network, make_synthetic_inputs

BOX = [8, 8, 56, 60]


@pytest.fixture(scope="module")
def network():
    return build_test_network("scale=n")


@pytest.fixture(scope="module")
def output(network):
    return network(make_synthetic_inputs(2, (64, 64)))


def test_oks_loss_averages_over_labelled_keypoints():
    loss = OksLoss([0.1, 0.2, 0.3])
    target = torch.tensor([[[3.0, 4, 2], [0, 8, 1], [50, 50, 0]]])
    expected = (1 - math.exp(-25 / (8 * 0.01 * 400)) + 1 - math.exp(-64 / (8 * 0.04 * 400))) / 2
    assert loss(torch.zeros(1, 3, 2), target, torch.tensor([400.0])).item() == pytest.approx(expected)


def test_squared_error_matches_equation_15_divided_by_area():
    target = torch.tensor([[[3.0, 4, 2], [0, 8, 1], [50, 50, 0]]])
    assert SquaredErrorLoss()(torch.zeros(1, 3, 2), target, torch.tensor([400.0])) == pytest.approx(89 / 3 / 400)


def test_unlabelled_keypoints_are_ignored_and_occluded_ones_equal_visible_ones(network, output):
    criterion = build_criterion(network)

    def compute_terms(visibility, position=30.0):
        return criterion(output, make_loss_batch(make_targets([BOX], visibility, position)))

    assert compute_terms(0, position=5) == compute_terms(0, position=50)
    assert compute_terms(1) == compute_terms(2)
    assert compute_terms(2)["pose"] != compute_terms(2, position=50)["pose"]


@pytest.mark.parametrize("loss_option", LOSS_OPTIONS)
@pytest.mark.parametrize(
    "targets",
    [
        make_targets([]),
        make_targets([[8, 8, 56, 60]], visibility=0),
        make_targets([[20, 20, 20, 20]]),
        make_targets([[20, 5, 20, 60]]),
    ],
    ids=["empty", "no keypoints", "zero area", "zero width"],
)
def test_degenerate_targets_give_finite_gradients(network, output, loss_option, targets):
    loss = sum(build_criterion(network, loss_option)(output, make_loss_batch(targets)).values())
    assert loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, network.parameters(), None, True))


def test_large_box_and_error_stay_finite_under_fp16_autocast():
    network = build_test_network("scale=n").eval()
    with torch.autocast("cpu", torch.float16):
        features = {stride: torch.randn(1, 8 * stride, 640 // stride, 640 // stride) for stride in (32,)}
        features |= {stride: torch.randn(1, 8 * stride, 2, 2) for stride in (8, 16)}
        output = NetworkOutput(network.head(features), features)
        terms = build_criterion(network)(output, make_loss_batch(make_targets([[20, 20, 620, 620]], position=720)))
    assert all(term.isfinite() and term.dtype == torch.float32 for term in terms.values())
    assert 0 < terms["pose"] <= 12


def compute_logit_gradients(network, output, targets):
    loss = sum(build_criterion(network)(output, make_loss_batch(targets)).values())
    logits = (output.head.box_logits, output.head.class_logits, output.head.keypoint_logits)
    return [gradient[0] for gradient in torch.autograd.grad(loss, logits)]


def test_box_only_instance_gives_no_keypoint_gradient(network, output):
    box, classes, keypoints = compute_logit_gradients(network, output, make_targets([BOX], UNKNOWN))
    labelled_box, labelled_classes, labelled_keypoints = compute_logit_gradients(network, output, make_targets([BOX]))
    assert box.any() and torch.equal(box, labelled_box) and torch.equal(classes, labelled_classes)
    assert labelled_keypoints.any() and not keypoints.any()


def test_crowd_region_is_ignored_except_for_assigned_instances(network, output):
    targets = make_targets([[0, 0, 32, 64], [2, 2, 30, 60]])._replace(classes=torch.tensor([CROWD, 0]))
    in_crowd = output.head.anchors[:, 0] < 32
    box, classes, _ = compute_logit_gradients(network, output, targets.select(torch.tensor([0])))
    assert torch.equal(classes[:, 0] == 0, in_crowd)
    assert not box.any()
    assert compute_logit_gradients(network, output, targets)[1][in_crowd].any()


@pytest.mark.parametrize("option", ["box_loss=wiou_v3", "assigner=pose_aligned"])
def test_padding_changes_neither_loss_nor_state(network, output, option):
    targets = make_targets([BOX, [20, 4, 60, 50], BOX], images=[0, 0, 1])
    padded, unpadded = build_criterion(network, option), build_criterion(network, option)
    batch = make_loss_batch(targets)
    torch.testing.assert_close(padded(output, batch), unpadded(output, batch._replace(targets=targets)))
    torch.testing.assert_close(padded.state_dict(), unpadded.state_dict())


def test_validation_loss_is_mean_of_per_image_losses():
    network, images = build_test_network("scale=n").eval(), make_synthetic_inputs(2, (64, 64))
    criterion, boxes = build_criterion(network).eval(), [BOX, [30, 4, 60, 30], [2, 2, 40, 62]]
    batched = criterion(network(images), make_loss_batch(make_targets(boxes, images=[0, 0, 1])))
    first = criterion(network(images[:1]), make_loss_batch(make_targets(boxes[:2])))
    second = criterion(network(images[1:]), make_loss_batch(make_targets(boxes[2:])))
    torch.testing.assert_close(batched, {name: (first[name] + second[name]) / 2 for name in first})


def test_yolo26_loss_weight_shifts_to_one_to_one_branch():
    network = build_test_network("model=yolo26", "scale=n")
    criterion, output = build_criterion(network), network(make_synthetic_inputs(2, (64, 64)))
    targets = make_targets([BOX, BOX], images=[0, 1])
    many, many_positives = criterion.head.one_to_many(output.head.one_to_many, make_loss_batch(targets))
    one, one_positives = criterion.head.one_to_one(output.head.one_to_one, make_loss_batch(targets))
    assert (many_positives.live.sum(), one_positives.instance_indices[one_positives.live].tolist()) == (20, [0, 1])
    for progress, weight in ((0.0, 0.8), (1.0, 0.1)):
        terms = criterion(output, make_loss_batch(targets, progress=progress))
        assert list(terms) == ["box", "cls", "pose", "visibility"]
        assert terms["cls"].item() == pytest.approx(0.5 * (weight * many["cls"] + (1 - weight) * one["cls"]).item())


class ConstantTerm(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, output, batch, positives):
        return self.value


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (torch.ones(()), ["+terms.other={}"], "terms.other is not a registered"),
        (torch.ones(()), ["+terms.mine={size:1}"], "terms.mine.size is not an option"),
        (torch.ones(()), ["+terms.mine={}", "+gains.mien=2"], "gains.mien names no loss term"),
        (torch.ones(3), ["+terms.mine={}"], "must be a scalar"),
        ({"pose": torch.ones(())}, ["+terms.mine={}"], "Two loss terms are named pose"),
    ],
)
def test_invalid_added_term_raises_user_error(network, output, monkeypatch, value, options, message):
    monkeypatch.setitem(TERMS, "mine", lambda _: ConstantTerm(value))
    with pytest.raises(UserError, match=message):
        build_criterion(network, *options)(output, make_loss_batch(make_targets([BOX])))
