"""Test-time augmentation (TTA): stages that take images and their poses, and return improved poses."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from posenet.inference import consensus
from posenet.inference.backends.base import Backend
from posenet.inference.consensus import compute_class_iou, compute_keypoint_errors, compute_weighted_oks, to_instances
from posenet.inference.nms import Suppressor
from posenet.inference.roi import Roi, Tile, pack_rois
from posenet.structures.geometry import MAX_STRIDE, TINY, compute_box_areas, compute_oks_terms
from posenet.structures.poses import Poses

MIN_MATCHING_IOU = 0.5
AGREEMENT_VARIANCE = 0.25  # as a multiple of the OKS variance
UNMATCHED_SCORE_FACTOR = 0.1  # scales the pose score of an instance that the second pass does not detect
MIN_REFINED_SCORE = 0.02
CROP_MARGIN = 0.14  # on each side of an instance, as a fraction of its long side
MAX_UNRECORDED_SCALE = 1.15  # within the scale augmentation of every default recipe
MIN_CROP_CANDIDATE_IOU = 0.3
MAX_COVERED_FRACTION = 0.8
CROP_SCORE_WEIGHT = 0.7  # in the geometric mean of an instance's first score and its score in the crop


class Detector(NamedTuple):
    """The components of one inference pass."""

    backend: Backend
    nms: Suppressor
    min_score: float

    def find_candidates(self, inputs: np.ndarray, flipped: bool = False) -> list[Poses]:
        """Return the candidates in (B, H, W, 3) `inputs`, in input pixels. With `flipped`, run on the flipped view."""
        if not flipped:
            return self.backend(inputs, self.min_score)
        results = self.backend(np.stack([cv2.flip(image, 1) for image in inputs]), self.min_score)
        return [_flip_poses(poses, inputs.shape[2]) for poses in results]


def apply_flip(images: np.ndarray, poses: Sequence[Poses], detector: Detector) -> list[Poses]:
    """Return the `poses` of (B, H, W, 3) network inputs, merged with those of their horizontally flipped views."""
    pairs = zip(poses, detector.find_candidates(images, flipped=True), strict=True)
    return [_merge_views(first, detector.nms(candidates)) for first, candidates in pairs]


def apply_refine(image: np.ndarray, poses: Poses, detector: Detector, scale: float, flip: bool = False) -> Poses:
    """Return `poses` with the small instances predicted again in enlarged crops of `image`.

    `poses` are in image pixels, sorted by score, from a first pass at `scale`. `flip` runs both views of each crop.
    """
    backend, sides = detector.backend, poses.boxes[:, 2:] - poses.boxes[:, :2]
    crop_size = _choose_crop_size(backend, sides[0].max() * scale) if len(poses) else 0
    is_small = (sides.max(1) * scale < crop_size) & (sides.min(1) > 0)
    if not len(indices := np.flatnonzero(is_small & (poses.scores > MIN_REFINED_SCORE))):
        return poses
    row_height = math.ceil((1 + 2 * CROP_MARGIN) * crop_size / MAX_STRIDE) * MAX_STRIDE
    row_height = min([row_height, *(backend.fixed_input_size or ())])
    rois = [_create_crop_roi(box, crop_size, row_height, image) for box in poses.boxes[indices]]
    inputs, tiles = pack_rois(image, rois, row_height, backend.fixed_input_size)
    # The flipped view is preferred, since its errors correlate less with those of the first pass.
    flips = [True, False] if flip else [bool(poses.skeleton.flip)]
    views = [[detector.find_candidates(packed[None], flipped)[0] for flipped in flips] for packed in inputs]

    scores, keypoints, pose_scores = poses.scores.copy(), poses.keypoints.copy(), poses.pose_scores.copy()
    for index, tile in zip(indices, tiles, strict=True):
        first = poses[index]
        second = _merge_views(*(detector.nms(_select_nearby(first, view, tile)) for view in views[tile.input_index]))
        merged, (crop_score,) = merge_passes(first, second, tile.roi.scale.mean() / scale)
        keypoints[index], pose_scores[index] = merged.keypoints[0], merged.pose_scores[0]
        scores[index] = max(scores[index], scores[index] ** (1 - CROP_SCORE_WEIGHT) * crop_score**CROP_SCORE_WEIGHT)
    keypoints[..., :2] = keypoints[..., :2].clip(0, image.shape[1::-1])

    # Two boxes on one instance refine to the same pose. Only the higher-scoring one may gain score.
    refined = replace(poses, keypoints=keypoints, pose_scores=pose_scores)
    penalties = _compute_duplicate_penalties(refined)
    scores = np.maximum(poses.scores, scores * penalties * ~_is_inside_higher_scoring_box(poses))
    return replace(refined, scores=scores, pose_scores=pose_scores * penalties)[np.argsort(-scores, kind="stable")]


def merge_passes(first: Poses, second: Poses, relative_scale: float = 1.0) -> tuple[Poses, np.ndarray]:
    """Return `first` with merged keypoints and pose scores, and the (N,) scores of its matches in `second`, or 0.

    Both are in the same coordinates. The second pass ran at `relative_scale` times the scale of the first.
    """
    if not len(first) or not len(second):
        return replace(first, pose_scores=UNMATCHED_SCORE_FACTOR * first.pose_scores), np.zeros_like(first.scores)
    first_weight = min(relative_scale**-2, 1)  # keypoint errors are proportional to the size of an input pixel
    variances = consensus.compute_box_variances(first.boxes, np.array(first.skeleton.sigmas, np.float32))
    iou = compute_class_iou(np, to_instances(first), to_instances(second))
    rows, columns = np.nonzero(iou > MIN_MATCHING_IOU)
    errors = compute_keypoint_errors(first.keypoints[rows], second.keypoints[columns], variances[rows])
    oks = compute_weighted_oks(np, first_weight * errors, first.keypoints[rows, :, 2] * second.keypoints[columns, :, 2])
    affinity = np.zeros_like(iou)
    affinity[rows, columns] = iou[rows, columns] * oks * (oks > consensus.MIN_VOTING_OKS)
    affinity *= np.sqrt(second.pose_scores)
    is_matched, second = affinity.any(1), second[affinity.argmax(1)]

    errors = compute_keypoint_errors(first.keypoints, second.keypoints, variances)
    weights = np.sqrt([first_weight**2 * first.pose_scores, second.pose_scores * is_matched])[..., None]
    # The mean of two distant estimates is near neither, so the lower weight decays with their distance.
    is_lower = np.array([weights[0] < weights[1], weights[0] >= weights[1]])
    weights = weights * np.where(is_lower, compute_oks_terms(np, errors / consensus.MERGING_VARIANCE), 1)
    weights *= [first.keypoints[..., 2], second.keypoints[..., 2]]
    second_fractions = weights[1] / (weights.sum(0) + TINY)
    keypoints = first.keypoints + second_fractions[..., None] * (second.keypoints - first.keypoints)

    agreement = compute_weighted_oks(np, errors / AGREEMENT_VARIANCE, keypoints[..., 2])
    matched_scores = np.sqrt(first.pose_scores * second.pose_scores) * agreement**first_weight
    pose_scores = np.where(is_matched, matched_scores, UNMATCHED_SCORE_FACTOR * first.pose_scores)
    return replace(first, keypoints=keypoints, pose_scores=pose_scores), second.scores * is_matched


def _merge_views(first: Poses, second: Poses | None = None) -> Poses:
    """Return `first`, merged with any `second` view of the same scale. Boxes and scores do not change."""
    if second is None or not len(first):
        return first
    merged, _ = merge_passes(first, second)
    return replace(merged, pose_scores=merged.pose_scores * _compute_duplicate_penalties(merged))


def _flip_poses(poses: Poses, width: int) -> Poses:
    poses = poses.transform_points(lambda points: points * (-1, 1) + (width, 0))
    flip_index = list(poses.skeleton.flip or ())
    return replace(poses, boxes=poses.boxes[:, [2, 1, 0, 3]], keypoints=poses.keypoints[:, flip_index])


def _compute_duplicate_penalties(poses: Poses) -> np.ndarray:
    """Return (N,) factors that approach 0 for a pose that duplicates one with a higher pose score."""
    instances = to_instances(poses)._replace(scores=poses.pose_scores)
    return consensus.compute_duplicate_penalties(np, instances, np.array(poses.skeleton.sigmas, np.float32))


def _choose_crop_size(backend: Backend, top_instance_size: float) -> float:
    """Return the long side, in input pixels, to which smaller instances are enlarged.

    Accuracy drops outside the sizes seen in training. If those are unknown, the top-scoring detection bounds the size.
    """
    low, high = backend.info.known_size_range or (1.0, max(MAX_UNRECORDED_SCALE * top_instance_size, 1.0))
    max_size = min(backend.fixed_input_size or [math.inf]) / (1 + 2 * CROP_MARGIN)
    return min(max(backend.info.preferred_size, low), high, max_size)


def _create_crop_roi(box: np.ndarray, crop_size: float, row_height: int, image: np.ndarray) -> Roi:
    """Return the ROI, `row_height` input pixels high, in which the long side of the xyxy `box` is `crop_size`."""
    sides, centre = box[2:] - box[:2], box.reshape(2, 2).mean(0)
    scale = crop_size / max(*sides, 1)
    half_size = np.array([sides[0] * scale + row_height - crop_size, row_height]) / scale / 2
    return Roi.from_box(np.concatenate([centre - half_size, centre + half_size]), scale, image.shape[1::-1], row_height)


def _select_nearby(instance: Poses, candidates: Poses, tile: Tile) -> Poses:
    """Return the `candidates` of a packed input that overlap `instance`, in image pixels."""
    boxes = tile.to_image(candidates.boxes.reshape(-1, 2, 2)).reshape(-1, 4)
    (iou,) = compute_class_iou(np, to_instances(instance), to_instances(candidates)._replace(boxes=boxes))
    return candidates[iou > MIN_CROP_CANDIDATE_IOU].transform_points(tile.to_image)


def _is_inside_higher_scoring_box(poses: Poses) -> np.ndarray:
    """Return an (N,) mask. Such a box is often a body part, which scores like a complete instance in a crop."""
    iou, areas = compute_class_iou(np, to_instances(poses), to_instances(poses)), compute_box_areas(poses.boxes)
    intersections = iou / (1 + iou) * (areas[:, None] + areas)
    return np.triu(intersections > MAX_COVERED_FRACTION * areas, 1).sum(0) > 0
