import numpy as np
import pytest
import torch

from posenet.checkpoints.warm_start import build_warm_start
from posenet.exporting.tracing import export_onnx
from posenet.exporting.verify import draw_sample_images
from posenet.inference.backends.onnx_backend import GraphFeatures, OnnxBackend
from posenet.inference.backends.torch_backend import TorchBackend
from posenet.losses.yolo import compute_heatmap_cross_entropy
from posenet.models.heads.snapping import SNAPPED_ANCHOR_COUNT, snap_keypoints
from posenet.models.network import to_network_input
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import COCO_SKELETON, Skeleton
from tests.exporting.test_export import RUNTIMES
from tests.models.tiny import make_tiny_checkpoint
from tests.support import assert_same_poses, build_settings

CPU = torch.device("cpu")


def snap_positions(heatmap, positions, box_size=100.0):
    """Return the snapped `positions`, each as a separate instance. Assert that NumPy and torch agree."""
    keypoints = np.array([[[[*position, 0.7]] for position in positions]], np.float32)
    boxes = np.tile(np.float32([0, 0, box_size, box_size]), (1, len(positions), 1))
    arguments = np.float32(heatmap)[None, None], boxes, keypoints
    actual = snap_keypoints(np, *arguments)
    np.testing.assert_allclose(snap_keypoints(torch, *map(torch.from_numpy, arguments)), actual, atol=1e-3)
    return actual[0, :, 0]


def test_keypoint_snaps_to_nearest_peak_rather_than_highest():
    heatmap = np.zeros((32, 48))
    heatmap[10, 10], heatmap[12, 25] = 13, 16
    np.testing.assert_allclose(
        snap_positions(heatmap, [(50, 35), (95, 60)]), [(42, 42, 0.7), (102, 50, 0.7)], atol=0.05
    )


def test_keypoint_is_unchanged_far_from_peaks_and_outside_image():
    heatmap = np.zeros((64, 64))
    heatmap[2, 2], positions = 80, [(150.3, 130.9), (-400, 100), (900, 900)]
    for box_size in (100, 0):
        actual = snap_positions(heatmap, positions, box_size)
        np.testing.assert_allclose(actual[:, :2], positions, atol=0.5)
        assert actual[0, 2] == pytest.approx(0.7 / 2, abs=0.01)


def test_trained_heatmap_recovers_subpixel_positions():
    positions, heatmaps = torch.tensor([[[21.3, 40.7]], [[101.0, 9.5]]]), torch.zeros(1, 1, 16, 32, requires_grad=True)
    batch_indices, optimizer = torch.zeros(2, dtype=torch.long), torch.optim.Adam([heatmaps], 0.2)
    torch.testing.assert_close(
        compute_heatmap_cross_entropy(heatmaps, batch_indices, positions), torch.full((2, 1), 16 * 32).log()
    )
    for _ in range(150):
        optimizer.zero_grad()
        compute_heatmap_cross_entropy(heatmaps, batch_indices, positions).sum().backward()
        optimizer.step()
    actual = snap_positions(heatmaps[0, 0].detach(), positions[:, 0] + 6)
    np.testing.assert_allclose(actual[:, :2], positions[:, 0], atol=0.3)
    assert (
        compute_heatmap_cross_entropy(heatmaps, batch_indices, torch.tensor([[[-9, 1e4]], [[128, torch.nan]]]))
        .isfinite()
        .all()
    )


@pytest.fixture(scope="module")
def heatmap_exports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("heatmap")
    with pytest.MonkeyPatch.context() as monkeypatch:
        checkpoint = make_tiny_checkpoint(monkeypatch, "heatmap")
    checkpoint.network.head.heatmaps.output.weight.data *= 10
    for layer in checkpoint.network.head.get_output_layers("keypoints")[:2]:
        layer.bias.data[0] = 100  # the first keypoint is far outside the image
    export_onnx(checkpoint, directory / "dense.onnx", "fp32")
    export_onnx(checkpoint, directory / "sparse.onnx", "fp32", (2, 160, 192), sparse=True)
    return checkpoint, directory


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.slow
def test_all_backends_snap_the_same_anchors(heatmap_exports, runtime, tmp_path):
    (checkpoint, directory), images = heatmap_exports, draw_sample_images(2, (192, 160))
    dense, sparse = (TorchBackend(checkpoint.network, checkpoint.info, CPU, dense) for dense in (True, False))
    regressed = checkpoint.network(to_network_input(torch.from_numpy(images))).head.keypoints().detach().numpy()
    dense_poses = dense(images, -1)[0]
    has_moved = np.abs(dense_poses.keypoints - regressed[0])[..., :2].max((1, 2)) > 0.5
    assert has_moved.sum() == SNAPPED_ANCHOR_COUNT < len(dense_poses)
    assert dense_poses.scores[has_moved].min() >= dense_poses.scores[~has_moved].max()

    renamed = tmp_path / "renamed.onnx"
    renamed.write_bytes((directory / "dense.onnx").read_bytes().replace(b"head.heatmaps", b"head_heatmaps"))
    onnx_backends = [
        OnnxBackend(path, runtime=runtime) for path in (directory / "dense.onnx", directory / "sparse.onnx", renamed)
    ]
    assert sparse.sparse_levels and onnx_backends[0].sparse_levels and not onnx_backends[2].sparse_levels
    top_scores = np.sort(dense_poses.scores)[-60:]
    for min_score in (top_scores[np.diff(top_scores).argmax() :][:2].mean(), 1):
        for backend in (sparse, *onnx_backends):
            for pair in zip(backend(images, min_score), dense(images, min_score), strict=True):
                assert_same_poses(*pair, pixels=0.01)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.slow
def test_onnx_export_snaps_all_confident_anchors(monkeypatch, confident_export, runtime, caplog):
    (checkpoint, path), images = confident_export, draw_sample_images(1, (192, 160))
    with torch.no_grad():
        output = checkpoint.network(to_network_input(torch.from_numpy(images))).head
        expected = snap_keypoints(torch, output.heatmaps, output.boxes(), output.keypoints())[0].numpy()
    (actual,) = OnnxBackend(path, runtime=runtime, dense=True)(images, 0.02)
    assert len(actual) > SNAPPED_ANCHOR_COUNT and not caplog.messages
    np.testing.assert_allclose(actual.keypoints, expected, atol=0.01)
    monkeypatch.setattr(
        "posenet.inference.backends.onnx_backend.read_graph_features", lambda _: GraphFeatures()
    )  # as in 0.5
    OnnxBackend(path, runtime=runtime, dense=True)(images, 0.02)
    assert "snaps only 512" in caplog.text


@pytest.fixture(scope="module")
def confident_export(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        checkpoint, path = make_tiny_checkpoint(monkeypatch, "heatmap"), tmp_path_factory.mktemp("confident") / "a.onnx"
    for layer in checkpoint.network.head.get_output_layers("classes"):
        layer.bias.data.zero_()
    export_onnx(checkpoint, path, "fp32")
    return checkpoint, path


def test_warm_start_keeps_heatmaps_of_matched_keypoints(tiny_network, monkeypatch):
    source, skeleton = (
        make_tiny_checkpoint(monkeypatch, "heatmap"),
        Skeleton.from_names(["tail", *COCO_SKELETON.names[4:7]]),
    )
    spec = build_settings(*tiny_network, "scale=n", "head=heatmap").network
    network = build_warm_start(spec, ModelInfo(skeleton, ("person",), 64), source).network.eval()
    images = to_network_input(torch.from_numpy(draw_sample_images(1, (64, 64))))
    torch.testing.assert_close(network(images).head.heatmaps[:, 1:], source.network(images).head.heatmaps[:, 4:7])
