"""The pipeline of one source, and the loop that runs any number of pipelines on one predictor.

Scheduler -> Pipeline.select_rois -> Predictor.predict_rois -> Pipeline.process_prediction -> stages -> writers

Only inference and the decoding of image files run in worker threads. Each source's frames are processed in order.
"""

import logging
import operator
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from posenet.config.schema import StreamSettings
from posenet.errors import UserError
from posenet.inference.concurrency import PREFETCH_COUNT
from posenet.inference.predictor import MIN_PARALLEL_IMAGES, Predictor
from posenet.inference.roi import Roi
from posenet.media.video import Frame
from posenet.structures.poses import Poses
from posenet.video.motion import MotionDetector
from posenet.video.results import FrameResult, Statistics
from posenet.video.scheduler import FrameArrival, Scheduler, SourceEnd, SourceEvent, SourceFailure, read_image_frame
from posenet.video.sources import Source, SourceGroup, resolve_sources

log = logging.getLogger(__name__)
CAMERA_PREFETCH_COUNT = 1  # in batches. It keeps two workers busy, and more would only add latency
MAX_EXTRA_BATCH_EVENTS = 3  # events that need no inference, such as still frames
MIN_WARM_UP_BATCHES = 2  # one for each worker thread, whose first call allocates buffers or starts a runtime

PipelineEvent = FrameResult | SourceFailure | SourceEnd


class RoiSelector(Protocol):
    # If true, a frame waits for the result of the frame before it. Otherwise frames are prefetched, which is faster.
    needs_previous_result: bool

    def select_rois(self, frame: Frame, previous_result: FrameResult | None) -> Sequence[Roi]:
        """Return the regions of `frame` to run inference on, or none to reuse the previous detections.

        `previous_result` is None for the first frame, and always without `needs_previous_result`.
        """


class Stage(Protocol):
    def process_poses(self, poses: Poses, frame: Frame) -> Poses: ...


class Writer(Protocol):
    def write(self, result: FrameResult) -> None: ...
    def close(self) -> None: ...


@dataclass
class FullFrameSelector:
    """Selects the full frame, or no ROI if the `motion_detector` finds the frame unchanged."""

    predictor: Predictor
    motion_detector: MotionDetector | None = None
    needs_previous_result: bool = False

    def select_rois(self, frame: Frame, previous_result: FrameResult | None) -> Sequence[Roi]:
        if self.motion_detector and not self.motion_detector.detect_change(frame.image, frame.time or 0):
            return []
        return [self.predictor.get_full_roi(frame.image.shape[1], frame.image.shape[0])]


class _Request(NamedTuple):
    source: Source
    frame: Frame
    rois: Sequence[Roi]


class _Prediction(NamedTuple):
    request: _Request
    poses: Poses
    batch_seconds: float
    is_warm_up: bool


_BatchItem = _Request | SourceEvent  # a FrameArrival is an image file not yet decoded
_Outcome = _Prediction | SourceFailure | SourceEnd
_PendingBatch = Callable[[], list[_Outcome]]  # blocks until the batch is predicted


class Pipeline:
    """Owns the state of one source: it selects each frame's ROIs, and passes the poses through stages to writers."""

    def __init__(
        self, source: Source, selector: RoiSelector, stages: Sequence[Stage] = (), writers: Sequence[Writer] = ()
    ) -> None:
        self.source, self.statistics = source, Statistics()
        self._selector, self._stages, self._writers, self._is_waiting = selector, stages, writers, False
        self._detections: Poses | None = None  # of the last frame that had ROIs
        self._previous_result: FrameResult | None = None

    def accepts_frame(self) -> bool:
        """Return False while the selector needs the result of a frame that is still being predicted."""
        return not self._is_waiting

    def select_rois(self, frame: Frame) -> Sequence[Roi]:
        self._is_waiting = self._selector.needs_previous_result
        return self._selector.select_rois(frame, self._previous_result)

    def process_prediction(self, prediction: _Prediction) -> FrameResult:
        """Run the stages and the writers on a frame's detections, and return the result."""
        (_, frame, rois), start_time = prediction.request, time.perf_counter()
        if rois or self._detections is None:
            self._detections = prediction.poses
        poses = _copy_poses(self._detections)
        for stage in self._stages:
            poses = stage.process_poses(poses, frame)
        result = FrameResult(
            source=self.source.name,
            frame=frame.number,
            time=frame.time,
            image=frame.image,
            poses=poses,
            latency=(prediction.batch_seconds if rois else 0) + time.perf_counter() - start_time,
            fps=frame.fps,
            total_frames=frame.total_frames,
            timestamp=frame.timestamp,
            still=not rois,
            is_warm_up=prediction.is_warm_up,
        )
        for writer in self._writers:
            writer.write(result)
        self.statistics.add_result(result)
        if self._is_waiting:
            self._previous_result, self._is_waiting = replace(result, poses=_copy_poses(poses)), False
        return result

    def close(self) -> None:
        _close_all(self._writers)


def build_pipeline(
    predictor: Predictor, settings: StreamSettings, source: Source, writers: Sequence[Writer] = ()
) -> Pipeline:
    """Return a pipeline with the selector and the stages that `settings` enable. An image file needs no stages."""
    stages, has_frames = list[Stage](), source.type != "image"
    if settings.track and has_frames:
        from posenet.video.tracking import KeypointSmoother, Tracker  # a slow import

        stages = [Tracker(settings.tracker), KeypointSmoother()] if settings.smooth else [Tracker(settings.tracker)]
    motion_detector = MotionDetector(predictor.imgsz, settings.refresh) if settings.skip_still and has_frames else None
    return Pipeline(source, FullFrameSelector(predictor, motion_detector), stages, writers)


def stream_results(predictor: Predictor, source: Any, settings: StreamSettings) -> Generator[FrameResult]:
    """Yield the result of each frame of `source`.

    If `source` has several entries, a failure is logged, and the first one is raised after the others have ended.
    """
    groups, first_error = resolve_sources(source, every=settings.every), None
    events = run_pipelines(predictor, groups, settings, partial(build_pipeline, predictor, settings))
    with closing(events):
        for event in events:
            if isinstance(event, FrameResult):
                yield event
            elif isinstance(event, SourceFailure):
                if len(groups) == 1:
                    raise event.error
                log.warning(event.error)
                first_error = first_error or event.error
    if first_error:
        raise first_error


def run_pipelines(
    predictor: Predictor,
    groups: Sequence[SourceGroup],
    settings: StreamSettings,
    create_pipeline: Callable[[Source], Pipeline],
) -> Generator[PipelineEvent]:
    """Run the source `groups` concurrently, and yield each result, failure and end. Every pipeline is closed."""
    sources = [source for group in groups for source in group]
    # There may be millions of image files, so their pipelines are created on demand.
    pipelines = {source.name: create_pipeline(source) for source in sources if source.type != "image"}
    with ExitStack() as stack:
        scheduler = Scheduler(groups, settings, lambda source: pipelines[source.name].accepts_frame())
        stack.callback(scheduler.close)
        pool, prefetch_count, batch_size, max_length = None, 0, 1, 1
        if _should_use_thread_pool(sources):
            pool, batch_size = stack.enter_context(predictor.backend.create_worker_pool()), predictor.backend.batch_size
            prefetch_count = CAMERA_PREFETCH_COUNT if any(source.is_camera for source in sources) else PREFETCH_COUNT
            max_length = batch_size + MAX_EXTRA_BATCH_EVENTS
        stack.callback(_close_all, pipelines.values())

        def create_batch_item(event: SourceEvent) -> _BatchItem:
            if isinstance(event, FrameArrival) and event.frame:
                return _Request(event.source, event.frame, pipelines[event.source.name].select_rois(event.frame))
            if isinstance(event, FrameArrival):
                pipelines[event.source.name] = create_pipeline(event.source)
            return event

        def submit_batch(batch: list[_BatchItem], is_warm_up: bool) -> _PendingBatch:
            task = partial(_predict_batch, predictor, pipelines, batch, is_warm_up)
            return pool.submit(task).result if pool else task

        items = (event and create_batch_item(event) for event in scheduler.events)
        batches = _collect_batches(items, batch_size, max_length)
        warm_up_count = max(MIN_WARM_UP_BATCHES, predictor.backend.warm_up_calls)
        for outcome in _dispatch_batches(batches, submit_batch, scheduler, prefetch_count, warm_up_count):
            if isinstance(outcome, _Prediction):
                yield pipelines[outcome.request.source.name].process_prediction(outcome)
                continue
            if isinstance(outcome, SourceEnd):
                pipelines.pop(outcome.source.name).close()
            yield outcome


def _should_use_thread_pool(sources: Sequence[Source]) -> bool:
    """Return whether to prefetch `sources` in a thread pool.

    False for a single camera, which has the lowest latency on all cores, and for any generator, which may block or
    reuse its buffer.
    """
    if not all(isinstance(source.images, Sequence) for source in sources):
        return False
    image_count = sum(operator.length_hint(source.images) or 1 for source in sources)
    has_video = any(source.type == "video" for source in sources)
    return has_video or sum(source.is_camera for source in sources) > 1 or image_count >= MIN_PARALLEL_IMAGES


def _collect_batches(items: Iterable[_BatchItem | None], size: int, max_length: int) -> Iterator[list[_BatchItem]]:
    """Yield lists of up to `max_length` items, of which up to `size` need inference.

    An image file ends a batch. So does None, which means that no source is ready, and then the batch may be empty.
    """
    batch, inference_count = list[_BatchItem](), 0
    for item in items:
        if item:
            batch.append(item)
        inference_count += isinstance(item, _Request) and bool(item.rois)
        if item is None or isinstance(item, FrameArrival) or inference_count >= size or len(batch) >= max_length:
            yield batch
            batch, inference_count = [], 0
    if batch:
        yield batch


def _dispatch_batches(
    batches: Iterable[list[_BatchItem]],
    submit_batch: Callable[[list[_BatchItem], bool], _PendingBatch],
    scheduler: Scheduler,
    prefetch_count: int,
    warm_up_count: int,
) -> Iterator[_Outcome]:
    """Yield the outcomes of `batches` in order. While the sources are idle, pending batches are drained."""
    pending, batch_count = deque[_PendingBatch](), 0
    for batch in batches:
        is_warm_up = batch_count < warm_up_count
        if batch:
            pending.append(submit_batch(batch, is_warm_up))
            batch_count += any(isinstance(item, _Request | FrameArrival) for item in batch)
        elif not pending:
            scheduler.wait_for_cameras()
        # The queue is drained once, so that no work on a timed frame precedes the last warm-up result.
        while is_warm_up and batch_count == warm_up_count and pending:
            yield from pending.popleft()()
        if len(pending) > (prefetch_count if batch else 0):
            yield from pending.popleft()()
    while pending:
        yield from pending.popleft()()


def _predict_batch(
    predictor: Predictor, pipelines: Mapping[str, Pipeline], batch: Sequence[_BatchItem], is_warm_up: bool
) -> list[_Outcome]:
    """Decode the image files in `batch`, run inference on all ROIs, and return the outcomes in order."""
    items = list[_Request | SourceFailure | SourceEnd]()
    for item in batch:
        if not isinstance(item, FrameArrival):
            items.append(item)
            continue
        try:
            frame = read_image_frame(item.source)
            items.append(_Request(item.source, frame, pipelines[item.source.name].select_rois(frame)))
        except UserError as error:
            items.append(SourceFailure(item.source, error))
        items.append(SourceEnd(item.source))
    requests, start_time = [item for item in items if isinstance(item, _Request)], time.perf_counter()
    images, rois = [request.frame.image for request in requests], [request.rois for request in requests]
    poses = iter(predictor.predict_rois(images, rois) if requests else ())
    seconds = time.perf_counter() - start_time
    return [
        _Prediction(item, next(poses), seconds, is_warm_up) if isinstance(item, _Request) else item for item in items
    ]


def _copy_poses(poses: Poses) -> Poses:
    """Return a deep copy, so that a caller who edits a result's arrays does not affect later frames."""
    return poses[np.arange(len(poses))]


def _close_all(resources: Iterable[Pipeline | Writer]) -> None:
    """Close every one of `resources`, even if closing another fails."""
    with ExitStack() as stack:
        for resource in resources:
            stack.callback(resource.close)
