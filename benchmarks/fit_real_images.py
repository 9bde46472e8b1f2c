"""Check that each model can learn: from scratch it must fit 16 real images, and its FP16 export must score alike.

python benchmarks/fit_real_images.py COCO_ROOT [--models=yolov8,ee_yolov8] [training options ...]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from posenet.system.files import create_numbered_directory

IMAGES = 16
MIN_AP50 = 0.9
MAX_EXPORT_GAP = 0.005
CHECKOUT = Path(__file__).resolve().parents[1]
RECIPE = [
    *("scale=n", "recipe=quick", "imgsz=192", "batch=8", "epochs=400", "val_every=50"),
    *(f"augment.{name}=0" for name in ("mosaic", "final_epochs_without_mosaic", "scale", "flip")),
    *(f"augment.{name}=0" for name in ("hue", "saturation", "value")),
]


def write_subset(coco_root, path):
    """Write a COCO file with the first 16 training images that have keypoints, and all their annotations."""
    content = json.loads((coco_root / "annotations/person_keypoints_train2017.json").read_text())
    image_ids = sorted(
        {annotation["image_id"] for annotation in content["annotations"] if annotation["num_keypoints"]}
    )[:IMAGES]
    content["images"] = [image for image in content["images"] if image["id"] in image_ids]
    content["annotations"] = [
        annotation for annotation in content["annotations"] if annotation["image_id"] in image_ids
    ]
    path.write_text(json.dumps(content))


def run_script(script, *options):
    subprocess.run([sys.executable, CHECKOUT / script, *options], check=True)


def score_model(model_file):
    out = model_file.parent / f"scores-{model_file.suffix[1:]}"
    run_script("evaluate.py", f"ckpt={model_file}", f"out={out}")
    return json.loads((out / "metrics.json").read_text())["coco"]["keypoints"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco_root", type=Path)
    parser.add_argument("--models", default="yolov8,ee_yolov8,subway_lite")
    arguments, options = parser.parse_known_args()
    directory = create_numbered_directory(Path("runs"), "fit")
    write_subset(arguments.coco_root, directory / "subset.json")
    data = ["data=custom"]
    for split in ("train", "val"):
        data += [
            f"data.{split}.annotations={directory}/subset.json",
            f"data.{split}.images={arguments.coco_root}/train2017",
        ]

    rows, passed = [], True
    for model in arguments.models.split(","):
        start_time = time.perf_counter()
        run_script("train.py", f"model={model}", *data, *RECIPE, *options, f"out={directory / model}")
        minutes = (time.perf_counter() - start_time) / 60
        run_script("export.py", f"ckpt={directory / model}/best.pt")
        stored, exported = (score_model(directory / model / name) for name in ("best.pt", "best.onnx"))
        passed &= stored["AP50"] >= MIN_AP50 and abs(stored["AP"] - exported["AP"]) <= MAX_EXPORT_GAP
        cells = " | ".join(f"{100 * value:.2f}" for value in (stored["AP50"], stored["AP"], exported["AP"]))
        rows.append(f"| `{model}` | {cells} | {minutes:.1f} |")
    print("| model | AP50 | AP | AP of the FP16 file | minutes |", "|---" * 5 + "|", *rows, sep="\n")
    sys.exit(0 if passed else "A model missed its target.")


if __name__ == "__main__":
    main()
