import numpy as np
import pytest

from posenet.data.transforms.base import make_rotation_matrix
from posenet.data.transforms.rendering import transform_boxes
from posenet.structures.skeleton import CROWD, UNKNOWN

BOXES = np.array([[10.0, 20, 50, 120]] * 4)
CLASSES = np.array([0, 0, 0, CROWD])
KEYPOINTS = np.array(
    [
        [(15, 30, 2), (44, 100, 1), (900, 900, 0)],
        [(2, 30, 2), (44, 130, 2), (30, 60, 2)],  # two lie outside the box
        [(0, 0, UNKNOWN)] * 3,
        [(0, 0, UNKNOWN)] * 3,
    ],
    float,
)


def compute_extent(points, linear):
    transformed = points @ np.transpose(linear)
    return np.concatenate([transformed.min(-2), transformed.max(-2)], -1)


def compute_corner_extent(linear):
    return compute_extent(BOXES[:, [[0, 1], [0, 3], [2, 1], [2, 3]]], linear)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("stretch", [(1, 1), (-2, 0.5)])
def test_boxes_are_exact_and_continuous_at_multiples_of_90_degrees(degrees, stretch):
    expected = compute_corner_extent(make_rotation_matrix(degrees) * stretch)
    for change, tolerance in [(0, 1e-9), (0.01, 0.05), (-0.01, 0.05)]:
        actual = transform_boxes(BOXES, CLASSES, KEYPOINTS, make_rotation_matrix(degrees + change) * stretch)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("degrees", [20, 45, -110])
def test_box_contains_keypoints_and_only_crowd_box_reaches_the_corners(degrees):
    rotation = make_rotation_matrix(degrees)
    actual, loose = transform_boxes(BOXES, CLASSES, KEYPOINTS, rotation), compute_corner_extent(rotation)
    outwards = np.array([-1, -1, 1, 1])
    assert ((actual[0] - compute_extent(KEYPOINTS[0, :2, :2], rotation)) * outwards > 0).all()
    assert ((loose - actual)[[0, 2]] * outwards > 1).all()
    np.testing.assert_allclose(actual[3], loose[3])
    np.testing.assert_allclose(actual[2, :2] + actual[2, 2:], loose[2, :2] + loose[2, 2:])


def test_keypoint_extent_plus_margin_is_preserved():
    points, margin = np.random.default_rng(0).uniform(0, 100, (5, 8, 2)), np.array([-7, -7, 7, 7])
    keypoints = np.dstack([points, np.full((5, 8), 2)])
    actual = transform_boxes(
        compute_extent(points, np.eye(2)) + margin, np.zeros(5), keypoints, make_rotation_matrix(33)
    )
    np.testing.assert_allclose(actual, compute_extent(points, make_rotation_matrix(33)) + margin)
