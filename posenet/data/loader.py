"""Training batches, each a pure function of (seed, epoch, batch index), and the worker processes that make them."""

import math
import multiprocessing
import multiprocessing.connection
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from posenet.data.annotations import KEYPOINT_INSTANCES_ONLY, AnnotationTable, LabelSettings
from posenet.data.transforms.base import Sample
from posenet.data.transforms.pipeline import Augmenter, AugmentSettings
from posenet.errors import UserError
from posenet.structures import geometry
from posenet.structures.geometry import Letterbox
from posenet.structures.skeleton import CROWD, UNKNOWN
from posenet.structures.targets import Targets
from posenet.system.resources import tune_allocator

MOSAIC_SOURCE_COUNT = 4
MAX_IMAGE_CACHE_BYTES = 1e9  # over all workers and ranks
SHARED_MEMORY_ERROR = (
    "A loader worker ran out of shared memory. Enlarge /dev/shm (in Docker, with --shm-size=8g), "
    "or reduce workers=. workers=0 uses no shared memory."
)


class Batch(NamedTuple):
    images: Tensor  # (B, S, S, 3) uint8 RGB
    targets: Targets
    hsv_gains: Tensor | None = None  # (B, 3), if the HSV jitter is deferred to the device

    def get_augmented_images(self) -> Tensor:
        return self.images if self.hsv_gains is None else apply_hsv_gains(self.images, self.hsv_gains)

    def to_tensors(self) -> list[Tensor]:
        """Return the flat list of tensors that CUDA graphs and torch.compile take."""
        return [self.images, *self.targets, *([] if self.hsv_gains is None else [self.hsv_gains])]

    @classmethod
    def from_tensors(cls, images: Tensor, *others: Tensor) -> Batch:
        field_count = len(Targets._fields)
        return cls(images, Targets(*others[:field_count]), *others[field_count:])


def apply_hsv_gains(images: Tensor, gains: Tensor) -> Tensor:
    """Multiply the hue, saturation and value of (B, H, W, 3) uint8 RGB images by (B, 3) `gains`, as HsvJitter does."""
    rgb = images.float()
    (red, green, blue), value = rgb.unbind(3), rgb.amax(3)
    chroma = value - rgb.amin(3)
    divisor = chroma.clamp(min=1)
    hue = torch.where(value == green, (blue - red) / divisor + 2, (red - green) / divisor + 4)  # in units of 60 degrees
    hue = torch.where(value == red, (green - blue) / divisor % 6, hue)

    hue_gain, saturation_gain, value_gain = gains[:, None, None].unbind(3)
    saturation = (saturation_gain * chroma / value.clamp(min=1)).clamp(max=1)
    hue, value = hue * hue_gain, (value * value_gain).clamp(max=255)
    phases = torch.stack([hue + 5, hue + 3, hue + 1], 3) % 6
    attenuation = phases.minimum(4 - phases).clamp(0, 1) * saturation[..., None]
    return (value[..., None] * (1 - attenuation)).round().to(torch.uint8)


def get_letterboxed_labels(
    table: AnnotationTable, image_index: int, letterbox: Letterbox, settings: LabelSettings = KEYPOINT_INSTANCES_ONLY
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the xyxy boxes, classes and keypoints of the instances that `settings` selects, in input pixels."""
    rows = table.get_instance_indices(image_index)
    is_required = table.has_keypoints[rows] | table.is_box_only_class[rows]
    rows = rows[is_required | np.where(table.is_crowd[rows], settings.ignore_crowds, settings.box_only_people)]
    boxes = geometry.box_xywh_to_xyxy(table.boxes_xywh[rows])
    boxes, keypoints = geometry.transform_instances(letterbox.to_input, boxes, table.keypoints[rows])
    keypoints[~table.has_keypoints[rows], :, 2] = UNKNOWN
    return boxes, np.where(table.is_crowd[rows], CROWD, table.classes[rows]), keypoints


def stack_targets(labels: Sequence[tuple[np.ndarray, ...]]) -> Targets:
    """Concatenate the (boxes, classes, keypoints) of each image."""
    boxes, classes, keypoints = (torch.from_numpy(np.concatenate(column)) for column in zip(*labels, strict=True))
    batch_indices = np.repeat(np.arange(len(labels)), [len(image_labels[0]) for image_labels in labels])
    return Targets(torch.from_numpy(batch_indices), boxes.float(), classes, keypoints.float())


@dataclass(frozen=True)
class TrainingBatches(Dataset):
    """All batches of a run, indexed by step. `batch_size` is the total over all ranks."""

    table: AnnotationTable
    image_indices: np.ndarray  # of the images to train on
    imgsz: int
    batch_size: int
    epochs: int
    augmentation: AugmentSettings
    labels: LabelSettings
    seed: int
    rank: int = 0
    world_size: int = 1
    should_defer_hsv_jitter: bool = False
    image_cache: dict[int, Sample] | None = field(default=None, repr=False)
    augmenter: Augmenter = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "augmenter", Augmenter(self.augmentation, self.imgsz, self.table.skeleton.flip))

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(len(self.image_indices) / self.batch_size)

    @property
    def mosaic_epochs(self) -> int:
        return self.epochs - self.augmentation.final_epochs_without_mosaic

    def with_image_cache(self, process_count: int, spare_bytes: float) -> TrainingBatches:
        """Enable the cache of decoded images if a full copy for each loading process fits in `spare_bytes`."""
        sizes = self.table.image_sizes[self.image_indices]
        required_bytes = 3 * self.imgsz**2 * (sizes.min(1) / sizes.max(1)).sum() * process_count * self.world_size
        should_cache = self.epochs > 1 and required_bytes < min(spare_bytes, MAX_IMAGE_CACHE_BYTES)
        return replace(self, image_cache={}) if should_cache else self

    def stream(self, first_epoch: int, workers: int, pin_memory: bool = False) -> Generator[Batch]:
        """Yield every batch from `first_epoch` to the end of the run. Workers prefetch across epochs."""
        steps = range(first_epoch * self.batches_per_epoch, self.epochs * self.batches_per_epoch)
        if workers:
            yield from map_in_workers(self.__getitem__, steps, workers, pin_memory)
        else:
            yield from DataLoader(self, batch_size=None, sampler=steps, pin_memory=pin_memory)

    def __getitem__(self, step: int) -> Batch:
        return self.make_batch(*divmod(step, self.batches_per_epoch))

    def make_batch(self, epoch: int, index: int) -> Batch:
        order = np.random.default_rng([self.seed, 0, epoch]).permutation(self.image_indices)
        rng = np.random.default_rng([self.seed, 1 + self.rank, epoch, index])
        global_indices = order[index * self.batch_size : (index + 1) * self.batch_size]
        # An epoch's last batch repeats images if its size is not a multiple of world_size.
        local_size = math.ceil(len(global_indices) / self.world_size)
        local_indices = np.resize(global_indices, local_size * self.world_size)[self.rank :: self.world_size]
        mosaic_probability = self.augmentation.mosaic if epoch < self.mosaic_epochs else 0
        # Mosaic sources come from the batch, so each image is decoded once. A smaller batch loads extra images.
        extra_count = max(MOSAIC_SOURCE_COUNT - local_size, 0) if mosaic_probability else 0
        pool = [self._load_sample(i) for i in (*local_indices, *rng.choice(self.image_indices, extra_count))]
        side = self.augmentation.get_input_side(self.imgsz)
        samples, images = [], np.empty((local_size, side, side, 3), np.uint8)
        gains = np.ones((local_size, 3), np.float32) if self.should_defer_hsv_jitter else None
        for row, image in enumerate(images):
            sources = [pool[row]]
            if rng.random() < mosaic_probability:
                others = rng.choice(len(pool) - 1, MOSAIC_SOURCE_COUNT - 1, replace=False).tolist()
                sources += [pool[other + (other >= row)] for other in others]
            samples.append(self.augmenter(image, sources, rng, None if gains is None else gains[row]))
        targets = stack_targets([sample[1:] for sample in samples])
        return Batch(torch.from_numpy(images), targets, None if gains is None else torch.from_numpy(gains))

    def _load_sample(self, image_index: int) -> Sample:
        cache = {} if self.image_cache is None else self.image_cache
        if image_index not in cache:
            width, height = self.table.image_sizes[image_index].tolist()
            size = geometry.scale_to_long_side(width, height, self.imgsz)
            image = geometry.resize_image(self.table.load_image(image_index, self.imgsz), size)
            unpadded = Letterbox((width, height), size, size)
            cache[image_index] = Sample(image, *get_letterboxed_labels(self.table, image_index, unpadded, self.labels))
        return cache[image_index]


def map_in_workers[T](function: Callable[[int], T], steps: range, workers: int, pin_memory: bool) -> Generator[T]:
    """Yield `function(step)`, a tensor or nested tuples of tensors, for each step in order, from worker processes."""
    context = _RecordingContext()  # spawn, since OpenCV's and torch's thread pools do not survive a fork
    loader = DataLoader(
        _FunctionDataset(function),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_initialize_worker,
        multiprocessing_context=context,
    )
    with _isolate_spawned_processes():
        results = iter(loader)
    with _disable_sigchld_handler():
        try:
            for result in results:
                if isinstance(result, UserError):
                    raise result
                yield result
        except BaseException as error:
            worker_error = _find_worker_error(context) if isinstance(error, RuntimeError | OSError | EOFError) else None
            # Releasing the iterator stops the workers. A notebook retains the last traceback, whose frames refer to it.
            traceback.clear_frames(error.__traceback__)
            if worker_error:
                raise worker_error from None
            raise
        finally:
            del results


class _RecordingContext(SpawnContext):
    """Records the processes that a DataLoader creates, for their exit codes."""

    def __init__(self) -> None:
        self.processes: list[SpawnProcess] = []

    def Process(self, **options: Any) -> SpawnProcess:  # type: ignore[override]
        self.processes.append(SpawnProcess(**options))
        return self.processes[-1]


class _FunctionDataset(Dataset):
    def __init__(self, function: Callable[[int], Any]) -> None:
        # cloudpickle also serialises classes of a notebook or a script, which a worker cannot import.
        pickled = cloudpickle.dumps(function)
        # Writing a large table to a worker's pipe would block until that worker has started, or forever if it fails.
        self.pickled = multiprocessing.RawArray("c", len(pickled))
        self.pickled.raw = pickled

    @cached_property
    def function(self) -> Callable[[int], Any]:
        return pickle.loads(self.pickled)

    def __getitem__(self, step: int) -> Any:
        try:
            result = self.function(step)
            _move_to_shared_memory(result)
        except UserError as error:
            return error  # if raised, DataLoader would prepend the worker's traceback to the message
        return result


def _move_to_shared_memory(result: Any) -> None:
    """Share the tensors of `result` now. A failure in the queue's thread would drop the batch and hang the trainer."""
    if isinstance(result, tuple):
        for item in result:
            _move_to_shared_memory(item)
    elif isinstance(result, Tensor):
        try:
            result.share_memory_()
        except RuntimeError as error:
            raise UserError(f"{SHARED_MEMORY_ERROR} ({str(error).splitlines()[0]})") from error


def _initialize_worker(_: int) -> None:
    tune_allocator()
    cv2.setNumThreads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the trainer handles Ctrl-C, and stops its workers


@contextmanager
def _isolate_spawned_processes() -> Iterator[None]:
    """Hide the main module and the default start method from spawned processes; multiprocessing has no option for it.

    A worker would rerun a script that has no `__main__` guard, and fail on joblib's start method, which it lacks.
    """
    main, start_method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = ModuleType("__main__")
    multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(start_method, force=True)


@contextmanager
def _disable_sigchld_handler() -> Iterator[None]:
    """Suspend torch's handler, which raises in the middle of a step. A worker's exit then fails the next fetch."""
    with ExitStack() as stack:
        if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        yield


def _find_worker_error(context: _RecordingContext) -> UserError | None:
    exited = multiprocessing.connection.wait([worker.sentinel for worker in context.processes], timeout=1)
    for worker in context.processes:
        if worker.sentinel in exited:
            worker.join()
            return UserError(_describe_worker_exit(worker.exitcode or 0))
    return None


def _describe_worker_exit(exit_code: int) -> str:
    name = signal.Signals(-exit_code).name if -exit_code in list(signal.Signals) else f"exit status {exit_code}"
    if name == "SIGBUS":
        return SHARED_MEMORY_ERROR
    if name == "SIGKILL":
        return "A loader worker was killed by SIGKILL, probably for lack of memory. Reduce workers= or batch=."
    return f"A loader worker terminated with {name}. To see the cause, run with workers=0."
