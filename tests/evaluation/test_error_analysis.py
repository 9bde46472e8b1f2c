import numpy as np
import pytest

from posenet.data.readers.coco import read_coco
from posenet.evaluation.detections import Detections
from posenet.evaluation.error_analysis import ERROR_TYPES, analyze_errors
from posenet.evaluation.outputs import format_errors, write_example_images
from posenet.evaluation.plots import plot_errors, select_worst_mistakes
from posenet.evaluation.protocols import evaluate_detections
from posenet.media.drawing import draw_instances
from posenet.media.images import read_image
from posenet.structures.skeleton import Skeleton
from tests.support import write_coco

NAMES = ["head", "$neck^$", "left_paw", "right_paw", "tail", "hidden"]
KEYPOINTS = np.array([[20, 10, 2], [20, 30, 2], [5, 50, 2], [45, 50, 2], [20, 90, 2], [0, 0, 0]], float)


@pytest.fixture
def table(tmp_path):
    """Return a table of three adjacent instances, and a crowd in a second image."""
    annotations = [
        {
            "image_id": 10,
            "bbox": [left, 0, 50, 100],
            "area": 2500,
            "keypoints": (KEYPOINTS + np.array([left, 0, 0])).ravel().tolist(),
        }
        for left in (0, 100, 200)
    ]
    annotations.append({"image_id": 11, "bbox": [0, 0, 400, 100], "iscrowd": 1})
    return read_coco(write_coco(tmp_path, annotations, NAMES, size=(400, 100)), tmp_path)


def analyze_poses(table, keypoints, left_edges, image_indices=None):
    boxes, scores = np.array([[left, 0, 50, 100] for left in left_edges], float), np.full(len(left_edges), 0.9)
    zeros = np.zeros(len(left_edges), int)
    detections = Detections(np.array(image_indices or zeros), zeros, scores, boxes.reshape(-1, 4), keypoints, scores)
    return analyze_errors(evaluate_detections(table, detections).matches["keypoints"]), detections


def test_each_error_type_is_classified(table, tmp_path):
    poses = table.keypoints[[0, 1, 0, 0]]
    poses[0, 1, 0] += 6  # a similarity of 0.67
    poses[0, 2], poses[0, 3], poses[0, 4] = poses[0, 3].copy(), poses[1, 3], (50, 0, 1)
    poses[2, :, 0] += 320
    errors, detections = analyze_poses(table, poses, [0, 100, 320, 0], [0, 0, 0, 1])
    summary = errors.to_summary()
    fractions = [summary["joints"][name][error_type] for name, error_type in zip(NAMES, ERROR_TYPES, strict=False)]
    assert fractions == [1, 0.5, 0.5, 0.5, 0.5]
    assert (summary["found"], summary["missed"], summary["joints"]["hidden"]) == (2, 1, {"labelled": 0})
    assert (summary["joints"]["$neck^$"]["mean_error"], summary["all"]["PCK"]) == (3, 0.7)
    assert "good 60.0%, near miss 10.0%, left right swap 10.0%" in format_errors(summary)

    worst = select_worst_mistakes(errors, detections)
    assert [(mistake.instance_index, mistake.detection_index) for mistake in worst] == [(0, 0), (2, None), (None, 2)]
    write_example_images(tmp_path, detections, errors)
    plot_errors(summary, tmp_path / "errors.png")
    assert read_image(tmp_path / "worst.png").shape[:2] == (260, 6 * 260)


def test_pose_with_zero_oks_is_matched_by_box_iou(table):
    errors, _ = analyze_poses(table, np.full((1, 6, 3), 70.0), [0])
    assert errors.to_summary()["all"]["miss"] == 1


def test_no_detections_leave_every_instance_missed(table, tmp_path):
    summary = analyze_poses(table, np.zeros((0, 6, 3)), [])[0].to_summary()
    plot_errors(summary, tmp_path / "errors.png")
    assert format_errors(summary) == "0 of 3 instances are found."


def test_keypoints_without_edges_are_drawn_large_outlined_and_in_distinct_colours():
    image = np.full((100, 100, 3), 255, np.uint8)
    draw_instances(image, np.array([[0, 0, 99, 99]]), np.array([[[30, 50, 1], [70, 50, 1]]]), Skeleton.from_names("ab"))
    assert image[50, 33].tolist() == image[50, 30].tolist() != image[50, 70].tolist()
    assert image[50, 30:40].max(1).min() < 80
