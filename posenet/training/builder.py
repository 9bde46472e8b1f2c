"""The builder: opens a run's weights and data once, derives its defaults, and passes finished objects to a Trainer."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from posenet.checkpoints.storage import Checkpoint, load_checkpoint
from posenet.checkpoints.warm_start import WarmStart, build_warm_start, restore_batch_norm_statistics
from posenet.config.compose import Overrides
from posenet.config.migrations import FORMAT_VERSION
from posenet.config.schema import build_component
from posenet.data.leaks import mark_recorded_images
from posenet.data.loader import TrainingBatches
from posenet.errors import UserError
from posenet.inference.nms import SUPPRESSORS, NoNms, Suppressor, get_nms_name, resolve_auto_nms
from posenet.losses.distillation import Teacher
from posenet.models.network import PoseNetwork, count_parameters
from posenet.structures.keypoint_matching import describe_keypoint_mismatch, is_same_layout, match_keypoints
from posenet.structures.model_info import ImageRecord, ModelInfo
from posenet.structures.skeleton import Skeleton
from posenet.system.devices import get_autocast_dtype
from posenet.system.resources import count_usable_cores, get_available_bytes
from posenet.training import callbacks, distributed
from posenet.training.config import apply_derived_defaults, build_train_settings, compose_run
from posenet.training.data_options import expand_data_options
from posenet.training.inputs import (
    TrainingData,
    WeightFiles,
    add_training_data,
    build_provenance,
    inherit_record,
    load_training_data,
    read_inputs,
)
from posenet.training.run_directory import LAST_CHECKPOINT, RunInputs, migrate_training_state, sum_training_losses
from posenet.training.settings import TrainSettings
from posenet.training.step import TrainStep
from posenet.training.trainer import Trainer

MAX_DEFAULT_WORKERS = 16
IMAGE_CACHE_MEMORY_FRACTION = 0.1
PROBE_SIZES = (64, 128)
PEAK_MEMORY_RATIO = 1.5  # over the saved activations: covers their gradients, the loss and allocator overhead
WEIGHT_COPY_COUNT = 9  # gradients, optimiser state, the EMA, and a checkpoint that is being written


class RunBuilder:
    """Composes a new run's `config`. `version` is the format version of the sweep that the run joins."""

    def __init__(self, overrides: Overrides, version: int = FORMAT_VERSION) -> None:
        self.overrides, self.version, self.weights = expand_data_options(overrides), version, WeightFiles()
        self.config = compose_run(self.overrides, version, self.weights)

    def load_inputs(self) -> tuple[TrainingData, RunInputs]:
        """Return the data and the inputs' fingerprints, and add the defaults derived from them to `config`."""
        data, inputs = read_inputs(build_train_settings(self.config), None, self.version, self.weights)
        self.config = apply_derived_defaults(self.config, self.overrides, data, self.version, self.weights)
        return data, replace(inputs, provenance=build_provenance(build_train_settings(self.config)))


def build_trainer(
    settings: TrainSettings,
    data: TrainingData | None = None,
    resume_from: Path | None = None,
    weights: WeightFiles | None = None,
) -> Trainer:
    """Validate the options, the data and the memory, and return a Trainer. Writes nothing to a run directory."""
    device, world_size = distributed.select_local_device(settings.device), distributed.get_world_size()
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # otherwise every job of a sweep would pin its batches through GPU 0
    if settings.batch % world_size:
        raise UserError(f"batch={settings.batch} must be a multiple of the number of ranks, {world_size}.")
    nms = build_component("nms", SUPPRESSORS, settings.nms)
    data, weights = data or load_training_data(settings.data, settings.labels), weights or WeightFiles()
    batches = _build_batches(settings, data, device)
    info = ModelInfo(data.train.skeleton, data.train.class_names, settings.imgsz, provenance=build_provenance(settings))

    torch.manual_seed(settings.seed)
    resumed, warm_start, state = None, None, dict[str, Any]()
    if resume_from:
        resumed = _load_resumable_checkpoint(resume_from, info)
        state = migrate_training_state(resumed.training or {})
        # A warm start modifies the spec, so the stored one applies.
        network, pretrained = PoseNetwork(resumed.network.spec, *_count_outputs(info)), state["loaded"]
        info = inherit_record(info, resumed.info, resume_from, has_same_keypoints=True)
    elif settings.init:
        source = weights.load("init", settings.init)
        warm_start = _initialize_network(settings, source, info, data)
        network, pretrained = warm_start.network, warm_start.fully_pretrained_layers
        info = inherit_record(info, source.info, Path(settings.init), not warm_start.new_keypoints)
    else:
        network = PoseNetwork(settings.network, *_count_outputs(info))
        pretrained = network.load_pretrained()
    nms = resolve_auto_nms(nms, network.get_prediction_head(isinstance(nms, NoNms)).needs_nms)
    teacher = build_teacher(settings, weights, info.skeleton, device) if settings.teacher else None
    weights.clear()
    batch_count = batches.batches_per_epoch
    step = TrainStep(network, info, settings, batch_count, device, pretrained, state.get("hidden"), teacher)
    if resumed:
        step.load_state(state, resumed.network)

    initial_info, info = info if warm_start else None, add_training_data(info, data, step.has_frozen_statistics)
    val_table = mark_recorded_images(data.val, info.trained_images or ImageRecord())
    worker_count = _count_default_workers(device) if settings.workers is None else settings.workers
    spare_bytes = _require_memory(step, min(settings.batch, len(data.images)))
    trainer = Trainer(
        settings=settings,
        step=step,
        batches=batches.with_image_cache(worker_count or 1, IMAGE_CACHE_MEMORY_FRACTION * spare_bytes),
        worker_count=worker_count,
        val_table=val_table,
        nms=nms,
        info=info,
        initial_info=initial_info,
        summary=_format_summary(step, data, val_table.leaked_image_count, nms, warm_start),
        callbacks=[] if distributed.get_rank() else _build_callbacks(batches),
        history=state.get("history", []),
        first_loss=state.get("first_loss"),
    )
    if resumed:  # earlier releases saved diverged epochs
        trainer.check_divergence(sum_training_losses(trainer.history[-1]), None)
    return trainer


def build_teacher(settings: TrainSettings, weights: WeightFiles, skeleton: Skeleton, device: torch.device) -> Teacher:
    """Return the `teacher=` network on `device`. It must predict every keypoint of `skeleton`, in any order."""
    checkpoint = weights.load("teacher", str(settings.teacher))
    matches = match_keypoints(skeleton, checkpoint.info.skeleton)
    mismatch_reason = describe_keypoint_mismatch(skeleton, checkpoint.info.skeleton)
    if missing := [name for index, name in enumerate(skeleton.names) if index not in matches]:
        raise UserError(
            f"teacher={settings.teacher} has no match for {len(missing)} of the data's {len(skeleton.names)} keypoints"
            f", such as {', '.join(missing[:3])}. Use a teacher trained on this skeleton. {mismatch_reason}".strip()
        )
    if mismatch_reason:
        print(f"teacher: {mismatch_reason}")
    network, dtype = checkpoint.network.to_fused(), get_autocast_dtype(device) if settings.amp else None
    return Teacher(network.move_to_device(device), [matches[index] for index in sorted(matches)], dtype)


def _build_batches(settings: TrainSettings, data: TrainingData, device: torch.device) -> TrainingBatches:
    return TrainingBatches(
        data.train,
        data.images,
        settings.imgsz,
        settings.batch,
        settings.epochs,
        settings.augment.scale_to_run_length(settings.epochs),
        settings.labels,
        settings.seed,
        distributed.get_rank(),
        distributed.get_world_size(),
        should_defer_hsv_jitter=device.type == "cuda",
    )


def _build_callbacks(batches: TrainingBatches) -> list[callbacks.Callback]:
    loggers = callbacks.MetricsFile(), callbacks.TensorBoardLogger(), callbacks.ConsoleTable()
    return [*loggers, callbacks.LearningCurves(), callbacks.BatchPreview({1, batches.mosaic_epochs + 1})]


def _format_summary(
    step: TrainStep, data: TrainingData, leak_count: int, nms: Suppressor, warm_start: WarmStart | None
) -> str:
    world_size, precision = distributed.get_world_size(), str(step.dtype or torch.float32).removeprefix("torch.")
    devices = f"{world_size} ranks ({step.device.type})" if world_size > 1 else step.device
    batch_count, imgsz = step.schedule.batches_per_epoch, step.settings.imgsz
    lines = (
        data.summary,
        f"leak:    the weights are or were trained on {leak_count:,} validation images" if leak_count else "",
        f"network: {count_parameters(step.network):,} parameters, on {devices} in {precision}",
        f"scoring: with nms={get_nms_name(nms)}",
        f"epoch:   {len(data.images):,} images in {batch_count:,} batches, at imgsz={imgsz}",
        warm_start.format_summary() if warm_start else "",
    )
    return "\n".join(filter(None, lines))


def _count_outputs(info: ModelInfo) -> tuple[int, int]:
    return len(info.classes), len(info.skeleton.names)


def _load_resumable_checkpoint(path: Path, info: ModelInfo) -> Checkpoint:
    checkpoint = load_checkpoint(path)
    if checkpoint.training is None:
        raise UserError(f"{path} contains no training state. Restore the run's {LAST_CHECKPOINT}.")
    if not is_same_layout(info.skeleton, checkpoint.info.skeleton) or checkpoint.info.classes != info.classes:
        raise UserError(f"{path} was trained on other keypoints or classes than data= has. Resume with the run's data.")
    return checkpoint


def _initialize_network(settings: TrainSettings, source: Checkpoint, info: ModelInfo, data: TrainingData) -> WarmStart:
    if source.info.imgsz != settings.imgsz:
        print(f"init:    the weights have imgsz={source.info.imgsz}, and this run has imgsz={settings.imgsz}")
    # Release 0.5 built `source` after seeding. Repeat its random draws, so that a seed gives the same new layers.
    PoseNetwork(source.network.spec, *_count_outputs(source.info))
    restore_batch_norm_statistics(source, data.train, settings.imgsz)
    return build_warm_start(settings.network, info, source)


def _count_default_workers(device: torch.device) -> int:
    """Return 0 on a CPU, where the network needs every core and loading is a small fraction of a step."""
    core_count = count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else min(max(core_count - 1, 0), MAX_DEFAULT_WORKERS)


def _require_memory(step: TrainStep, batch: int) -> float:
    """Return the host bytes that training leaves free. Reject a `batch` for which the OS would kill the process."""
    if step.device.type != "cpu":
        return get_available_bytes()
    imgsz, (small, large) = step.settings.augment.get_input_side(step.settings.imgsz), PROBE_SIZES
    probe = copy.deepcopy(step.network)  # the difference between two input sizes cancels the saved weights
    small_bytes, large_bytes = (_measure_saved_bytes(probe, step.dtype, size) for size in PROBE_SIZES)
    image_bytes = PEAK_MEMORY_RATIO * (large_bytes - small_bytes) / (large**2 - small**2) * imgsz**2
    weight_bytes, available_bytes = WEIGHT_COPY_COUNT * 4 * count_parameters(step.network), get_available_bytes()
    if (required_bytes := weight_bytes + batch * image_bytes) > available_bytes:
        max_batch = int((available_bytes - weight_bytes) / image_bytes)
        hint = f"batch={max_batch} or less, or a smaller imgsz=" if max_batch > 0 else "a smaller imgsz= or scale="
        raise UserError(
            f"batch={batch} at imgsz={imgsz} needs about {required_bytes / 1e9:.1f} GB of memory, "
            f"and {available_bytes / 1e9:.1f} GB are available. Use {hint}."
        )
    return available_bytes - required_bytes


def _measure_saved_bytes(network: PoseNetwork, dtype: torch.dtype | None, size: int) -> int:
    """Return the bytes that autograd saves for one `size` x `size` image. Updates the BatchNorm statistics."""
    storages = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor)
    with hooks, torch.autocast("cpu", dtype, enabled=dtype is not None):
        network(torch.zeros(1, 3, size, size))
    return sum(storage.nbytes() for storage in storages.values())
