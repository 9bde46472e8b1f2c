"""The training loop: epochs, divergence checks, validation, checkpoints and callbacks."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tqdm import trange

from posenet.checkpoints.storage import Checkpoint, save_checkpoint
from posenet.data.annotations import AnnotationTable
from posenet.data.loader import Batch, TrainingBatches
from posenet.errors import UserError
from posenet.inference.nms import NoNms, Suppressor
from posenet.models.network import PoseNetwork
from posenet.structures.model_info import ModelInfo
from posenet.structures.targets import get_instance_mask
from posenet.system.files import quote_shell_path
from posenet.training import distributed
from posenet.training.callbacks import Callback, RunState
from posenet.training.run_directory import BEST_CHECKPOINT, LAST_CHECKPOINT, History, find_best_epoch, merge_scores
from posenet.training.settings import TrainSettings
from posenet.training.step import LossSums, TrainStep
from posenet.training.validation import ValidationBackend, run_validation

LOSS_READ_INTERVAL = 20  # in batches; each read synchronises the host with the device
MAX_CONSECUTIVE_SKIPS = 20
# Limits on the mean loss divided by the first loss. A few outlier batches can raise the mean of a short interval.
MAX_EPOCH_LOSS_RATIO, MAX_INTERVAL_LOSS_RATIO = 10, 100
MIN_FIRST_LOSS = 10.0  # pretrained weights can start far below the losses of a stable run


class DivergenceError(UserError):
    """The run cannot continue with its current options. The message names the options to change."""


@dataclass
class Trainer:
    """Trains the objects that `builder.build_trainer` passes to it."""

    settings: TrainSettings
    step: TrainStep
    batches: TrainingBatches
    worker_count: int
    val_table: AnnotationTable
    nms: Suppressor
    info: ModelInfo
    initial_info: ModelInfo | None  # of the `init=` weights, which compete for best.pt; None without them
    summary: str  # printed at the start
    callbacks: list[Callback]
    history: History
    first_loss: float | None  # of the run's first batch with instances

    def run(self, directory: Path) -> History:
        """Train the remaining epochs and return the history. Only rank 0 writes to `directory`."""
        print(self.summary)
        initial_scores = self.validate() | {"epoch": 0} if self.initial_info else {}
        if initial_scores:
            print(f"init:    before the first step, pose AP is {initial_scores['pose/AP']:.4f}")
        run = RunState(directory, self.settings, self.info, self.history)
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                callback.on_run_start(run)
                stack.callback(callback.on_run_end, run)
            if self.initial_info and not distributed.get_rank():
                save_checkpoint(directory / BEST_CHECKPOINT, Checkpoint(self.step.ema.network, self.initial_info))
            stream = self.batches.stream(len(self.history), self.worker_count, self.step.device.type == "cuda")
            stack.callback(stream.close)
            try:
                for epoch in range(len(self.history), self.settings.epochs):
                    self._run_epoch(epoch, stream, run, initial_scores)
            except torch.OutOfMemoryError as error:
                raise UserError(
                    f"batch={self.settings.batch} at imgsz={self.settings.imgsz} does not fit in the memory of "
                    f"{self.step.device}. Use a smaller batch= or imgsz=."
                ) from error
        return self.history

    def validate(self, network: PoseNetwork | None = None) -> dict[str, float]:
        """Return the validation metrics and losses of `network`, by default the EMA."""
        step = self.step
        backend = ValidationBackend(network or step.ema.network, self.info, step.device, isinstance(self.nms, NoNms))
        return run_validation(backend, step.criterion, self.val_table, self.settings.conf, self.nms, step.progress)

    def _run_epoch(self, epoch: int, stream: Iterator[Batch], run: RunState, initial_scores: dict[str, float]) -> None:
        start_time = time.perf_counter()
        with _enable_cudnn_benchmark():
            row = {"epoch": epoch + 1, **self._train_epoch(epoch, stream, run)}
        if (epoch + 1) % self.settings.val_every == 0 or epoch + 1 == self.settings.epochs:
            row |= self.validate()
        history = [*self.history, row | {"seconds": round(time.perf_counter() - start_time, 3)}]
        if epoch == 0 and initial_scores:
            history = merge_scores(history, initial_scores)
        if not distributed.get_rank():
            # best.pt is written first: a run that is killed before last.pt repeats this epoch and rewrites it.
            if "pose/AP" in row and find_best_epoch(history)["epoch"] == epoch + 1:
                save_checkpoint(run.directory / BEST_CHECKPOINT, Checkpoint(self.step.ema.network, self.info))
            state = self.step.get_state() | {"history": history, "first_loss": self.first_loss}
            save_checkpoint(run.directory / LAST_CHECKPOINT, Checkpoint(self.step.ema.network, self.info, state))
        self.history[:] = history
        for callback in self.callbacks:
            callback.on_epoch_end(run)

    def _train_epoch(self, epoch: int, stream: Iterator[Batch], run: RunState) -> dict[str, float]:
        """Run the epoch's steps, and return its final learning rate and the mean of each loss term."""
        batch_count, title = self.batches.batches_per_epoch, f"epoch {epoch + 1}/{self.settings.epochs}"
        losses, rank = LossSums(), distributed.get_rank()
        with trange(batch_count, desc=title, unit="batch", leave=False, disable=rank > 0 or None) as progress_bar:
            for index in progress_bar:
                batch = next(stream)
                if index == 0:
                    # Reseed, so that dropout and other random modules draw the same numbers in a resumed run.
                    torch.manual_seed(np.random.default_rng([self.settings.seed, rank, epoch]).integers(2**32))
                    for callback in self.callbacks:
                        callback.on_epoch_start(run, batch)
                self.step(batch, epoch * batch_count + index)
                is_first = self.first_loss is None and _has_instances_on_any_rank(batch)
                if is_first or (index + 1) % LOSS_READ_INTERVAL == 0 or index + 1 == batch_count:
                    interval_losses = self.step.meter.read()
                    if is_first and interval_losses.batches:
                        self.first_loss = interval_losses.total
                    self.check_divergence(interval_losses.total, run.directory, MAX_INTERVAL_LOSS_RATIO)
                    losses += interval_losses
                    progress_bar.set_postfix({name: f"{mean:.3f}" for name, mean in losses.means.items()})
        self.step.finish_epoch()
        if not losses.batches or not self.step.is_finite():
            raise self._build_divergence_error("the loss or the weights are no longer finite", run.directory)
        self.check_divergence(losses.total, run.directory)
        if skipped_count := self.step.pop_skipped_count():
            print(f"Skipped {skipped_count} updates whose gradients were not finite.")
        return {"lr": max(self.step.get_learning_rates())} | {f"train/{k}": mean for k, mean in losses.means.items()}

    def check_divergence(self, loss: float, directory: Path | None, max_ratio: float = MAX_EPOCH_LOSS_RATIO) -> None:
        """Raise DivergenceError if the run has diverged. `directory` is None for the `loss` of a saved epoch."""
        if self.step.consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            reason = f"the gradients of {MAX_CONSECUTIVE_SKIPS} consecutive updates were not finite"
            raise self._build_divergence_error(reason, directory)
        if self.first_loss is not None and loss > max_ratio * max(self.first_loss, MIN_FIRST_LOSS):
            raise self._build_divergence_error(f"the loss grew from {self.first_loss:.3g} to {loss:.3g}", directory)

    def _build_divergence_error(self, reason: str, directory: Path | None) -> DivergenceError:
        message = f"Training diverged: {reason}. "
        message += "This epoch is not saved. " if directory else f"{LAST_CHECKPOINT} contains the diverged epoch. "
        overrides = f"optimizer.lr={self.settings.optimizer.lr / 10:.2g}"
        if self.step.has_frozen_statistics:
            overrides += " loaded.update_statistics=true"
            message += "The learning rate of the pretrained layers is too high for frozen BatchNorm statistics. "
        message += f"Start a new run with: {overrides}"
        if directory and self.history:
            message += f"\nOr continue from the last saved epoch with: resume={quote_shell_path(directory)} {overrides}"
        return DivergenceError(message)


def _has_instances_on_any_rank(batch: Batch) -> bool:
    return any(distributed.gather_values(bool(get_instance_mask(batch.targets.classes).any())))


@contextlib.contextmanager
def _enable_cudnn_benchmark() -> Iterator[None]:
    """Let cuDNN time its algorithms for each input shape. Validation has too many shapes to benefit."""
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled
