import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from posenet.data.readers.coco import read_coco
from posenet.evaluation.detections import Detections, read_results
from posenet.evaluation.error_analysis import analyze_errors
from posenet.evaluation.matching import CandidatePairs
from posenet.evaluation.protocols import evaluate_detections
from posenet.evaluation.rules import (
    COCO_LIMITS,
    NO_LIMITS,
    compute_prediction_limit,
    describe_rules,
    get_scoring_limits,
    get_scoring_rules,
)
from posenet.experiments.evaluate import compute_max_difference, score_with_pycocotools
from posenet.experiments.statistics import draw_resamples
from posenet.structures.presets import COCO_NAMES, CROWDPOSE_NAMES
from tests.evaluation.test_protocols import write_random_case


def create_grid_table(directory, instance_count, file_name="frame.jpg", names=COCO_NAMES, **image_fields):
    """Return a table of one image with `instance_count` instances of 10 px, in rows of 40."""
    rng, annotations = np.random.default_rng(0), []
    for index in range(instance_count):
        corner = [index % 40 * 15, index // 40 * 12]
        keypoints = np.column_stack([corner + rng.uniform(0, 10, (len(names), 2)), np.full(len(names), 2)])
        annotations.append(
            {"image_id": 1, "category_id": 1, "bbox": [*corner, 10, 10], "keypoints": keypoints.ravel().tolist()}
        )
    content = {
        "images": [{"id": 1, "file_name": file_name, "width": 640, "height": 640} | image_fields],
        "annotations": annotations,
        "categories": [{"id": 1, "name": "animal", "keypoints": list(names)}],
    }
    (directory / "labels.json").write_text(json.dumps(content))
    return read_coco(directory / "labels.json", directory)


def create_perfect_detections(table):
    scores = np.linspace(0.9, 0.3, len(table.image_indices))
    return Detections(table.image_indices, table.classes, scores, table.boxes_xywh, table.keypoints, scores)


@pytest.mark.parametrize("instance_count", [21, 60, 400])
@pytest.mark.parametrize("file_name", ["frame.jpg", "000000000001.jpg"])
def test_perfect_detections_of_many_instances_have_an_ap_of_1(tmp_path, instance_count, file_name):
    table = create_grid_table(tmp_path, instance_count, file_name)
    detections = create_perfect_detections(table)
    evaluation = evaluate_detections(table, detections)
    for iou_type in ("keypoints", "bbox"):
        assert [evaluation.metrics["coco"][iou_type][name] for name in ("AP", "AR")] == pytest.approx([1, 1])
        assert evaluation.metrics["ultralytics"][iou_type]["R"] == 1
        assert evaluation.matches[iou_type].compute_ap(draw_resamples(1, 1)[0]) == pytest.approx(1)
    summary = analyze_errors(evaluation.matches["keypoints"]).to_summary()
    assert (summary["found"], summary["missed"]) == (instance_count, 0)
    assert "poses of each image" not in describe_rules(get_scoring_rules(table))


def test_metrics_without_detection_limits_equal_pycocotools(tmp_path):
    table = create_grid_table(tmp_path, 110)
    detections = create_perfect_detections(table)
    noise = np.random.default_rng(1).normal(0, 0.5, detections.keypoints.shape)
    detections = replace(detections, keypoints=detections.keypoints + noise)
    expected = score_with_pycocotools(table, detections.to_coco_results(table))
    assert 0.3 < expected["coco"]["keypoints"]["AP"] < 0.95
    assert expected["coco"]["bbox"]["AP"] == pytest.approx(1)
    assert compute_max_difference(evaluate_detections(table, detections).metrics, expected) < 1e-9


@pytest.mark.parametrize(("file_name", "expected_recall"), [("000000000001.jpg", 0), ("frame.jpg", 1)])
def test_21st_pose_is_scored_except_on_coco(tmp_path, file_name, expected_recall):
    table = create_grid_table(tmp_path, 1, file_name)
    detections = create_perfect_detections(table).select(np.zeros(21, int))
    detections.keypoints[:20] += 300
    assert evaluate_detections(table, detections).metrics["coco"]["keypoints"]["AR"] == expected_recall
    assert ("the best 20 poses" in describe_rules(get_scoring_rules(table))) == (not expected_recall)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"file_name": "images/val2017/000000397133.jpg"}, COCO_LIMITS),
        ({"file_name": "COCO_val2014_000000000042.jpg"}, COCO_LIMITS),
        ({"names": CROWDPOSE_NAMES, "crowdIndex": 0.5}, COCO_LIMITS),
        ({"names": CROWDPOSE_NAMES}, NO_LIMITS),
        ({"file_name": "000000000042.jpg", "names": ("head", "tail")}, NO_LIMITS),
        ({"file_name": "000000000042.jpg", "width": 1920}, NO_LIMITS),
        ({"file_name": "202701081200.jpg"}, NO_LIMITS),
    ],
)
def test_only_published_benchmarks_have_detection_limits(tmp_path, options, expected):
    assert get_scoring_limits(create_grid_table(tmp_path, 3, **options)) == expected


@pytest.mark.parametrize(("instance_count", "expected"), [(3, 300), (200, 2000)])
def test_prediction_limit_grows_with_instance_count(tmp_path, instance_count, expected):
    assert compute_prediction_limit(create_grid_table(tmp_path, instance_count)) == expected


def test_pair_count_is_linear_in_instance_count(tmp_path):
    table = create_grid_table(tmp_path, 1000)
    detections = create_perfect_detections(table)
    assert 1000 <= len(CandidatePairs(table, detections, detections.scores).instance_indices) <= 9 * 1000


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_omitting_distant_pairs_changes_no_metric(tmp_path, seed):
    labels, results = write_random_case(tmp_path, seed)
    table = read_coco(labels, tmp_path)
    detections = read_results(results, table)
    actual = evaluate_detections(table, detections)
    unbounded_regions = np.tile([[-np.inf], [-np.inf], [np.inf], [np.inf]], len(table.classes))
    with mock.patch("posenet.evaluation.matching._compute_match_regions", return_value=unbounded_regions):
        expected = evaluate_detections(table, detections)
    actual_matches, expected_matches = actual.matches["keypoints"], expected.matches["keypoints"]
    assert len(actual_matches.pairs.instance_indices) < len(expected_matches.pairs.instance_indices)
    assert actual.metrics == expected.metrics
    assert analyze_errors(actual_matches).to_summary() == analyze_errors(expected_matches).to_summary()


def test_box_with_non_finite_keypoints_is_still_matched(tmp_path):
    table = create_grid_table(tmp_path, 3)
    detections = replace(create_perfect_detections(table), keypoints=np.full_like(table.keypoints, np.nan))
    assert evaluate_detections(table, detections).metrics["coco"]["bbox"]["AP"] == pytest.approx(1)
