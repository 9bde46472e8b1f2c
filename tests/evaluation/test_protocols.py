import json

import msgspec
import numpy as np
import pytest

from posenet.data.readers.coco import read_coco
from posenet.evaluation.detections import RECORDS_PER_CHUNK, read_results, write_records
from posenet.evaluation.protocols import evaluate_detections
from posenet.experiments.evaluate import compute_max_difference, score_with_pycocotools
from posenet.structures.presets import COCO_NAMES
from tests.support import edit_json, write_coco


def compute_actual_and_expected(labels, results):
    table = read_coco(labels, labels.parent)
    actual = evaluate_detections(table, read_results(results, table)).metrics
    return actual, score_with_pycocotools(table, json.loads(results.read_text()))


def write_random_case(directory, seed):
    """Write labels.json and results.json, and return their paths.

    They have crowds, instances without keypoints, duplicates, tied scores, empty images, two classes and over 100
    detections in an image. With an odd `seed` the file names are COCO's, so its limits apply.
    """
    rng = np.random.default_rng(seed)
    image_ids = rng.permutation(1000)[:14].tolist()
    annotations, results = [], []
    for image_id in image_ids:
        for _ in range(rng.choice([0, 1, 3, 8])):
            size = rng.choice([16, 32, 60, 96, 150], 2)
            corner = rng.integers(0, 120, 2)
            visibility = rng.choice(3, 17) * (rng.random() > 0.25)
            keypoints = np.column_stack([(corner + rng.uniform(0, size, (17, 2))).round(), visibility])
            ids = {"image_id": image_id, "category_id": int(rng.choice([3, 9], p=[0.8, 0.2]))}
            annotation = ids | {
                "bbox": [*corner.tolist(), *size.tolist()],
                "area": float(rng.choice([32**2, 96**2, 0.5 * size.prod()])),
                "iscrowd": int(rng.random() < 0.15),
                "keypoints": keypoints.ravel().tolist(),
            }
            annotations += [annotation] if rng.random() > 0.15 else [annotation, annotation | {"area": 2000.0}]
            for _ in range(rng.choice([0, 1, 4, 45])):
                noise = rng.choice([0, 0.01, 0.04, 0.15]) * size.mean()
                box = np.abs(annotation["bbox"] + rng.normal(0, noise, 4)).round()
                predicted = keypoints + rng.normal(0, noise, (17, 3))
                score = round(rng.uniform(0.05, 1), int(rng.choice([1, 6])))
                results.append(ids | {"score": score, "bbox": box.tolist(), "keypoints": predicted.ravel().tolist()})
    results += [result | {"image_id": int(rng.choice(image_ids))} for result in results[:15]]
    if seed % 4 == 0:
        results = [result | {"box_score": round(rng.random(), 2)} for result in results]
    if seed % 3 == 0:
        results = [{key: value for key, value in result.items() if key != "bbox"} for result in results]
    content = {
        "images": [
            {"id": i, "file_name": f"{i:012}.jpg" if seed % 2 else "", "width": 300, "height": 300} for i in image_ids
        ],
        "annotations": rng.permutation(annotations).tolist(),
        "categories": [{"id": i, "name": f"class{i}", "keypoints": COCO_NAMES} for i in (9, 3, 20)],
    }
    (directory / "labels.json").write_text(json.dumps(content))
    (directory / "results.json").write_text(json.dumps(rng.permutation(results).tolist()))
    return directory / "labels.json", directory / "results.json"


@pytest.mark.parametrize("seed", range(30))
def test_metrics_of_random_cases_equal_pycocotools(tmp_path, seed):
    actual, expected = compute_actual_and_expected(*write_random_case(tmp_path, seed))
    assert 0 < expected["coco"]["keypoints"]["AP"] < 1
    assert compute_max_difference(actual, expected) < 1e-9


def test_cocoapi_example_equals_pycocotools_and_published_metrics(assets):
    directory = assets / "data/evaluator"
    actual, expected = compute_actual_and_expected(directory / "ground_truth.json", directory / "results.json")
    published = [0.372, 0.636, 0.348, 0.384, 0.386, 0.514, 0.734, 0.504, 0.508, 0.522]
    assert [round(value, 3) for value in actual["coco"]["keypoints"].values()] == published
    assert compute_max_difference(actual, expected) < 1e-9


def test_no_detections_have_an_ap_of_0(tmp_path):
    (tmp_path / "results.json").write_text("[]")
    actual, expected = compute_actual_and_expected(write_coco(tmp_path), tmp_path / "results.json")
    assert [metrics[iou_type]["AP"] for metrics in actual.values() for iou_type in metrics] == [0] * 6
    assert compute_max_difference(actual, expected) == 0


def test_protocols_differ_on_images_and_instances_without_keypoints(tmp_path):
    def make_annotation(image_id, left, visibility):
        return {
            "image_id": image_id,
            "category_id": 7,
            "bbox": [left, 0, 10, 10],
            "keypoints": [left + 5, 5, visibility] * 17,
        }

    labels = write_coco(tmp_path, [make_annotation(10, 0, 2), make_annotation(10, 80, 0)])
    results = [
        make_annotation(11, 0, 1) | {"score": 0.9},  # in an image without instances
        make_annotation(10, 80, 1) | {"score": 0.8},  # on the instance without keypoints
        make_annotation(10, 0, 1) | {"score": 0.7},
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    actual, _ = compute_actual_and_expected(labels, tmp_path / "results.json")
    ap = {protocol: metrics["keypoints"]["AP"] for protocol, metrics in actual.items()}
    assert ap == pytest.approx({"coco": 0.5, "coco_labelled": 1, "ultralytics": 0.4975})


def test_crowding_ap_equals_ap_of_the_image_subset(tmp_path):
    def add_crowding(file):
        for number, image in enumerate(file["images"]):
            image["crowdIndex"] = (0, 0.19, 0.2, 0.79, 0.8)[number % 5]

    labels, results = write_random_case(tmp_path, 1)
    table = read_coco(edit_json(labels, add_crowding), tmp_path)
    crowding = evaluate_detections(table, read_results(results, table)).crowding
    for name, values in {"easy": (0, 0.19), "medium": (0.2, 0.79), "hard": (0.8,)}.items():
        subset = table.select(np.isin(table.crowd_indices, values))
        subset_results = [
            result for result in json.loads(results.read_text()) if result["image_id"] in subset.image_ids
        ]
        assert crowding[f"AP_{name}"] == pytest.approx(
            score_with_pycocotools(subset, subset_results)["coco"]["keypoints"]["AP"]
        )
    assert len(set(crowding.values())) == 3


@pytest.mark.parametrize("row_count", [0, 1, RECORDS_PER_CHUNK, 2 * RECORDS_PER_CHUNK + 1])
def test_chunked_records_equal_the_encoded_results(tmp_path, row_count):
    labels, results = write_random_case(tmp_path, 4)
    table = read_coco(labels, tmp_path)
    detections = read_results(results, table).select(np.arange(row_count) % 50)
    write_records(tmp_path / "records.json", detections.to_coco_columns(table))
    assert (tmp_path / "records.json").read_bytes() == msgspec.json.encode(detections.to_coco_results(table))
