"""The GPU code paths, as far as a CPU can exercise them."""

import lzma
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

import posenet
from posenet.errors import UserError
from posenet.exporting.verify import TOLERANCES, draw_sample_images
from posenet.inference.backends import runtimes
from posenet.inference.backends.base import load_backend
from posenet.inference.backends.torch_backend import TorchBackend, rank_anchor_outputs, select_passing_outputs
from posenet.training.builder import build_trainer
from tests.models.tiny import make_tiny_checkpoint
from tests.support import (
    assert_same_poses,
    build_settings,
    calibrate_batch_norm,
    make_random_checkpoint,
    make_synthetic_inputs,
)

CPU, STORED = torch.device("cpu"), Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("min_score", [1, 0.99, 0.1])
def test_outputs_above_min_score_are_selected_in_anchor_order(min_score):
    decoded = [torch.rand(2, 4096, *shape) for shape in ([4], [3], [5, 3])]
    for index, outputs in enumerate(select_passing_outputs(rank_anchor_outputs(*decoded), 5, min_score)):
        for actual, column in zip(outputs, decoded, strict=True):
            np.testing.assert_array_equal(actual, column[index, decoded[1][index].amax(1) > min_score])


def test_fp16_decodes_in_float32_and_falls_back_on_overflow(monkeypatch):
    checkpoint, images = make_tiny_checkpoint(monkeypatch), draw_sample_images(1, (640, 32))

    def predict_keypoints(fp16):
        return TorchBackend(checkpoint.network, checkpoint.info, CPU, dense=True, fp16=fp16)(images, -1)[0].keypoints

    half, exact = predict_keypoints(True), predict_keypoints(False)
    assert 0 < np.abs(half - exact).max() < 128 * TOLERANCES["fp16"].keypoint
    assert np.mean(half[half > 512] % 0.5 == 0) < 0.2
    checkpoint.network.backbone.fine[0].bias.data += 1e5
    with pytest.warns(UserWarning, match="overflowed"):
        np.testing.assert_array_equal(predict_keypoints(True), predict_keypoints(False))


def test_fp16_weights_are_cast_once_and_restored_exactly_on_overflow(monkeypatch):
    checkpoint, images = make_random_checkpoint(imgsz=32), draw_sample_images(1, (32, 32))
    half, full = (TorchBackend(checkpoint.network, checkpoint.info, CPU, dense=True, fp16=on) for on in (True, False))
    assert {parameter.dtype for parameter in half.network.parameters()} == {torch.float16}
    monkeypatch.setattr(
        "posenet.inference.backends.torch_backend.to_network_input", lambda x: 1e6 * x.permute(0, 3, 1, 2)
    )
    with pytest.warns(UserWarning, match="overflowed"):
        np.testing.assert_array_equal(half(images, -1)[0].keypoints, full(images, -1)[0].keypoints)
    torch.testing.assert_close(half.network.state_dict(), full.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("runtime", "is_listed", "expected"),
    [
        ("onnxruntime", False, r"has no CUDAExecutionProvider.*onnxruntime-gpu\[cuda,cudnn\]"),
        ("onnxruntime", True, r"cannot load the libraries.*onnxruntime-gpu\[cuda,cudnn\]"),
        ("tensorrt", True, r"cannot load the libraries of its Tensorrt.*tensorrt<11"),
    ],
)
def test_gpu_provider_error_names_the_missing_package(monkeypatch, tmp_path, runtime, is_listed, expected):
    session = SimpleNamespace(get_providers=lambda: ["CUDAExecutionProvider"] * (runtime == "tensorrt"))
    fake = SimpleNamespace(InferenceSession=lambda *_, **__: session, SessionOptions=SimpleNamespace)
    fake.get_available_providers, fake.preload_dlls = lambda: list(runtimes.GPU_REQUIREMENTS) * is_listed, lambda: None
    monkeypatch.setattr(runtimes, "import_onnxruntime", lambda: fake)
    monkeypatch.setattr(runtimes, "user_cache_path", lambda _: tmp_path)
    with pytest.raises(UserError, match=expected):
        runtimes.start_runner(runtime, b"", "cuda", 1, runtimes.Workload(False, None))


def test_graph_replay_matches_eager_for_any_shape_and_after_overflow(recorded_graphs, monkeypatch):
    monkeypatch.setattr("posenet.system.cuda_graphs.MAX_GRAPHS", 2)
    checkpoint = make_tiny_checkpoint(monkeypatch, "heatmap")
    eager, graphed = (TorchBackend(checkpoint.network, checkpoint.info, CPU, dense=True, fp16=True) for _ in range(2))
    graphed.enable_cuda_graphs()

    def assert_same_predictions(size):
        for batch in draw_sample_images(4, size)[:, None]:
            assert_same_poses(graphed(batch, -1)[0], eager(batch, -1)[0], pixels=0)

    for size in [(64, 32), (32, 64), (32, 32), (64, 32)]:
        assert_same_predictions(size)
    assert len(graphed.rank_outputs.graphs) == 2
    for backend in (eager, graphed):
        backend.network.backbone.fine[0].bias.data += 1e5
    with pytest.warns(UserWarning, match="overflowed"):
        assert_same_predictions((64, 32))
    assert len(graphed.rank_outputs.graphs) == 1 and not graphed.fp16


def test_dense_validation_runs_head_once_and_matches_sparse_metrics(tiny_options, monkeypatch):
    trainer = build_trainer(build_settings(*tiny_options, "head=heatmap"))
    calibrate_batch_norm(trainer.step.ema.network, make_synthetic_inputs(4, (64, 64)))
    expected, batch_sizes = trainer.validate(), []
    monkeypatch.setattr("posenet.inference.backends.torch_backend._build_sparse_levels", lambda _: [])
    trainer.step.ema.network.head.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0][8])))
    assert trainer.validate() == pytest.approx(expected, rel=1e-3)
    assert sum(batch_sizes) == len(trainer.val_table.image_ids) and expected["val/heatmaps"] > 0


def test_graphs_option_is_rejected_for_cpu_and_onnx(random_model):
    for model, message in ((random_model, "needs a CUDA device"), ("a.onnx", "is for checkpoints")):
        with pytest.raises(UserError, match=message):
            posenet.load(model, device="cpu", graphs=True)


def test_tensorrt_session_is_shared_until_a_shape_exceeds_its_profile(monkeypatch, tmp_path):
    path, session_options, names = tmp_path / "a.onnx", [], ["TensorrtExecutionProvider", "CUDAExecutionProvider"]
    model = onnx.load_from_string(lzma.decompress((STORED / "version1_export/model.onnx.xz").read_bytes()))
    for axis in (0, 2, 3):  # the graph is never run, so only its declared shape must be dynamic
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
    onnx.save(model, path)

    def start_session(graph, options, providers):
        session_options.append(dict(providers[:2])[names[0]])
        outputs = [np.ones((1, 1, *shape)) for shape in ([4], [1], [17, 3])]
        return SimpleNamespace(run=lambda *_: outputs, get_providers=lambda: names)

    fake = SimpleNamespace(InferenceSession=start_session, SessionOptions=SimpleNamespace)
    fake.get_available_providers, fake.preload_dlls = lambda: names, lambda: None
    monkeypatch.setattr(runtimes, "import_onnxruntime", lambda: fake)
    monkeypatch.setattr(runtimes, "user_cache_path", lambda _: tmp_path)
    backend = load_backend(path, runtime="tensorrt")
    side = backend.info.imgsz
    for size in [(side, 32), (32, side), (side + 32, 32), (32, 32)]:
        with backend.create_worker_pool() as pool:
            pool.submit(backend, draw_sample_images(1, size), -1).result()
    assert [options["trt_profile_max_shapes"] for options in session_options] == [
        f"images_uint8:16x{s}x{s}x3" for s in (side, side + 32)
    ]
    assert session_options[0]["trt_engine_cache_path"] != session_options[1]["trt_engine_cache_path"]
    with pytest.raises(UserError, match="fixed when it is exported"):
        load_backend(path, precision="fp16")
