"""Prediction on the images of an annotation table."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from posenet.data.annotations import AnnotationTable
from posenet.errors import UserError
from posenet.evaluation.detections import Detections
from posenet.evaluation.rules import compute_prediction_limit
from posenet.inference.concurrency import map_with_prefetch
from posenet.inference.predictor import Predictor
from posenet.structures import keypoint_matching
from posenet.structures.geometry import Letterbox
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import Poses

BatchCallback = Callable[[Sequence[int], Sequence[Letterbox]], None]  # image indices and their letterboxes
LoadedBatch = tuple[list[int], np.ndarray, list[np.ndarray]]  # image indices, network inputs and source images
DECODING_THREAD_COUNT = 4


def predict_table(predictor: Predictor, table: AnnotationTable) -> Detections:
    return join_shards(predictor.backend.info, table, [predict_shard(predictor, table)])


def predict_shard(
    predictor: Predictor, table: AnnotationTable, shard: slice = slice(None), after_batch: BatchCallback | None = None
) -> dict[int, Poses]:
    """Return the poses by image index for the `shard` of the batches. `after_batch` runs on the predicting thread."""
    match_classes(predictor.backend.info, table)
    predictor = predictor.with_default_limit(compute_prediction_limit(table))
    rois = [predictor.get_full_roi(width, height) for width, height in table.image_sizes.tolist()]
    batches = predictor.group_into_batches(rois)[shard]

    def load_batch(indices: list[int]) -> LoadedBatch:
        inputs, images = [], []
        for index in indices:
            image = table.load_image(index)
            inputs.append(rois[index].letterbox.apply(image))
            if predictor.refine:  # source images can be large, and nothing else reads them
                images.append(image)
        return indices, np.stack(inputs), images

    def predict_batch(batch: LoadedBatch) -> dict[int, Poses]:
        indices, inputs, images = batch
        results = predictor.predict_batch(inputs, [rois[index] for index in indices], images)
        if after_batch:
            after_batch(indices, [rois[index].letterbox for index in indices])
        return dict(zip(indices, results, strict=True))

    poses, image_count = dict[int, Poses](), sum(map(len, batches))
    progress = tqdm(total=image_count, desc="validating", unit="image", leave=False, disable=bool(shard.start) or None)
    with ThreadPoolExecutor(DECODING_THREAD_COUNT) as pool, predictor.open_parallel_map(image_count) as run, progress:
        for batch_poses in run(predict_batch, map_with_prefetch(pool, load_batch, batches)):
            poses |= batch_poses
            progress.update(len(batch_poses))
    return poses


def join_shards(info: ModelInfo, table: AnnotationTable, shards: Sequence[dict[int, Poses]]) -> Detections:
    """Return the detections of all shards, with the table's class indices and keypoint order."""
    poses, class_indices = ChainMap(*shards), match_classes(info, table)
    detections = Detections.from_poses([poses[index] for index in range(len(table.image_ids))], class_indices)
    if (keypoint_indices := match_model_keypoints(info, table)) != list(range(len(info.skeleton.names))):
        detections = replace(detections, keypoints=detections.keypoints[:, keypoint_indices])
    return detections.select(detections.classes >= 0) if (detections.classes < 0).any() else detections


def match_model_keypoints(info: ModelInfo, table: AnnotationTable) -> list[int]:
    """Return the model's keypoint index for each keypoint of the table."""
    if (indices := keypoint_matching.match_keypoints_for_evaluation(table.skeleton, info.skeleton)) is None:
        mismatch_reason = keypoint_matching.describe_keypoint_mismatch(table.skeleton, info.skeleton)
        raise UserError(f"{table.source} does not label the model's keypoints. {mismatch_reason}")
    return indices


def match_classes(info: ModelInfo, table: AnnotationTable) -> np.ndarray:
    """Return the table's class index for each class of the model, or -1. Raise if classes or keypoints mismatch."""
    match_model_keypoints(info, table)
    if not (matches := keypoint_matching.match_class_names(table.class_names, info.classes)):
        raise UserError(
            f"{table.source} has the classes {list(table.class_names[:10])}, and none of the model's, "
            f"{list(info.classes[:10])}. Use the same names. A single-class model accepts any one class that "
            "data.categories=[NAME] selects."
        )
    class_indices = np.full(len(info.classes), -1)
    class_indices[list(matches.values())] = list(matches)
    return class_indices
