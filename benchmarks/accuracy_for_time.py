"""Plot keypoint AP against time per image, for each decoding mode and for Ultralytics at each size.

python benchmarks/accuracy_for_time.py ASSETS [--plot=docs/accuracy_for_time.png] [--onnx] [--images=N]

Each point is a process that has every core. After a warm-up it reads and predicts the validation photos at
conf=0.001, and pycocotools scores the poses of that same timed pass.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from rival import ProcessRunner, build_posenet_command, build_ultralytics_command

from posenet.data.readers.coco import read_coco
from posenet.experiments.evaluate import score_with_pycocotools
from posenet.system.devices import get_autocast_dtype, select_device

RIVAL = "Ultralytics"
RIVAL_SIZES = (480, 640, 768, 960, 1280)
POSENET_MODES = {
    "nms=box": ({"nms": "box"}, (640,)),
    "default": ({}, (448, 544, 640, 768)),
    "precision=bf16": ({"precision": "bf16"}, (448, 544, 640, 768)),
    "flip=true": ({"flip": True}, (640,)),
    "refine=true": ({"refine": True}, (512, 640)),
    "refine=true flip=true": ({"refine": True, "flip": True}, (640,)),
}
# `predict` gives the path, xyxy boxes, scores and keypoints of each photo.
POSENET_PREDICT = """
import posenet
from posenet.system.resources import tune_allocator
keep_freed_memory()  # as the commands do
model = posenet.load({model!r}, conf=0.001, device="cpu", **{options})
def predict(source):
    return [(r.source, r.poses.boxes, r.poses.pose_scores, r.poses.keypoints) for r in model.stream(source)]
"""
RIVAL_PREDICT = """
def predict(source):
    results = model.predict(source, stream=True, verbose=False, device="cpu", conf=0.001, iou=0.7, imgsz={imgsz})
    return [(r.path, r.boxes.xyxy, r.boxes.conf, r.keypoints.data) for r in results]
"""
TIMED = """
import json, pathlib, time
predict(str(min(pathlib.Path("photos").iterdir())))
started = time.perf_counter()
found = predict("photos")
seconds = time.perf_counter() - started
rows = [[pathlib.Path(path).name, *(column.tolist() for column in columns)] for path, *columns in found]
pathlib.Path("found.json").write_text(json.dumps(rows))
print(seconds / len(found))
"""


class Point(NamedTuple):
    mode: str
    imgsz: int
    milliseconds: float
    ap: float


def measure_point(runner, table, mode, imgsz, command):
    seconds = float(runner.run(command).last_line)
    ids = dict(zip(table.file_names.tolist(), table.image_ids.tolist(), strict=True))
    results = [
        {
            "image_id": ids[name],
            "category_id": int(table.category_ids[0]),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
            "keypoints": np.ravel(keypoints).tolist(),
        }
        for name, *columns in json.loads((runner.directory / "found.json").read_text())
        for (x1, y1, x2, y2), score, keypoints in zip(*columns, strict=True)
    ]
    ap = score_with_pycocotools(table, results)["coco"]["keypoints"]["AP"]
    point = Point(mode, imgsz, 1000 * seconds, 100 * ap)
    print(f"| {mode} | {imgsz} | {point.milliseconds:.1f} | {point.ap:.2f} |", flush=True)
    return point


def print_comparison(points):
    """Print each Ultralytics point beside the fastest posenet point that is at least as accurate."""
    print(f"\n| {RIVAL} at | its AP | our fastest that reaches it | our AP | times as fast |\n" + "|---" * 5 + "|")
    for rival in (point for point in points if point.mode == RIVAL):
        candidates = [point for point in points if point.mode != RIVAL and point.ap >= rival.ap]
        match = "none | |"
        if best := min(candidates, key=lambda point: point.milliseconds, default=None):
            match = f"{best.mode} at {best.imgsz} | {best.ap:.2f} | {rival.milliseconds / best.milliseconds:.2f}"
        print(f"| {rival.imgsz} | {rival.ap:.2f} | {match} |")


def plot_points(points, runtime, path):
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for mode in dict.fromkeys(point.mode for point in points):
        _, sizes, times, aps = zip(*(point for point in points if point.mode == mode), strict=True)
        style = {"color": "grey", "linestyle": "--", "label": mode} if mode == RIVAL else {"label": f"posenet, {mode}"}
        axes.plot(times, aps, marker="o", **style)
        for size, *position in zip(sizes, times, aps, strict=True):
            axes.annotate(size, position, xytext=(4, -10), textcoords="offset points", fontsize=7)
    axes.set(xscale="log", xlabel=f"milliseconds per image, in {runtime} on every core", ylabel="keypoint AP")
    axes.set_title("The same YOLO11n-pose weights, at each imgsz")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "235" else "")
    axes.grid(alpha=0.3, which="both")
    axes.legend(fontsize=8, loc="lower right")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("accuracy_for_time.png"))
    parser.add_argument("--onnx", action="store_true", help="time each library's FP32 export, in ONNX Runtime")
    parser.add_argument("--images", type=int, help="use only the first photos")
    arguments = parser.parse_args()
    coco_root = arguments.assets.resolve() / "data/coco-mini"
    table = read_coco(coco_root / "annotations/person_keypoints_val2017.json", coco_root / "val2017")
    table = table.select(np.arange(len(table.image_ids)) < (arguments.images or np.inf))
    with tempfile.TemporaryDirectory() as temporary_directory:
        runner = ProcessRunner(Path(temporary_directory))
        (runner.directory / "photos").mkdir()
        for image in range(len(table.image_ids)):
            shutil.copy(table.get_image_path(image), runner.directory / "photos")
        posenet_model = rival_model = shutil.copyfile(
            coco_root.parents[1] / "weights/yolo11n-pose.pt", f"{temporary_directory}/yolo11n.pt"
        )
        if arguments.onnx:
            runner.run(build_posenet_command("export", f"ckpt={posenet_model}", "precision=fp32", "out=ours.onnx"))
            export = build_ultralytics_command(rival_model, "print(model.export(format='onnx', dynamic=True))")
            posenet_model, rival_model = "ours.onnx", runner.run(export).last_line

        print("| mode | imgsz | ms per image | AP |\n" + "|---" * 4 + "|")
        points = []
        has_bfloat16 = get_autocast_dtype(select_device("cpu")) and not arguments.onnx
        for mode, (options, sizes) in POSENET_MODES.items():
            for imgsz in sizes if has_bfloat16 or "precision" not in options else ():
                code = POSENET_PREDICT.format(model=posenet_model, options=options | {"imgsz": imgsz}) + TIMED
                points.append(measure_point(runner, table, mode, imgsz, ["-c", code]))
        for imgsz in RIVAL_SIZES:
            command = build_ultralytics_command(
                rival_model, RIVAL_PREDICT.format(imgsz=imgsz) + TIMED, use_every_core=True
            )
            points.append(measure_point(runner, table, RIVAL, imgsz, command))
    print_comparison(points)
    plot_points(points, "ONNX Runtime" if arguments.onnx else "PyTorch", arguments.plot)


if __name__ == "__main__":
    main()
