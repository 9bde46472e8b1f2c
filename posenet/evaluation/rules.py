"""The scoring rules: sigmas, areas and detection limits. They depend on the data set and never on the model."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from posenet.config.schema import MAX_INTEGER
from posenet.data.annotations import AnnotationTable
from posenet.structures.presets import COCO_SIGMAS
from posenet.structures.skeleton import BOX_AREA_FRACTION, describe_sigmas

COCO_FILE_NAME = re.compile(r"(?:^|[/\\])(?:COCO_(?:train|val|test)201[45]_)?0{6}\d{6}\.jpg$")
COCO_MAX_SIDE = 640
DETECTIONS_PER_INSTANCE = 10


class ScoringLimits(NamedTuple):
    """The number of detections per image and class that each protocol scores."""

    keypoints: int
    bbox: int
    ultralytics: int

    def get_coco_limit(self, iou_type: str) -> int:
        return self.keypoints if iou_type == "keypoints" else self.bbox


COCO_LIMITS = ScoringLimits(keypoints=20, bbox=100, ultralytics=300)
NO_LIMITS = ScoringLimits(MAX_INTEGER, MAX_INTEGER, MAX_INTEGER)


class ScoringRules(msgspec.Struct, frozen=True, kw_only=True):
    """The value of `rules` in metrics.json."""

    sigmas: tuple[float, ...]
    sigmas_from: str  # "data.sigmas", "kpt_oks_sigmas", "preset" or "default"
    ultralytics_sigmas: tuple[float, ...]
    areas: str  # "annotated", "box" (0.53 of the box area) or "mixed"
    images: int
    scored: int  # instances that keypoint AP counts
    ignored: int  # crowds, and instances without scored keypoints
    skipped_images: int = 0
    trained_on_images: int = 0
    model_labelled: bool = False
    decoding: str | None = None  # None for a results file
    max_poses: int | None = None  # scored per image by the two COCO protocols; None if all are


def get_scoring_limits(table: AnnotationTable) -> ScoringLimits:
    """Return COCO's limits for COCO, COCO-WholeBody and CrowdPose, whose published metrics use them, and else none.

    COCO is identified by its skeleton, file names and image sizes, which its subsets and its YOLO conversion keep, and
    CrowdPose by its skeleton and `crowdIndex`. Data with more instances in an image than the limit is neither.
    """
    if table.skeleton.preset == "crowdpose":
        is_benchmark = not np.isnan(table.crowd_indices).any()
    else:
        is_benchmark = (
            table.skeleton.preset in ("coco", "wholebody")
            and table.image_sizes.max(initial=0) <= COCO_MAX_SIDE
            and all(map(COCO_FILE_NAME.search, table.file_names.tolist()))
        )
    max_instance_count = np.bincount(table.image_indices[table.is_scored]).max(initial=0)
    return COCO_LIMITS if is_benchmark and max_instance_count <= COCO_LIMITS.keypoints else NO_LIMITS


def compute_prediction_limit(table: AnnotationTable) -> int | None:
    """Return the default `nms.max_detections` for evaluating on `table`, or None if it has no labels to derive it from.

    At conf=0.001 an undertrained model gives thousands of detections per image, which cost time and memory.
    """
    if get_scoring_limits(table) == COCO_LIMITS:
        return COCO_LIMITS.ultralytics
    if not len(table.image_indices):
        return None
    return max(DETECTIONS_PER_INSTANCE * int(np.bincount(table.image_indices).max()), COCO_LIMITS.ultralytics)


def get_ultralytics_sigmas(table: AnnotationTable) -> tuple[float, ...]:
    """Return the sigmas that the data set declares, or else COCO's for a kpt_shape of [17, 3] and 1/K for any other."""
    count = len(table.skeleton.names)
    if table.sigmas_from:
        return table.skeleton.sigmas
    return COCO_SIGMAS if (table.kpt_shape or (count, 3)) == (len(COCO_SIGMAS), 3) else (1 / count,) * count


def estimate_areas(table: AnnotationTable) -> np.ndarray:
    """Return the (P,) OKS areas as a fixed fraction of the box areas, in square pixels."""
    return BOX_AREA_FRACTION * table.boxes_xywh[:, 2:].prod(1)


def get_scoring_rules(table: AnnotationTable, decoding: str | None = None) -> ScoringRules:
    is_estimated = np.isclose(table.areas, estimate_areas(table), rtol=1e-3)[table.is_scored]
    return ScoringRules(
        sigmas=table.skeleton.sigmas,
        sigmas_from=table.sigmas_from or ("preset" if table.skeleton.preset else "default"),
        ultralytics_sigmas=get_ultralytics_sigmas(table),
        # A few segmentation areas equal the estimate by coincidence.
        areas="box" if is_estimated.all() else "annotated" if is_estimated.mean() < 0.05 else "mixed",
        images=len(table.image_ids),
        scored=int(table.is_scored.sum()),
        ignored=int((~table.is_scored).sum()),
        skipped_images=table.skipped_image_count,
        trained_on_images=table.leaked_image_count,
        model_labelled=table.is_model_labelled,
        decoding=decoding,
        max_poses=COCO_LIMITS.keypoints if get_scoring_limits(table) == COCO_LIMITS else None,
    )


def describe_rules(rules: ScoringRules | Mapping[str, Any]) -> str:
    """Return the sentence that is printed with the metrics. `rules` may be as decoded from metrics.json."""
    rules = msgspec.convert(rules, ScoringRules)
    origin = {"preset": "", "default": " (the default)"}.get(rules.sigmas_from, f" (from {rules.sigmas_from})")
    of_box = f"{BOX_AREA_FRACTION} of the box"
    areas = {"annotated": "annotated areas", "box": f"areas of {of_box}", "mixed": f"areas annotated or else {of_box}"}
    leaked_count, has_other_sigmas = rules.trained_on_images, rules.ultralytics_sigmas != rules.sigmas
    clauses = [
        f"Scored on {rules.scored:,} instances in {rules.images:,} images, with {describe_sigmas(rules.sigmas)}{origin}"
        f" and {areas[rules.areas]}",
        rules.ignored and f"{rules.ignored:,} crowds and instances without keypoints are ignored",
        rules.max_poses and f"the best {rules.max_poses} poses of each image count, as in COCO's protocol",
        has_other_sigmas and f"the ultralytics protocol has {describe_sigmas(rules.ultralytics_sigmas)}",
        rules.decoding and f"decoded with {rules.decoding}",
        rules.skipped_images and f"{rules.skipped_images:,} invalid images are skipped",
        rules.model_labelled and "the labels are a model's output",
        leaked_count and f"{leaked_count:,} of the images are training images too, so these are trained-on scores",
    ]
    return "; ".join(str(clause) for clause in clauses if clause) + "."
