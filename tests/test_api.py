import json

import numpy as np
import pytest
import torch
from PIL import Image

import posenet
from posenet.exporting.verify import draw_sample_images
from tests.support import write_video


@pytest.fixture(scope="module")
def model(random_model):
    return posenet.load(random_model, conf=0, max_detections=4)


def test_paths_arrays_pil_images_and_lists_return_equal_poses(model, tmp_path):
    image, other = draw_sample_images(2, (150, 100))
    Image.fromarray(image).save(tmp_path / "a.png")
    poses = model(image)
    assert (poses.boxes.shape, poses.scores.shape, poses.keypoints.shape) == ((4, 4), (4,), (4, 17, 3))
    views = [image[..., ::-1].copy()[..., ::-1], image.repeat(2, axis=1)[:, ::2], np.asfortranarray(image)]
    assert not any(view.flags.c_contiguous for view in views)
    *same, different = model([str(tmp_path / "a.png"), Image.fromarray(image).convert("RGBA"), *views, other])
    assert all(np.array_equal(result.keypoints, poses.keypoints) for result in same)
    assert not np.allclose(different.keypoints, poses.keypoints, atol=1)


def test_load_passes_oks_nms_thresholds(random_model):
    nms = posenet.load(random_model, nms="oks", oks=0.3, iou=0.8)._predictor.nms
    assert (nms.oks, nms.iou) == (0.3, 0.8)
    with pytest.raises(posenet.UserError, match=r"nms\.oks is not an option of box"):
        posenet.load(random_model, nms="box", oks=0.3)


def test_low_confidence_keypoint_is_serialized_but_not_drawn(model):
    keypoints = np.zeros((1, 17, 3), np.float32)
    keypoints[0, 9], keypoints[0, 10] = (50, 80, 0.1), (150, 80, 0.9)
    poses = posenet.Poses(np.array([[0, 0, 199, 199.0]]), np.ones(1), np.zeros(1, int), keypoints, model.info.skeleton)
    blank = np.zeros((200, 200, 3), np.uint8)
    rendered = poses.draw(blank)
    assert json.loads(json.dumps(poses.to_json()))[0]["keypoints"][9] == [50, 80, 0.1]
    assert (rendered[80, 50].any(), rendered[80, 150].any(), blank.any()) == (False, True, False)


def test_no_detections_return_empty_poses(random_model):
    image = np.zeros((40, 30, 3), np.uint8)
    poses = posenet.load(random_model, conf=1)(image)
    assert (poses.keypoints.shape, poses.to_json()) == ((0, 17, 3), [])
    assert np.array_equal(poses.draw(image), image)


@pytest.mark.parametrize(
    "image", [np.zeros((8, 8, 3)), np.zeros((8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), None]
)
def test_invalid_image_array_is_rejected(model, image):
    with pytest.raises(posenet.UserError, match="uint8 RGB"):
        model(image)


def test_stream_yields_video_frames_in_order(model, tmp_path):
    results = list(model.stream(write_video(tmp_path / "a.mp4", np.arange(6) / 10), track=True, max_frames=4))
    assert [(result.frame, result.time) for result in results] == [(i, pytest.approx(i / 10)) for i in range(4)]
    for result in results:  # predicted in other threads, whose sums may round differently
        np.testing.assert_allclose(result.poses.keypoints, model(result.image).keypoints, atol=0.01)
    assert not np.allclose(results[0].poses.keypoints, results[1].poses.keypoints, atol=1)


def test_parallel_prediction_preserves_order_results_and_errors(model, tmp_path):
    images = list(draw_sample_images(40, (64, 48)))
    expected = [model(image).keypoints for image in images]
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index:02}.png")
    (tmp_path / "35.png").write_bytes(b"")
    thread_count, streamed = torch.get_num_threads(), []
    torch.set_num_threads(2)
    np.testing.assert_allclose([poses.keypoints for poses in model(images)], expected, atol=1e-3)
    with pytest.raises(posenet.UserError, match=r"35\.png"):
        streamed.extend(result.poses.keypoints for result in model.stream(tmp_path))
    np.testing.assert_allclose(streamed, expected[:35], atol=1e-3)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(thread_count)
