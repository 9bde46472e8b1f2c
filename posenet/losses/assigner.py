"""The task-aligned assigner (Feng et al., 2021), as used by YOLOv8."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from posenet.config.schema import Count, Fraction, NonNegative
from posenet.losses.box import compute_complete_iou
from posenet.structures.targets import Targets, get_instance_mask

UNASSIGNED = -1
OKS_CANDIDATE_COUNT = 256  # OKS is computed for this many anchor points per instance, ranked by score and CIoU
PAIRS_PER_CHUNK = 2**17  # of (instance, anchor point); a chunk fits in the CPU cache

# Maps (N,) instance indices and (N,) anchor indices to (N,) OKS values, which are NaN without labelled keypoints.
OksFunction = Callable[[Tensor, Tensor], Tensor]


class Assignment(NamedTuple):
    """A fixed number of slots, each of which contains a positive anchor point or is empty."""

    batch_indices: Tensor
    anchor_indices: Tensor
    instance_indices: Tensor  # into the targets, or UNASSIGNED
    quality: Tensor  # the classification target, in [0, 1]

    def select_best_per_instance(self, instance_count: int) -> Assignment:
        """Return one slot per instance: its positive of highest quality, or the first of them on a tie."""
        count, groups = len(self.quality), self.instance_indices.clamp(min=0)
        max_quality = _reduce_groups(self.quality, groups, instance_count, "amax")
        is_best = (self.instance_indices != UNASSIGNED) & (self.quality == max_quality)
        slots = torch.arange(count, device=groups.device).float().where(is_best, count)
        best = slots.new_full((instance_count,), count).scatter_reduce(0, groups, slots, "amin").long()
        images, anchors, instances, quality = (field[best.clamp(max=count - 1)] for field in self)
        return Assignment(images, anchors, instances.where(best < count, UNASSIGNED), quality.where(best < count, 0))


class TaskAlignedAssigner:
    def __init__(
        self,
        strides: Sequence[int],
        *,
        top_k: Count = 10,
        score_power: NonNegative = 0.5,
        overlap_power: NonNegative = 6.0,
        oks_in_metric: NonNegative = 0.0,
        oks_in_score: Fraction = 0.0,
    ) -> None:
        self.min_side = strides[min(1, len(strides) - 1)]
        self.top_k, self.score_power, self.overlap_power = top_k, score_power, overlap_power
        self.oks_in_metric, self.oks_in_score = oks_in_metric, oks_in_score

    @torch.no_grad()
    def __call__(
        self, scores: Tensor, boxes: Tensor, anchors: Tensor, targets: Targets, compute_oks: OksFunction | None = None
    ) -> Assignment:
        """Return `top_k` slots per target row, given (B, A, C) `scores`, (B, A, 4) `boxes` and (A, 2) `anchors`."""
        overlaps = compute_candidate_overlaps(boxes, anchors, targets, self.min_side)
        class_scores = scores.mT[targets.batch_indices, targets.classes.clamp(min=0)]
        ranking = self._compute_metric(class_scores, overlaps.clamp(min=0))
        if self.oks_in_metric and compute_oks is not None:
            ranking = self._weight_by_oks(ranking, compute_oks)

        # The top k are taken over all anchor points and then masked: the reverse order breaks ties differently.
        top_indices = ranking.topk(min(self.top_k, len(anchors)), dim=1).indices
        row_indices, anchor_indices = _get_row_indices(top_indices), top_indices.flatten()
        batch_indices, is_inside = targets.batch_indices[row_indices], overlaps[row_indices, anchor_indices] >= 0
        flat_indices, flat_count = batch_indices * len(anchors) + anchor_indices, len(scores) * len(anchors)

        # An anchor point selected twice goes to the containing box that it overlaps most, in its first slot only.
        is_duplicate = _reduce_groups(is_inside.float(), flat_indices, flat_count, "sum") > 1
        most_overlapped = _find_most_overlapped(overlaps, targets.batch_indices, len(scores))
        instances = most_overlapped[batch_indices, anchor_indices].where(is_duplicate, row_indices)
        slots = torch.arange(len(flat_indices), device=flat_indices.device).float()
        is_valid = slots == _reduce_groups(slots.where(is_inside, len(slots)), flat_indices, flat_count, "amin")

        overlap, classes = overlaps[instances, anchor_indices].clamp(min=0), targets.classes[instances].clamp(min=0)
        metric = self._compute_metric(scores[batch_indices, anchor_indices, classes], overlap)
        if (self.oks_in_metric or self.oks_in_score) and compute_oks is not None:
            oks = compute_oks(instances, anchor_indices)
            metric = metric * oks.nan_to_num(1.0) ** self.oks_in_metric
            overlap = overlap.lerp(oks.where(oks.isfinite(), overlap), self.oks_in_score)
        metric, overlap = metric.where(is_valid, 0), overlap.where(is_valid, 0)
        max_overlap, max_metric = (_reduce_groups(x, instances, len(overlaps), "amax") for x in (overlap, metric))
        quality = metric * max_overlap / (max_metric + 1e-9)
        return Assignment(batch_indices, anchor_indices, instances.where(is_valid, UNASSIGNED), quality)

    def _compute_metric(self, scores: Tensor, overlaps: Tensor) -> Tensor:
        return scores**self.score_power * overlaps**self.overlap_power

    def _weight_by_oks(self, metric: Tensor, compute_oks: OksFunction) -> Tensor:
        values, indices = metric.topk(min(max(OKS_CANDIDATE_COUNT, self.top_k), metric.shape[1]), dim=1, sorted=False)
        oks = compute_oks(_get_row_indices(indices), indices.flatten()).nan_to_num(1.0).view_as(values)
        return torch.zeros_like(metric).scatter_(1, indices, values * oks**self.oks_in_metric)


def compute_candidate_overlaps(boxes: Tensor, anchors: Tensor, targets: Targets, min_side: float) -> Tensor:
    """Return the (P, A) non-negative CIoU of each target with (B, A, 4) `boxes`, or -1 at anchor points outside it."""
    coordinates = boxes.permute(2, 0, 1).contiguous()  # a contiguous plane per coordinate lets the CPU vectorize

    def compute_chunk(chunk: Targets) -> Tensor:
        is_inside = compute_inside_mask(anchors, chunk.boxes, min_side) & get_instance_mask(chunk.classes)[:, None]
        overlaps = compute_complete_iou(coordinates[:, chunk.batch_indices].permute(1, 2, 0), chunk.boxes[:, None])
        return overlaps.clamp(min=0).where(is_inside, -1)

    if boxes.device.type != "cpu" or torch.compiler.is_compiling():
        return compute_chunk(targets)
    row_count, step = len(targets.boxes), max(PAIRS_PER_CHUNK // len(anchors), 1)
    return torch.cat([compute_chunk(targets.select(slice(row, row + step))) for row in range(0, row_count, step)])


def compute_inside_mask(anchors: Tensor, boxes: Tensor, min_side: float = 0) -> Tensor:
    """Return the (P, A) mask of the `anchors` inside each box. Sides shorter than `min_side` are extended to it."""
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=min_side) / 2
    low, high = (centers - half_sizes)[..., None], (centers + half_sizes)[..., None]
    x, y = anchors.T.contiguous()
    return (x - low[:, 0]).minimum(high[:, 0] - x).minimum(y - low[:, 1]).minimum(high[:, 1] - y) > 0


def _find_most_overlapped(overlaps: Tensor, batch_indices: Tensor, batch_size: int) -> Tensor:
    """Return the (B, A) index of the instance that each anchor point overlaps most, or the first of them on a tie."""
    row_count, anchor_count = overlaps.shape
    groups = batch_indices[:, None].expand(-1, anchor_count)
    max_overlaps = overlaps.new_zeros(batch_size, anchor_count).scatter_reduce_(0, groups, overlaps, "amax")
    row_indices = torch.arange(row_count, device=overlaps.device, dtype=overlaps.dtype)[:, None]
    candidates = row_indices.where(overlaps == max_overlaps[batch_indices], row_count - 1)
    return torch.full_like(max_overlaps, row_count - 1).scatter_reduce_(0, groups, candidates, "amin").long()


def _get_row_indices(matrix: Tensor) -> Tensor:
    return torch.arange(len(matrix), device=matrix.device)[:, None].expand_as(matrix).flatten()


def _reduce_groups(values: Tensor, groups: Tensor, group_count: int, reduction: str) -> Tensor:
    """Return, for each of `values`, the `reduction` over all values with the same index in `groups`."""
    return values.new_zeros(group_count).scatter_reduce_(0, groups, values, reduction, include_self=False)[groups]


# Each factory receives the head's strides.
ASSIGNERS: dict[str, Callable[..., TaskAlignedAssigner]] = {"task_aligned": TaskAlignedAssigner}
