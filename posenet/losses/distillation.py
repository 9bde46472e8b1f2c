"""Knowledge distillation from a trained network with any head and strides."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posenet.losses.base import LossBatch, LossContext, Positives
from posenet.losses.box import BoxPairs
from posenet.losses.keypoints import OksLoss
from posenet.models.family import FeatureMaps
from posenet.models.network import NetworkOutput, PoseNetwork
from posenet.structures.geometry import compute_box_areas
from posenet.structures.targets import Targets

CANDIDATE_COUNT = 1000  # the teacher's top-scoring anchor points per image that can match an instance
MIN_MATCH_IOU, MIN_MATCH_SCORE = 0.5, 0.05


class Teacher(NamedTuple):
    network: PoseNetwork  # frozen, and on the training device
    keypoint_indices: list[int]  # the teacher's index of each student keypoint
    dtype: torch.dtype | None  # for autocast


class Distillation(nn.Module):
    """Two terms. `teacher` is 1 - OKS against the teacher's pose, weighted by its confidence in each keypoint.

    `teacher_maps` is one minus the per-channel correlation of the two necks' feature maps (PKD; Cao et al., 2022).
    """

    def __init__(self, context: LossContext, teacher: Teacher) -> None:
        super().__init__()
        self.teacher = teacher  # not a submodule, so its weights are neither trained nor saved
        self.keypoint_indices = nn.Buffer(torch.tensor(teacher.keypoint_indices), persistent=False)
        self.oks_loss = OksLoss(context.sigmas)
        widths = teacher.network.neck.channels
        # Each student stride, with the nearest teacher stride.
        self.stride_pairs = [(s, min(widths, key=lambda other: abs(math.log(other / s)))) for s in context.channels]
        self.adapters = nn.ModuleList(
            nn.Conv2d(context.channels[stride], widths[nearest], 1, bias=False) for stride, nearest in self.stride_pairs
        )

    def forward(self, output: NetworkOutput, batch: LossBatch, positives: Positives) -> dict[str, Tensor]:
        network, _, dtype = self.teacher
        with torch.no_grad():
            with torch.autocast(batch.images.device.type, dtype, enabled=dtype is not None):
                maps = network.extract_features(batch.images)
                detections = network.get_prediction_head(nms_free=False)(maps)
            boxes, scores, keypoints = detections.decode()
            poses = match_teacher_poses(boxes, scores, keypoints, batch.targets)[:, self.keypoint_indices]
        poses = poses[positives.instance_indices]
        errors = self.oks_loss.compute_errors(positives.keypoints, poses, compute_box_areas(positives.truth.boxes))
        pose_loss = positives.mean((errors * poses[..., 2]).mean(1))
        return {"teacher": pose_loss, "teacher_maps": self._compute_feature_loss(output.maps, maps)}

    def _compute_feature_loss(self, student_maps: FeatureMaps, teacher_maps: FeatureMaps) -> Tensor:
        losses = []
        for adapter, (stride, teacher_stride) in zip(self.adapters, self.stride_pairs, strict=True):
            adapted, target = adapter(student_maps[stride]), teacher_maps[teacher_stride].float()
            if stride != teacher_stride:
                target = F.interpolate(target, adapted.shape[2:], mode="bilinear")
            losses.append(F.mse_loss(_standardize_channels(adapted), _standardize_channels(target)) / 2)
        return torch.stack(losses).mean()


def match_teacher_poses(boxes: Tensor, scores: Tensor, keypoints: Tensor, targets: Targets) -> Tensor:
    """Return the (P, K, 3) keypoints of the detection that best matches each target box, or zeros if none matches."""
    batch_indices, top = targets.batch_indices, scores.amax(2).topk(min(CANDIDATE_COUNT, scores.shape[1]), dim=1)
    score, anchor_indices = top.values[batch_indices], top.indices[batch_indices]
    iou = BoxPairs(boxes[batch_indices[:, None], anchor_indices], targets.boxes[:, None]).iou
    quality, best = (score * iou**6).where((iou > MIN_MATCH_IOU) & (score > MIN_MATCH_SCORE), 0).max(1)
    return keypoints[batch_indices, anchor_indices.gather(1, best[:, None])[:, 0]].where(quality[:, None, None] > 0, 0)


def _standardize_channels(features: Tensor) -> Tensor:
    if features[:, 0].numel() == 1:  # batch_norm rejects a single value per channel
        return features * 0
    return F.batch_norm(features, None, None, training=True)
