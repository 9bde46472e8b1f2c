"""Run posenet and Ultralytics as processes, on the same data and without network access."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np

from posenet.structures.geometry import box_xywh_to_xyxy

CHECKOUT = Path(__file__).resolve().parents[1]
# OpenVINO and NNCF report usage unless that package cannot be imported.
PREAMBLE = "import sys; sys.modules['openvino_telemetry'] = None\nfrom ultralytics import YOLO, settings\n"
# On two cores Ultralytics chooses one torch thread, so it is given them all.
EVERY_CORE = """
import os, torch
for event in ("on_predict_batch_start", "on_val_batch_start", "on_train_batch_start"):
    model.add_callback(event, lambda _: torch.set_num_threads(os.cpu_count()))
"""
# By default, OpenVINO computes an FP32 file in bfloat16 where the CPU has it.
NO_BFLOAT16 = """
import openvino
class Core(openvino.Core):
    def __init__(self):
        super().__init__()
        self.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})
openvino.Core = Core
"""
# An intermediate process, since a process's peak memory starts from its parent's.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000)
"""


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    last_line: str


class ProcessRunner:
    def __init__(self, directory):
        self.directory = directory
        (directory / "Ultralytics").mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), directory / "Ultralytics/Arial.ttf")
        offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}
        self.environment = os.environ | offline | {"YOLO_CONFIG_DIR": str(directory)}
        self.run(["-c", PREAMBLE + "settings.update(sync=False)"])

    def run(self, arguments):
        """Run Python with `arguments`, and return the process's wall time, peak memory and last output line."""
        command = [sys.executable, "-c", MEASURE, sys.executable, *map(str, arguments)]
        result = subprocess.run(command, cwd=self.directory, env=self.environment, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{arguments} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
        *_, last_line, measurements = ["", *result.stdout.splitlines()]
        return Timing(*map(float, measurements.split()), last_line)


def build_posenet_command(command, *options):
    return [CHECKOUT / f"{command}.py", *options]


def build_ultralytics_command(model, call, use_every_core=False, disable_bfloat16=False):
    setup = f"{PREAMBLE}{NO_BFLOAT16 * disable_bfloat16}model = YOLO({str(model)!r}, task='pose')\n"
    return ["-c", f"{setup}{EVERY_CORE * use_every_core}{call}"]


def write_yolo_dataset(tables, directory):
    """Write each split's images with keypoints in YOLO's format, and return the path of data.yaml."""
    for split, table in tables.items():
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True)
        for image in table.keypoint_image_indices:
            path, rows, size = (
                table.get_image_path(image),
                table.get_keypoint_instance_indices(image),
                table.image_sizes[image],
            )
            shutil.copyfile(path, directory / "images" / split / path.name)
            corners = (box_xywh_to_xyxy(table.boxes_xywh[rows]).reshape(-1, 2, 2) / size).clip(0, 1)
            keypoints = (table.keypoints[rows] / (*size, 1)).clip(0, (1, 1, 2)).reshape(len(rows), -1)
            values = np.column_stack([table.classes[rows], corners.mean(1), np.ptp(corners, axis=1), keypoints])
            np.savetxt(directory / "labels" / split / f"{path.stem}.txt", values, "%.6g")
    skeleton = tables["train"].skeleton
    description = {"path": str(directory), "train": "images/train", "val": "images/val", "names": ["person"]}
    description |= {"kpt_shape": [len(skeleton.names), 3], "flip_idx": skeleton.flip}
    (directory / "data.yaml").write_text(json.dumps(description))
    return directory / "data.yaml"
