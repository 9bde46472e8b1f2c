import torch

from posenet.losses.base import LossBatch, LossContext
from posenet.losses.criterion import PoseCriterion
from posenet.structures.skeleton import COCO_SKELETON
from posenet.structures.targets import Targets
from tests.support import build_settings


def make_targets(boxes, visibility=2.0, position=30.0, images=None):
    keypoints = torch.tensor([position, position, visibility]).repeat(len(boxes), 17, 1)
    zeros = torch.zeros(len(boxes), dtype=torch.long)
    batch_indices = zeros if images is None else torch.tensor(images)
    return Targets(batch_indices, torch.tensor(boxes).float().reshape(-1, 4), zeros, keypoints)


def build_criterion(network, *options, skeleton=COCO_SKELETON, teacher=None):
    context = LossContext(
        build_settings(*options).criterion, skeleton, network.head.strides, network.neck.channels, 100
    )
    return PoseCriterion(context, network.head.criterion, teacher)


def make_loss_batch(targets, images=None, progress=0.0):
    return LossBatch(images, targets.pad_rows(), torch.tensor(progress))
