import importlib.util
import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from posenet.checkpoints.storage import load_checkpoint, save_checkpoint
from posenet.errors import UserError
from posenet.exporting import verify
from posenet.exporting.tracing import export_onnx
from posenet.inference.backends.onnx_backend import OnnxBackend
from posenet.inference.backends.runtimes import import_onnxruntime
from posenet.inference.backends.torch_backend import TorchBackend
from posenet.models.network import count_parameters
from tests.support import CHECKOUT, assert_same_poses, make_random_checkpoint, make_synthetic_inputs, run_command

# In the supported-operator lists of both TensorRT's ONNX parser and OpenVINO's ONNX front end.
PORTABLE_OPERATORS = {
    *("Add", "And", "Cast", "Concat", "Conv", "Div", "Erf", "Expand", "Gather", "Gemm", "Greater", "Less", "MatMul"),
    *("InstanceNormalization", "MaxPool", "Mul", "Range", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Resize"),
    *("Shape", "Sigmoid", "Slice", "Softmax", "Split", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze"),
}
NEEDS_OPENVINO = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the `openvino` extra")
RUNTIMES = ["onnxruntime", pytest.param("openvino", marks=NEEDS_OPENVINO)]


def make_stable_checkpoint(model):
    """Return a random checkpoint whose positive biases limit the amplification of rounding errors.

    The weights are rounded to FP16 beforehand, so that differences come from the graph.
    """
    checkpoint = make_random_checkpoint(f"model={model}", imgsz=320, norm_bias=3.0)
    return replace(checkpoint, network=checkpoint.network.to_fused().half().float())


@pytest.fixture(scope="module", params=["yolov8", "yolo11", "ee_yolov8", "subway_lite"])
def exported(request, tmp_path_factory):
    checkpoint, path = make_stable_checkpoint(request.param), tmp_path_factory.mktemp("export") / "model.onnx"
    export_onnx(checkpoint, path, "fp16")
    return checkpoint, path


@pytest.mark.slow
def test_fp16_export_is_one_valid_portable_file(exported):
    checkpoint, path = exported
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_size < 0.54 * 4 * count_parameters(checkpoint.network)
    assert {node.op_type for node in model.graph.node} <= PORTABLE_OPERATORS
    assert {node.domain for node in model.graph.node} == {""}
    outputs = {output.name: output.type.tensor_type.elem_type for output in model.graph.output}
    assert outputs == dict.fromkeys(["boxes", "scores", "keypoints"], onnx.TensorProto.FLOAT)
    assert str(CHECKOUT).encode() not in path.read_bytes()
    metadata = json.loads(model.metadata_props[0].value)
    assert metadata["info"]["skeleton"]["names"][0] == "nose"
    assert metadata["preprocessing"]["pad_value"] == 114


@pytest.mark.parametrize(("batch", "size"), [(1, (320, 320)), (4, (640, 384))])
@pytest.mark.slow
def test_dynamic_export_runs_at_any_batch_size_and_image_size(exported, batch, size):
    checkpoint, path = exported
    images = verify.draw_sample_images(batch, size)
    reference = TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"))
    actual = OnnxBackend(path, dense=True)(images, -1)
    for index, poses in enumerate(actual):
        (expected_poses,) = reference(images[index : index + 1], -1)
        assert np.abs(poses.keypoints - expected_poses.keypoints).max() < 1
        assert np.abs(poses.boxes - expected_poses.boxes).max() < 1
    if batch > 1:
        assert np.abs(actual[0].keypoints - actual[1].keypoints).max() > 10
        large_values = actual[0].keypoints[actual[0].keypoints > 512]
        assert np.mean(large_values % 0.5 == 0) < 0.2  # with FP16 decoding, all would be multiples of 0.5


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.slow
def test_sparse_head_matches_pytorch_in_each_runtime_and_worker(exported, runtime):
    (checkpoint, path), images = exported, verify.draw_sample_images(2, (160, 96))
    expected = TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"), dense=True)(images, -1)
    backend = OnnxBackend(path, runtime=runtime)
    assert [level.stride for level in backend.sparse_levels] == checkpoint.network.head.strides
    with backend.create_worker_pool() as pool:
        actual = list(pool.map(lambda image: backend(image[None], -1)[0], images))
    for pair in zip(actual + backend(images, -1), expected * 2, strict=True):
        assert_same_poses(*pair, pixels=0.05)
    assert sys.modules.get("openvino_telemetry") is None


@pytest.mark.parametrize("exported", ["yolov8"], indirect=True)
def test_renamed_graph_runs_densely_and_unavailable_devices_are_rejected(exported, tmp_path, monkeypatch):
    monkeypatch.setattr("posenet.inference.backends.runtimes.user_cache_path", lambda _: tmp_path)
    renamed = tmp_path / "renamed.onnx"
    renamed.write_bytes(exported[1].read_bytes().replace(b"network.head", b"network_head"))
    backend, images = OnnxBackend(renamed), verify.draw_sample_images(1, (64, 64))
    assert not backend.sparse_levels
    assert_same_poses(backend(images, -1)[0], OnnxBackend(exported[1], dense=True)(images, -1)[0], pixels=0)
    with pytest.raises(UserError, match="onnxruntime-gpu"):
        OnnxBackend(renamed, runtime="tensorrt")(images, -1)
    with pytest.raises(UserError, match="does not run on device=cuda"):
        OnnxBackend(renamed, "cuda", "openvino")


@pytest.mark.slow
def test_int8_export_retains_and_reports_ap(assets, published_weights, tmp_path, capsys):
    data, path = f"data.root={assets}/data/coco-mini", tmp_path / "int8.onnx"
    run_command(
        "export", f"ckpt={published_weights}", "precision=int8", "imgsz=256", "static=true", data, f"out={path}"
    )
    before, after = map(float, re.search(r"Pose AP (\S+) in PyTorch, (\S+) in INT8", capsys.readouterr().out).groups())
    assert before > 20
    assert after > before - 2
    assert sum(node.op_type == "QuantizeLinear" for node in onnx.load(path).graph.node) > 50
    sparse, full = (OnnxBackend(path, runtime="onnxruntime", dense=dense) for dense in (False, True))
    assert sparse.sparse_levels
    images = verify.draw_sample_images(1, (256, 256))
    assert_same_poses(sparse(images, -1)[0], full(images, -1)[0], pixels=0.01)


@pytest.fixture(scope="module")
def sparse_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sparse")
    save_checkpoint(directory / "model.pt", make_random_checkpoint(norm_bias=3.0))
    run_command("export", f"ckpt={directory / 'model.pt'}", "sparse=true", "precision=fp32", "imgsz=64")
    return directory / "model.onnx"


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.slow
def test_sparse_export_matches_pytorch_at_any_threshold(sparse_export, runtime):
    checkpoint, images = load_checkpoint(sparse_export.with_suffix(".pt")), verify.draw_sample_images(3, (160, 96))
    dense = TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"), dense=True)
    backend = OnnxBackend(sparse_export, runtime=runtime)
    scores = np.sort(np.concatenate([poses.scores for poses in dense(images, -1)]))
    # Each threshold is in the widest nearby gap, so that rounding moves no score across it.
    nearby = (scores[int(fraction * len(scores)) :][:20] for fraction in (0.6, 0.96))
    for min_score in (-1, *(window[np.diff(window).argmax() :][:2].mean() for window in nearby), 1):
        for pair in zip(backend(images, min_score), dense(images, min_score), strict=True):
            assert_same_poses(*pair, pixels=0.01)


@pytest.mark.slow
def test_sparse_export_outputs_zeros_below_min_score(sparse_export):
    session = import_onnxruntime().InferenceSession(sparse_export)
    images = make_synthetic_inputs(2, (96, 64)).contiguous().numpy()
    min_score = np.quantile(session.run(["scores"], {"images": images, "min_score": np.ones(1, "f")})[0], [0.9])
    boxes, scores, keypoints = session.run(None, {"images": images, "min_score": min_score.astype("f")})
    is_computed = boxes.any(2) | keypoints.any((2, 3))
    assert is_computed[scores[..., 0] > min_score].all()
    assert is_computed.sum() <= (scores > min_score).sum() + 3  # and the first anchor point of each level


@pytest.mark.parametrize("exported", ["yolov8"], indirect=True)
def test_onnx_backend_imports_neither_torch_nor_onnx_package(exported):
    code = (
        "import sys, numpy, posenet.cli.main, posenet.video.predict;"
        "posenet.load(sys.argv[1])(numpy.zeros((64, 64, 3), 'uint8'));"
        "assert not {'torch', 'onnx'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, exported[1]], check=True)


def test_fp16_export_rejects_activations_near_overflow(tmp_path):
    checkpoint = make_stable_checkpoint("yolov8")
    checkpoint.network.backbone.stem.conv.weight.data *= 1e5
    with pytest.raises(UserError, match="precision=fp32"):
        export_onnx(checkpoint, tmp_path / "model.onnx", "fp16")


@pytest.mark.slow
def test_export_beyond_tolerance_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setitem(verify.TOLERANCES, "fp16", verify.Differences(1e-9, 1e-9, 1e-9, 1e-9))
    with pytest.raises(UserError, match="differs from PyTorch"):
        export_onnx(make_stable_checkpoint("yolov8"), tmp_path / "model.onnx", "fp16", (1, 64, 64))
    assert not list(tmp_path.iterdir())


def test_onnx_graph_imports_onnx_package_if_generated_module_moves():
    code = (
        "import pathlib; is_file = pathlib.Path.is_file;"
        "pathlib.Path.is_file = lambda path: path.name != 'onnx_ml_pb2.py' and is_file(path);"
        "from posenet.inference.backends.onnx_graph import onnx;"
        "assert onnx.__name__ == 'onnx'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
