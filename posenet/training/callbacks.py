"""The callback interface, and the callbacks that log a run: metrics.jsonl, TensorBoard, the console and the plots."""

import json
import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch.utils.tensorboard import SummaryWriter

from posenet.data.loader import Batch
from posenet.media.drawing import build_image_grid
from posenet.media.images import write_image
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import draw_tile
from posenet.system.files import write_text
from posenet.training.run_directory import HISTORY_FILE, History, list_loss_names
from posenet.training.settings import TrainSettings

CONSOLE_METRICS = ("box/AP", "pose/P", "pose/R", "pose/AP50", "pose/AP")
PLOT_INTERVAL_SECONDS = 120
PLOT_COLUMN_COUNT = 5
METRIC_PANELS = {
    "pose AP": ("pose/AP50", "pose/AP"),
    "pose precision and recall": ("pose/P", "pose/R"),
    "box AP": ("box/AP50", "box/AP"),
    "box precision and recall": ("box/P", "box/R"),
    "learning rate": ("lr",),
}


@dataclass(frozen=True)
class RunState:
    directory: Path
    settings: TrainSettings
    info: ModelInfo
    history: History  # one row for each saved epoch, including those before a resume; updated in place


class Callback:
    """Receives a run's events, on rank 0 only. Subclasses override the methods that they need."""

    def on_run_start(self, run: RunState) -> None:
        """Handle the start of a new or resumed run, before it saves any checkpoint."""

    def on_epoch_start(self, run: RunState, batch: Batch) -> None:
        """Handle the first `batch` of epoch `len(run.history) + 1`, before its training step."""

    def on_epoch_end(self, run: RunState) -> None:
        """Handle the epoch `run.history[-1]`, after its checkpoints are saved."""

    def on_run_end(self, run: RunState) -> None:
        """Handle the end of the run, also after an exception."""


class MetricsFile(Callback):
    """Rewrites all of metrics.jsonl each time, so that it matches last.pt after a kill at any point."""

    def on_epoch_end(self, run: RunState) -> None:
        write_text(run.directory / HISTORY_FILE, "".join(json.dumps(row) + "\n" for row in run.history))

    on_run_start = on_epoch_end


class TensorBoardLogger(Callback):
    def on_run_start(self, run: RunState) -> None:
        self.writer = SummaryWriter(str(run.directory), purge_step=len(run.history) + 1)

    def on_epoch_end(self, run: RunState) -> None:
        row = run.history[-1]
        for key in row.keys() - {"epoch"}:
            self.writer.add_scalar(key, row[key], row["epoch"])
        self.writer.flush()

    def on_run_end(self, run: RunState) -> None:
        self.writer.close()


class ConsoleTable(Callback):
    has_header = False

    def on_epoch_end(self, run: RunState) -> None:
        row = run.history[-1]
        cells = {"epoch": f"{row['epoch']}/{run.settings.epochs}"}
        cells |= {name: f"{row[f'train/{name}']:.4f}" for name in list_loss_names(row)}
        cells |= {key: f"{row[key]:.4f}" if key in row else "" for key in CONSOLE_METRICS}
        cells["seconds"] = f"{row['seconds']:.1f}"
        for line in [list(cells.values())] if self.has_header else [list(cells), list(cells.values())]:
            print(*(text.rjust(max(len(title), 9)) for title, text in zip(cells, line, strict=True)), flush=True)
        self.has_header = True


@dataclass
class BatchPreview(Callback):
    epochs: Collection[int]  # 1-based; the first batch of each is drawn with its labels

    def on_epoch_start(self, run: RunState, batch: Batch) -> None:
        if (epoch := len(run.history) + 1) in self.epochs:
            batch_indices, boxes, _, keypoints = (column.numpy() for column in batch.targets)
            tiles = [
                draw_tile(image, boxes[batch_indices == i], keypoints[batch_indices == i], run.info.skeleton, size=320)
                for i, image in enumerate(batch.get_augmented_images()[:16].numpy())
            ]
            write_image(run.directory / f"batch_epoch{epoch}.png", build_image_grid(tiles))


class LearningCurves(Callback):
    def on_run_start(self, run: RunState) -> None:
        self.plot_time = time.monotonic()

    def on_epoch_end(self, run: RunState) -> None:
        if time.monotonic() - self.plot_time > PLOT_INTERVAL_SECONDS:
            self.on_run_end(run)
            self.plot_time = time.monotonic()

    def on_run_end(self, run: RunState) -> None:
        if run.history:
            plot_history(run.history, run.directory / "curves.png")


def plot_history(history: History, path: Path) -> None:
    loss_panels = {f"{name} loss": (f"train/{name}", f"val/{name}") for name in list_loss_names(history[-1])}
    loss_row_count = math.ceil(len(loss_panels) / PLOT_COLUMN_COUNT)
    panels = (*enumerate(loss_panels.items()), *enumerate(METRIC_PANELS.items(), loss_row_count * PLOT_COLUMN_COUNT))
    figure = Figure(figsize=(16, 3 * (loss_row_count + 1)), layout="constrained")
    for index, (title, keys) in panels:
        axes = figure.add_subplot(loss_row_count + 1, PLOT_COLUMN_COUNT, index + 1, title=title, xlabel="epoch")
        for key in keys:
            rows = [row for row in history if key in row]
            axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-", markersize=4, label=key)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=90)
