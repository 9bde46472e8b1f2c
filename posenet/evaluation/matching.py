"""Candidate pairs of a detection and an instance, their IoU and OKS, and COCO's greedy matching."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from posenet.data.annotations import AnnotationTable
from posenet.evaluation.detections import Detections
from posenet.evaluation.rules import estimate_areas, get_scoring_limits, get_ultralytics_sigmas
from posenet.structures.geometry import box_xywh_to_xyxy, compute_keypoint_similarity, compute_paired_iou_xywh

THRESHOLDS = np.linspace(0.5, 0.95, 10)
MIN_SIMILARITY = 0.1  # the lowest threshold that any consumer applies to OKS or to one of its terms
# These keep the temporaries in the CPU cache.
OKS_PAIRS_PER_CHUNK, CANDIDATE_PAIRS_PER_CHUNK = 1024, 2**18


class CandidatePairs:
    """The pairs of a detection and an instance of the same group, which is an image and a class.

    Detections are indexed by group and descending `scores`; `order` maps those indices to the rows of `detections`.
    Pairs that cannot have a positive IoU or a keypoint similarity of MIN_SIMILARITY are omitted, so that memory grows
    with the number of detections and not with its product with the number of instances.
    """

    def __init__(self, table: AnnotationTable, detections: Detections, scores: np.ndarray) -> None:
        self.table, self._detections, self.limits = table, detections, get_scoring_limits(table)
        groups = detections.images * len(table.class_names) + detections.classes
        order = np.lexsort((-scores, groups))
        ranks = _rank_within_groups(groups[order])
        is_scored = ranks < max(self.limits)
        self.order, self.ranks = order[is_scored], ranks[is_scored]
        self.groups, self.scores = groups[self.order], scores[self.order]
        self.image_indices, self.classes = detections.images[self.order], detections.classes[self.order]
        self.boxes_xywh = detections.boxes_xywh[self.order]
        self.score_order = np.argsort(-self.scores, kind="stable")
        self.detection_indices, self.instance_indices = self._find_pairs()

    def _find_pairs(self) -> np.ndarray:
        """Return the (2, pairs) detection indices and instance indices, ordered by detection."""
        instance_groups = self.table.image_indices * len(self.table.class_names) + self.table.classes
        instance_order = np.argsort(instance_groups, kind="stable")
        starts = np.searchsorted(instance_groups[instance_order], self.groups, side="left")
        counts = np.searchsorted(instance_groups[instance_order], self.groups, side="right") - starts
        regions = _compute_match_regions(self.table)
        extents = _compute_extents(self._detections.boxes_xywh, self._detections.keypoints)[:, self.order]
        chunks, step = [np.zeros((2, 0), int)], max(CANDIDATE_PAIRS_PER_CHUNK // int(counts.max(initial=1)), 1)
        for start in range(0, len(counts), step):
            rows = np.repeat(np.arange(start, min(start + step, len(counts))), counts[start : start + step])
            instance_indices = instance_order[starts[rows] + _rank_within_groups(rows)]
            first, second = extents.take(rows, axis=1), regions.take(instance_indices, axis=1)
            intersects = ~((first[:2] > second[2:]) | (second[:2] > first[2:])).any(0)  # true for NaN coordinates
            chunks.append(np.stack([rows[intersects], instance_indices[intersects]]))
        return np.concatenate(chunks, axis=1)

    @cached_property
    def iou(self) -> np.ndarray:
        boxes, rows = self.boxes_xywh[self.detection_indices], self.instance_indices
        return compute_paired_iou_xywh(boxes, self.table.boxes_xywh[rows], self.table.is_crowd[rows])

    def get_points(self, detection_indices: np.ndarray) -> np.ndarray:
        """Return the (N, K, 2) predicted keypoint coordinates."""
        return self._detections.keypoints[self.order[detection_indices]][..., :2]

    def compute_oks(self, sigmas: Sequence[float], areas: np.ndarray, is_requested: np.ndarray) -> np.ndarray:
        """Return the (pairs,) OKS for the (P,) instance `areas`, and 0 where `is_requested` is false."""
        is_labelled = self.table.keypoints[..., 2] > 0
        has_keypoints = np.reshape(is_labelled.any(1), (-1, 1))
        is_counted = is_labelled | ~has_keypoints
        # For an instance without keypoints, COCO measures the distance to its box, enlarged threefold.
        corners, sizes = self.table.boxes_xywh.T[:2, :, None], self.table.boxes_xywh.T[2:, :, None]
        targets = self.table.keypoints[..., :2].transpose(2, 0, 1)
        low, high = (np.where(has_keypoints, targets, corners + factor * sizes).copy() for factor in (-1, 2))
        oks, requested = np.zeros(len(is_requested)), np.flatnonzero(is_requested)
        for start in range(0, len(requested), OKS_PAIRS_PER_CHUNK):
            chunk = requested[start : start + OKS_PAIRS_PER_CHUNK]
            rows, points = self.instance_indices[chunk], self.get_points(self.detection_indices[chunk])
            points, mask = points.transpose(2, 0, 1).copy(), is_counted[rows]
            squares = (points - np.minimum(np.maximum(points, low.take(rows, 1)), high.take(rows, 1))) ** 2
            terms = compute_keypoint_similarity(squares[0] + squares[1], sigmas, areas[rows])
            oks[chunk] = (terms * mask).sum(1) / mask.sum(1)
        return oks


def match_detections(
    pairs: CandidatePairs, similarity: np.ndarray, is_ignored: np.ndarray, thresholds: np.ndarray = THRESHOLDS
) -> np.ndarray:
    """Return the (thresholds, detections) index of the matched instance, or -1.

    In descending order of score, each detection is matched to the most similar unmatched instance, and to an ignored
    one only if there is no other. A crowd can be matched repeatedly. Each iteration handles one rank of all groups.
    """
    matches = np.full((len(thresholds), len(pairs.order)), -1)
    close = np.flatnonzero(similarity >= thresholds[0])
    detections, instances, similarity = pairs.detection_indices[close], pairs.instance_indices[close], similarity[close]
    unique_detections, inverse = np.unique(detections, return_inverse=True)
    ranks = _rank_within_groups(pairs.groups[unique_detections])[inverse]
    # A detection prefers its later pairs, so a tie goes to the later instance, as in pycocotools.
    order = np.lexsort((instances, similarity, ~is_ignored[instances], detections, ranks))
    is_matched = np.zeros((len(thresholds), len(is_ignored)), bool)
    for rows in np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1) if len(order) else ():
        is_available = (similarity[rows] >= thresholds[:, None]) & ~is_matched[:, instances[rows]]
        starts = np.flatnonzero(np.diff(detections[rows], prepend=-1))
        best = np.maximum.reduceat(np.where(is_available, np.arange(len(rows)), -1), starts, axis=1)
        threshold_indices, columns = np.nonzero(best >= 0)
        selected = rows[best[threshold_indices, columns]]
        matches[threshold_indices, detections[selected]] = instances[selected]
        is_matched[threshold_indices, instances[selected]] = ~pairs.table.is_crowd[instances[selected]]
    return matches


def _compute_extents(boxes_xywh: np.ndarray, keypoints: np.ndarray) -> np.ndarray:
    """Return the (4, N) xyxy bounds of each box together with its keypoints."""
    boxes, x, y = box_xywh_to_xyxy(boxes_xywh).T, keypoints[..., 0], keypoints[..., 1]
    return np.vstack([np.minimum(boxes[:2], [x.min(1), y.min(1)]), np.maximum(boxes[2:], [x.max(1), y.max(1)])])


def _compute_match_regions(table: AnnotationTable) -> np.ndarray:
    """Return for each instance the (4, P) xyxy region outside which a keypoint's similarity is below MIN_SIMILARITY."""
    is_labelled, corners, sizes = table.keypoints[..., 2:] > 0, table.boxes_xywh[:, :2], table.boxes_xywh[:, 2:]
    extents = _compute_extents(table.boxes_xywh, np.where(is_labelled, table.keypoints[..., :2], corners[:, None]))
    sigma = max(*table.skeleton.sigmas, *get_ultralytics_sigmas(table))
    areas = np.maximum(table.areas, estimate_areas(table)) + np.spacing(1)
    margins = sigma * np.sqrt(-8 * np.log(MIN_SIMILARITY) * areas) + (sizes * ~is_labelled.any(1)).T
    return extents + np.vstack([-margins, margins])


def _rank_within_groups(sorted_groups: np.ndarray) -> np.ndarray:
    """Return 0, 1, 2... within each run of equal values."""
    return np.arange(len(sorted_groups)) - np.searchsorted(sorted_groups, sorted_groups)
