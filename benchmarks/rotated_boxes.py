"""Score rules for the box of a rotated instance against the box of its rotated polygon.

python benchmarks/rotated_boxes.py ANNOTATIONS.json [...]

It prints the mean IoU over angles of 5 to 85 degrees either way, and the median ratio of the areas.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from posenet.data.transforms import rendering as rule
from posenet.data.transforms.base import make_rotation_matrix
from posenet.structures.geometry import box_xywh_to_xyxy, box_xyxy_to_xywh, compute_paired_iou_xywh

ROTATIONS = [make_rotation_matrix(degrees) for degrees in range(-85, 90, 10)]
NORMS = (1.0, 1.3, 1.6, 2.0, 2.5, 3.0)


def compute_extent(points):
    return np.concatenate([points.min(0), points.max(0)])


def score_norm(boxes, keypoints, ground_truth, norm):
    with mock.patch.multiple(rule, KEYPOINT_HULL_NORM=norm, BOX_ONLY_NORM=norm):
        actual = np.concatenate(
            [rule.transform_boxes(boxes, np.zeros(len(boxes)), keypoints, matrix) for matrix in ROTATIONS]
        )
    actual, ground_truth = box_xyxy_to_xywh(actual), box_xyxy_to_xywh(ground_truth)
    areas = actual[:, 2:].prod(1) / ground_truth[:, 2:].prod(1)
    return f"{compute_paired_iou_xywh(actual, ground_truth, False).mean():.3f}, x{np.median(areas):.2f}"


def main():
    print("| file | instances | from |", *(f"norm {norm} |" for norm in NORMS))
    for path in map(Path, sys.argv[1:]):
        segmented = [
            a for a in json.loads(path.read_bytes())["annotations"] if a.get("segmentation") and not a["iscrowd"]
        ]
        for subset, has_keypoints in (("with keypoints", True), ("without", False)):
            annotations = [a for a in segmented if bool(a["num_keypoints"]) == has_keypoints]
            if not annotations:
                continue
            boxes = box_xywh_to_xyxy(np.array([a["bbox"] for a in annotations], float))
            keypoints = np.array([a["keypoints"] for a in annotations], float).reshape(len(annotations), -1, 3)
            polygons = [np.concatenate(a["segmentation"]).reshape(-1, 2) for a in annotations]
            ground_truth = np.array(
                [compute_extent(polygon @ matrix.T) for matrix in ROTATIONS for polygon in polygons]
            )
            # From the box alone, norm 1 is the bounds of the rotated corners, and norm 2 the inscribed ellipse's.
            inputs = {"the box alone": 0 * keypoints} | ({"box and keypoints": keypoints} if has_keypoints else {})
            for name, points in inputs.items():
                cells = (f"{score_norm(boxes, points, ground_truth, norm)} |" for norm in NORMS)
                print(f"| {path.name} | {len(annotations)} {subset} | {name} |", *cells)


if __name__ == "__main__":
    main()
