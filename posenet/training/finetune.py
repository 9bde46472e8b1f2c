"""The defaults of a fine-tune, derived from its labels and its weights. docs/finetuning.md explains each rule."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from posenet.checkpoints.storage import Checkpoint
from posenet.data.annotations import AnnotationTable
from posenet.structures.geometry import box_xywh_to_xyxy, measure_headings
from posenet.structures.keypoint_matching import PERSON, match_keypoints
from posenet.training import distributed
from posenet.training.inputs import TrainingData
from posenet.training.settings import TrainSettings

PAPER_MODELS = ("yolov8", "ee_yolov8", "subway", "subway_lite")
EARLY_LAYERS = ("backbone.stem", "backbone.stages.p2", "backbone.stages.p3")
LARGE_DATASET_SIZE = 1000  # images
PRETRAINED_LR_MULTIPLIER, SHORT_RUN_EPOCHS = 0.1, 30
MIN_UPRIGHTNESS = 0.6  # humans have 0.8, and animals filmed from above 0.2 to 0.4
MAX_AXIS_STD_DEGREES = 45  # above it, the instances have no common axis
CROP_TO_EXTENT_RATIO = 2  # leaves a margin for scaling, translation and context
MIN_CROP, MAX_CROP = 0.5, 0.8
MIN_CROP_PIXELS = 128  # four anchor points at the largest stride
TRAIN_TO_VAL_IMAGE_RATIO = 30  # keeps validation under 5% of the time
MIN_VALIDATION_COUNT = 5

Rules = Iterator[tuple[str, Mapping[str, object]]]  # each is a reason, and values in the override syntax


def derive_overrides(settings: TrainSettings, data: TrainingData, weights: Checkpoint, model: str | None) -> Rules:
    """Yield the defaults that do not conflict with `settings`. `model` is the `model=` override, if there is one."""
    table, keypoint_count, image_count = data.train, len(data.train.skeleton.names), len(data.images)
    new_count = keypoint_count - len(match_keypoints(table.skeleton, weights.info.skeleton))
    if model not in PAPER_MODELS:
        if new_count:
            yield f"{new_count} of the {keypoint_count} keypoints are new and start far off", {"term": "pull"}
        yield "scores should rank poses, not boxes", {"assigner": "pose_aligned"}
    if not _is_pretrained_on_subject(weights, table, new_count):
        if model not in PAPER_MODELS and new_count and settings.network.head["name"] == "yolov8":
            yield "heatmaps learn new keypoints from fewer images than regression does", {"head": "heatmap"}
        yield from _derive_for_new_subject(settings, data, weights)
    elif not new_count and image_count < LARGE_DATASET_SIZE and "classes" in weights.network.head.towers():
        values = {"optimizer.lr": 0.001, "loaded.lr_share": 0.02, "loaded.at_full_rate": "[head.classes]"}
        yield f"{image_count} images would degrade the pretrained keypoints", values
    interval = math.ceil(TRAIN_TO_VAL_IMAGE_RATIO * len(data.val.image_ids) / image_count)
    if (interval := min(interval, settings.epochs // MIN_VALIDATION_COUNT)) > 1:
        yield "an epoch is short compared with a validation", {"val_every": interval}


def _is_pretrained_on_subject(weights: Checkpoint, table: AnnotationTable, new_keypoint_count: int) -> bool:
    """Return whether `weights` have a published skeleton of this subject, and so had far more training data."""
    has_person_class = any(PERSON.fullmatch(name.casefold()) for name in table.class_names)
    is_mostly_matched = new_keypoint_count <= len(table.skeleton.names) / 2
    return bool(weights.info.skeleton.preset) and (not new_keypoint_count or (has_person_class and is_mostly_matched))


def _derive_for_new_subject(settings: TrainSettings, data: TrainingData, weights: Checkpoint) -> Rules:
    image_count = len(data.images)
    if settings.loaded.update_statistics is not False:  # with frozen statistics, these learning rates diverge
        multiplier = _compute_pretrained_lr_multiplier(image_count, settings.epochs)
        values = {"loaded.lr_share": multiplier, "loaded.at_full_rate": "[head]", "loaded.update_statistics": "true"}
        yield "the weights were not pretrained on a large data set of this subject", values
    yield from _derive_rotation(settings, data.train)
    if image_count >= LARGE_DATASET_SIZE:
        return
    has_early_layers = set(EARLY_LAYERS) <= dict(weights.network.named_modules()).keys()
    if has_early_layers and settings.network.backbone["name"] == weights.network.spec.backbone["name"]:
        yield f"{image_count} images are too few to train the early layers", {"freeze": f"[{','.join(EARLY_LAYERS)}]"}
    yield "BatchNorm statistics would lag behind the weights in a short run", {"average.batch_norm_momentum": 0.3}
    if (batch := _find_balanced_batch_size(image_count, settings.batch)) < settings.batch < image_count:
        yield "each epoch would end on a nearly empty batch", {"batch": batch}
    yield from _derive_cropping(settings, data.train)


def _compute_pretrained_lr_multiplier(image_count: int, epoch_count: int) -> float:
    """Return `loaded.lr_share`. To limit overfitting, it decays as 1/sqrt(`epoch_count`) on a small data set."""
    if image_count >= LARGE_DATASET_SIZE or epoch_count <= SHORT_RUN_EPOCHS:
        return PRETRAINED_LR_MULTIPLIER
    return round(PRETRAINED_LR_MULTIPLIER * math.sqrt(SHORT_RUN_EPOCHS / epoch_count), 3)


def _find_balanced_batch_size(image_count: int, max_size: int) -> int:
    """Return the largest batch size that leaves an epoch's last batch, which takes a full step, at least half full."""
    sizes = range(distributed.get_world_size(), max_size + 1, distributed.get_world_size())
    return max((size for size in sizes if -image_count % size <= size / 2), default=max_size)


def _derive_rotation(settings: TrainSettings, table: AnnotationTable) -> Rules:
    """Yield a rotation augmentation that covers the orientations of the labelled instances, and no more."""
    headings, augment = measure_headings(table.keypoints[table.has_keypoints]), settings.augment
    if not headings or "rotate" not in augment.transforms:
        return
    degrees = min(5 * round(headings.axis_std_degrees / 5), MAX_AXIS_STD_DEGREES)
    can_flip = table.skeleton.flip and augment.flip and "flip_vertical" in augment.transforms
    if headings.uprightness >= MIN_UPRIGHTNESS:
        yield "the instances have a common orientation", {"augment.rotate": degrees}
    elif headings.axis_std_degrees <= MAX_AXIS_STD_DEGREES and can_flip:
        yield "the instances point both ways along one axis", {"augment.rotate": degrees, "augment.flip_vertical": 0.5}
    else:
        yield "the instances have arbitrary orientations", {"augment.rotate": 180}


def _derive_cropping(settings: TrainSettings, table: AnnotationTable) -> Rules:
    values: dict[str, float] = {"augment.mosaic": 0, "augment.scale": 0.25, "augment.shrink": 0}
    yield "a short run learns more from untruncated instances", values
    median_extent, large_extent = np.quantile(_measure_instance_extents(table), [0.5, 0.9]).tolist()
    min_crop = max(MIN_CROP, MIN_CROP_PIXELS / settings.imgsz)
    if (crop := max(CROP_TO_EXTENT_RATIO * large_extent, min_crop)) <= MAX_CROP:
        values = {"augment.crop": round(crop, 2), "augment.focus": 0.8, "augment.shift": 0.2}
        yield "the instances cover a small fraction of their images", values
    elif max(median_extent, min_crop) <= MAX_CROP:
        yield "most images have a margin around their instances", {"augment.crop": MAX_CROP, "augment.focus": 0.8}


def _measure_instance_extents(table: AnnotationTable) -> np.ndarray:
    """Return the side of the square around each labelled image's instances, as a fraction of its long side."""
    boxes, indices = box_xywh_to_xyxy(table.boxes_xywh), table.keypoint_image_indices
    extents = [np.ptp(boxes[table.get_instance_indices(index)].reshape(-1, 2), axis=0).max() for index in indices]
    return extents / table.image_sizes[indices].max(1)
