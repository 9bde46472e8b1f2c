"""The data and sizes that every task is given."""

import json
import math
import shutil
from pathlib import Path

from rival import write_yolo_dataset

from posenet.config.compose import Overrides
from posenet.training.config import build_train_settings, compose_run
from posenet.training.inputs import load_training_data

TRAINING_IMAGE_COUNT = 16_000  # by repetition, so that no epoch ends while it is timed
VALIDATION_IMAGE_COUNT = 2346  # by repetition, as many as COCO has with keypoints


def build_settings(*options):
    return build_train_settings(compose_run(Overrides(options)))


def prepare_inputs(directory, assets, device):
    """Write the same images and labels for both libraries, as a YOLO data set, and return the tasks' inputs."""
    is_cuda = device == "cuda"
    inputs = {"device": device, "images": "COCO photos" if assets else "drawings"}
    inputs |= {"imgsz": 640, "batch": 16, "seconds": 1.5} if is_cuda else {"imgsz": 96, "batch": 4, "seconds": 0.3}
    if assets:
        root = Path(assets).resolve()
        settings = build_settings(f"data.root='{root / 'data/coco-mini'}'")
        inputs["weights"] = str(shutil.copyfile(root / "weights/yolo11n-pose.pt", directory / "yolo11n-pose.pt"))
        inputs |= {"video": str(root / "data/video/pets09_s2l1.avi"), "coco_root": str(root / "data/coco-mini")}
    else:
        settings = build_settings("data=synthetic", f"data.root='{directory}'", "data.synthetic.train_images=200")
    data = load_training_data(settings.data, settings.labels)
    description = write_yolo_dataset({"train": data.train, "val": data.val}, directory / "yolo")
    train_images = sorted((directory / "yolo/images/train").iterdir())
    repeat_count = math.ceil(TRAINING_IMAGE_COUNT / len(train_images)) if is_cuda else 8
    (directory / "yolo/repeated.txt").write_text("".join(f"{image}\n" for image in train_images) * repeat_count)
    _repeat_validation_images(directory / "yolo", VALIDATION_IMAGE_COUNT if is_cuda else 40)
    for name, splits in (("long_train", {"train": "repeated.txt"}), ("long_val", {"val": "images/repeated"})):
        inputs[f"{name}_data"] = str(path := description.with_name(f"{name}.yaml"))
        path.write_text(json.dumps(json.loads(description.read_text()) | splits))
    return inputs | {"data": str(description), "repeat_count": repeat_count, "image": str(train_images[0])}


def _repeat_validation_images(root, image_count):
    images = sorted((root / "images/val").iterdir())
    for subdirectory in ("images/repeated", "labels/repeated"):
        (root / subdirectory).mkdir()
    for index in range(image_count):
        image = images[index % len(images)]
        (root / f"images/repeated/{index}{image.suffix}").hardlink_to(image)
        (root / f"labels/repeated/{index}.txt").hardlink_to(root / f"labels/val/{image.stem}.txt")
