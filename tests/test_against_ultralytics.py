"""The same weights and real images give the same network outputs, assignment, losses, gradients and scores."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from posenet.checkpoints.ultralytics import rename_weights
from posenet.data.loader import TrainingBatches
from posenet.evaluation.detections import Detections
from posenet.evaluation.protocols import evaluate_detections
from posenet.losses.assigner import UNASSIGNED, Assignment
from posenet.models.network import to_network_input
from posenet.structures.geometry import box_xywh_to_xyxy
from posenet.structures.poses import Poses
from tests.losses.support import build_criterion, make_loss_batch
from tests.support import CHECKOUT, build_settings, build_test_network, calibrate_batch_norm

PROTOCOL_RELEASE = "8.4.190"  # whose validator the `ultralytics` protocol reproduces; 8.4.277's gives other APs
SIZE = 320
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-6}
REFERENCE_TERMS = {
    "box": "box_loss",
    "pose": "pose_loss",
    "visibility": "kobj_loss",
    "cls": "cls_loss",
    "dfl": "dfl_loss",
}


def assert_close_to_reference(actual, expected, label):
    """Assert that the error is within a tolerance relative to the largest expected value."""
    assert (actual - expected).abs().max() <= TOLERANCES[actual.dtype] * expected.abs().max(), label


@pytest.fixture
def network_pair(ultralytics, coco_mini, request):
    """A posenet network and Ultralytics' reference with the same calibrated random weights, and a real mosaic batch."""
    recipe = build_settings("recipe=yolov8")
    batches = TrainingBatches(
        coco_mini, coco_mini.keypoint_image_indices, SIZE, 4, 100, recipe.augment, recipe.labels, request.param
    )
    batch = batches.make_batch(0, 0)
    images = to_network_input(batch.images).contiguous()
    torch.manual_seed(request.param)
    reference = calibrate_batch_norm(ultralytics.YOLO("yolov8n-pose.yaml").model, images)
    reference.args = ultralytics.cfg.get_cfg()
    network = build_test_network("scale=n")
    network.load_state_dict(rename_weights(reference.state_dict(), "yolov8"))
    return network, reference, images, batch.targets


@pytest.fixture
def float64_network_pair(network_pair, monkeypatch):
    """A class bias's gradient sums terms of both signs, and can cancel down to float32's rounding."""
    *values, targets = network_pair
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64)
    yield (
        *(value.double() for value in values),
        targets._replace(boxes=targets.boxes.double(), keypoints=targets.keypoints.double()),
    )
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("network_pair", [0], indirect=True)
def test_network_outputs_match_ultralytics(network_pair):
    network, reference, images, _ = network_pair
    with torch.no_grad():
        boxes, scores, keypoints = network.eval()(images).head.decode()
        expected = reference.eval()(images)[0].transpose(1, 2)
    assert (keypoints[0] - keypoints[1]).abs().max() > 5
    assert_close_to_reference(
        torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1),
        expected[..., :4],
        "boxes",
    )
    assert_close_to_reference(scores, expected[..., 4:5], "scores")
    for axis in range(3):
        assert_close_to_reference(keypoints[..., axis], expected[..., 5 + axis :: 3], f"keypoint axis {axis}")


@pytest.mark.parametrize("network_pair", [0, 1, 2, 3], indirect=True)
@pytest.mark.slow
def test_assignment_losses_and_gradients_match_ultralytics(float64_network_pair, coco_mini):
    network, reference, images, targets = float64_network_pair
    reference_criterion, reference_assignment = reference.init_criterion(), []
    reference_criterion.assigner.register_forward_hook(
        lambda _, __, result: reference_assignment.extend(x.clone() for x in result)
    )
    low, high = targets.boxes[:, :2], targets.boxes[:, 2:]
    reference_batch = {
        "batch_idx": targets.batch_indices.float(),
        "cls": targets.classes[:, None].float(),
        "bboxes": torch.cat([(low + high) / 2, high - low], 1) / SIZE,
        "keypoints": targets.keypoints / torch.tensor([SIZE, SIZE, 1]),
    }
    reference_loss, reference_terms = reference_criterion(reference.train()(images), reference_batch)
    reference_loss.sum().backward()

    criterion, batch = build_criterion(network, skeleton=coco_mini.skeleton), make_loss_batch(targets)
    output = network.train()(images)
    slots, terms = criterion.head.assign_anchors(output.head, batch.targets), criterion(output, batch)
    assignment = Assignment(*(field[slots.instance_indices != UNASSIGNED] for field in slots))
    (sum(terms.values()) * len(images)).backward()

    _, reference_boxes, reference_quality, reference_positives, _ = reference_assignment
    positives = (assignment.batch_indices, assignment.anchor_indices)
    assert len(assignment.anchor_indices) == reference_positives.sum() > 50
    assert reference_positives[positives].all()
    assert_close_to_reference(
        targets.boxes[assignment.instance_indices], reference_boxes[positives], "assigned instances"
    )
    assert_close_to_reference(assignment.quality, reference_quality[positives][:, 0], "class targets")
    for name, reference_name in REFERENCE_TERMS.items():
        assert_close_to_reference(terms[name], reference_terms[reference_name], name)
    reference_gradients = rename_weights({name: value.grad for name, value in reference.named_parameters()}, "yolov8")
    for name, parameter in network.named_parameters():
        assert_close_to_reference(parameter.grad, reference_gradients[name], name)


@pytest.mark.slow
def test_ultralytics_protocol_matches_reference_validator(ultralytics, assets, coco_mini, tmp_path, request):
    """Feed the validator the published weights' predictions and the labels, one image at a time."""
    if ultralytics.__version__ != PROTOCOL_RELEASE:
        environment = dict(os.environ)
        if not (releases := environment.pop("POSENET_TEST_RELEASES", None)):
            pytest.skip(f"needs Ultralytics {PROTOCOL_RELEASE}: set POSENET_TEST_RELEASES (see docs/development.md)")
        environment["PYTHONPATH"] = str(Path(releases, PROTOCOL_RELEASE))
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", request.node.nodeid]
        result = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
        assert "1 passed" in result.stdout, result.stdout
        return
    from ultralytics.models.yolo.pose import PoseValidator

    table, model = coco_mini, ultralytics.YOLO(assets / "weights/yolo11n-pose.pt")
    validator = PoseValidator(save_dir=tmp_path, args={"plots": False})
    validator.data, validator.device = {"kpt_shape": [17, 3], "val": ""}, torch.device("cpu")
    validator.init_metrics(model.model)
    empty_poses = Poses(np.zeros((0, 4)), np.zeros(0), np.zeros(0), np.zeros((0, 17, 3)), table.skeleton)
    per_image = [empty_poses] * len(table.image_ids)
    for image in table.keypoint_image_indices:
        (result,) = model.predict(table.get_image_path(image), conf=0.001, imgsz=320, verbose=False)
        boxes, scores, classes, keypoints = (
            result.boxes.xyxy,
            result.boxes.conf,
            result.boxes.cls,
            result.keypoints.data,
        )
        per_image[image] = Poses(boxes.numpy(), scores.numpy(), classes.numpy(), keypoints.numpy(), table.skeleton)
        rows, (width, height) = table.get_keypoint_instance_indices(image), table.image_sizes[image].tolist()
        corners = box_xywh_to_xyxy(table.boxes_xywh[rows]).reshape(-1, 2, 2)
        normalized_boxes = np.hstack([corners.mean(1), table.boxes_xywh[rows, 2:]]) / (width, height, width, height)
        labels = {
            "img": torch.zeros(1, 3, height, width),
            "batch_idx": torch.zeros(len(rows)),
            "cls": torch.zeros(len(rows), 1),
            "bboxes": torch.tensor(normalized_boxes).float(),
            "keypoints": torch.tensor(table.keypoints[rows] / (width, height, 1)).float(),
            "ori_shape": [(height, width)],
            "ratio_pad": [((1, 1), (0, 0))],
            "im_file": [str(table.get_image_path(image))],
        }
        validator.update_metrics([{"bboxes": boxes, "conf": scores, "cls": classes, "keypoints": keypoints}], labels)
    expected = validator.get_stats()

    actual = evaluate_detections(table, Detections.from_poses(per_image, np.zeros(1, int))).metrics["ultralytics"]
    assert actual["keypoints"]["AP"] > 0.3
    for iou_type, letter in (("keypoints", "P"), ("bbox", "B")):
        for name, reference_name in {"AP": "mAP50-95", "AP50": "mAP50", "P": "precision", "R": "recall"}.items():
            assert actual[iou_type][name] == pytest.approx(expected[f"metrics/{reference_name}({letter})"], abs=1e-3), (
                iou_type,
                name,
            )
