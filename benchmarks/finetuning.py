"""Fine-tune the published weights with no override but data, init, imgsz and epochs, and score with pycocotools.

python benchmarks/finetuning.py ASSETS DIRECTORY openfield:256:30 bees:192:100 [--seeds 0 1 2] [--rival]

Each run is SET:IMGSZ:EPOCHS, on a set under ASSETS/data/animals. With --rival, Ultralytics' training is timed instead.
Times are CPU seconds of the whole process, so set OMP_NUM_THREADS=1.
"""

import argparse
import contextlib
import io
import json
import resource
import shutil
from pathlib import Path

from rival import ProcessRunner, build_posenet_command, build_ultralytics_command

import posenet
from posenet.data.readers.coco import read_coco
from posenet.experiments.evaluate import score_with_pycocotools


def measure_cpu_seconds(runner, arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    runner.run(arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def score_checkpoint(checkpoint, data):
    labels, images, out = data / "val.json", data / "images/val", checkpoint.with_suffix("")
    with contextlib.redirect_stdout(io.StringIO()):
        posenet.evaluate(checkpoint, data={"name": "custom", "val": {"annotations": labels, "images": images}}, out=out)
    results = json.loads((out / "predictions.json").read_text())
    return 100 * score_with_pycocotools(read_coco(labels, images), results)["coco"]["keypoints"]["AP"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rival", action="store_true")
    arguments = parser.parse_args()
    assets, runner = arguments.assets.resolve(), ProcessRunner(arguments.directory.resolve())
    weights = assets / "weights/yolo11n-pose.pt"
    for name, imgsz, epochs in (run.split(":") for run in arguments.runs):
        data = runner.directory / "data" / name  # a copy, since Ultralytics writes beside the labels
        shutil.copytree(assets / "data/animals" / name, data, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for seed in arguments.seeds:
            options = {"data": str(data / "data.yaml"), "imgsz": int(imgsz), "epochs": int(epochs), "seed": seed}
            out = runner.directory / f"{name}-{epochs}-{seed}"
            if arguments.rival:
                seconds = measure_cpu_seconds(
                    runner, build_ultralytics_command(weights, f"model.train(project='{out}-rival', **{options})")
                )
                summary = "Ultralytics"
            else:
                overrides = [f"{key}={value}" for key, value in (options | {"init": weights, "out": out}).items()]
                seconds = measure_cpu_seconds(runner, build_posenet_command("train", *overrides))
                last_ap, best_ap = (score_checkpoint(out / name, data) for name in ("last.pt", "best.pt"))
                summary = f"last.pt AP {last_ap:.1f}, best.pt {best_ap:.1f}"
            print(f"{name}, {epochs} epochs, seed {seed}: {summary}, {seconds:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
