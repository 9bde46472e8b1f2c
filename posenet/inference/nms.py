"""Non-maximum suppression."""

from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np

from posenet.config.schema import Count, Fraction
from posenet.inference.concurrency import limit_blas_threads
from posenet.inference.consensus import compute_consensus, to_instances
from posenet.structures.geometry import box_xyxy_to_xywh, compute_keypoint_similarity
from posenet.structures.poses import Poses
from posenet.structures.skeleton import BOX_AREA_FRACTION

Suppressor = Callable[[Poses], Poses]
MIN_SIDE = 1e-3
DEFAULT_MAX_DETECTIONS = 5000  # per image; a data set may label 2,000


def _to_positive_xywh(boxes: np.ndarray) -> np.ndarray:
    """Return xywh boxes with positive sides. A head without DFL can invert a box, which OpenCV matches with any."""
    return np.maximum(box_xyxy_to_xywh(boxes.astype(np.float64)), (-np.inf, -np.inf, MIN_SIDE, MIN_SIDE))


class LimitedNms:
    """Base class of the suppressors that return at most `max_detections` detections per image."""

    def __init__(self, *, max_detections: Count | None = None) -> None:
        self.max_detections, self.has_default_limit = max_detections or DEFAULT_MAX_DETECTIONS, max_detections is None

    def _apply_limit(self, candidates: Poses, ranked_indices: np.ndarray) -> Poses:
        poses = candidates[ranked_indices[: self.max_detections]]
        return replace(poses, is_truncated=True) if len(ranked_indices) > self.max_detections else poses


class BoxNms(LimitedNms):
    """Greedy suppression by box IoU within each class. Detections are sorted by descending score."""

    def __init__(self, *, iou: Fraction = 0.7, max_detections: Count | None = None) -> None:
        super().__init__(max_detections=max_detections)
        self.iou = iou

    def __call__(self, candidates: Poses) -> Poses:
        return self.suppress_duplicates(candidates)

    def suppress_duplicates(self, candidates: Poses) -> Poses:
        """Return the kept candidates, with their keypoints and scores unchanged."""
        order = np.argsort(-candidates.scores, kind="stable")
        # Only higher-scoring candidates suppress a candidate, so a prefix that exceeds the limit decides the result.
        count = 2 * self.max_detections
        while len(kept := self._find_kept_rows(candidates, order[:count])) <= self.max_detections and count < len(
            order
        ):
            count *= 4
        return self._apply_limit(candidates, kept)

    def _find_kept_rows(self, candidates: Poses, rows: np.ndarray) -> np.ndarray:
        kept = [rows[:0]]
        for class_index in np.unique(candidates.classes[rows]):
            members = rows[candidates.classes[rows] == class_index]
            boxes = _to_positive_xywh(candidates.boxes[members]).tolist()
            keep_indices = cv2.dnn.NMSBoxes(boxes, candidates.scores[members].tolist(), 0, self.iou)
            kept.append(members[np.asarray(keep_indices, np.int64)])
        return rows[np.isin(rows, np.concatenate(kept))]


class ConsensusNms(BoxNms):
    """Box NMS that merges the keypoints of each kept detection's candidates, and computes a pose score."""

    def __call__(self, candidates: Poses) -> Poses:
        kept = self.suppress_duplicates(candidates)
        if not len(kept):
            return kept
        sigmas = np.array(kept.skeleton.sigmas, np.float32)
        with limit_blas_threads():
            keypoints, pose_scores = compute_consensus(to_instances(kept), to_instances(candidates), sigmas, self.iou)
        return replace(kept, keypoints=keypoints, pose_scores=pose_scores)


class OksNms(BoxNms):
    """Suppression by OKS, which keeps both of two instances whose boxes overlap."""

    def __init__(self, *, oks: Fraction = 0.5, iou: Fraction = 0.9, max_detections: Count | None = None) -> None:
        """Suppress boxes above `iou` first, which is cheap: they nearly always belong to one instance."""
        super().__init__(iou=iou, max_detections=max_detections)
        self.oks = oks

    def _find_kept_rows(self, candidates: Poses, rows: np.ndarray) -> np.ndarray:
        rows, kept = super()._find_kept_rows(candidates, rows), list[int]()
        areas = BOX_AREA_FRACTION * _to_positive_xywh(candidates.boxes)[:, 2:].prod(1)
        while len(rows) and len(kept) <= self.max_detections:
            best, rows = rows[0], rows[1:]
            kept.append(best)
            offsets = candidates.keypoints[rows, :, :2] - candidates.keypoints[best, :, :2]
            pair_areas = (areas[rows] + areas[best]) / 2
            terms = compute_keypoint_similarity((offsets**2).sum(2), candidates.skeleton.sigmas, pair_areas)
            # Positions of occluded keypoints are arbitrary, so the kept pose's confidences are the weights.
            oks = np.average(terms, axis=1, weights=candidates.keypoints[best, :, 2] + 1e-6)
            rows = rows[(oks <= self.oks) | (candidates.classes[rows] != candidates.classes[best])]
        return np.array(kept, np.int64)


class NoNms(LimitedNms):
    """For a one-to-one head: sorts the detections by descending score and suppresses none."""

    def __call__(self, candidates: Poses) -> Poses:
        return self._apply_limit(candidates, np.argsort(-candidates.scores, kind="stable"))


class AutoNms(ConsensusNms):
    """Consensus NMS, which `resolve_auto_nms` replaces with NoNms for a model with only a one-to-one head."""


def resolve_auto_nms(nms: Suppressor, needs_nms: bool) -> Suppressor:
    if isinstance(nms, AutoNms) and not needs_nms:
        return NoNms(max_detections=None if nms.has_default_limit else nms.max_detections)
    return nms


def get_nms_name(nms: Suppressor) -> str:
    """Return the `nms=` choice of a suppressor, or its Python name if its class is not registered."""
    nms_type = ConsensusNms if isinstance(nms, AutoNms) else type(nms)
    names = (name for name, factory in SUPPRESSORS.items() if factory is nms_type)
    return next(names, getattr(nms, "__name__", nms_type.__name__))


SUPPRESSORS: dict[str, Callable[..., Suppressor]] = {
    "auto": AutoNms,
    "consensus": ConsensusNms,
    "box": BoxNms,
    "oks": OksNms,
    "none": NoNms,
}
