"""AP, AR, precision and recall under the three protocols that docs/evaluation.md compares."""

from dataclasses import dataclass

import numpy as np

from posenet.data.annotations import AnnotationTable
from posenet.evaluation.detections import Detections
from posenet.evaluation.matching import THRESHOLDS, CandidatePairs, match_detections
from posenet.evaluation.rules import estimate_areas, get_ultralytics_sigmas

Metrics = dict[str, dict[str, dict[str, float]]]  # by protocol, IoU type ("keypoints" or "bbox") and metric name
UNDEFINED = -1.0  # pycocotools' value for a size range without instances
AREA_RANGES = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}
SIZES = {"keypoints": ("", "m", "l"), "bbox": ("", "s", "m", "l")}
CROWDING_LEVELS, CROWDING_BOUNDS = ("easy", "medium", "hard"), (0.2, 0.8)  # as in xtcocotools
INDEX_50, INDEX_75 = 0, 5  # into THRESHOLDS
RECALL_POINTS, CONFIDENCE_POINTS = np.linspace(0, 1, 101), np.linspace(0, 1, 1000)
F1_SMOOTHING_POINTS = 101
# In the order of pycocotools' `stats`.
METRIC_NAMES = {
    "keypoints": ("AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl"),
    "bbox": ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR", "ARs", "ARm", "ARl"),
}


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    precision_curves: dict[str, np.ndarray]  # by IoU type: (thresholds, 101 recalls) under the `coco` protocol
    classes: dict[str, dict[str, float]]  # the `coco` protocol's AP by class name and IoU type; empty for one class
    crowding: dict[str, float]  # CrowdPose's keypoint AP on easy, medium and hard images
    matches: dict[str, CocoMatches]  # by IoU type


def evaluate_detections(table: AnnotationTable, detections: Detections) -> Evaluation:
    """Score `detections` under all three protocols. Poses are ranked by `pose_scores`, and boxes by `scores`."""
    pose_pairs = box_pairs = CandidatePairs(table, detections, detections.scores)
    if not np.array_equal(detections.scores, detections.pose_scores):
        pose_pairs = CandidatePairs(table, detections, detections.pose_scores)
    matches = {"keypoints": CocoMatches(pose_pairs, "keypoints"), "bbox": CocoMatches(box_pairs, "bbox")}
    all_images = np.ones(len(table.image_ids), bool)
    labelled_images = np.isin(np.arange(len(all_images)), table.keypoint_image_indices)
    metrics: Metrics = {"coco": {}, "coco_labelled": {}, "ultralytics": {}}
    curves = {}
    for iou_type, coco in matches.items():
        metrics["coco"][iou_type], curves[iou_type] = summary = coco.compute_metrics(all_images)
        summary = summary if labelled_images.all() else coco.compute_metrics(labelled_images)
        metrics["coco_labelled"][iou_type] = dict(summary[0])
        # Ultralytics' validator scores all of a YOLO data set. Of COCO it receives only the instances with keypoints.
        masks = (all_images, ~table.is_crowd) if table.kpt_shape else (labelled_images, table.has_keypoints)
        metrics["ultralytics"][iou_type] = _compute_ultralytics_metrics(coco, *masks)

    class_ap = {key: coco.compute_class_ap() for key, coco in matches.items()} if len(table.class_names) > 1 else {}
    classes = {
        table.class_names[index]: {iou_type: values.get(index, UNDEFINED) for iou_type, values in class_ap.items()}
        for index in class_ap.get("bbox", ())
    }
    crowding = {}
    if not np.isnan(table.crowd_indices).any():
        levels, coco = np.digitize(table.crowd_indices, CROWDING_BOUNDS), matches["keypoints"]
        crowding = {f"AP_{name}": coco.compute_ap(levels == index) for index, name in enumerate(CROWDING_LEVELS)}
    return Evaluation(metrics, curves, classes, crowding, matches)


def compute_keypoint_metrics(table: AnnotationTable, detections: Detections) -> dict[str, float]:
    """Return only the keypoint metrics of the `coco` protocol."""
    matches = CocoMatches(CandidatePairs(table, detections, detections.pose_scores), "keypoints")
    return matches.compute_metrics(np.ones(len(table.image_ids), bool))[0]


class CocoMatches:
    """For each size range, the counted instances and the (thresholds, detections) true and false positives.

    `image_counts` is (I,): how often each image is in the scored data set. A mask selects a subset of the images.
    """

    def __init__(self, pairs: CandidatePairs, iou_type: str) -> None:
        self.pairs, self.iou_type, self.limit = pairs, iou_type, pairs.limits.get_coco_limit(iou_type)
        table, is_within_limit = pairs.table, pairs.ranks < self.limit
        is_requested = is_within_limit[pairs.detection_indices]
        if iou_type == "keypoints":
            self.similarity = pairs.compute_oks(table.skeleton.sigmas, table.areas, is_requested)
        else:
            self.similarity = pairs.iou * is_requested
        is_eligible = table.is_scored if iou_type == "keypoints" else ~table.is_crowd
        self.is_counted, self.is_true_positive, self.is_false_positive = {}, {}, {}
        detection_areas = pairs.boxes_xywh[:, 2:].prod(1)
        for size in SIZES[iou_type]:
            low, high = AREA_RANGES[size]
            self.is_counted[size] = is_eligible & (table.areas >= low) & (table.areas <= high)
            matches = match_detections(pairs, self.similarity, ~self.is_counted[size])
            if not size:
                self.matches_at_50 = matches[INDEX_50].copy()  # each detection's instance index, or -1
            self.is_true_positive[size] = np.append(self.is_counted[size], False).take(matches)
            is_in_range = (detection_areas >= low) & (detection_areas <= high)
            self.is_false_positive[size] = (matches < 0) & is_in_range & is_within_limit

    def compute_metrics(self, image_counts: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
        """Return COCO's metrics, and the (thresholds, 101) precision over all sizes, averaged over the classes."""
        metrics, curves = {}, {size: self._accumulate_curves(image_counts, size) for size in SIZES[self.iou_type]}
        for size, (precision, recall) in curves.items():
            metrics[f"AP{size}"], metrics[f"AR{size}"] = _compute_mean(precision), _compute_mean(recall[..., -1])
        precision, recall = curves[""]
        metrics["AR1"], metrics["AR10"] = _compute_mean(recall[..., 0]), _compute_mean(recall[..., 1])
        for suffix, index in (("50", INDEX_50), ("75", INDEX_75)):
            metrics[f"AP{suffix}"] = _compute_mean(precision[:, index])
            metrics[f"AR{suffix}"] = _compute_mean(recall[:, index, -1])
        return {name: metrics[name] for name in METRIC_NAMES[self.iou_type]}, precision.sum(0) / max(len(precision), 1)

    def compute_ap(self, image_counts: np.ndarray) -> float:
        return _compute_mean(self._accumulate_curves(image_counts, "")[0])

    def compute_class_ap(self) -> dict[int, float]:
        """Return the AP by class index, for the classes that have counted instances."""
        classes = np.unique(self.pairs.table.classes[self.is_counted[""]]).tolist()
        precision = self._accumulate_curves(np.ones(len(self.pairs.table.image_ids), bool), "")[0]
        return dict(zip(classes, map(_compute_mean, precision), strict=True))

    def _accumulate_curves(self, image_counts: np.ndarray, size: str) -> tuple[np.ndarray, np.ndarray]:
        """Return precision (classes, thresholds, 101) and recall (classes, thresholds, limits of 1, 10 and `limit`)."""
        pairs, table, limits = self.pairs, self.pairs.table, np.array([[1], [10], [self.limit]])
        instance_counts = np.bincount(table.classes, self.is_counted[size] * image_counts[table.image_indices])
        repeats = image_counts[pairs.image_indices] * (pairs.ranks < self.limit)
        ranked, precision, recall = np.repeat(pairs.score_order, repeats[pairs.score_order]), [], []
        for class_index in np.flatnonzero(instance_counts):
            rows, instance_count = ranked[pairs.classes[ranked] == class_index], instance_counts[class_index]
            for is_true, is_false in zip(self.is_true_positive[size], self.is_false_positive[size], strict=True):
                is_true, is_false = is_true.take(rows), is_false.take(rows)
                precision.append(_compute_coco_precision(is_true[is_true | is_false], instance_count))
                recall.append((pairs.ranks[rows[is_true]] < limits).sum(1) / instance_count)
        shape = (-1, len(THRESHOLDS))
        return np.reshape(precision, (*shape, len(RECALL_POINTS))), np.reshape(recall, (*shape, len(limits)))


def _compute_coco_precision(is_true_positive: np.ndarray, instance_count: int) -> np.ndarray:
    """Return the precision envelope at RECALL_POINTS. Only true positives can be its corners."""
    detection_counts = np.flatnonzero(is_true_positive) + 1
    true_counts = np.arange(1, len(detection_counts) + 1)
    envelope = _compute_envelope(np.append(true_counts / (detection_counts + np.spacing(1)), 0))
    return envelope[np.searchsorted(true_counts / instance_count, RECALL_POINTS)]


def _compute_ultralytics_metrics(coco: CocoMatches, image_mask: np.ndarray, is_counted: np.ndarray) -> dict[str, float]:
    """Return the metrics of Ultralytics' validator for the (I,) `image_mask` and the (P,) instances `is_counted`."""
    pairs, table = coco.pairs, coco.pairs.table
    if coco.iou_type == "keypoints":
        has_keypoints = table.has_keypoints[pairs.instance_indices]
        similarity = pairs.compute_oks(get_ultralytics_sigmas(table), estimate_areas(table), has_keypoints)
    else:
        similarity = pairs.iou * is_counted[pairs.instance_indices]
    is_true_positive = match_detections(pairs, similarity, ~is_counted) >= 0
    ranked = pairs.score_order[image_mask[pairs.image_indices[pairs.score_order]]]
    instance_counts = np.bincount(table.classes[is_counted])
    classes = np.flatnonzero(instance_counts)
    ap, curves = np.zeros((len(classes), len(THRESHOLDS))), np.zeros((len(classes), 2, len(CONFIDENCE_POINTS)))
    for index, class_index in enumerate(classes):
        if not len(rows := ranked[pairs.classes[ranked] == class_index]):
            continue
        true_counts = is_true_positive.take(rows, axis=1).cumsum(1)
        precision, recall = true_counts / np.arange(1, len(rows) + 1), true_counts / instance_counts[class_index]
        ap[index] = np.trapezoid([*map(_interpolate_precision, precision, recall)], RECALL_POINTS)
        curves[index, 0] = np.interp(-CONFIDENCE_POINTS, -pairs.scores[rows], precision[INDEX_50], left=1)
        curves[index, 1] = np.interp(-CONFIDENCE_POINTS, -pairs.scores[rows], recall[INDEX_50], left=0)
    metrics = {"AP": _compute_mean(ap), "AP50": _compute_mean(ap[:, INDEX_50]), "AP75": _compute_mean(ap[:, INDEX_75])}
    return metrics | dict(zip("PR", _select_best_f1(curves) if len(classes) else [UNDEFINED] * 2, strict=True))


def _interpolate_precision(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    """Return the precision envelope, linearly interpolated at RECALL_POINTS and 0 beyond the last recall."""
    envelope = _compute_envelope(np.concatenate([[1], precision, [0, 0]]))
    return np.interp(RECALL_POINTS, np.concatenate([[0], recall, [recall[-1], 1]]), envelope) * (recall[-1] > 0)


def _select_best_f1(curves: np.ndarray) -> list[float]:
    """Return the mean precision and recall of (classes, 2, 1000) `curves` at the confidence of the best smoothed F1."""
    f1 = (2 * curves.prod(1) / (curves.sum(1) + 1e-16)).mean(0)
    padded = np.pad(f1, F1_SMOOTHING_POINTS // 2, mode="edge")
    return curves[..., np.convolve(padded, np.ones(F1_SMOOTHING_POINTS), mode="valid").argmax()].mean(0).tolist()


def _compute_envelope(precision: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(precision[::-1])[::-1]


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else UNDEFINED
