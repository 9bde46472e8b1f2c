import json
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from posenet.errors import UserError
from posenet.evaluation.detections import Detections
from posenet.evaluation.error_analysis import infer_keypoint_order
from posenet.evaluation.protocols import evaluate_detections
from posenet.evaluation.rules import describe_rules, get_scoring_rules
from posenet.structures.geometry import box_xywh_to_xyxy
from tests.support import edit_json, load_coco_split, load_yolo_split, write_coco, write_yolo


def create_random_yolo_case(directory, keypoint_count, values_per_keypoint=3, **yolo_config):
    """Return a YOLO table with two classes, an instance without keypoints and a background, and noisy detections."""
    rng = np.random.default_rng(keypoint_count)
    file = write_yolo(directory, keypoint_count, values_per_keypoint, names=["a", "b"], **yolo_config)
    centres = rng.uniform(0.3, 0.7, (30, 1, 2))
    labels = np.dstack(
        [
            centres + rng.uniform(-0.1, 0.1, (30, keypoint_count, 2)),
            rng.choice(3, (30, keypoint_count), p=[0.2, 0.2, 0.6]),
        ]
    )
    labels[0] = 0
    rows = np.column_stack(
        [np.arange(30) % 2, centres[:, 0], np.full((30, 2), 0.25), labels[..., :values_per_keypoint].reshape(30, -1)]
    )
    np.savetxt(directory / "labels/val/0.txt", rows)
    (directory / "labels/val/1.txt").unlink()
    table = load_yolo_split(file).table
    instance_indices = np.repeat(np.arange(30), 3)
    noise = rng.choice([0.2, 0.6, 2], (90, 1))
    scores = rng.random(90)
    boxes = table.boxes_xywh[instance_indices] + noise * rng.normal(size=(90, 4))
    keypoints = table.keypoints[instance_indices] + noise[..., None] * rng.normal(size=(90, keypoint_count, 3))
    return table, Detections(
        (rng.random(90) < 0.1).astype(int), table.classes[instance_indices], scores, boxes, keypoints, scores
    )


def compute_validator_metrics(table, detections, yolo_config, directory):
    from ultralytics.models.yolo.pose import PoseValidator

    validator = PoseValidator(save_dir=directory, args={"plots": False})
    validator.data, validator.device = yolo_config | {"val": ""}, torch.device("cpu")
    validator.dataloader = SimpleNamespace(dataset=SimpleNamespace(im_files=table.file_names.tolist()))
    validator.init_metrics(SimpleNamespace(names=dict(enumerate(table.class_names))))
    for image_index, (width, height) in enumerate(table.image_sizes.tolist()):
        rows, selected = table.get_instance_indices(image_index), detections.select(detections.images == image_index)
        selected = selected.select(np.argsort(-selected.scores))
        boxes = table.boxes_xywh[rows] / (width, height, width, height)
        labels = {
            "batch_idx": np.zeros(len(rows)),
            "cls": table.classes[rows, None],
            "bboxes": np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]),
            "keypoints": table.keypoints[rows] / (width, height, 1),
            "img": np.zeros((1, 3, height, width)),
        }
        corners = box_xywh_to_xyxy(selected.boxes_xywh)
        predicted = {
            "bboxes": corners,
            "conf": selected.scores,
            "cls": selected.classes,
            "keypoints": selected.keypoints,
        }
        predicted, labels = (
            {key: torch.tensor(value).float() for key, value in batch.items()} for batch in (predicted, labels)
        )
        labels |= {"ori_shape": [(height, width)], "ratio_pad": [((1, 1), (0, 0))], "im_file": [f"{image_index}.jpg"]}
        validator.update_metrics([predicted], labels)
    return validator.get_stats()


# From `compute_validator_metrics` with Ultralytics 8.4.190: AP, AP50, P and R of keypoints, then of boxes.
# Release 8.4.277 gives other APs.
VALIDATOR_METRICS = [
    ((4, 3), None, [0.713326, 0.747983, 0.690171, 0.7, 0.588552, 0.814265, 0.738449, 0.733333]),
    ((17, 3), None, [0.428041, 0.561566, 0.456592, 0.831023, 0.620201, 0.842132, 0.738592, 0.767271]),
    ((17, 2), None, [0.453576, 0.531792, 0.438689, 0.797689, 0.620201, 0.842132, 0.738592, 0.767271]),
    ((32, 3), None, [0.302222, 0.40586, 0.435139, 0.533333, 0.621726, 0.84912, 0.722129, 0.766667]),
    ((3, 3), [0.01, 0.1, 0.05], [0.351677, 0.56458, 0.418351, 0.8, 0.658778, 0.871327, 0.619478, 0.933333]),
]


@pytest.mark.parametrize(("shape", "sigmas", "expected"), VALIDATOR_METRICS)
def test_ultralytics_protocol_equals_recorded_validator_metrics(tmp_path, shape, sigmas, expected):
    table, detections = create_random_yolo_case(tmp_path, *shape, **({"kpt_oks_sigmas": sigmas} if sigmas else {}))
    metrics = evaluate_detections(table, detections).metrics["ultralytics"]
    actual = [metrics[iou_type][name] for iou_type in ("keypoints", "bbox") for name in ("AP", "AP50", "P", "R")]
    assert actual == pytest.approx(expected, abs=1e-5)


def test_box_precision_and_recall_equal_installed_validator(ultralytics, tmp_path):
    table, detections = create_random_yolo_case(tmp_path, 17)
    expected = compute_validator_metrics(table, detections, {"kpt_shape": [17, 3]}, tmp_path)
    actual = evaluate_detections(table, detections).metrics["ultralytics"]["bbox"]
    assert actual["P"] == pytest.approx(expected["metrics/precision(B)"], abs=1e-5)
    assert actual["R"] == pytest.approx(expected["metrics/recall(B)"], abs=1e-5)


def test_rule_description_names_the_source_of_sigmas(tmp_path):
    file = write_yolo(tmp_path, 4, kpt_oks_sigmas=[0.01] * 4)
    stored = json.loads(msgspec.json.encode(get_scoring_rules(load_yolo_split(file).table, "nms=box")))
    assert describe_rules(stored) == (
        "Scored on 2 instances in 2 images, with sigmas of 0.01 (from kpt_oks_sigmas) and areas of 0.53 of the box; "
        "decoded with nms=box."
    )
    assert "sigmas of 0.2 (from data.sigmas)" in describe_rules(
        get_scoring_rules(load_yolo_split(file, sigmas=0.2).table)
    )
    defaults = describe_rules(get_scoring_rules(load_yolo_split(write_yolo(tmp_path / "defaults", 4)).table))
    assert "sigmas of 0.067 (the default)" in defaults
    assert "the ultralytics protocol has sigmas of 0.25" in defaults


def test_rule_description_flags_model_labelled_data(tmp_path):
    labels = edit_json(write_coco(tmp_path), lambda file: file.update(info={"model_labelled": True}))
    for split in (load_coco_split(labels), load_yolo_split(write_yolo(tmp_path, model_labelled=True))):
        assert "the labels are a model's output" in describe_rules(get_scoring_rules(split.table))


def test_sigma_count_error_names_kpt_oks_sigmas(tmp_path):
    with pytest.raises(UserError, match="kpt_oks_sigmas needs 4 positive numbers"):
        load_yolo_split(write_yolo(tmp_path, 4, kpt_oks_sigmas=[0.1]))


def test_permuted_keypoint_order_is_inferred_from_detections(tmp_path):
    table, detections = create_random_yolo_case(tmp_path, 4)
    assert infer_keypoint_order(table, detections) is None
    exact = Detections(
        table.image_indices, table.classes, np.ones(30), table.boxes_xywh, table.keypoints[:, ::-1], np.ones(30)
    )
    separate = replace(table, classes=np.arange(30), class_names=tuple(map(str, range(30))))
    assert infer_keypoint_order(separate, replace(exact, classes=separate.classes)) == [3, 2, 1, 0]
