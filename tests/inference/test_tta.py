from dataclasses import replace
from unittest import mock

import cv2
import numpy as np
import pytest

from posenet.errors import UserError
from posenet.inference.backends.onnx_backend import pad_to_size
from posenet.inference.nms import BoxNms, ConsensusNms
from posenet.inference.predictor import Predictor
from posenet.inference.roi import Roi
from posenet.inference.tta import apply_refine, merge_passes
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import Poses
from posenet.structures.skeleton import COCO_SKELETON, Skeleton

FLIPPABLE_SKELETON = Skeleton.from_names(["top", "left_foot", "right_foot"])
SMALL, LARGE = (503, 301, 526, 362), (100, 100, 400, 900)


class RectangleBackend:
    """Detects each white rectangle as an instance, to the nearest pixel, with a score that grows with its height."""

    batch_size, needs_nms = 2, True

    def __init__(
        self,
        fixed_input_size=None,
        skeleton=FLIPPABLE_SKELETON,
        bias=0.0,
        heights=(1,),
        trained_imgsz=None,
        sizes=(9, 300),
    ):
        self.info = ModelInfo(skeleton, ("person",), 320, trained_imgsz, sizes)
        self.fixed_input_size, self.bias, self.heights, self.shapes = fixed_input_size, bias, heights, []

    def __call__(self, images, min_score):
        images = pad_to_size(images, self.fixed_input_size, False) if self.fixed_input_size else images
        self.shapes.append(images.shape[:3])
        return [poses[poses.scores > min_score] for poses in map(self.detect_rectangles, images)]

    def detect_rectangles(self, image):
        stats = cv2.connectedComponentsWithStats((image[..., 0] > 127).astype(np.uint8))[2][1:].astype("f4")
        x, y, width, height = stats[:, :4].T
        boxes = np.stack([x, y, x + width, y + height], 1)
        keypoints = np.dstack([compute_keypoints(boxes) + np.array([self.bias, 0]), np.ones((len(x), 3))]).astype("f4")
        boxes = np.concatenate([np.stack([x, y, x + width, y + ratio * height], 1) for ratio in self.heights])
        scores = np.concatenate([np.minimum(height / 100, 0.9) / ratio for ratio in self.heights])
        keypoints = np.tile(keypoints, (len(self.heights), 1, 1))
        return Poses(boxes, scores, np.zeros(len(boxes), int), keypoints, self.info.skeleton)


def compute_keypoints(boxes):
    x1, y1, x2, y2 = np.reshape(boxes, (-1, 4)).T
    return np.stack([(x1 + x2) / 2, y1, x2, y2, x1, y2], 1).reshape(-1, 3, 2)


def draw_scene(*boxes, size=(960, 1280)):
    image = np.zeros((*size, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    return image


def predict_poses(backend, image, conf=0.1, **options):
    return Predictor(backend, conf, ConsensusNms(), **options).predict_image(image)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("input_size", [None, (320, 320), (320, 128)])
@pytest.mark.parametrize("box", [SMALL, (0, 0, 23, 61), (1201, 937, 1280, 960)], ids=["inside", "corner", "horizontal"])
def test_refine_corrects_keypoints_of_small_instance(box, input_size, flip):
    image, backend = draw_scene(LARGE, box), RectangleBackend(input_size)
    baseline, refined = predict_poses(backend, image, 0.01), predict_poses(backend, image, 0.01, refine=True, flip=flip)
    before, after = (np.abs(poses.keypoints[1, :, :2] - compute_keypoints(box)).max() for poses in (baseline, refined))
    assert after < 0.5 and before >= 1
    np.testing.assert_array_equal(refined.boxes, baseline.boxes)
    np.testing.assert_allclose(refined.keypoints[0], baseline.keypoints[0], atol=1e-3)
    assert not input_size or {shape[:0:-1] for shape in backend.shapes} == {input_size}


def test_refine_raises_score_above_conf_except_for_duplicate_box():
    backend = RectangleBackend(heights=(1, 1.5))
    assert len(predict_poses(backend, draw_scene(SMALL), 0.25)) == 0
    assert len(predict_poses(backend, draw_scene(SMALL), 0.05)) == 2
    assert len(predict_poses(backend, draw_scene(SMALL), 0.25, refine=True)) == 1


def test_refine_does_not_raise_score_of_box_inside_higher_scoring_box():
    image = draw_scene(SMALL, LARGE)
    assert len(predict_poses(RectangleBackend(), image, 0.25, refine=True)) == 2
    image = draw_scene((400, 100, 700, 900))
    image[200:500, 450:600] = draw_scene(SMALL)[200:500, 450:600]
    assert [len(predict_poses(RectangleBackend(), image, conf, refine=True)) for conf in (0.1, 0.25)] == [2, 1]


def test_refine_adds_a_pass_only_for_instances_below_crop_size():
    for image, trained_imgsz, pass_count in [
        (draw_scene(), None, 1),
        (draw_scene(LARGE), None, 1),
        (draw_scene(LARGE), 640, 2),
    ]:
        backend = RectangleBackend(trained_imgsz=trained_imgsz)
        predict_poses(backend, image, refine=True)
        assert len(backend.shapes) == pass_count


@pytest.mark.parametrize("input_size", [None, (320, 320)])
def test_refine_packs_crops_and_keeps_every_instance(input_size):
    boxes = [(x, y, x + 23, y + 61) for x in range(3, 1200, 100) for y in range(1, 900, 100)]
    backend = RectangleBackend(input_size)
    poses = predict_poses(backend, draw_scene(*boxes), refine=True)
    errors = np.abs(poses.keypoints[:, None, :, :2] - compute_keypoints(boxes)).max((2, 3))
    assert sorted(errors.argmin(1)) == list(range(len(boxes)))
    assert errors.min(1).max() < 0.5 and len(backend.shapes) <= len(boxes) / 5


@pytest.mark.parametrize(
    ("skeleton", "sizes", "expected_size"),
    [
        (FLIPPABLE_SKELETON, (9, 300), 112),
        (FLIPPABLE_SKELETON, (30, 48), 48),
        (FLIPPABLE_SKELETON, (150, 200), 150),
        (FLIPPABLE_SKELETON, None, 1.15 * 40),
        (COCO_SKELETON, None, 112),
    ],
)
def test_crop_size_is_within_trained_size_range(skeleton, sizes, expected_size):
    backend = RectangleBackend(skeleton=skeleton, sizes=sizes)
    poses = Poses(
        np.float32([[400, 400, 460, 560]]),
        np.float32([0.9]),
        np.zeros(1, int),
        np.ones((1, len(skeleton.names), 3), np.float32),
        skeleton,
    )
    inputs = []
    detector = mock.Mock(backend=backend, nms=BoxNms(), find_candidates=lambda x, _: inputs.append(x[0]) or [poses[:0]])
    apply_refine(draw_scene((400, 400, 460, 560)), poses, detector, 0.25)
    assert (inputs[0][..., 0] > 127).any(1).sum() == pytest.approx(expected_size, abs=1.5)


def test_flip_cancels_horizontal_bias_and_preserves_keypoint_order():
    image = draw_scene(LARGE, size=(960, 1000))
    baseline, flipped = (predict_poses(RectangleBackend(bias=2), image, flip=flip) for flip in (False, True))
    np.testing.assert_allclose(flipped.keypoints, predict_poses(RectangleBackend(), image).keypoints, atol=0.5)
    assert np.abs(baseline.keypoints - flipped.keypoints).max() > 5
    np.testing.assert_array_equal(flipped.scores, baseline.scores)


def test_different_poses_in_one_box_are_not_merged():
    first = predict_poses(RectangleBackend(), draw_scene(LARGE))
    other = replace(first, keypoints=first.keypoints + np.float32([[5, 5, 0], [-200, 0, 0], [200, 0, 0]]))
    merged, second_scores = merge_passes(first, other)
    np.testing.assert_array_equal(merged.keypoints, first.keypoints)
    assert second_scores == 0 and merged.pose_scores < first.pose_scores


def test_skeleton_without_flip_pairs_supports_refine_and_rejects_flip():
    backend = RectangleBackend(skeleton=Skeleton.from_names(["a", "b", "c"]))
    assert (
        np.abs(
            predict_poses(backend, draw_scene(SMALL), refine=True).keypoints[..., :2] - compute_keypoints(SMALL)
        ).max()
        < 0.5
    )
    with pytest.raises(UserError, match=r"flip=true needs flip pairs.*data\.flip"):
        predict_poses(backend, draw_scene(), flip=True)


def test_images_are_batched_by_shape_and_returned_in_order():
    images, backend = (
        [draw_scene(SMALL), draw_scene(LARGE, size=(950, 500)), draw_scene(), draw_scene(LARGE, SMALL)],
        RectangleBackend(),
    )
    predictor = Predictor(backend, 0.1, BoxNms(), refine=True, flip=True)
    batched = predictor.predict_images(images)
    assert backend.shapes[0] == (2, 256, 320) and predictor.decoding == "nms=box refine=true flip=true"
    assert [poses.to_json() for poses in batched] == [predictor.predict_image(image).to_json() for image in images]
    assert [len(poses) for poses in batched] == [1, 1, 0, 2]


@pytest.mark.parametrize("refine", [False, True])
def test_roi_is_predicted_at_its_scale_and_returned_in_image_pixels(refine):
    predictor = Predictor(RectangleBackend(), 0.1, ConsensusNms(), refine=refine)
    roi = Roi.from_box(np.array([480.5, 280, 560, 380]), 2, (1280, 960))
    (poses,) = predictor.predict_rois([draw_scene(SMALL, LARGE)], [[roi]])
    assert roi == ((480, 280, 560, 380), (160, 200)) and predictor.backend.shapes == [(1, 224, 160)]
    np.testing.assert_array_equal(poses.boxes, [SMALL])


def test_overlapping_rois_are_merged_and_image_without_rois_is_skipped():
    predictor, image = Predictor(RectangleBackend(), 0.1, ConsensusNms()), draw_scene(SMALL, LARGE)
    rois = [predictor.get_full_roi(1280, 960), Roi((480, 280, 560, 380), (160, 200))]
    skipped, merged = predictor.predict_rois([image, image], [[], rois])
    assert skipped.keypoints.shape == (0, 3, 3) and len(predictor.backend.shapes) == 2
    assert sorted(map(tuple, merged.boxes.tolist())) == [LARGE, SMALL]
    (large,) = merged[merged.boxes[:, 0] == LARGE[0]]
    assert large.pose_scores == predictor.predict_image(image).pose_scores[0]
