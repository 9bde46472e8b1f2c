import pytest
import torch

from posenet.losses.assigner import UNASSIGNED, Assignment, TaskAlignedAssigner
from tests.losses.support import make_targets


def list_positives(assignment):
    valid_mask = assignment.instance_indices != UNASSIGNED
    assert not assignment.quality[~valid_mask].any()
    return sorted(zip(*(field[valid_mask].tolist() for field in assignment), strict=True))


def test_assignment_matches_analytic_example():
    anchors = torch.tensor([[10.0, 20], [30, 20], [50, 20], [90, 20]])
    left, right = [0, 0, 40, 40], [20, 0, 60, 40]
    # Concentric squares, so CIoU is IoU. The second anchor is inside both boxes and predicts `right`.
    predicted = torch.tensor([[[10.0, 10, 30, 30], right, [25, 5, 55, 35], right]])
    scores = torch.tensor([[[0.9], [0.25], [0.64], [0.99]]])
    assignment = TaskAlignedAssigner((8, 16, 32))(scores, predicted, anchors, make_targets([left, right]).pad_rows())
    _, anchor_indices, instance_indices, quality = zip(*list_positives(assignment), strict=True)
    assert (anchor_indices, instance_indices) == ((0, 1, 2), (0, 1, 1))
    assert quality == pytest.approx([0.25, 1, 0.8 * 0.5625**6 / 0.5], rel=1e-4)


def test_every_instance_is_assigned_in_large_batch():
    anchors = torch.cartesian_prod(*[torch.arange(10.0, 660, 20)] * 2)
    boxes = torch.cat([anchors - 9, anchors + 9], 1)
    targets = make_targets(boxes.tolist()).pad_rows()
    assignment = TaskAlignedAssigner((8, 16))(torch.ones(1, len(anchors), 1), boxes[None], anchors, targets)
    assert [(anchor, row) for _, anchor, row, _ in list_positives(assignment)] == [(row, row) for row in range(1089)]


def test_targets_are_padded_to_powers_of_two():
    sizes = [len(make_targets([[0, 0, 9, 9]] * count).pad_rows().batch_indices) for count in (0, 1, 16, 17, 100, 1025)]
    assert sizes == [16, 16, 16, 32, 128, 2048]


def test_one_to_one_keeps_best_slot_per_instance():
    instance_indices, quality = torch.tensor([UNASSIGNED, 2, 0, 2, 0, 3]), torch.tensor([0, 0.2, 0.5, 0.7, 0.5, 0])
    best = Assignment(torch.zeros(6).long(), torch.arange(6), instance_indices, quality).select_best_per_instance(5)
    assert [(anchor, row) for _, anchor, row, _ in list_positives(best)] == [(2, 0), (3, 2), (5, 3)]
