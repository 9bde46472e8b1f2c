"""An evaluation's images: precision-recall curves, error types by keypoint, and crops of the worst mistakes."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from posenet.data.annotations import AnnotationTable
from posenet.evaluation.detections import Detections
from posenet.evaluation.error_analysis import ERROR_TYPES, NEAR_MISS, UNLABELLED, ErrorAnalysis
from posenet.evaluation.matching import THRESHOLDS
from posenet.evaluation.protocols import RECALL_POINTS
from posenet.media.drawing import MIN_DRAWN_SCORE
from posenet.structures.geometry import box_xywh_to_xyxy
from posenet.structures.poses import draw_tile

ERROR_COLOURS = ("#b8dcc0", "#f0c94a", "#3b7dd8", "#9a5bc4", "#d6453d")
MAX_PLOTTED_KEYPOINTS = 150
MISTAKE_COUNT, MAX_MISTAKE_OKS = 12, 0.9
CROP_SCALE, TILE_SIZE = 1.5, 256  # a crop's side as a multiple of the box's longer side, and its drawn size in pixels


class Mistake(NamedTuple):
    image_index: int
    box_xywh: np.ndarray
    caption: str
    instance_index: int | None = None
    detection_index: int | None = None


def plot_precision_recall(curves: Mapping[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(11, 5))
    margins = {"left": 0.06, "right": 0.985, "bottom": 0.1, "top": 0.94, "wspace": 0.15}  # a layout engine draws twice
    panels = figure.subplots(1, 2, gridspec_kw=margins)
    for axes, (iou_type, measure) in zip(panels, {"keypoints": "OKS", "bbox": "IoU"}.items(), strict=True):
        for index in (0, 5, 8):
            precision = curves[iou_type][index]
            axes.plot(RECALL_POINTS, precision, label=f"{measure} {THRESHOLDS[index]:.2f}: AP {precision.mean():.3f}")
        axes.set_title(f"{iou_type}, coco protocol", y=1)  # without `y`, Matplotlib measures every tick label
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=90)


def plot_errors(summary: Mapping[str, Any], path: Path) -> None:
    """Plot the error types, PCK and median error of each keypoint. `summary` is `errors` of metrics.json."""
    keypoints = [(name, values) for name, values in summary["joints"].items() if values["labelled"]]
    rows = [("all", summary["all"])] * bool(keypoints) + keypoints[:MAX_PLOTTED_KEYPOINTS]
    height = 1.5 + 0.22 * max(len(rows), 3)
    figure = Figure(figsize=(11, height))
    margins = {"left": 0.17, "right": 0.98, "bottom": 0.6 / height, "top": 1 - 0.8 / height, "wspace": 0.12}
    bar_axes, pck_axes, error_axes = panels = figure.subplots(1, 3, width_ratios=(3, 1, 1), gridspec_kw=margins)
    positions, starts = np.arange(len(rows)), np.zeros(len(rows))
    for error_type, colour in zip(ERROR_TYPES, ERROR_COLOURS, strict=True):
        widths = [100 * values[error_type] for _, values in rows]
        bar_axes.barh(positions, widths, left=starts, color=colour, label=error_type.replace("_", " "))
        starts += widths
    pck_axes.barh(positions, [100 * values["PCK"] for _, values in rows], color="#777777")
    error_axes.barh(positions, [values["median_error"] for _, values in rows], color="#777777")
    for axes in panels:
        axes.set(yticks=[], ylim=(max(len(rows), 1) - 0.5, -0.5))
    bar_axes.set_yticks(positions, [name[:24] for name, _ in rows], parse_math=False)
    bar_axes.set(xlabel="% of the labelled keypoints", xlim=(0, 100))
    pck_axes.set(xlabel=f"PCK@{summary['pck_threshold']}, %", xlim=(0, 100))
    error_axes.set(xlabel="median error, pixels")
    if rows:
        bar_axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(ERROR_TYPES), frameon=False, borderaxespad=0)
    title = f"Keypoints of the {summary['found']:,} instances that were found; {summary['missed']:,} were missed"
    figure.suptitle(title, y=1 - 0.12 / height)
    figure.savefig(path, dpi=90)


def draw_predictions(table: AnnotationTable, detections: Detections, image_index: int) -> np.ndarray:
    drawn = detections.select((detections.images == image_index) & (detections.scores >= MIN_DRAWN_SCORE))
    boxes, captions = box_xywh_to_xyxy(drawn.boxes_xywh), [f"{score:.2f}" for score in drawn.scores]
    title = f"image {table.image_ids[image_index]}: predicted"
    return draw_tile(table.load_image(image_index), boxes, drawn.keypoints, table.skeleton, captions, title)


def draw_mistake(mistake: Mistake, table: AnnotationTable, detections: Detections) -> list[np.ndarray]:
    """Return two RGB tiles of the crop around `mistake`: one with the labels and one with the prediction."""
    image_index, box, caption, instance_index, detection_index = mistake
    image = table.load_image(image_index)
    size = np.array(image.shape[1::-1])
    side = np.minimum(max(round(CROP_SCALE * box[2:].max()), 32), size)
    corner = (box[:2] + box[2:] / 2 - side / 2).clip(0, size - side).astype(int)
    crop = np.ascontiguousarray(image[corner[1] : corner[1] + side[1], corner[0] : corner[0] + side[0]])

    def draw_crop(boxes_xywh: np.ndarray, keypoints: np.ndarray, title: str) -> np.ndarray:
        boxes = box_xywh_to_xyxy(boxes_xywh) - np.tile(corner, 2)
        return draw_tile(crop, boxes, keypoints - (*corner, 0), table.skeleton, title=title, size=TILE_SIZE)

    rows = table.get_instance_indices(image_index) if instance_index is None else np.array([instance_index])
    is_confident = (detections.images == image_index) & (detections.scores >= MIN_DRAWN_SCORE)
    drawn = detections.select(is_confident if detection_index is None else np.array([detection_index]))
    if instance_index is not None and detection_index is not None:
        drawn.keypoints[..., 2] = table.keypoints[rows, :, 2]  # draw the scored keypoints, whatever their confidence
    labels = draw_crop(table.boxes_xywh[rows], table.keypoints[rows], f"image {table.image_ids[image_index]}: labels")
    return [labels, draw_crop(drawn.boxes_xywh, drawn.keypoints, caption)]


def select_worst_mistakes(errors: ErrorAnalysis, detections: Detections) -> list[Mistake]:
    """Return confident inaccurate poses, large missed instances and confident false positives, interleaved 2:1:1.

    An image contributes a second mistake only after every other candidate image has contributed one.
    """
    poses = _iterate_inaccurate_poses(errors, detections)
    rounds = itertools.zip_longest(poses, poses, _iterate_misses(errors), _iterate_false_positives(errors, detections))
    candidates = list(filter(None, itertools.chain.from_iterable(itertools.islice(rounds, 4 * MISTAKE_COUNT))))
    image_indices = [mistake.image_index for mistake in candidates]
    order = sorted(range(len(candidates)), key=lambda index: image_indices[:index].count(image_indices[index]))
    return [candidates[index] for index in order[:MISTAKE_COUNT]]


def _iterate_inaccurate_poses(errors: ErrorAnalysis, detections: Detections) -> Iterator[Mistake]:
    # Weighted by the labelled fraction, since an instance with few labelled keypoints is uninformative.
    table, rows, fractions = errors.table, errors.detection_indices, (errors.error_types != UNLABELLED).mean(1)
    order = np.argsort(-detections.scores[rows] * (1 - errors.oks) * fractions, kind="stable")
    for row in order[errors.oks[order] < MAX_MISTAKE_OKS]:
        counts = np.bincount(errors.error_types[row].clip(min=0), minlength=len(ERROR_TYPES))[NEAR_MISS:]
        index, error_type = errors.instance_indices[row], ERROR_TYPES[NEAR_MISS + int(counts.argmax())]
        caption = f"OKS {errors.oks[row]:.2f}: {error_type.replace('_', ' ')} x{counts.max()}"
        yield Mistake(table.image_indices[index], table.boxes_xywh[index], caption, index, rows[row])


def _iterate_misses(errors: ErrorAnalysis) -> Iterator[Mistake]:
    table, indices = errors.table, errors.missed_indices
    weights = table.areas[indices] * (table.keypoints[indices, :, 2] > 0).sum(1)
    for index in indices[np.argsort(-weights, kind="stable")]:
        yield Mistake(table.image_indices[index], table.boxes_xywh[index], "not found", index)


def _iterate_false_positives(errors: ErrorAnalysis, detections: Detections) -> Iterator[Mistake]:
    indices = errors.false_positive_indices[detections.scores[errors.false_positive_indices] >= MIN_DRAWN_SCORE]
    for index in indices[np.argsort(-detections.scores[indices], kind="stable")]:
        caption = f"false positive, {detections.scores[index]:.2f}"
        yield Mistake(detections.images[index], detections.boxes_xywh[index], caption, detection_index=index)
