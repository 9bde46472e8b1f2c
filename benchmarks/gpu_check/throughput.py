"""Images per second in each of several rounds, after a warm-up.

Beside the variant's options each library has its defaults, but
Ultralytics is given FP16 prediction on a GPU and a loader worker for every core.
"""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from inputs import build_settings
from tasks import get_synchronized_time, wait_until_exclusive

import posenet
from posenet.system.resources import count_usable_cores
from posenet.training.builder import build_trainer
from posenet.training.inputs import load_training_data
from posenet.training.step import TrainStep

ROUND_COUNT = 3
IMAGES_PER_CALL = 20
FRAME_COUNTS = {"cuda": 320, "cpu": 30}


def measure_throughput(inputs, run_workload, round_count=ROUND_COUNT):
    """`run_workload()` returns the number of images that it processed. Its first call is not timed."""
    run_workload()
    wait_until_exclusive(inputs.device)
    rates = []
    for _ in range(round_count):
        start_time, image_count = get_synchronized_time(inputs.device), 0
        while (elapsed := get_synchronized_time(inputs.device) - start_time) < inputs.seconds / 2:
            image_count += run_workload()
        rates.append(image_count / elapsed)
    return rates


def load_posenet(inputs):
    return posenet.load(inputs.weights, device=inputs.device, imgsz=inputs.imgsz, graphs=inputs.graphs)


def load_ultralytics(inputs):
    from ultralytics import YOLO

    options = {"device": inputs.device, "imgsz": inputs.imgsz, "verbose": False}
    return YOLO(inputs.weights), options | ({"quantize": 16} if inputs.device == "cuda" else {})


def time_posenet_image(inputs):
    model, image = load_posenet(inputs), cv2.imread(inputs.image, cv2.IMREAD_COLOR_RGB)
    return measure_throughput(inputs, lambda: len([model(image) for _ in range(IMAGES_PER_CALL)]))


def time_ultralytics_image(inputs):
    (model, options), image = load_ultralytics(inputs), cv2.imread(inputs.image)
    return measure_throughput(
        inputs, lambda: len([model.predict(image, **options)[0].keypoints.data.cpu() for _ in range(IMAGES_PER_CALL)])
    )


def time_posenet_video(inputs):
    model, frame_count = load_posenet(inputs), FRAME_COUNTS[inputs.device]
    return measure_throughput(inputs, lambda: sum(1 for _ in model.stream(inputs.video, max_frames=frame_count)))


def time_ultralytics_video(inputs):
    def predict_video():
        with contextlib.closing(model.predict(inputs.video, stream=True, **options)) as results:
            frames = itertools.islice(results, FRAME_COUNTS[inputs.device])
            return len([result.keypoints.data.cpu() for result in frames])

    model, options = load_ultralytics(inputs)
    return measure_throughput(inputs, predict_video)


def count_validation_images(inputs):
    return len(list(Path(inputs.data).with_name("images").glob("repeated/*")))


def time_posenet_evaluation(inputs):
    def evaluate():
        posenet.evaluate(
            inputs.weights, data=inputs.long_val_data, device=inputs.device, imgsz=inputs.imgsz, graphs=inputs.graphs
        )
        return count_validation_images(inputs)

    return measure_throughput(inputs, evaluate, round_count=2)


def time_ultralytics_evaluation(inputs):
    def evaluate():
        model.val(data=inputs.long_val_data, project=Path.cwd(), workers=count_usable_cores(), **options)
        return count_validation_images(inputs)

    model, options = load_ultralytics(inputs)
    return measure_throughput(inputs, evaluate, round_count=2)


class TimingComplete(BaseException):
    """Ends a training run. Neither library catches a BaseException."""


class TrainingTimer:
    """Times batches in the middle of an epoch, with mosaics of images that are decoded for each use."""

    def __init__(self, inputs):
        self.inputs, self.batch_count, self.rates = inputs, 0, []
        # The first batches compile and capture. While a task waits, its loader fills queues that must drain.
        self.warm_up_batch_count, self.first_batch = (40, 110) if inputs.device == "cuda" else (3, 4)

    def count_batch(self, *_):
        self.batch_count += 1
        if self.batch_count == self.warm_up_batch_count:
            wait_until_exclusive(self.inputs.device)
        elif self.batch_count == self.first_batch:
            self.start_time = get_synchronized_time(self.inputs.device)
        elif self.batch_count > self.first_batch and (self.batch_count - self.first_batch) % 10 == 0:
            now = get_synchronized_time(self.inputs.device)
            if now > self.start_time + self.inputs.seconds:
                self.rates.append((self.batch_count - self.first_batch) * self.inputs.batch / (now - self.start_time))
                self.first_batch, self.start_time = self.batch_count, now
            if len(self.rates) == ROUND_COUNT:
                raise TimingComplete


def time_posenet_training(inputs):
    options = [
        f"{name}={getattr(inputs, name)}"
        for name in ("scale", "recipe", "compile", "graphs", "imgsz", "batch", "device")
    ]
    settings = build_settings(*options, "data=yolo", f"data.file='{inputs.data}'", "val_every=100")
    data = load_training_data(settings.data, settings.labels)
    trainer = build_trainer(settings, replace(data, images=np.tile(data.images, inputs.repeat_count)))
    trainer.batches = replace(trainer.batches, image_cache=None)
    timer, run_step = TrainingTimer(inputs), TrainStep.__call__
    timed = mock.patch.object(TrainStep, "__call__", lambda *arguments: run_step(*arguments) or timer.count_batch())
    with timed, contextlib.suppress(TimingComplete):
        trainer.run(Path.cwd())
    assert not inputs.compile or trainer.step.losses.compiled, "the step was not compiled"
    assert inputs.device == "cpu" or not inputs.graphs or trainer.step.backward.graphs, "the step was not captured"
    return timer.rates


def time_ultralytics_training(inputs):
    from ultralytics import YOLO

    model, timer = YOLO(f"yolov8{inputs.scale}-pose.yaml"), TrainingTimer(inputs)
    model.add_callback("on_train_batch_end", timer.count_batch)
    options = {name: getattr(inputs, name) for name in ("compile", "imgsz", "batch", "device")}
    options |= {"optimizer": "SGD", "plots": False, "val": False, "workers": count_usable_cores()}
    with contextlib.suppress(TimingComplete):
        model.train(data=inputs.long_train_data, project=Path.cwd(), **options)
    return timer.rates
