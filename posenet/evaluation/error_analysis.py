"""The error type of each predicted keypoint, after Ronchi and Perona (2017), and detection of permuted keypoints."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from posenet.data.annotations import AnnotationTable
from posenet.evaluation.detections import Detections
from posenet.evaluation.matching import MIN_SIMILARITY, CandidatePairs, match_detections
from posenet.evaluation.protocols import CocoMatches
from posenet.structures.geometry import compute_keypoint_similarity

ERROR_TYPES = ("good", "near_miss", "left_right_swap", "wrong_instance", "miss")
UNLABELLED, GOOD, NEAR_MISS, LEFT_RIGHT_SWAP, WRONG_INSTANCE, MISS = range(-1, len(ERROR_TYPES))
GOOD_SIMILARITY, NEAR_SIMILARITY = 0.85, 0.5
MIN_IOU = 0.5
PCK_THRESHOLD = 0.1  # a fraction of the box's longer side

# For inferring the keypoint order.
MIN_SCORE, MIN_INSTANCES, MAX_INSTANCES = 0.25, 5, 100
MAX_DISTANCE = 0.08  # a fraction of the box's longer side
MIN_DISTANCE_RATIO, MIN_PERMUTED_FRACTION = 3, 0.25


@dataclass(frozen=True)
class ErrorAnalysis:
    """M labelled instances, each with its matched detection."""

    table: AnnotationTable
    instance_indices: np.ndarray  # (M,) rows of the table
    detection_indices: np.ndarray  # (M,) rows of the detections
    oks: np.ndarray  # (M,)
    distances: np.ndarray  # (M, K) pixels
    error_types: np.ndarray  # (M, K) indices into ERROR_TYPES, or UNLABELLED
    missed_indices: np.ndarray  # unmatched rows of the table
    false_positive_indices: np.ndarray  # unmatched rows of the detections

    def to_summary(self) -> dict[str, Any]:
        """Return the value of `errors` in metrics.json."""
        names = self.table.skeleton.names
        by_name = {name: self._compute_statistics(slice(index, index + 1)) for index, name in enumerate(names)}
        counts = {"found": len(self.oks), "missed": len(self.missed_indices), "pck_threshold": PCK_THRESHOLD}
        return counts | {"all": self._compute_statistics(slice(None)), "joints": by_name}

    def _compute_statistics(self, keypoints: slice) -> dict[str, float]:
        error_types, distances = self.error_types[:, keypoints], self.distances[:, keypoints]
        is_labelled = error_types != UNLABELLED
        if not (count := int(is_labelled.sum())):
            return {"labelled": 0}
        is_correct = distances <= PCK_THRESHOLD * self.table.boxes_xywh[self.instance_indices, 2:].max(1, keepdims=True)
        return {
            "labelled": count,
            "mean_error": float(distances[is_labelled].mean()),
            "median_error": float(np.median(distances[is_labelled])),
            "PCK": float(is_correct[is_labelled].mean()),
        } | {name: float((error_types == index).sum() / count) for index, name in enumerate(ERROR_TYPES)}


def analyze_errors(matches: CocoMatches) -> ErrorAnalysis:
    """Classify the keypoints of each matched instance. `matches` must have the IoU type "keypoints"."""
    pairs, table, matched = matches.pairs, matches.pairs.table, _extend_matches(matches)
    detection_indices = np.flatnonzero(np.append(table.is_scored, False)[matched])
    instance_indices, points = matched[detection_indices], pairs.get_points(detection_indices)
    identity = np.arange(len(table.skeleton.names))
    flipped = np.array(table.skeleton.flip or identity)
    similarity = _compute_similarity(table, points, instance_indices, identity)
    is_swapped = _compute_similarity(table, points, instance_indices, flipped) >= NEAR_SIMILARITY
    is_labelled = table.keypoints[instance_indices, :, 2] > 0

    is_on_other = np.zeros_like(is_labelled)
    is_other_pair = np.isin(pairs.detection_indices, detection_indices)
    is_other_pair &= pairs.instance_indices != matched[pairs.detection_indices]
    rows = np.searchsorted(detection_indices, pairs.detection_indices[is_other_pair])
    for permutation in (identity, flipped):
        other_similarity = _compute_similarity(table, points[rows], pairs.instance_indices[is_other_pair], permutation)
        pair_indices, keypoint_indices = np.nonzero(other_similarity >= NEAR_SIMILARITY)
        is_on_other[rows[pair_indices], keypoint_indices] = True
    conditions = [~is_labelled, similarity >= GOOD_SIMILARITY, similarity >= NEAR_SIMILARITY, is_swapped, is_on_other]
    return ErrorAnalysis(
        table=table,
        instance_indices=instance_indices,
        detection_indices=pairs.order[detection_indices],
        oks=similarity.sum(1) / is_labelled.sum(1),
        distances=np.linalg.norm(points - table.keypoints[instance_indices, :, :2], axis=2),
        error_types=np.select(conditions, [UNLABELLED, GOOD, NEAR_MISS, LEFT_RIGHT_SWAP, WRONG_INSTANCE], MISS),
        missed_indices=np.setdiff1d(np.flatnonzero(table.is_scored), instance_indices),
        false_positive_indices=pairs.order[(matched < 0) & (pairs.ranks < matches.limit)],
    )


def _extend_matches(matches: CocoMatches) -> np.ndarray:
    """Return each detection's instance index, or -1: the matches at OKS 0.5, then those at MIN_SIMILARITY or MIN_IOU.

    Without the second pass, the worst poses would be missing from the statistics.
    """
    pairs, is_scored, matched = matches.pairs, matches.pairs.table.is_scored, matches.matches_at_50
    is_available = ((matched < 0) & (pairs.ranks < matches.limit))[pairs.detection_indices]
    is_available &= ~np.isin(pairs.instance_indices, matched) & is_scored[pairs.instance_indices]
    similarity = np.maximum(matches.similarity, MIN_SIMILARITY * (pairs.iou >= MIN_IOU)) * is_available
    return np.maximum(matched, match_detections(pairs, similarity, ~is_scored, np.array([MIN_SIMILARITY]))[0])


def _compute_similarity(table: AnnotationTable, points: np.ndarray, rows: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the (N, K) similarity of point k to keypoint `order[k]` of the instances `rows`, and 0 if unlabelled."""
    targets, sigmas = table.keypoints[rows][:, order], np.array(table.skeleton.sigmas)[order].tolist()
    squared_distances = ((points - targets[..., :2]) ** 2).sum(2)
    return compute_keypoint_similarity(squared_distances, sigmas, table.areas[rows]) * (targets[..., 2] > 0)


def infer_keypoint_order(table: AnnotationTable, detections: Detections) -> list[int] | None:
    """Return each labelled keypoint's nearest predicted keypoint index, or None unless they are clearly permuted."""
    confident = detections.select(detections.scores >= MIN_SCORE)
    pairs = CandidatePairs(table, confident, confident.scores)
    rows = np.flatnonzero((pairs.iou >= MIN_IOU) & table.has_keypoints[pairs.instance_indices])[:MAX_INSTANCES]
    if len(rows) < MIN_INSTANCES:
        return None
    instance_indices, points = pairs.instance_indices[rows], pairs.get_points(pairs.detection_indices[rows])
    targets, sizes = table.keypoints[instance_indices], table.boxes_xywh[instance_indices, 2:].max(1)
    order, permuted_count = list(range(targets.shape[1])), 0
    tested_indices = np.flatnonzero((targets[..., 2] > 0).sum(0) >= MIN_INSTANCES).tolist()
    for index in tested_indices:
        offsets = (points - targets[:, index, None, :2]) / sizes[:, None, None]
        distances = np.median(np.linalg.norm(offsets[targets[:, index, 2] > 0], axis=2), axis=0)
        order[index] = int(distances.argmin())
        permuted_count += distances.min() < min(MAX_DISTANCE, distances[index] / MIN_DISTANCE_RATIO)
    return order if permuted_count > MIN_PERMUTED_FRACTION * len(tested_indices) else None
