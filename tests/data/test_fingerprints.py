import shutil

import numpy as np
import pytest
from PIL import Image

from posenet.data.annotations import KEYPOINT_INSTANCES_ONLY, digest_images
from posenet.data.settings import DataSettings, SplitFiles
from posenet.errors import UserError
from posenet.training.inputs import load_training_data
from tests.support import edit_json, load_coco_split, load_yolo_split, write_coco, write_yolo

NO_FILES = SplitFiles("", "")


def load_yolo_training_data(file, **options):
    return load_training_data(
        DataSettings(name="yolo", file=str(file), train_on_backgrounds=True, **options), KEYPOINT_INSTANCES_ONLY
    )


def test_fingerprint_is_independent_of_path_and_options(tmp_path):
    expected = load_yolo_training_data(write_yolo(tmp_path / "a")).fingerprint
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b") / "data.yaml"
    assert load_yolo_training_data(moved, sigmas=0.2, skeleton="coco").fingerprint == expected
    assert load_yolo_split(moved).table.fingerprint == expected["val"]


@pytest.mark.parametrize(
    "change",
    [
        lambda file, _: file["annotations"][1]["keypoints"].__setitem__(0, 20.5),
        lambda file, _: file["annotations"][1].update(area=9),
        lambda file, _: file["annotations"][1].update(image_id=10),
        lambda file, _: file["categories"][0].update(name="dog"),
        lambda file, _: file["categories"][0]["keypoints"].reverse(),
        lambda _, image: Image.new("RGB", (96, 64)).save(image),
    ],
)
def test_fingerprint_changes_with_labels_or_images(tmp_path, change):
    labels = write_coco(tmp_path)
    before = load_coco_split(labels).table.fingerprint
    assert load_coco_split(edit_json(labels, lambda file: change(file, tmp_path / "1.jpg"))).table.fingerprint != before


def test_stored_fingerprint_definition_is_pinned(tmp_path):
    table = load_coco_split(write_coco(tmp_path)).table
    (tmp_path / "0.jpg").write_bytes(b"small")
    (tmp_path / "1.jpg").write_bytes(b"\xff\xd8" + bytes(range(251)) * 100)
    assert table.fingerprint == "4e7c28627564ae69"


def test_uncompressed_images_differing_in_one_pixel_have_distinct_digests(tmp_path):
    for name, value in (("a.bmp", 0), ("b.bmp", 1)):
        frame = np.zeros((200, 200), np.uint8)
        frame[100, 100] = value
        Image.fromarray(frame).save(tmp_path / name)
    assert len(set(digest_images([str(tmp_path / "a.bmp"), str(tmp_path / "b.bmp")]))) == 2


def add_image_directory(root, name, numbers):
    for subdirectory in ("images", "labels"):
        (root / subdirectory / name).mkdir(parents=True)
    for number in numbers:
        Image.new("L", (32, 32), 4 * number).save(root / f"images/{name}/{number}.png")
        (root / f"labels/{name}/{number}.txt").write_text("0 0.5 0.5 0.4 0.4 0.5 0.5 2")
    (root / "data.yaml").write_text("{train: images, kpt_shape: [1, 3]}")
    return root / "data.yaml"


def test_recorded_split_is_unchanged_by_added_directories_and_copies(tmp_path):
    first = load_yolo_training_data(add_image_directory(tmp_path, "monday", range(20)))
    assert first.val.file_names.tolist() == ["17.png", "8.png"]  # as release 0.3.0 sampled them
    add_image_directory(tmp_path, "tuesday", range(20, 40))
    file = add_image_directory(tmp_path, "copies", range(20))
    later = load_yolo_training_data(file, held_out=first.held_out)
    assert (later.fingerprint["val"], later.held_out) == (first.fingerprint["val"], first.held_out)
    assert len(later.images) == 56
    for data in (later, load_yolo_training_data(file)):
        assert not set(data.train.image_digests) & set(data.val.image_digests)


def test_recorded_split_applies_to_val_only_data_and_reports_missing_images(tmp_path):
    labels = write_coco(tmp_path, images=20)
    split = load_coco_split(labels, val=NO_FILES)
    assert load_coco_split(labels, train=NO_FILES, held_out=split.held_out).table.fingerprint == split.table.fingerprint
    assert len(load_coco_split(labels, train=NO_FILES, held_out=["0" * 16]).table.image_ids) == 20
    Image.new("RGB", (96, 64)).save(split.table.get_image_path(0))
    with pytest.raises(UserError, match="only 1 of the 2 images that the run held out"):
        load_coco_split(labels, val=NO_FILES, held_out=split.held_out)
