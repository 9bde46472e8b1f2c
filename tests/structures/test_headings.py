import numpy as np
import pytest

from posenet.structures.geometry import measure_headings

TOP_VIEW = np.array([-10j, -2 - 7j, 2 - 7j, 10j])  # snout, ears and tail
SIDE_VIEW = np.array([10 - 4j, 6 + 5j, -6 + 5j, -9 - 3j])  # head, feet and tail


def make_keypoints(poses, unlabelled_fraction=0.0):
    is_labelled = np.random.default_rng(0).random(poses.shape) >= unlabelled_fraction
    return np.stack([poses.real + 50, poses.imag + 80, np.full(poses.shape, 2)], -1) * is_labelled[..., None]


def rotate_shape(shape, degrees):
    return shape * np.exp(1j * np.radians(degrees))[:, None]


@pytest.mark.parametrize("unlabelled_fraction", [0, 0.2])
def test_upright_bidirectional_and_uniform_headings_are_distinguished(unlabelled_fraction):
    rng = np.random.default_rng(1)
    tilts = rng.normal(0, 15, 400)
    upright, bidirectional, uniform = (
        measure_headings(make_keypoints(rotate_shape(TOP_VIEW, degrees), unlabelled_fraction))
        for degrees in (tilts, tilts + 180 * (np.arange(400) % 2), rng.uniform(0, 360, 400))
    )
    assert upright.uprightness > 0.8 and bidirectional.uprightness < 0.2 and uniform.uprightness < 0.2
    assert upright.axis_std_degrees == pytest.approx(15, abs=2) and bidirectional.axis_std_degrees == pytest.approx(
        15, abs=2
    )
    assert uniform.axis_std_degrees > 55


def test_horizontally_flipped_poses_count_as_upright():
    poses = np.stack([SIDE_VIEW, -SIDE_VIEW.conj()] * 10)
    headings = measure_headings(make_keypoints(poses))
    assert headings.uprightness == pytest.approx(1) and headings.axis_std_degrees < 10


def test_single_keypoint_has_no_heading_and_horizontal_line_is_upright():
    assert measure_headings(make_keypoints(np.array([[1 + 2j], [3j]]))) is None
    assert measure_headings(make_keypoints(np.array([[0j, 5]]))) == pytest.approx((1, 0))
