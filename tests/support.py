"""Helpers that several test modules share."""

import contextlib
import json
import os
import signal
import sys
import threading
from fractions import Fraction
from http.server import ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import torch
import yaml

from posenet.checkpoints.storage import Checkpoint
from posenet.cli.main import run_script
from posenet.config.compose import Overrides
from posenet.data.settings import DataSettings, SplitFiles
from posenet.data.splits import load_split
from posenet.exporting.verify import draw_sample_images
from posenet.media.images import write_image
from posenet.models.network import PoseNetwork, to_network_input
from posenet.structures.model_info import ModelInfo
from posenet.structures.presets import COCO_NAMES
from posenet.structures.skeleton import COCO_SKELETON
from posenet.training.config import build_train_settings, compose_run

CHECKOUT = Path(__file__).resolve().parents[1]
# Accumulation, Wise-IoU's state and the end of the mosaic all take part.
TINY_TRAINING = [
    *(
        "recipe=yolov8",
        "scale=n",
        "box_loss=wiou_v3",
        "imgsz=64",
        "batch=4",
        "epochs=4",
        "device=cpu",
        "data=synthetic_easy",
    ),
    *("data.synthetic.train_images=10", "data.synthetic.val_images=4", "augment.final_epochs_without_mosaic=1"),
    *("optimizer.nominal_batch=8", "schedule.warmup_epochs=1", "schedule.warmup_min_batches=0"),
]
list_group_choices = Overrides().list_choices
LOSS_OPTIONS = [f"{g}={choice}" for g in ("box_loss", "pose_loss", "assigner") for choice in list_group_choices(g)]


def run_command(command, *options):
    """Run `command` with shell arguments, in this process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        with mock.patch.object(sys, "argv", [f"{command}.py", *map(str, options)]):
            run_script(command)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def get_error_message(command, *options):
    """Return the error message with which `command` exits."""
    with pytest.raises(SystemExit) as exit_info:
        run_command(command, *options)
    message = exit_info.value.code
    assert message.startswith("error: ")
    assert len(message) < 900
    return message


def build_settings(*options):
    return build_train_settings(compose_run(Overrides(options)))


def build_test_network(*options, keypoints=17, classes=1):
    torch.manual_seed(0)
    return PoseNetwork(build_settings(*options).network, classes, keypoints)


def calibrate_batch_norm(network, images):
    """Set BatchNorm's statistics from images. A fresh network gives nearly the same output for any input."""
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        network.train()(images)
    for norm in norms:
        norm.momentum = 0.03
    return network.eval()


def make_synthetic_inputs(count, size):
    return to_network_input(torch.from_numpy(draw_sample_images(count, size)))


def make_random_checkpoint(*options, imgsz=128, norm_bias=0.0):
    network = build_test_network("scale=n", *options)
    for name, parameter in network.named_parameters():
        if name.endswith("norm.bias"):
            parameter.data.fill_(norm_bias)
    calibrate_batch_norm(network, make_synthetic_inputs(8, (imgsz, imgsz)))
    return Checkpoint(network, ModelInfo(COCO_SKELETON, ("person",), imgsz))


def assert_same_poses(actual, expected, pixels):
    np.testing.assert_array_equal(actual.classes, expected.classes)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=pixels / 10)
    np.testing.assert_allclose(actual.boxes, expected.boxes, rtol=0, atol=pixels)
    np.testing.assert_allclose(actual.keypoints, expected.keypoints, rtol=0, atol=pixels)


def write_coco(directory, annotations=None, names=COCO_NAMES, images=2, size=(96, 64)):
    """Write a COCO data set of noise images, by default with one instance each. Return the JSON path."""
    rng = np.random.default_rng(0)
    records = [{"id": 10 + i, "file_name": f"{i}.jpg", "width": size[0], "height": size[1]} for i in range(images)]
    for record in records:
        write_image(directory / record["file_name"], rng.integers(0, 255, (size[1], size[0], 3), dtype=np.uint8))
    if annotations is None:
        coordinates = [value for i in range(len(names)) for value in (20 + i, 15 + i, 2)]
        annotations = [
            {"image_id": record["id"], "bbox": [10, 10, 50, 45], "keypoints": coordinates} for record in records
        ]
    content = {
        "images": records,
        "annotations": [{"category_id": 7, **annotation} for annotation in annotations],
        "categories": [{"id": 7, "name": "person", "keypoints": list(names)}],
    }
    (directory / "labels.json").write_text(json.dumps(content))
    return directory / "labels.json"


def make_custom_data_overrides(labels):
    paths = {"annotations": labels, "images": labels.parent}
    return ["data=custom", *(f"data.{split}.{key}={path}" for split in ("train", "val") for key, path in paths.items())]


def write_yolo(directory, keypoints=17, values_per_keypoint=3, splits=("train", "val"), **description):
    """Write two images per split, each with the instance of `write_coco`. Return the path of data.yaml."""
    coordinates = [(f"{(20 + i) / 96} {(15 + i) / 64}" + " 2" * (values_per_keypoint == 3)) for i in range(keypoints)]
    for split in splits:
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True)
        write_coco(directory / "images" / split).unlink()
        for image in range(2):
            row = f"0 {35 / 96} {32.5 / 64} {50 / 96} {45 / 64} {' '.join(coordinates)}\n"
            (directory / "labels" / split / f"{image}.txt").write_text(row)
    content = {split: f"images/{split}" for split in splits} | {
        "names": ["person"],
        "kpt_shape": [keypoints, values_per_keypoint],
    }
    (directory / "data.yaml").write_text(yaml.safe_dump(content | description))
    return directory / "data.yaml"


def load_yolo_split(file, name="val", **options):
    return load_split(DataSettings(name="yolo", file=str(file), train_on_backgrounds=True, **options), name)


def load_coco_split(labels, name="val", **options):
    files = SplitFiles(str(labels), str(labels.parent))
    return load_split(
        DataSettings(name="custom", train_on_backgrounds=True, **{"train": files, "val": files} | options), name
    )


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    return path


def write_video(path, times, size=(80, 48), options=None, rotation=0):
    """Write noise frames whose top left corner encodes the frame index as a grey level. Return `path`."""
    rng = np.random.default_rng(0)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("mpeg4" if path.suffix == ".avi" else "libx264", 10, {"g": "5", "qmax": "4"})
        stream.codec_context.width, stream.codec_context.height = size
        if path.suffix != ".avi":
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, seconds in enumerate(times):
            image = rng.integers(0, 255, (size[1], size[0], 3), dtype=np.uint8)
            image[:16, :16] = 5 * number % 250
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = round(1000 * seconds), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@contextlib.contextmanager
def serve_on_loopback(handler):
    with mock.patch.dict(os.environ, no_proxy="127.0.0.1"), ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def read_history_without_timings(directory):
    rows = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]
