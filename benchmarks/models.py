"""Measure the frames per second of each model on the PETS video, as a checkpoint and as an export.

python benchmarks/models.py ASSETS

The weights are untrained and detect nothing, so this is the cost of the networks, with decoding and letterboxing.
"""

import sys
import tempfile
import time
from pathlib import Path

import posenet
from posenet.checkpoints.storage import Checkpoint, save_checkpoint
from posenet.config.compose import Overrides
from posenet.exporting.tracing import export_onnx
from posenet.models.network import PoseNetwork
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import COCO_SKELETON
from posenet.system.resources import tune_allocator
from posenet.training.config import build_train_settings, compose_run

MODELS = ["model=yolov8", "model=ee_yolov8", "model=subway", "model=yolov8 scale=n", "model=subway_lite"]
WARM_UP_FRAMES, SECONDS = 6, 4


def measure_fps(model, video):
    for result in model.stream(video):
        if result.frame == WARM_UP_FRAMES:
            start_time = time.perf_counter()
        elif result.frame > WARM_UP_FRAMES and result.frame % 2 == 0 and time.perf_counter() - start_time > SECONDS:
            break
    return (result.frame - WARM_UP_FRAMES) / (time.perf_counter() - start_time)


def main():
    tune_allocator()
    video = Path(sys.argv[1], "data/video/pets09_s2l1.avi")
    print("| options | .pt, 320 | .pt, 640 | .onnx, 320 | .onnx, 640 |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = Path(temporary_directory, "model.pt"), Path(temporary_directory, "model.onnx")
        for options in MODELS:
            network = PoseNetwork(
                build_train_settings(compose_run(Overrides(tuple(options.split())))).network, 1, 17
            ).eval()
            checkpoint = Checkpoint(network, ModelInfo(COCO_SKELETON, ("person",), 64))
            save_checkpoint(files[0], checkpoint)
            export_onnx(checkpoint, files[1], "fp16")
            fps_values = [measure_fps(posenet.load(file, imgsz=size), video) for file in files for size in (320, 640)]
            print(f"| `{options}` |", *(f"{fps:.1f} |" for fps in fps_values), flush=True)


if __name__ == "__main__":
    main()
