"""The criteria of the built-in heads: YOLOv8's, YOLO26's two branches, and YOLOv8's with heatmaps."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posenet.config.schema import build_component
from posenet.losses.assigner import ASSIGNERS, UNASSIGNED, Assignment, compute_inside_mask
from posenet.losses.base import LossBatch, LossContext, Positives
from posenet.losses.box import BOX_LOSSES, compute_distribution_focal_loss
from posenet.losses.keypoints import POSE_LOSSES, OksLoss, average_over_keypoints
from posenet.models.heads.heatmap import HeatmapOutput
from posenet.models.heads.output import HeadOutput
from posenet.models.heads.snapping import HEATMAP_STRIDE
from posenet.models.heads.yolo import DualOutput
from posenet.structures.geometry import compute_box_areas
from posenet.structures.skeleton import BOX_AREA_FRACTION, CROWD
from posenet.structures.targets import Targets, get_instance_mask

INITIAL_ONE_TO_MANY_WEIGHT, FINAL_ONE_TO_MANY_WEIGHT = 0.8, 0.1  # in YOLO26's loss, interpolated over the run
HEATMAP_LOSS_WEIGHT = 2.0  # at a gain of 1


class YoloV8Loss(nn.Module):
    def __init__(self, context: LossContext, one_to_one: bool = False) -> None:
        """Build the criterion. With `one_to_one`, each instance keeps only its best assigned anchor point."""
        super().__init__()
        spec, self.one_to_one = context.spec, one_to_one
        self.assigner = build_component("assigner", ASSIGNERS, spec.assigner, context.strides)
        self.box_loss = build_component("box_loss", BOX_LOSSES, spec.box_loss, context.run_batches)
        self.pose_loss = build_component("pose_loss", POSE_LOSSES, spec.pose_loss, context.sigmas)
        self.oks_loss = OksLoss(context.sigmas)
        self.box_loss_takes_mask = "live" in inspect.signature(self.box_loss.forward).parameters

    def forward(self, output: HeadOutput, batch: LossBatch) -> tuple[dict[str, Tensor], Positives]:
        assigned, positives = self.find_positives(output, batch.targets)
        targets, quality = positives.truth, positives.quality
        mask_argument = {"live": positives.live} if self.box_loss_takes_mask else {}
        terms = {
            "box": positives.mean(self.box_loss(positives.boxes, targets.boxes, **mask_argument), quality),
            "cls": _compute_class_loss(output, batch.targets, positives),
        }
        if output.bin_count > 1:
            distances = torch.cat([assigned.anchors - targets.boxes[:, :2], targets.boxes[:, 2:] - assigned.anchors], 1)
            dfl_losses = compute_distribution_focal_loss(assigned.box_logits, distances / assigned.strides)
            terms["dfl"] = positives.mean(dfl_losses, quality)
        pose_losses = self.pose_loss(positives.keypoints[..., :2], targets.keypoints, compute_box_areas(targets.boxes))
        visibility_losses = F.binary_cross_entropy_with_logits(
            assigned.keypoint_logits[..., 2], positives.labelled.float(), reduction="none"
        )
        terms["pose"] = positives.mean(pose_losses, positives.has_keypoints)
        terms["visibility"] = positives.mean(visibility_losses.mean(1), positives.has_keypoints)
        return terms, positives

    def find_positives(self, output: HeadOutput, targets: Targets) -> tuple[HeadOutput, Positives]:
        """Return `output` at the assigned anchor points, and their predictions paired with their instances."""
        batch_indices, anchor_indices, instance_indices, quality = self.assign_anchors(output, targets)
        assigned = output.select_anchors(batch_indices, anchor_indices)
        matched = targets.select(instance_indices)._replace(batch_indices=batch_indices)
        valid_mask = (instance_indices != UNASSIGNED) & get_instance_mask(matched.classes)
        # Empty slots are detached, because a loss may have a non-finite gradient there.
        boxes, keypoints = assigned.boxes(), assigned.keypoints()
        boxes = boxes.where(valid_mask[:, None], boxes.detach())
        keypoints = keypoints.where(valid_mask[:, None, None], keypoints.detach())
        quality, batch_size = quality.where(valid_mask, 0), None if self.training else len(output.class_logits)
        indices = anchor_indices, instance_indices
        return assigned, Positives(valid_mask, *indices, quality, boxes, keypoints, matched, batch_size)

    @torch.no_grad()
    def assign_anchors(self, output: HeadOutput, targets: Targets) -> Assignment:
        def compute_oks(instance_indices: Tensor, anchor_indices: Tensor) -> Tensor:
            batch_indices, boxes, _, keypoints = targets.select(instance_indices)
            predicted = output.select_anchors(batch_indices, anchor_indices).keypoints()
            oks = 1 - self.oks_loss(predicted, keypoints, BOX_AREA_FRACTION * compute_box_areas(boxes))
            return oks.where((keypoints[..., 2] > 0).any(1), torch.nan)

        assignment = self.assigner(output.scores(), output.boxes(), output.anchors, targets, compute_oks)
        return assignment.select_best_per_instance(len(targets.boxes)) if self.one_to_one else assignment


def _compute_class_loss(output: HeadOutput, targets: Targets, positives: Positives) -> Tensor:
    """Return the binary cross-entropy of all class logits, ignoring negative anchor points inside a crowd box."""
    logits, indices = output.class_logits, (positives.truth.batch_indices, positives.anchor_indices)
    classes = positives.truth.classes.clamp(min=0)
    target_scores = torch.zeros_like(logits).index_put((*indices, classes), positives.quality, accumulate=True)
    zeros = logits.new_zeros(logits.shape[:2])
    crowd_masks = compute_inside_mask(output.anchors, targets.boxes * (targets.classes == CROWD)[:, None])
    is_in_crowd = zeros.index_add(0, targets.batch_indices, crowd_masks.float()) > 0
    is_positive = zeros.index_put(indices, positives.live.float(), accumulate=True) > 0
    losses = F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    image_losses = (losses * (is_positive | ~is_in_crowd)[..., None]).sum((1, 2))
    normalizers = positives.compute_normalizers(positives.quality, torch.arange(len(logits), device=logits.device))
    return (image_losses / normalizers).sum()


class Yolo26Loss(nn.Module):
    """Each term is a weighted sum over the two branches. Added terms receive the one-to-many branch's positives."""

    def __init__(self, context: LossContext) -> None:
        super().__init__()
        self.one_to_many, self.one_to_one = YoloV8Loss(context), YoloV8Loss(context, one_to_one=True)

    def forward(self, output: DualOutput, batch: LossBatch) -> tuple[dict[str, Tensor], Positives]:
        many_terms, positives = self.one_to_many(output.one_to_many, batch)
        one_terms, _ = self.one_to_one(output.one_to_one, batch)
        weight = INITIAL_ONE_TO_MANY_WEIGHT + (FINAL_ONE_TO_MANY_WEIGHT - INITIAL_ONE_TO_MANY_WEIGHT) * batch.progress
        return {name: weight * many_terms[name] + (1 - weight) * one_terms[name] for name in many_terms}, positives


class HeatmapLoss(YoloV8Loss):
    def forward(self, output: HeadOutput, batch: LossBatch) -> tuple[dict[str, Tensor], Positives]:
        assert isinstance(output, HeatmapOutput)
        terms, positives = super().forward(output, batch)
        targets, valid_mask = positives.truth, positives.labelled
        losses = compute_heatmap_cross_entropy(output.heatmaps, targets.batch_indices, targets.keypoints[..., :2])
        loss = positives.mean(average_over_keypoints(losses.where(valid_mask, 0), valid_mask), positives.has_keypoints)
        return terms | {"heatmaps": HEATMAP_LOSS_WEIGHT * loss}, positives


def compute_heatmap_cross_entropy(heatmaps: Tensor, batch_indices: Tensor, positions: Tensor) -> Tensor:
    """Return the (N, K) cross-entropy between each heatmap's spatial softmax and (N, K, 2) `positions` in input pixels.

    The target is bilinear over the four nearest heatmap pixels, so its mean is the exact position.
    """
    height, width = heatmaps.shape[2:]
    columns, x_weights = _compute_linear_weights(positions[..., 0], width)
    rows, y_weights = _compute_linear_weights(positions[..., 1], height)
    pixels, weights = rows[..., None] * width + columns[..., None, :], y_weights[..., None] * x_weights[..., None, :]
    channels = torch.arange(heatmaps.shape[1], device=heatmaps.device)[:, None, None]
    log_probabilities = heatmaps.flatten(2).log_softmax(2)[batch_indices[:, None, None, None], channels, pixels]
    return -(weights * log_probabilities).sum((2, 3))


def _compute_linear_weights(positions: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the (N, K, 2) indices and weights of the two heatmap pixels nearest to `positions` along one axis."""
    coordinates = (positions.nan_to_num() / HEATMAP_STRIDE - 0.5).clamp(0, size - 1)[..., None]
    indices = coordinates.floor().clamp(max=size - 2) + torch.arange(2, device=positions.device)
    return indices.long(), 1 - (indices - coordinates).abs()
