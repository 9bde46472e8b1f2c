"""Consensus decoding: merges the candidates that NMS suppresses into the kept detections, and scores their agreement.

S counts the kept detections, C the candidates and K the keypoints. Functions that take `xp` (NumPy or torch) have no
value-dependent shapes, so they can be traced into an ONNX graph. They guard divisions with `clip(min=TINY)`, since
the ONNX exporter treats `+ TINY` as `+ 0` and removes it.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from posenet.structures import geometry
from posenet.structures.geometry import TINY, compute_oks_terms
from posenet.structures.poses import Poses
from posenet.structures.skeleton import BOX_AREA_FRACTION

Array = Any  # of NumPy or torch
MIN_VOTING_OKS = 0.5  # a candidate with a lower OKS belongs to another instance
MERGING_VARIANCE, AGREEMENT_VARIANCE = 4.0, 0.12  # of the two kernels, as multiples of the OKS variance
AGREEMENT_POWER = 3
PRIOR_VOTES = 2.0  # disagreeing votes, in units of the kept score. Otherwise a single candidate would agree perfectly
FULL_AGREEMENT = 0.65  # higher agreement does not indicate a more accurate pose
MAX_UNBLOCKED_PAIRS = 2**21
BLOCK_SIZE = 256


class Instances(NamedTuple):
    boxes: Array  # (N, 4) xyxy
    scores: Array  # (N,)
    classes: Array  # (N,)
    keypoints: Array  # (N, K, 3)

    def select(self, indices: Array) -> Instances:
        return Instances(*(column[indices] for column in self))


def to_instances(poses: Poses) -> Instances:
    return Instances(poses.boxes, poses.scores, poses.classes, poses.keypoints)


def compute_dense_consensus(
    xp: ModuleType, kept: Instances, candidates: Instances, sigmas: Array, iou: float
) -> tuple[Array, Array]:
    """Return the merged (S, K, 3) keypoints and the (S,) pose scores of `kept`, a subset of `candidates`."""
    merged = _merge_candidates(xp, kept, candidates, sigmas, iou)
    return merged.keypoints, merged.scores * compute_duplicate_penalties(xp, merged, sigmas)


def compute_consensus(kept: Instances, candidates: Instances, sigmas: Array, iou: float) -> tuple[Array, Array]:
    """Return `compute_dense_consensus` of NumPy arrays, in blocks if an (S, C) matrix would be large."""
    if len(kept.scores) * len(candidates.scores) <= MAX_UNBLOCKED_PAIRS:
        return compute_dense_consensus(np, kept, candidates, sigmas, iou)
    kept_indices = np.full(len(candidates.scores), -1)
    for block in _split_into_blocks(candidates):
        if len(neighbours := _find_neighbours(kept, candidates.boxes[block])):
            overlaps = compute_class_iou(np, kept.select(neighbours), candidates.select(block))
            kept_indices[block] = np.where(overlaps.max(0) >= iou, neighbours[overlaps.argmax(0)], -1)
    merged, blocks = kept._replace(scores=kept.scores.copy(), keypoints=kept.keypoints.copy()), _split_into_blocks(kept)
    for block in blocks:
        result = _merge_candidates(np, kept.select(block), candidates.select(np.isin(kept_indices, block)), sigmas, iou)
        merged.scores[block], merged.keypoints[block] = result.scores, result.keypoints
    penalties = np.zeros_like(merged.scores)
    for block in blocks:
        neighbours = np.union1d(block, _find_neighbours(kept, kept.boxes[block]))
        neighbour_penalties = compute_duplicate_penalties(np, merged.select(neighbours), sigmas)
        penalties[block] = neighbour_penalties[np.searchsorted(neighbours, block)]
    return merged.keypoints, merged.scores * penalties


def _merge_candidates(xp: ModuleType, kept: Instances, candidates: Instances, sigmas: Array, iou: float) -> Instances:
    """Return `kept` with merged keypoints, and with pose scores that do not yet penalise duplicates."""
    overlaps = compute_class_iou(xp, kept, candidates)
    kept_indices = overlaps.argmax(0)  # each candidate votes for the kept detection that it overlaps most
    votes = ((overlaps >= iou) & (overlaps == xp.amax(overlaps, 0))) * candidates.scores  # (S, C)
    variances, references = compute_box_variances(kept.boxes, sigmas)[kept_indices], kept.keypoints[kept_indices]

    errors = compute_keypoint_errors(candidates.keypoints, references, variances)
    is_same_instance = compute_weighted_oks(xp, errors, references[..., 2]) > MIN_VOTING_OKS
    candidate_confidences = candidates.keypoints[..., 2].clip(min=TINY)
    weights = compute_oks_terms(xp, errors / MERGING_VARIANCE) * candidate_confidences * is_same_instance[:, None]
    offsets = weights[..., None] * (candidates.keypoints - references)
    offset_sums = (votes @ offsets.reshape(-1, 3 * sigmas.shape[0])).reshape(kept.keypoints.shape)
    merged = kept.keypoints + offset_sums / (votes @ weights).clip(min=TINY)[..., None]

    confidences = merged[..., 2]
    errors = compute_keypoint_errors(candidates.keypoints, merged[kept_indices], variances)
    support = votes @ compute_weighted_oks(xp, errors / AGREEMENT_VARIANCE, confidences[kept_indices])
    agreement = (support / (FULL_AGREEMENT * (votes.sum(1) + PRIOR_VOTES * kept.scores)).clip(min=TINY)).clip(max=1)
    pose_scores = kept.scores * agreement**AGREEMENT_POWER * _compute_weighted_mean(confidences, confidences)
    return kept._replace(scores=pose_scores, keypoints=merged)


def compute_duplicate_penalties(xp: ModuleType, poses: Instances, sigmas: Array) -> Array:
    """Return (N,) factors 1 - OKS^2, with the higher-scoring instance that each overlaps most, or 1 without one.

    Box NMS keeps a second box on one instance if its size differs enough.
    """
    overlaps = compute_class_iou(xp, poses, poses) * (poses.scores[:, None] > poses.scores)
    matches, variances = overlaps.argmax(0), compute_box_variances(poses.boxes, sigmas)
    errors = compute_keypoint_errors(poses.keypoints, poses.keypoints[matches], (variances + variances[matches]) / 2)
    oks = compute_weighted_oks(xp, errors, poses.keypoints[..., 2] * poses.keypoints[matches, :, 2])
    return 1 - (oks * (xp.amax(overlaps, 0) > 0)) ** 2


def compute_class_iou(xp: ModuleType, rows: Instances, columns: Instances) -> Array:
    """Return the (N, M) box IoU of all pairs, or 0 where their classes differ."""
    return geometry.compute_pairwise_iou(xp, rows.boxes, columns.boxes) * (rows.classes[:, None] == columns.classes)


def compute_box_variances(boxes: Array, sigmas: Array) -> Array:
    """Return the (N, K) OKS variances of instances whose area is estimated from their xyxy `boxes`."""
    return geometry.compute_oks_variances(BOX_AREA_FRACTION * geometry.compute_box_areas(boxes), sigmas)


def compute_keypoint_errors(keypoints: Array, others: Array, variances: Array) -> Array:
    """Return the (N, K) squared distances between two (N, K, 3) arrays, divided by `variances`."""
    offsets = keypoints - others
    return (offsets[..., 0] ** 2 + offsets[..., 1] ** 2) / variances


def compute_weighted_oks(xp: ModuleType, errors: Array, confidences: Array) -> Array:
    """Return the (N,) OKS, weighted by `confidences` because the positions of occluded keypoints are arbitrary."""
    return _compute_weighted_mean(compute_oks_terms(xp, errors), confidences)


def _compute_weighted_mean(values: Array, weights: Array) -> Array:
    return (values * weights).sum(1) / weights.sum(1).clip(min=TINY)


def _split_into_blocks(instances: Instances) -> list[np.ndarray]:
    """Return the indices of horizontal bands of at most BLOCK_SIZE instances."""
    return np.split(np.argsort(instances.boxes[:, 1]), range(BLOCK_SIZE, len(instances.scores), BLOCK_SIZE))


def _find_neighbours(instances: Instances, boxes: np.ndarray) -> np.ndarray:
    """Return the indices of the instances whose vertical range intersects that of `boxes`."""
    return np.flatnonzero((instances.boxes[:, 1] <= boxes[:, 3].max()) & (instances.boxes[:, 3] >= boxes[:, 1].min()))
