import json

import numpy as np
import onnx
import onnx.inliner
import pytest
from onnxscript import FLOAT, INT64, UINT8

import posenet
from posenet.checkpoints.storage import save_checkpoint
from posenet.exporting.end_to_end import _trace_consensus, letterbox_image
from posenet.inference.backends.runtimes import import_onnxruntime, import_openvino
from posenet.inference.consensus import Instances, compute_dense_consensus
from posenet.structures.geometry import Letterbox, resize_image
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import COCO_SKELETON
from tests.exporting.test_export import RUNTIMES
from tests.models.tiny import make_tiny_checkpoint
from tests.support import get_error_message, run_command


def start_runtime(runtime, graph):
    """Return a function that runs `graph` directly in the runtime, without posenet."""
    if runtime == "onnxruntime":
        session = import_onnxruntime().InferenceSession(graph)
        return lambda **inputs: session.run(None, inputs)
    core = import_openvino().Core()
    compiled = core.compile_model(core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda **inputs: compiled(inputs).to_tuple()


def make_noise_image(width, height):
    return np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)


def assert_outputs_match(outputs, poses, pixels, score):
    boxes, scores, classes, keypoints, pose_scores = outputs
    np.testing.assert_array_equal(classes, poses.classes)
    np.testing.assert_allclose(boxes, poses.boxes, rtol=0, atol=pixels)
    np.testing.assert_allclose(keypoints[..., :2], poses.keypoints[..., :2], rtol=0, atol=pixels)
    np.testing.assert_allclose(keypoints[..., 2], poses.keypoints[..., 2], rtol=0, atol=10 * score)
    np.testing.assert_allclose(scores, poses.scores, rtol=0, atol=score)
    np.testing.assert_allclose(pose_scores, poses.pose_scores, rtol=0, atol=10 * score)  # rounding can change a vote


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_graph_letterbox_matches_opencv_letterbox(runtime):
    types = {
        "input_types": [UINT8[1, "h", "w", 3], INT64[2], INT64[2]],
        "output_types": [FLOAT[1, 3, "y", "x"], *[FLOAT[2]] * 3],
    }
    graph = onnx.inliner.inline_local_functions(letterbox_image.to_model_proto(**types, ir_version=10))
    run = start_runtime(runtime, graph.SerializeToString())
    # 37 and 39 of 192 scale to exact halves, which tests rounding.
    for size in [(1, 1), (900, 2), (96, 64), (192, 37), (39, 192), *np.random.default_rng(0).integers(1, 300, (20, 2))]:
        fits = {(96, 96, 32, 32): Letterbox.fit(*size, 96), (96, 224, 96, 224): Letterbox.fit_inside(*size, (224, 96))}
        for settings, expected in fits.items():
            image, (bounds, step) = make_noise_image(*size), np.reshape(settings, (2, 2))
            inputs, *transform = run(images=image[None], bounds=bounds, step=step)
            errors = np.rint(255 * inputs[0].transpose(1, 2, 0)) - expected.apply(image)
            assert np.abs(errors).max() <= 1
            assert np.mean(errors != 0) < 0.001
            np.testing.assert_allclose(transform, [size, expected.scale, expected.offset], rtol=1e-6)


@pytest.mark.slow
def test_traced_consensus_guards_against_division_by_zero():
    """Use an empty box, and a pose whose confidences are all 0."""
    keypoints = np.full((2, 17, 3), 5, np.float32) * np.float32([[[1, 1, 0.1]], [[1, 1, 0]]])
    instances = Instances(np.float32([[5, 5, 5, 5], [0, 0, 9, 9]]), np.float32([0.9, 0.8]), np.zeros(2, int), keypoints)
    graph = _trace_consensus(ModelInfo(COCO_SKELETON, ("person",), 64), 0.7)
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
    inputs = dict(zip((value.name for value in graph.input), instances * 2, strict=True))
    expected = compute_dense_consensus(np, instances, instances, np.float32(COCO_SKELETON.sigmas), 0.7)
    for pair in zip(start_runtime("onnxruntime", model.SerializeToString())(**inputs), expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6, equal_nan=False)


@pytest.fixture(scope="module", params=["yolov8 nms=auto", "yolo26 nms=none static=true imgsz=[64,96] sparse=true"])
def exported(request, tmp_path_factory):
    """Return a two-class end-to-end export, and the equivalent options of posenet.load."""
    (head, *options), directory = request.param.split(), tmp_path_factory.mktemp("end_to_end")
    with pytest.MonkeyPatch.context() as monkeypatch:
        checkpoint = make_tiny_checkpoint(monkeypatch, head, classes=("cat", "dog"))
        for layer in checkpoint.network.head.get_output_layers("classes"):
            layer.bias.data.zero_()
        save_checkpoint(directory / "a.pt", checkpoint)
        options += ["postprocess=true", "precision=fp32", "conf=0.52", "nms.max_detections=6"]
        run_command("export", f"ckpt={directory / 'a.pt'}", *options)
    return directory / "a.onnx", {"conf": 0.52, "max_detections": 6}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.slow
def test_end_to_end_export_matches_predictor(exported, runtime):
    path, options = exported
    run, model, results = start_runtime(runtime, path.read_bytes()), posenet.load(path, **options), []
    # The scale factors are 2, 1 and 0.5, which every runtime computes exactly.
    for image in (
        make_noise_image(32, 16),
        make_noise_image(24, 32),
        make_noise_image(64, 64),
        make_noise_image(80, 128),
    ):
        results.append(model(image))
        assert_outputs_match(run(images=image[None]), results[-1], pixels=0.01, score=1e-4)
    assert max(map(len, results)) == 6
    assert {class_index for poses in results for class_index in poses.classes} == {0, 1}
    assert {node.domain for node in onnx.load(path).graph.node} == {""}


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.slow
def test_image_without_detections_gives_empty_arrays(exported, runtime):
    model = onnx.load(exported[0])
    (conf,) = (tensor for tensor in model.graph.initializer if tensor.raw_data == np.float32(0.52).tobytes())
    conf.raw_data = np.float32(1).tobytes()
    outputs = start_runtime(runtime, model.SerializeToString())(images=make_noise_image(50, 40)[None])
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,), (0, 17, 3), (0,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("postprocess=true nms=oks", "cannot write nms=oks"),
        ("postprocess=true static=true batch=2", "one image at a time"),
        ("conf=0.5", "postprocess=true"),
        ("nms=box", "postprocess=true"),
    ],
)
def test_incompatible_export_options_are_rejected(random_model, options, message):
    assert message in get_error_message("export", f"ckpt={random_model}", *options.split())


@pytest.fixture(scope="module")
def published_export(published_weights, tmp_path_factory):
    return posenet.export(published_weights, out=tmp_path_factory.mktemp("published") / "a.onnx", postprocess=True)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.slow
def test_published_end_to_end_export_matches_predictor_on_coco_images(published_export, coco_mini, runtime):
    run, model, instance_count = (
        start_runtime(runtime, published_export.read_bytes()),
        posenet.load(published_export),
        0,
    )
    for index, scale in zip(coco_mini.keypoint_image_indices, np.geomspace(0.4, 3, 25), strict=False):
        image = resize_image(
            coco_mini.load_image(index), tuple(np.rint(scale * coco_mini.image_sizes[index]).astype(int))
        )
        instance_count += len(poses := model(image))
        assert_outputs_match(run(images=image[None]), poses, pixels=0.25 * scale, score=0.001)
    assert instance_count > 50


@pytest.mark.slow
def test_published_weights_keep_their_ap_as_fp16_onnx(published_weights, published_export, assets, tmp_path):
    for model in (published_weights, published_export):
        out = tmp_path / model.suffix[1:]
        run_command("evaluate", f"ckpt={model}", "nms=box", f"data.root={assets}/data/coco-mini", f"out={out}")
        metrics = json.loads((out / "metrics.json").read_text())
        assert metrics["coco"]["keypoints"]["AP"] == pytest.approx(0.4866, abs=0.002)
