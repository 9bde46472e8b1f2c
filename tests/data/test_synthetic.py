import numpy as np
import pytest

from posenet.data.splits import load_split
from posenet.data.synthetic import SHOULDERS, draw_shape, sample_figure
from posenet.errors import UserError
from tests.support import build_settings


def generate_split(root, split, *options):
    counts = ("data.synthetic.train_images=40", "data.synthetic.val_images=40")
    return load_split(build_settings("data=synthetic", f"data.root={root}", *counts, *options).data, split).table


def test_synthetic_set_is_deterministic_varied_and_differs_by_split(tmp_path):
    table, repeated = generate_split(tmp_path / "a", "train"), generate_split(tmp_path / "b", "train")
    assert table.source.read_bytes() == repeated.source.read_bytes()
    assert np.array_equal(table.load_image(5), repeated.load_image(5))
    for other in (
        generate_split(tmp_path / "a", "val"),
        generate_split(tmp_path / "a", "train", "data.synthetic.seed=1"),
    ):
        assert not np.array_equal(other.boxes_xywh[:5], table.boxes_xywh[:5])
    assert set(np.unique(table.keypoints[..., 2])) == {0, 1, 2}
    assert table.areas.min() < 32**2 < 96**2 < table.areas.max()
    assert not table.has_keypoints.all()


def test_face_visibility_determines_left_and_right():
    for faces_camera in (True, False):
        figure = sample_figure(np.random.default_rng(0), np.array([150, 170]), 250, 0, faces_camera)
        image = np.full((300, 300, 3), 255, np.uint8)
        for shape in figure.shapes:
            draw_shape(image, shape)
        (left_x, _), (right_x, _) = figure.keypoints[SHOULDERS]
        nose_x, nose_y = figure.keypoints[0].astype(int)
        assert (left_x > right_x) == faces_camera
        assert (image[nose_y, nose_x].tolist() == [200, 70, 60]) == faces_camera


@pytest.mark.parametrize("name", ["train_images", "val_images", "scene.max_people", "scene.clutter", "scene.obstacles"])
def test_size_above_the_limit_is_rejected(name):
    with pytest.raises(UserError, match=rf"data\.synthetic\.{name} .*<= 10+"):
        build_settings("data=synthetic", f"data.synthetic.{name}={10**12}")
