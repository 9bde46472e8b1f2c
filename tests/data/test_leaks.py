import shutil

import pytest

from posenet.data.leaks import mark_trained_on, record_images, write_trained_digests
from posenet.data.settings import DataSettings
from posenet.errors import UserError
from tests.data.test_fingerprints import add_image_directory, load_yolo_training_data
from tests.support import load_yolo_split


def write_data_yaml(root, train, val):
    (root / "data.yaml").write_text(f"{{train: {train}, val: {val}, kpt_shape: [1, 3]}}")
    return root / "data.yaml"


def list_training_stems(data):
    return sorted(data.train.get_image_path(image).stem for image in data.images)


@pytest.mark.parametrize(("train", "image_numbers"), [("images", [0, 1]), ("images/a", [0, 1, 3])])
def test_nested_or_copied_validation_images_are_excluded_from_training(tmp_path, train, image_numbers):
    add_image_directory(tmp_path, "a", image_numbers)
    add_image_directory(tmp_path, "val", [2, 3])
    data = load_yolo_training_data(write_data_yaml(tmp_path, train, "images/val"))
    assert (list_training_stems(data), data.val.leaked_image_count) == (["0", "1"], 0)
    assert "it is in both splits. It is excluded from training" in data.summary


def test_identical_splits_are_trained_on_and_reported(tmp_path):
    add_image_directory(tmp_path, "a", range(3))
    data = load_yolo_training_data(write_data_yaml(tmp_path, "images", "images"))
    assert (list_training_stems(data), data.val.leaked_image_count) == (["0", "1", "2"], 3)
    assert "3 of the images are training images too" in data.summary


def test_leak_count_uses_the_record_then_the_run_directory_then_the_training_split(tmp_path):
    add_image_directory(tmp_path, "a", range(3))
    add_image_directory(tmp_path, "val", [3, 4])
    file = write_data_yaml(tmp_path, "images", "images/val")
    settings, data = DataSettings(name="yolo", file=str(file), train_on_backgrounds=True), load_yolo_training_data(file)
    assert mark_trained_on(data.val, settings, tmp_path).leaked_image_count == 2
    write_trained_digests(tmp_path, record_images(data.train, data.images))
    assert mark_trained_on(data.val, settings, tmp_path).leaked_image_count == 0
    assert mark_trained_on(data.train, settings, tmp_path).leaked_image_count == 3
    record = record_images(data.train, data.images[:1])
    assert mark_trained_on(data.train, settings, tmp_path, record).leaked_image_count == 1


def test_missing_held_out_images_error_names_the_override(tmp_path):
    with pytest.raises(UserError, match=r"data\.held_out=null"):
        load_yolo_training_data(add_image_directory(tmp_path, "a", range(4)), held_out=["0" * 16])


@pytest.mark.parametrize("misnamed", ["labels/tusday", "label/tuesday", "labels/monday/tuesday"])
def test_misnamed_label_directory_is_rejected(tmp_path, misnamed):
    add_image_directory(tmp_path, "monday", range(3))
    add_image_directory(tmp_path, "tuesday", range(3))
    (tmp_path / misnamed).parent.mkdir(exist_ok=True)
    (tmp_path / "labels/tuesday").rename(tmp_path / misnamed)
    with pytest.raises(UserError, match=f"none of its 3 images has a label file, but .*{misnamed} has"):
        load_yolo_split(write_data_yaml(tmp_path, "images", "images"))


def test_label_files_matching_no_image_are_rejected(tmp_path):
    add_image_directory(tmp_path, "monday", range(3))
    add_image_directory(tmp_path, "tuesday", [7])
    (tmp_path / "labels/tuesday/7.txt").rename(tmp_path / "labels/tuesday/frame7.txt")
    with pytest.raises(UserError, match="labels/tuesday match no image"):
        load_yolo_split(write_data_yaml(tmp_path, "images", "images"))


def test_background_only_directory_is_accepted_and_reported(tmp_path):
    add_image_directory(tmp_path, "monday", range(3))
    add_image_directory(tmp_path, "empty", range(3))
    shutil.rmtree(tmp_path / "labels/empty")
    split = load_yolo_split(write_data_yaml(tmp_path, "images", "images"))
    assert "empty: none of its 3 images has a label file. They count as backgrounds" in split.describe()
