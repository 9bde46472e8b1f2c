"""The predictor, which maps ROIs of images to poses: letterbox, network, NMS and test-time augmentation."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from posenet.config.schema import PredictorSettings, build_component
from posenet.errors import UserError
from posenet.inference.backends.base import Backend, MemoryGuard, load_backend
from posenet.inference.concurrency import map_with_prefetch
from posenet.inference.nms import SUPPRESSORS, BoxNms, LimitedNms, NoNms, Suppressor, get_nms_name, resolve_auto_nms
from posenet.inference.roi import Roi
from posenet.inference.tta import MIN_REFINED_SCORE, Detector, apply_flip, apply_refine
from posenet.structures.geometry import Letterbox, scale_to_long_side
from posenet.structures.poses import Poses

log = logging.getLogger(__name__)
MIN_PARALLEL_IMAGES = 32  # fewer do not amortise the start of a worker pool


def load_predictor(settings: PredictorSettings, path: Path) -> Predictor:
    nms = build_component("nms", SUPPRESSORS, settings.nms)
    nms_free = isinstance(nms, NoNms)
    backend = load_backend(path, settings.device, settings.backend, nms_free, settings.precision, settings.graphs)
    return Predictor(backend, settings.conf, nms, settings.imgsz, refine=settings.refine, flip=settings.flip)


class Predictor:
    """Maps (H, W, 3) uint8 RGB images to poses in their pixels. `imgsz` defaults to the model's input size."""

    def __init__(
        self,
        backend: Backend,
        conf: float,
        nms: Suppressor,
        imgsz: int | None = None,
        *,
        refine: bool = False,
        flip: bool = False,
    ) -> None:
        if backend.fixed_input_size and imgsz not in (None, backend.info.imgsz):
            raise UserError(
                f"imgsz={imgsz} is not supported: this static export only runs at imgsz={backend.info.imgsz}. "
                "Export it again without static=true."
            )
        if flip and not backend.info.skeleton.flip:
            raise UserError("flip=true needs flip pairs, and this model has none. Omit it, or train with data.flip=.")
        self.backend, self.conf, self.nms = backend, conf, resolve_auto_nms(nms, backend.needs_nms)
        self.imgsz, self.refine, self.flip = imgsz or backend.info.imgsz, refine, flip
        self._min_score = min(conf, MIN_REFINED_SCORE) if refine else conf  # refinement can raise a score above conf
        self._should_report_truncation, self._memory = True, MemoryGuard(backend, self.imgsz)

    @property
    def decoding(self) -> str:
        """The decoding options, as they are reported with metrics."""
        return f"nms={get_nms_name(self.nms)}" + " refine=true" * self.refine + " flip=true" * self.flip

    def with_default_limit(self, max_detections: int | None) -> Predictor:
        """Return a predictor that keeps `max_detections` per image, unless `nms.max_detections` was set explicitly."""
        if max_detections is None or not (isinstance(self.nms, LimitedNms) and self.nms.has_default_limit):
            return self
        nms, predictor = copy.copy(self.nms), copy.copy(self)
        nms.max_detections = min(max_detections, nms.max_detections)
        predictor.nms, predictor._should_report_truncation = nms, nms.max_detections < max_detections
        return predictor

    def get_full_roi(self, width: int, height: int) -> Roi:
        """Return the ROI of a complete image, at `imgsz` or at the largest scale that fits a static input."""
        fixed_size = self.backend.fixed_input_size
        long_side = max(Letterbox.fit_inside(width, height, fixed_size).scaled_size) if fixed_size else self.imgsz
        return Roi((0, 0, width, height), scale_to_long_side(width, height, long_side))

    def predict_image(self, image: np.ndarray) -> Poses:
        return self.predict_images([image])[0]

    def predict_images(self, images: Sequence[np.ndarray]) -> list[Poses]:
        return self.predict_rois(images, [[self.get_full_roi(*image.shape[1::-1])] for image in images])

    def predict_rois(self, images: Sequence[np.ndarray], rois: Sequence[Sequence[Roi]]) -> list[Poses]:
        """Return the poses of each image, merged over its ROIs `rois[i]`. Each ROI must fit any static input."""
        tasks = [(index, roi) for index, image_rois in enumerate(rois) for roi in image_rois]
        results: list[list[Poses]] = [[] for _ in images]
        for batch in self.group_into_batches([roi for _, roi in tasks]):
            indices, batch_rois = zip(*(tasks[task_index] for task_index in batch), strict=True)
            sources = [images[index] for index in indices]
            inputs = np.stack([roi.to_input(image) for roi, image in zip(batch_rois, sources, strict=True)])
            for index, poses in zip(indices, self.predict_batch(inputs, batch_rois, sources), strict=True):
                results[index].append(poses)
        return [roi_poses[0] if len(roi_poses) == 1 else self._merge_rois(roi_poses) for roi_poses in results]

    def group_into_batches(self, rois: Sequence[Roi]) -> list[list[int]]:
        """Return batches of indices into `rois`. Each has one input size, so no result depends on its batch."""
        groups, size = defaultdict(list), self.backend.batch_size
        for index, roi in enumerate(rois):
            groups[roi.letterbox.input_size].append(index)
        return [group[start : start + size] for group in groups.values() for start in range(0, len(group), size)]

    def predict_batch(self, inputs: np.ndarray, rois: Sequence[Roi], images: Sequence[np.ndarray] = ()) -> list[Poses]:
        """Return poses in image pixels, from the ROIs' (B, H, W, 3) `inputs`. Only `refine` reads the `images`."""
        detector = Detector(self.backend, self.nms, self._min_score)
        with self._memory.guard_prediction(inputs.size // 3):
            results = [self.nms(candidates) for candidates in detector.find_candidates(inputs)]
            if self.flip:
                results = apply_flip(inputs, results, detector)
        results = [poses.transform_points(roi.to_image) for poses, roi in zip(results, rois, strict=True)]
        if self._should_report_truncation and (counts := [len(poses) for poses in results if poses.is_truncated]):
            self._should_report_truncation = False
            log.warning(
                f"An image has more than nms.max_detections={counts[0]} detections above conf={self.conf}. "
                "Those with the lowest scores are dropped. Raise nms.max_detections to keep them."
            )
        if self.refine:
            for index, (image, roi) in enumerate(zip(images, rois, strict=True)):
                poses = apply_refine(image, results[index], detector, roi.scale.mean(), self.flip)
                results[index] = poses[poses.scores > self.conf]
        return results

    @contextmanager
    def open_parallel_map(self, image_count: int) -> Iterator[Callable[..., Iterator[Any]]]:
        """Yield an ordered `map` for functions that predict, on worker threads if `image_count` is large enough."""
        if image_count < MIN_PARALLEL_IMAGES:
            yield map
        else:
            with self.backend.create_worker_pool() as pool:
                yield partial(map_with_prefetch, pool)

    def _merge_rois(self, results: Sequence[Poses]) -> Poses:
        """Return the union of the poses of one image's ROIs, without duplicates. No ROI gives no poses."""
        skeleton = self.backend.info.skeleton
        shapes = {"boxes": [4], "scores": [], "pose_scores": [], "keypoints": [len(skeleton.names), 3]}
        empty = {name: np.zeros((0, *shape), "f4") for name, shape in shapes.items()} | {"classes": np.zeros(0, int)}
        columns: Any = {name: np.concatenate([empty[name], *(getattr(x, name) for x in results)]) for name in empty}
        union = Poses(**columns, skeleton=skeleton, is_truncated=any(poses.is_truncated for poses in results))
        return (self.nms if isinstance(self.nms, BoxNms) else BoxNms()).suppress_duplicates(union)
