"""Score checkpoints on small people, at 640 px.

python benchmarks/small_people.py ASSETS MODEL [MODEL ...] [--modes box default flip refine both] [--unseen] [--pets]

PETS is the held-out test: choose settings without it.
"""

import argparse
import csv
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

import posenet
from posenet.config.schema import PredictorSettings
from posenet.data.readers.coco import read_coco
from posenet.evaluation.protocols import evaluate_detections
from posenet.inference.dataset import predict_table
from posenet.inference.predictor import load_predictor
from posenet.media.images import write_image
from posenet.structures.geometry import PAD_GREY, box_xyxy_to_xywh, compute_paired_iou_xywh

MODES = {
    "box": {"nms": "box"},
    "default": {},
    "flip": {"flip": True},
    "refine": {"refine": True},
    "both": {"refine": True, "flip": True},
}
TORSO = [5, 6, 11, 12]


def shrink_to_a_third(table, directory):
    """Write each image at a third of its size, padded to its original size, and return the new table."""
    sizes = table.image_sizes // 3
    corners, scales = (table.image_sizes - sizes) // 2, sizes / table.image_sizes
    for image, ((left, top), (width, height)) in enumerate(zip(corners, sizes.tolist(), strict=True)):
        pixels = table.load_image(image)
        padded = np.full_like(pixels, PAD_GREY)
        padded[top : top + height, left : left + width] = cv2.resize(
            pixels, (width, height), interpolation=cv2.INTER_AREA
        )
        write_image(directory / f"{image}.bmp", padded)
    scale, corner = scales[table.image_indices], corners[table.image_indices]
    keypoints = table.keypoints.copy()
    keypoints[..., :2] = keypoints[..., :2] * scale[:, None] + corner[:, None]
    return replace(
        table,
        image_directory=directory,
        file_names=np.array([f"{image}.bmp" for image in range(len(sizes))]),
        boxes_xywh=np.hstack([table.boxes_xywh[:, :2] * scale + corner, table.boxes_xywh[:, 2:] * scale]),
        areas=table.areas * scale.prod(1),
        keypoints=keypoints,
    )


def load_unseen_images(coco_root):
    """Return the training split's images from val2017, on which the published weights were not trained."""
    with (coco_root / "credits.csv").open(encoding="utf-8") as file:
        names = [row["file"] for row in csv.DictReader(file) if row["coco_split"] == "val2017"]
    table = read_coco(coco_root / "annotations/person_keypoints_train2017.json", coco_root / "train2017")
    return table.select(np.isin(table.file_names, names))


def score_pets(model, video, ground_truth):
    """Return a summary of box recall and precision at IoU 0.5 over every frame, and of keypoint jitter."""
    keypoints, detection_count = {}, 0  # by frame and track id, with the box's height
    for result in model.stream(video):
        predicted, labelled = box_xyxy_to_xywh(result.poses.boxes), ground_truth[ground_truth[:, 0] == result.frame + 1]
        rows, columns = np.indices((len(predicted), len(labelled))).reshape(2, -1)
        iou = compute_paired_iou_xywh(predicted[rows], labelled[columns, 2:6], False).reshape(
            len(predicted), len(labelled)
        )
        for row, column in zip(*linear_sum_assignment((iou >= 0.5) + iou / 1000, maximize=True), strict=True):
            if iou[row, column] >= 0.5:
                keypoints[result.frame, labelled[column, 1]] = result.poses.keypoints[row, :, :2], labelled[column, 5]
        detection_count += len(predicted)
    # A keypoint's distance from the midpoint of its positions in the adjacent frames. Real motion adds to it.
    jitter = 100 * np.array(
        [
            np.hypot(*(now - (keypoints[frame - 1, track_id][0] + keypoints[frame + 1, track_id][0]) / 2).T) / height
            for (frame, track_id), (now, height) in keypoints.items()
            if (frame - 1, track_id) in keypoints and (frame + 1, track_id) in keypoints
        ]
    )
    return (
        f"PETS recall {len(keypoints) / len(ground_truth):.3f}, "
        f"precision {len(keypoints) / max(detection_count, 1):.3f}, "
        f"jitter in % of the height {jitter[:, TORSO].mean():.2f} for the torso "
        f"and {jitter.mean():.2f} for all keypoints"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["default"])
    parser.add_argument("--unseen", action="store_true", help="score the training split's photos from val2017")
    parser.add_argument("--pets", action="store_true")
    arguments = parser.parse_args()
    coco_root, video = arguments.assets / "data/coco-mini", arguments.assets / "data/video"
    full_size = read_coco(coco_root / "annotations/person_keypoints_val2017.json", coco_root / "val2017")
    full_size = load_unseen_images(coco_root) if arguments.unseen else full_size
    with tempfile.TemporaryDirectory() as temporary_directory:
        tables = {"whole": full_size, "shrunk": shrink_to_a_third(full_size, Path(temporary_directory))}
        for model, mode in itertools.product(arguments.models, arguments.modes):
            options, summaries = {"imgsz": 640, "nms": "auto"} | MODES[mode], []
            predictor = load_predictor(
                PredictorSettings(**options | {"nms": {"name": options["nms"]}}, conf=0.001), model
            )
            for name, table in tables.items():
                metrics = evaluate_detections(table, predict_table(predictor, table)).metrics["coco"]
                summaries += [f"{name} {iou_type} AP {100 * values['AP']:.2f}" for iou_type, values in metrics.items()]
            if arguments.pets:
                ground_truth = np.loadtxt(video / "pets09_s2l1_gt.txt", delimiter=",")
                summaries.append(score_pets(posenet.load(model, **options), video / "pets09_s2l1.avi", ground_truth))
            print(f"{model}, {predictor.decoding}: {'; '.join(summaries)}", flush=True)


if __name__ == "__main__":
    main()
