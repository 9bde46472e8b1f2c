import copy
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch

import posenet
from posenet.checkpoints.storage import load_checkpoint
from posenet.checkpoints.warm_start import build_warm_start, restore_batch_norm_statistics
from posenet.config.schema import PredictorSettings
from posenet.data.readers.coco import read_coco
from posenet.errors import UserError
from posenet.inference.predictor import load_predictor
from posenet.media.images import to_rgb_array
from posenet.models.network import to_network_input
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import COCO_SKELETON, Skeleton
from tests.checkpoints.oracle import IMAGES, assert_same_outputs, compute_reference_outputs
from tests.support import build_settings, calibrate_batch_norm, write_coco, write_yolo


def build_reference_model(name, **options):
    from ultralytics.nn.tasks import PoseModel

    torch.manual_seed(0)
    return PoseModel(f"{name}.yaml", verbose=False, **options)


def set_positive_biases(model):
    """Return `model` with BatchNorm biases of 3, which stop random weights from amplifying rounding errors."""
    for name, parameter in model.named_parameters():
        if name.endswith("bn.bias"):
            parameter.data.fill_(3.0)
    return model


def assert_same_detections(poses, expected):
    assert len(poses) == len(expected)
    np.testing.assert_allclose(poses.scores, expected.boxes.conf, rtol=0, atol=1e-4)
    np.testing.assert_allclose(poses.boxes, expected.boxes.xyxy, rtol=0, atol=0.05)
    np.testing.assert_allclose(poses.keypoints, expected.keypoints.data.reshape(-1, 17, 3), rtol=0, atol=0.05)


def save_reference_model(model, path, **content):
    torch.save({"model": model, **content}, path)
    return path


@pytest.mark.parametrize(("family", "scale"), list(itertools.product(["yolov8", "yolo11", "yolo26"], "nsmlx")))
def test_conversion_preserves_outputs_for_every_family_and_scale(ultralytics, tmp_path, family, scale):
    reference = calibrate_batch_norm(build_reference_model(f"{family}{scale}-pose"), IMAGES).half()
    network = load_checkpoint(save_reference_model(reference, tmp_path / "a.pt")).network
    (tmp_path / "a.pt").unlink()
    assert (network.spec.family, network.spec.scale) == (family, scale)
    assert_same_outputs(network, compute_reference_outputs(reference))
    if family == "yolo26":
        reference.end2end = True
        assert_same_outputs(network, compute_reference_outputs(reference), nms_free=True)


@pytest.mark.parametrize(
    ("name", "classes", "shape"),
    [("yolo11n", 3, (32, 3)), ("yolo11n", 120, (4, 2)), ("yolo11n", 1, (17, 3)), ("yolo26n", 2, (4, 2))],
)
def test_conversion_supports_any_class_and_keypoint_count(ultralytics, tmp_path, name, classes, shape):
    reference = calibrate_batch_norm(build_reference_model(f"{name}-pose", nc=classes, data_kpt_shape=shape), IMAGES)
    checkpoint = load_checkpoint(
        save_reference_model(None, tmp_path / "a.pt", ema=reference, train_args={"imgsz": 300})
    )
    assert (len(checkpoint.info.classes), checkpoint.info.imgsz) == (classes, 320)
    assert checkpoint.info.skeleton.sigmas != COCO_SKELETON.sigmas
    keypoints = assert_same_outputs(
        checkpoint.network, compute_reference_outputs(reference), values_per_keypoint=shape[1]
    )
    assert shape[1] == 3 or (keypoints[..., 2] == 1).all()


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n-pose-p6", "yolo26n", "yolo12n-pose"])
def test_unsupported_architecture_error_names_the_model(ultralytics, tmp_path, name):
    with pytest.raises(UserError, match=f"contains a {name} network"):
        load_checkpoint(save_reference_model(ultralytics.YOLO(f"{name}.yaml").model, tmp_path / "a.pt"))


@pytest.fixture(scope="module")
def yolo11(ultralytics):
    return build_reference_model("yolo11n-pose")


@pytest.mark.parametrize(
    ("layer", "attribute", "value", "message"),
    [
        ("0", "act", torch.nn.ReLU(), "unsupported layer types: ReLU"),
        ("2.cv1", "act", torch.nn.Identity(), "model.2.cv1.act has type Identity, expected SiLU"),
        ("10.m.0.attn.proj", "act", torch.nn.SiLU(), "proj.act has type SiLU, expected Identity"),
        ("1.conv", "stride", (1, 1), "model.1.conv has stride"),
        ("1.conv", "padding", (0, 0), "has padding"),
        ("1.conv", "dilation", (2, 2), "has dilation"),
        ("1.conv", "groups", 2, "has groups"),
        ("1.conv", "padding_mode", "reflect", "has padding_mode"),
        ("23.cv4.0.0.bn", "eps", 1e-5, "has eps"),
        ("2.m.0", "add", False, "has add"),
        ("9", "add", True, "has add"),
        ("9.m", "kernel_size", 7, "has kernel_size"),
        ("10.m.0.attn", "scale", 1.0, "has scale"),
        ("11", "mode", "bilinear", "has mode"),
        ("12", "f", [6, -1], "has f"),
        ("23", "stride", torch.tensor([4.0, 8, 16]), "has stride"),
        ("3", "forward", torch.relu, "a custom forward method"),
    ],
)
def test_modified_layer_attribute_is_rejected_with_its_path(yolo11, tmp_path, layer, attribute, value, message):
    changed = copy.deepcopy(yolo11)
    setattr(changed.model.get_submodule(layer), attribute, value)
    with pytest.raises(UserError, match=message):
        load_checkpoint(save_reference_model(changed, tmp_path / "a.pt"))


@pytest.mark.slow
def test_ultralytics_trained_yolo26_matches_detections_on_both_branches(ultralytics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_yolo(tmp_path / "data", path=str(tmp_path / "data"))
    # Initialized from YOLO11's weights, its two branches get class towers of different widths.
    initial_path = save_reference_model(
        build_reference_model("yolo11n-pose", nc=1), tmp_path / "start.pt", train_args={"task": "pose"}
    )
    model = ultralytics.YOLO("yolo26n-pose.yaml").load(initial_path)

    def set_unit_momentum(trainer):
        """Use only the last batch's statistics. Otherwise this short run gives the same output for every image."""
        for module in set_positive_biases(trainer.model).modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0

    model.add_callback("on_train_start", set_unit_momentum)
    model.train(data=data, epochs=2, imgsz=96, batch=2, nbs=2, workers=0, device="cpu", plots=False, project=tmp_path)
    path, image = model.trainer.best, tmp_path / "data/images/val/0.jpg"
    poses = {}
    for name, reference_nms in (("box", None), ("none", False)):
        (expected,) = ultralytics.YOLO(path).predict(image, conf=0, max_det=5, nms=reference_nms, verbose=False)
        predictor = load_predictor(PredictorSettings({"name": name, "max_detections": 5}, conf=0), path)
        poses[name] = predictor.predict_image(to_rgb_array(image))
        assert len(expected) == 5
        assert_same_detections(poses[name], expected)
    assert np.abs(poses["box"].boxes - poses["none"].boxes).max() > 1
    source = load_checkpoint(path)
    assert source.network.spec.head["class_width"] == [64, 80]
    other_labels = ModelInfo(Skeleton.from_names(["nose", "tail"]), ("cat", "dog"), 64)
    assert build_warm_start(build_settings("model=yolo26", "scale=n").network, other_labels, source).new_layers == []


def test_fused_yolo26_predicts_with_stored_branch_and_warm_starts_both(ultralytics, tmp_path):
    reference = calibrate_batch_norm(set_positive_biases(build_reference_model("yolo26n-pose", nc=1)), IMAGES).fuse(
        verbose=False
    )
    source = load_checkpoint(save_reference_model(reference, tmp_path / "a.pt"))
    with pytest.raises(UserError, match="needs the one-to-one head, which this fused file lacks"):
        source.network.get_prediction_head(nms_free=True)
    warm_start = build_warm_start(build_settings("model=yolo26", "scale=n").network, source.info, source)
    assert warm_start.new_layers == []
    assert_same_outputs(source.network, compute_reference_outputs(reference))
    output = warm_start.network.double().eval()(IMAGES.double()).head
    for branch in output:
        torch.testing.assert_close(branch.decode(), source.network(IMAGES.double()).head.one_to_many.decode())


def test_restored_statistics_preserve_fused_outputs_in_training_mode(yolo11, tmp_path):
    source = load_checkpoint(
        save_reference_model(calibrate_batch_norm(copy.deepcopy(yolo11), IMAGES).fuse(verbose=False), tmp_path / "a.pt")
    )
    table = read_coco(write_coco(tmp_path, size=(64, 64)), tmp_path)
    images = to_network_input(torch.from_numpy(np.stack([table.load_image(index) for index in range(2)])))
    with torch.no_grad():
        before = source.network(images).head.keypoint_logits
        uncalibrated = copy.deepcopy(source.network).train()(images).head.keypoint_logits
        restore_batch_norm_statistics(source, table, 64)
        for training in (False, True):
            after = source.network.train(training)(images).head.keypoint_logits
            assert (after - before).abs().max() < (uncalibrated - before).abs().max() / 100


def test_conversion_does_not_import_ultralytics(published_weights):
    code = "import sys, posenet; sys.modules['ultralytics'] = None; print(posenet.load(sys.argv[1]).info.classes)"
    assert b"person" in subprocess.check_output([sys.executable, "-c", code, published_weights])


@pytest.mark.slow
def test_published_weights_match_ultralytics_detections(ultralytics, published_weights, coco_mini):
    model, reference = posenet.load(published_weights, nms="box"), ultralytics.YOLO(published_weights)
    instance_count = 0
    for path in map(coco_mini.get_image_path, coco_mini.keypoint_image_indices[:25]):
        poses, (expected,) = model(path), reference.predict(path, iou=0.7, verbose=False)
        instance_count += len(poses)
        assert_same_detections(poses, expected)
    assert instance_count > 50
