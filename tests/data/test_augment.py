import functools
import math
from unittest import mock

import msgspec
import numpy as np
import pytest

from posenet.data.transforms.base import TRANSFORMS, GeometricTransform, PixelTransform, Sample, make_rotation_matrix
from posenet.data.transforms.pipeline import Augmenter, AugmentSettings
from posenet.errors import UserError
from posenet.structures.skeleton import CROWD, UNKNOWN
from tests.support import build_settings

SIZE, FLIP = 128, (0, 2, 1)
COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255)], np.uint8)
NO_JITTER = {"hue": 0, "saturation": 0, "value": 0}
ROTATION = {"rotate": 180, "flip_vertical": 0.5}
NO_AUGMENTATION = {"scale": 0, "shift": 0, "flip": 0, **NO_JITTER}


@functools.cache
def load_yolov8_settings():
    return build_settings("recipe=yolov8").augment


def make_settings(**overrides):
    return msgspec.structs.replace(load_yolov8_settings(), **overrides)


def augment_sources(sources, size, settings, flip_indices, rng):
    side = settings.get_input_side(size)
    return Augmenter(settings, size, flip_indices)(np.empty((side, side, 3), np.uint8), sources, rng)


def make_unlabelled_sample(image):
    return Sample(image, np.zeros((0, 4)), np.zeros(0), np.zeros((0, 3, 3)))


class FixedMatrix(GeometricTransform):
    def __init__(self, *, values: list[list[float]]):
        self.values = values

    def matrix(self, rng):
        return self.values


class MarkCorner(PixelTransform):
    """Sets the top left corner to white, and drops the instances."""

    def apply(self, sample, rng):
        sample.image[:8, :8] = 255
        return make_unlabelled_sample(sample.image.copy())


@pytest.fixture(autouse=True)
def register_custom_transforms():
    with mock.patch.dict(TRANSFORMS, fixed=FixedMatrix, second=FixedMatrix, mark=MarkCorner, invalid=lambda: print):
        yield


def make_matrix_overrides(*matrices, transforms=None):
    """Return the settings overrides that apply `matrices`."""
    options = {
        name: {"values": np.array(matrix, float).tolist()}
        for name, matrix in zip(["fixed", "second"], matrices, strict=False)
    }
    return {"transforms": transforms or list(options), "options": options}


def augment_once(source, flip_indices=FLIP, **overrides):
    return augment_sources(
        [source], SIZE, make_settings(**NO_AUGMENTATION | overrides), flip_indices, np.random.default_rng(0)
    )


def make_coloured_sample(rng):
    """Return a sample with a centre, a left and a right keypoint, each on a distinct colour."""
    width, height = rng.permutation([SIZE, rng.integers(70, SIZE)])
    image = np.zeros((height, width, 3), np.uint8)
    x, y = rng.integers(20, (width - 20, height - 20))
    keypoints = np.array([(x, y + 10, 2), (x + 14, y, 2), (x - 14, y, 1)], float)
    for (column, row, _), colour in zip(keypoints.astype(int), COLOURS, strict=True):
        image[row - 3 : row + 3, column - 3 : column + 3] = colour
    return Sample(image, np.array([[x - 17, y - 3, x + 17, y + 13]], float), np.zeros(1, int), keypoints[None])


@pytest.mark.parametrize(("tile_count", "crop"), [(1, 1), (4, 1), (4, 0.75)])
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"flip_vertical": 0.5},
        ROTATION,
        ROTATION | {"transforms": ["flip_vertical", "flip", "rotate"]},
        make_matrix_overrides([[1.2, 0, 0.1], [0, -1.1, -0.05]], transforms=["flip", "fixed"]),
    ],
    ids=["default", "both_flips", "rotate_then_flip", "flip_then_rotate", "custom_reflection"],
)
def test_labelled_keypoints_stay_on_their_pixels(tile_count, crop, overrides):
    settings, checked_count, unlabelled_count, flipped_count = (
        make_settings(crop=crop, **NO_JITTER, **overrides),
        0,
        0,
        0,
    )
    for seed in range(200):
        rng = np.random.default_rng(seed)
        sample = augment_sources([make_coloured_sample(rng) for _ in range(tile_count)], SIZE, settings, FLIP, rng)
        assert ((sample.boxes >= 0) & (sample.boxes <= crop * SIZE)).all()
        for keypoints in sample.keypoints:
            assert (
                np.linalg.det(keypoints[1:, :2] - keypoints[0, :2]) < 0
            )  # a flip preserves the left-right orientation
            is_flipped = keypoints[1, 2] == 1 or keypoints[2, 2] == 2
            flipped_count += is_flipped
            unlabelled_count += (keypoints[:, 2] == 0).sum()
            for (x, y, v), colour in zip(keypoints, COLOURS[list(FLIP)] if is_flipped else COLOURS, strict=True):
                if v:
                    assert np.array_equal(sample.image[min(int(y), SIZE - 1), min(int(x), SIZE - 1)], colour)
                    checked_count += 1
    assert checked_count > 400
    assert unlabelled_count > 10
    assert flipped_count > 50


@pytest.mark.parametrize("shrink", [0, 1])
@pytest.mark.parametrize("overrides", [{}, ROTATION])
def test_resampling_has_no_half_pixel_bias(shrink, overrides):
    centres = np.indices((100, SIZE))[::-1] + 0.5
    blob = 250 * np.exp(-((centres[0] - 60.3) ** 2 + (centres[1] - 45.8) ** 2) / 32)
    image = np.rint(blob[..., None] * (1, 0, 0)).astype(np.uint8)
    source = Sample(image, np.array([[40.0, 30, 80, 60]]), np.zeros(1), np.array([[[60.3, 45.8, 2]] * 3]))
    settings = make_settings(shrink=shrink, **NO_JITTER, **overrides)
    for seed in range(50):
        sample = augment_sources([source], SIZE, settings, FLIP, np.random.default_rng(seed))
        red = sample.image[..., 0] * (sample.image[..., 1] == 0).astype(float)
        centroid = [(red * axis).sum() / red.sum() + 0.5 for axis in np.indices(red.shape)[::-1]]
        assert np.abs(centroid - sample.keypoints[0, 0, :2]).max() < 0.05


def test_flip_is_disabled_without_flip_pairs():
    source = make_coloured_sample(np.random.default_rng(0))
    sample = augment_sources([source], SIZE, make_settings(flip=1, scale=0, shift=0), None, np.random.default_rng(0))
    assert np.ptp(sample.keypoints - source.keypoints, axis=1).max() == 0


def test_thin_and_mostly_cropped_boxes_are_dropped():
    boxes = np.array([[10, 10, 50, 50], [10, 10, 11.5, 50], [120, 10, 220, 50], [110, 10, 210, 50]])
    source = Sample(np.zeros((SIZE, SIZE, 3), np.uint8), boxes, np.arange(4), np.zeros((4, 3, 3)))
    sample = augment_sources([source], SIZE, make_settings(scale=0, shift=0, flip=0), FLIP, np.random.default_rng(0))
    assert sample.classes.tolist() == [0, 3]
    assert sample.boxes[1].tolist() == [110, 10, 128, 50]


def test_value_gain_stays_in_range():
    source = make_unlabelled_sample(np.full((SIZE, SIZE, 3), 100, np.uint8))
    settings = make_settings()
    greys = [
        augment_sources([source], SIZE, settings, FLIP, np.random.default_rng(i)).image[64, 64, 0] for i in range(100)
    ]
    assert 60 <= min(greys) < 70
    assert 130 < max(greys) <= 140


@pytest.mark.parametrize("overrides", [{}, ROTATION])
def test_crowd_and_box_only_labels_are_preserved(overrides):
    image = np.zeros((SIZE, SIZE, 3), np.uint8)
    image[20:100, 10:60] = 255
    keypoints = np.tile([0.0, 0, UNKNOWN], (2, 3, 1))
    source = Sample(image, np.array([[10.0, 20, 60, 100], [80, 30, 110, 90]]), np.array([CROWD, 0]), keypoints)
    settings, instance_count = make_settings(shrink=0.5, crop=0.75, **NO_JITTER, **overrides), 0
    for seed in range(100):
        sample = augment_sources([source] * 4, SIZE, settings, FLIP, np.random.default_rng(seed))
        for x1, y1, x2, y2 in sample.boxes[sample.classes == CROWD]:
            sample.image[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)] = 0
        assert sample.image.max() < 200  # every pixel of a crowd was inside a crowd's box
        assert (sample.keypoints[..., 2] == UNKNOWN).all()
        instance_count += (sample.classes == 0).sum()
    assert instance_count > 100


def test_strength_scales_with_epochs_below_full_strength_epochs():
    assert make_settings().scale_to_run_length(1) == make_settings()
    scaled = make_settings(full_strength_epochs=20)
    assert [scaled.scale_to_run_length(epochs).scale for epochs in (5, 20, 100)] == [0.125, 0.5, 0.5]


def test_hue_wraps_around_at_red():
    source = make_unlabelled_sample(np.full((SIZE, SIZE, 3), (255, 0, 8), np.uint8))
    settings = make_settings(hue=0.1, saturation=0, value=0)
    colours = np.array(
        [augment_sources([source], SIZE, settings, FLIP, np.random.default_rng(i)).image[64, 64] for i in range(40)]
    )
    assert colours[:, 0].min() > 250
    assert colours[:, 1].max() > 60 and colours[:, 2].max() > 60


def test_only_an_odd_number_of_reflections_swaps_flip_pairs():
    source = make_coloured_sample(np.random.default_rng(0))
    for overrides, visibilities in [
        ({"flip_vertical": 1}, [2, 1, 2]),
        ({"flip_vertical": 1, "flip": 1}, [2, 2, 1]),
        (make_matrix_overrides([[0, 1], [1, 0]]), [2, 1, 2]),
        (make_matrix_overrides([[0, 1], [1, 0]], transforms=["fixed", "flip"]) | {"flip": 1}, [2, 2, 1]),
        (make_matrix_overrides(-np.eye(2)), [2, 2, 1]),
    ]:
        assert augment_once(source, **overrides).keypoints[0, :, 2].tolist() == visibilities


def test_rotation_angle_covers_its_range_in_both_directions():
    source, settings = make_coloured_sample(np.random.default_rng(0)), make_settings(**NO_AUGMENTATION, rotate=30)
    keypoints = np.array(
        [augment_sources([source], SIZE, settings, None, np.random.default_rng(i)).keypoints[0] for i in range(99)]
    )
    angles = np.degrees(np.arctan2(*(keypoints[:, 1] - keypoints[:, 2]).T[1::-1]))
    assert -30 <= angles.min() < -27 and 27 < angles.max() <= 30


def test_rotated_mosaic_has_no_seams_or_labels_on_adjacent_tiles():
    """Each source has one colour. Its instance's box and two of its keypoints extend beyond it."""
    keypoints = np.array([[(64, 64, 2), (-9, 64, 2), (64, 137, 2)]] * 2, float)
    boxes = np.array([[-20.0, -20, 148, 148], [140, 10, 190, 90]])
    sources = [
        Sample(np.full((SIZE, SIZE, 3), tile, np.uint8), boxes, np.array([tile, 9]), keypoints) for tile in range(4)
    ]
    settings, labelled_count = make_settings(scale=0.2, **NO_JITTER, **ROTATION), 0
    for seed in range(50):
        sample = augment_sources(sources, SIZE, settings, FLIP, np.random.default_rng(seed))
        assert sample.image[44:84, 44:84].max() < 4
        assert not sample.keypoints[:, 1:, 2].any() and 9 not in sample.classes
        for tile, (x, y, v) in zip(sample.classes, sample.keypoints[:, 0], strict=True):
            assert not v or sample.image[int(y), int(x), 0] == tile
            labelled_count += v > 0
    assert labelled_count > 20


def test_rotated_instance_has_a_tight_box():
    image = np.zeros((SIZE, SIZE, 3), np.uint8)
    image[np.hypot(*np.indices((SIZE, SIZE)) + 0.5 - np.array([50, 70])[:, None, None]) < 20] = 255
    source = Sample(image, np.array([[50.0, 30, 90, 70]]), np.zeros(1), np.array([[(70.0, 50, 2)] * 3]))
    sample = augment_once(source, **make_matrix_overrides(make_rotation_matrix(45)))
    rows, columns = np.nonzero(sample.image[..., 0] > 127)
    np.testing.assert_allclose(sample.boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)


def test_matrices_compose_in_order_and_resample_once():
    noise = make_unlabelled_sample(np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), np.uint8))
    rotated = augment_once(
        noise,
        **make_matrix_overrides(
            make_rotation_matrix(50), make_rotation_matrix(40), transforms=["fixed", "hsv", "second"]
        ),
    )
    np.testing.assert_array_equal(rotated.image, np.rot90(noise.image, -1))
    shifted = augment_once(noise, **make_matrix_overrides([[1, 0, 0.25], [0, 1, 0]], make_rotation_matrix(90)))
    np.testing.assert_array_equal(shifted.image[32:], rotated.image[:-32])


def test_downscaled_warp_aliases_no_more_than_resize():
    stripes = make_unlabelled_sample(np.tile(np.array([0, 255], np.uint8)[:, None], (SIZE, SIZE // 2, 3)))
    for scale in (0.2, 0.3, 0.45):
        upright, rotated = (
            augment_once(stripes, **make_matrix_overrides(scale * make_rotation_matrix(angle)))
            .image[56:72, 56:72]
            .std()
            for angle in (0, 20)
        )
        assert rotated <= upright < 30


def test_pixel_transform_runs_at_its_list_position():
    source = make_coloured_sample(np.random.default_rng(0))._replace(image=np.zeros((SIZE, SIZE, 3), np.uint8))
    for order, corner in [
        (["fixed", "flip", "mark"], (0, 0)),
        (["fixed", "mark", "flip"], (0, -1)),
        (["mark", "fixed", "flip"], (-1, 0)),
    ]:
        sample = augment_once(source, **make_matrix_overrides(make_rotation_matrix(180), transforms=order), flip=1)
        assert sample.image[corner].min() == 255 and (sample.image == 255).sum() == 8 * 8 * 3
        assert len(sample.boxes) == 0
    assert not source.image.any()  # a source may be cached for later batches


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"flip_vertical": 0.5}, r"augment.flip_vertical=0.5 reflects images, but .* no flip pairs.* data.flip="),
        (make_matrix_overrides([[1, 0], [0, -1]]), r"FixedMatrix reflects images, but .* no flip pairs"),
        (make_matrix_overrides([[1, 1], [1, 1]]), "invertible matrix"),
        (make_matrix_overrides([[1, 0, math.nan], [0, 1, 0]]), "a finite, invertible matrix"),
        (make_matrix_overrides(np.eye(4)), "2x2 or 2x3"),
        ({"transforms": ["blur"]}, r"augment.transforms=blur is not known.*rotate.*mark.*plugins="),
        ({"transforms": ["invalid"]}, "must derive from"),
        ({"transforms": ["hsv"], "rotate": 30}, r"augment.rotate has no effect"),
        ({"options": {"mark": {}}}, r"augment.options.mark has no effect"),
        ({"transforms": ["mark"], "options": {"mark": {"size": 3}}}, r"augment.options.mark.size is not an option"),
        (
            {"transforms": ["fixed"], "options": {"fixed": {"values": 3}}},
            r"augment.options.fixed.values=3 is not valid",
        ),
    ],
)
def test_invalid_transform_settings_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        augment_once(make_coloured_sample(np.random.default_rng(0)), None, **overrides)


@pytest.mark.parametrize("invalid_fields", [{"image": np.zeros((SIZE, SIZE, 3))}, {"boxes": np.zeros((0, 4))}])
def test_invalid_pixel_transform_result_is_rejected(invalid_fields):
    with (
        mock.patch.object(MarkCorner, "apply", lambda _, sample, rng: sample._replace(**invalid_fields)),
        pytest.raises(UserError, match=r"MarkCorner\.apply must return"),
    ):
        augment_once(make_coloured_sample(np.random.default_rng(0)), transforms=["mark"])


def test_stored_settings_without_newer_keys_equal_the_make_settings():
    newer_keys = ("rotate", "flip_vertical", "transforms", "options")
    stored = {key: value for key, value in msgspec.to_builtins(make_settings()).items() if key not in newer_keys}
    assert msgspec.convert(stored, AugmentSettings) == make_settings()


def test_focus_centres_the_crop_on_instances_with_its_probability():
    source = Sample(
        np.zeros((SIZE, SIZE, 3), np.uint8), np.array([[2.0, 4, 22, 16]]), np.zeros(1, int), np.ones((1, 3, 3))
    )
    assert not len(augment_once(source, crop=0.5).boxes)
    np.testing.assert_allclose(augment_once(source, crop=0.5, focus=1).boxes, [[22, 26, 42, 38]])
    settings, rng = make_settings(**NO_AUGMENTATION, crop=0.5, focus=0.5), np.random.default_rng(0)
    instance_counts = [len(augment_sources([source], SIZE, settings, FLIP, rng).boxes) for _ in range(100)]
    assert 45 < sum(instance_counts) < 70
