"""Time one component inside a process, for speed.py. The last output line is the time in seconds.

python benchmarks/components.py COMPONENT LIBRARY [ARGUMENT ...]
"""

import contextlib
import io
import json
import math
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

SAMPLES, BATCH = 576, 16


def measure_median_seconds(function, repeats=3):
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def write_scoring_case(table, directory, images=2346, poses_per_image=50):
    """Write labels for `images` repeated images, and results with varying Gaussian noise around the labels."""
    rng, records, annotations, results = np.random.default_rng(0), [], [], []
    for image_id, image in enumerate(np.resize(table.keypoint_image_indices, images), 1):
        records.append({"id": image_id, "file_name": ""})
        for row in table.get_instance_indices(image):
            keypoints = table.keypoints[row]
            annotation = {
                "bbox": table.boxes_xywh[row].tolist(),
                "area": table.areas[row],
                "keypoints": keypoints.ravel().tolist(),
            }
            annotation |= {"iscrowd": int(table.is_crowd[row]), "num_keypoints": int((keypoints[:, 2] > 0).sum())}
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "category_id": 1, **annotation})
        for row in rng.choice(table.get_keypoint_instance_indices(image), poses_per_image):
            deviation = rng.exponential(0.1)
            keypoints = table.keypoints[row] + rng.normal(0, deviation * table.areas[row] ** 0.5, (17, 3))
            pose = {"score": rng.random() / (1 + 50 * deviation), "keypoints": keypoints.round(2).ravel().tolist()}
            results.append({"image_id": image_id, "category_id": 1, **pose})
    category = {"id": 1, "name": "person", "keypoints": table.skeleton.names}
    content = {"info": {}, "images": records, "annotations": annotations, "categories": [category]}
    (directory / "truth.json").write_text(json.dumps(content))
    (directory / "results.json").write_text(json.dumps(results))


def time_scoring(library):
    """Return the seconds to compute COCO's ten keypoint metrics from loaded files."""
    if library == "posenet":
        from posenet.data.readers.coco import read_coco
        from posenet.evaluation.detections import read_results
        from posenet.evaluation.protocols import compute_keypoint_metrics

        table = read_coco(Path("truth.json"), Path())
        detections = read_results(Path("results.json"), table)
        return measure_median_seconds(lambda: compute_keypoint_metrics(table, detections))
    if library == "pycocotools":
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    elif library == "hotcoco":
        from hotcoco import COCO, COCOeval
    else:
        from faster_coco_eval import COCO
        from faster_coco_eval import COCOeval_faster as COCOeval
    ground_truth = COCO("truth.json")
    detections = ground_truth.loadRes("results.json")

    def score_results():
        scorer = COCOeval(ground_truth, detections, "keypoints")
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()

    return measure_median_seconds(score_results)


def time_loading(library, is_cached, data_yaml, imgsz, jitter_on_device="False"):
    """Return the seconds to build batches of YOLOv8's augmented samples on one core.

    With `is_cached`, decoded images stay in memory. With `jitter_on_device`, posenet omits the colour jitter.
    """
    import torch

    if library == "posenet":
        from posenet.config.compose import Overrides
        from posenet.data.loader import TrainingBatches
        from posenet.data.splits import load_split
        from posenet.system.resources import tune_allocator
        from posenet.training.config import build_train_settings, compose_run

        tune_allocator()  # as train.py and its workers do
        recipe = build_train_settings(compose_run(Overrides.from_keywords({"recipe": "yolov8", "data": data_yaml})))
        table = load_split(recipe.data, "train").table
        batches = TrainingBatches(
            table, table.keypoint_image_indices, int(imgsz), BATCH, 100, recipe.augment, recipe.labels, 0
        )
        batches = batches.with_image_cache(1, math.inf) if is_cached == "True" else batches
        batches = replace(batches, should_defer_hsv_jitter=jitter_on_device == "True")

        def build_batch(index):
            return batches.make_batch(*divmod(index, len(batches.image_indices) // BATCH))
    else:
        from ultralytics.cfg import get_cfg
        from ultralytics.data import build_yolo_dataset
        from ultralytics.data.utils import check_det_dataset

        data = check_det_dataset(data_yaml)
        options = {"task": "pose", "imgsz": int(imgsz), "cache": "ram" if is_cached == "True" else False}
        samples = build_yolo_dataset(get_cfg(overrides=options), data["train"], BATCH, data)

        def build_batch(index):
            return samples.collate_fn([samples[(index * BATCH + i) % len(samples)] for i in range(BATCH)])

    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    return measure_median_seconds(lambda: [build_batch(index) and None for index in range(SAMPLES // BATCH)])


def time_latency(library, model, image_path, device):
    """Return the seconds for 200 sequential predictions of one decoded image, in FP16."""
    image = cv2.imread(image_path)
    if library == "posenet":
        import posenet

        predict, image = posenet.load(model, device=device), image[..., ::-1].copy()
    else:
        from ultralytics import YOLO

        rival_model = YOLO(model)

        def predict(pixels):
            return rival_model.predict(pixels, device=device, quantize=16, verbose=False)[0].keypoints.data.cpu()

    predict(image)
    return measure_median_seconds(lambda: [predict(image) for _ in range(200)])


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = {"scoring": time_scoring, "loading": time_loading, "latency": time_latency}[sys.argv[1]](
            *sys.argv[2:]
        )
    print(seconds)
