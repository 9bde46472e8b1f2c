"""Time posenet beside Ultralytics: the same weights, input and cores, in one run.

python benchmarks/speed.py ASSETS [--only=TEXT] [--repeats=3] [--row-seconds=S] [--device=cuda]
"""

import argparse
import functools
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from components import SAMPLES, write_scoring_case
from rival import CHECKOUT, ProcessRunner, build_posenet_command, build_ultralytics_command, write_yolo_dataset
from scenes import LARGE_PHOTOS, write_crowded_video, write_empty_video, write_large_photos

from posenet.data.readers.coco import read_coco

COMPONENTS = CHECKOUT / "benchmarks/components.py"
CAMERAS, CAMERA_FRAMES = 8, 100


class Workloads:
    """Builds each workload's commands by library name, posenet first. Exports are created on first use, untimed."""

    def __init__(self, assets, runner, device):
        self.runner, self.device = runner, device
        self.coco_root, self.videos = assets / "data/coco-mini", assets / "data/video"
        self.weights = Path(shutil.copyfile(assets / "weights/yolo11n-pose.pt", runner.directory / "yolo11n-pose.pt"))
        self.tables = {
            split: read_coco(
                self.coco_root / f"annotations/person_keypoints_{split}2017.json", self.coco_root / f"{split}2017"
            )
            for split in ("train", "val")
        }
        self.data_yaml = write_yolo_dataset(self.tables, runner.directory / "yolo")
        self.data = ["data=yolo", f"data.file={self.data_yaml}"]
        self.export_posenet, self.export_ultralytics = (
            functools.cache(self._export_posenet),
            functools.cache(self._export_ultralytics),
        )

    def list_workloads(self):
        pets, image_path = self.videos / "pets09_s2l1.avi", self.coco_root / "val2017/000000001000.jpg"
        val, directory, indoor = self.tables["val"], self.runner.directory, self.videos / "indoor.mp4"
        if self.device != "cpu":
            return {
                "training at 640 px, 10 epochs": lambda: self.build_training_commands(640, 10),
                "FP16 latency": lambda: self.build_latency_commands(image_path),
            }
        return {
            "PETS video, .pt": lambda: self.build_prediction_commands(pets, False),
            "PETS video, FP32 ONNX Runtime": lambda: self.build_export_commands(pets, "fp32", "onnxruntime", ["onnx"]),
            "PETS video, FP32 OpenVINO": lambda: self.build_export_commands(
                pets, "fp32", "openvino", ["openvino", "openvino fp32"]
            ),
            "PETS video, our INT8": lambda: self.build_export_commands(
                pets, "int8", "openvino", ["openvino", "openvino int8"]
            ),
            "indoor video, .pt, drawn": lambda: self.build_prediction_commands(indoor, True),
            "indoor video, .pt, skip_still=true": lambda: self.build_prediction_commands(
                indoor, False, "skip_still=true"
            ),
            f"{CAMERAS} videos of {CAMERA_FRAMES} frames at once, .pt": lambda: self.build_multi_source_commands(pets),
            "crowded 1080p video, .pt, drawn": lambda: self.build_prediction_commands(
                write_crowded_video(val, directory / "a.mp4"), True
            ),
            "empty 360p video, .pt": lambda: self.build_prediction_commands(
                write_empty_video(val, directory / "b.mp4"), False
            ),
            "one photo, .pt, drawn": lambda: self.build_prediction_commands(image_path, True),
            "one photo, .onnx, drawn": lambda: self.build_export_commands(
                image_path, "fp16", "auto", ["onnx"], render=True
            ),
            "230 photos, .pt, drawn": lambda: self.build_prediction_commands(self.coco_root / "val2017", True),
            f"{LARGE_PHOTOS} photos of 12 MP, .pt, drawn": lambda: self.build_prediction_commands(
                write_large_photos(val, directory / "large"), True
            ),
            "evaluating 137 images": self.build_evaluation_commands,
            "scoring 117,300 poses": self.build_scoring_commands,
            f"{SAMPLES} samples at 640 px, cached": lambda: self.build_loader_commands(640, True),
            f"{SAMPLES} samples at 320 px, cached": lambda: self.build_loader_commands(320, True),
            f"{SAMPLES} samples at 640 px, not cached": lambda: self.build_loader_commands(640, False),
            f"{SAMPLES} samples at 320 px, not cached": lambda: self.build_loader_commands(320, False),
            f"{SAMPLES} samples at 640 px, not cached, jitter on the device": lambda: self.build_loader_commands(
                640, False, jitter_on_device=True
            ),
            f"{SAMPLES} samples at 320 px, not cached, jitter on the device": lambda: self.build_loader_commands(
                320, False, jitter_on_device=True
            ),
            "training YOLOv8n at 320 px, 2 epochs": lambda: self.build_training_commands(320, 2),
        }

    def _export_posenet(self, precision):
        path = self.runner.directory / f"posenet-{precision}.onnx"
        self.runner.run(
            build_posenet_command("export", f"ckpt={self.weights}", f"precision={precision}", f"out={path}", *self.data)
        )
        return path

    def _export_ultralytics(self, export_format):
        """Export at the video's shape, which is fastest, and return the path."""
        options = {"format": export_format.split()[0], "imgsz": (480, 640)}
        options |= {"quantize": 8, "data": str(self.data_yaml)} if "int8" in export_format else {}
        return self.runner.run(build_ultralytics_command(self.weights, f"print(model.export(**{options}))")).last_line

    def _build_rival_command(self, model, call):
        return {"Ultralytics": build_ultralytics_command(model, call, use_every_core=self.device == "cpu")}

    def build_prediction_commands(self, source, render, *overrides):
        command = build_posenet_command(
            "predict", f"ckpt={self.weights}", f"source={source}", f"render={render}", "device=cpu", *overrides
        )
        return {"posenet": command} | self._build_rival_command(
            self.weights, format_ultralytics_prediction(source, save=render)
        )

    def build_multi_source_commands(self, video):
        copies = [str(shutil.copyfile(video, self.runner.directory / f"camera{index}.avi")) for index in range(CAMERAS)]
        command = self.build_prediction_commands(f"[{','.join(copies)}]", False, f"max_frames={CAMERA_FRAMES}")[
            "posenet"
        ]
        stream = "model.predict(copy, stream=True, verbose=False, device='cpu')"
        call = f"[None for copy in {copies} for _ in zip(range({CAMERA_FRAMES}), {stream})]"
        return {"posenet": command} | self._build_rival_command(self.weights, call)

    def build_export_commands(self, source, precision, backend, rival_formats, render=False):
        options = [
            f"ckpt={self.export_posenet(precision)}",
            f"backend={backend}",
            f"source={source}",
            f"render={render}",
        ]
        call = format_ultralytics_prediction(source, save=render, imgsz=(480, 640))
        rivals = {
            f"Ultralytics, {export_format}": build_ultralytics_command(
                self.export_ultralytics(export_format.removesuffix(" fp32")),
                call,
                use_every_core=True,
                disable_bfloat16="fp32" in export_format,
            )
            for export_format in rival_formats
        }
        return {"posenet": build_posenet_command("predict", *options)} | rivals

    def build_evaluation_commands(self):
        call = f"model.val(data={str(self.data_yaml)!r}, device='cpu')"
        command = build_posenet_command("evaluate", f"ckpt={self.weights}", "device=cpu", *self.data)
        return {"posenet": command} | self._build_rival_command(self.weights, call)

    def build_training_commands(self, imgsz, epochs):
        options = ["scale=n", "recipe=yolov8", f"imgsz={imgsz}", f"epochs={epochs}", f"device={self.device}"]
        shared_options = {
            "data": str(self.data_yaml),
            "imgsz": imgsz,
            "epochs": epochs,
            "optimizer": "SGD",
            "device": self.device,
        }
        command = build_posenet_command("train", *options, *self.data, "augment.final_epochs_without_mosaic=0")
        return {"posenet": command} | self._build_rival_command(
            "yolov8n-pose.yaml", f"model.train(close_mosaic=0, **{shared_options})"
        )

    def build_scoring_commands(self):
        write_scoring_case(self.tables["val"], self.runner.directory)
        return {
            name: [COMPONENTS, "scoring", name] for name in ("posenet", "pycocotools", "faster-coco-eval", "hotcoco")
        }

    def build_loader_commands(self, imgsz, is_cached, jitter_on_device=False):
        variants = {"posenet": ("posenet", is_cached), "Ultralytics": ("Ultralytics", False)}
        variants |= {"Ultralytics, cache=ram": ("Ultralytics", True)} if is_cached else {}
        return {
            name: [COMPONENTS, "loading", *variant, self.data_yaml, imgsz, jitter_on_device]
            for name, variant in variants.items()
        }

    def build_latency_commands(self, image_path):
        models = {"posenet": self.export_posenet("fp16"), "Ultralytics": self.weights}
        return {name: [COMPONENTS, "latency", name, model, image_path, self.device] for name, model in models.items()}


def format_ultralytics_prediction(source, **options):
    return f"[None for _ in model.predict({str(source)!r}, stream=True, verbose=False, device='cpu', **{options})]"


def time_row(runner, commands, repeats, row_seconds):
    """Interleave `commands`, and return the median seconds and peak memory of each, and the round count."""
    rounds, start_time = [], time.perf_counter()
    while len(rounds) < repeats and (not rounds or time.perf_counter() - start_time < row_seconds):
        rounds.append([runner.run(command) for command in commands.values()])
    return {
        name: (
            statistics.median(float(run.last_line) if command[0] == COMPONENTS else run.seconds for run in runs),
            max(run.megabytes for run in runs),
        )
        for (name, command), runs in zip(commands.items(), zip(*rounds, strict=True), strict=True)
    }, len(rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--only", default="", help="time the rows whose names contain this text")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--row-seconds", type=float, default=float("inf"), help="start no more repeats after this")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        runner = ProcessRunner(Path(temporary_directory))
        print("| work | runs | posenet | beside | its time | ratio |\n" + "|---" * 6 + "|")
        for workload, commands in (
            Workloads(arguments.assets.resolve(), runner, arguments.device).list_workloads().items()
        ):
            if arguments.only in workload:
                measurements, rounds = time_row(runner, commands(), arguments.repeats, arguments.row_seconds)
                seconds, megabytes = measurements.pop("posenet")
                start = f"| {workload} | {rounds} | {seconds:.3g} s, {megabytes:,.0f} MB |"
                for name, (rival_seconds, rival_megabytes) in measurements.items():
                    ratio = rival_seconds / seconds
                    print(
                        f"{start} {name} | {rival_seconds:.3g} s, {rival_megabytes:,.0f} MB | {ratio:.2f} |", flush=True
                    )
                    start = "| | | |"


if __name__ == "__main__":
    main()
