"""Duplicate keys, nesting and size limits in label files."""

import os

import pytest

from posenet.data import files
from posenet.errors import UserError
from tests.data.label_files import load_path, make_box, make_point, write_frames, write_labelme
from tests.support import edit_json, load_coco_split, load_yolo_split, write_coco, write_yolo


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("val: images/train", "the key val occurs on both line 2 and line 4"),
        ("names:\n  0: cat\n  0: dog", "the key 0 occurs on both line 5 and line 6"),
        ("names: [a", "flow sequence at line 4, expected"),
        ("Val: images/train", "both val: and Val:"),
        ("valid: images/train", "both val: and valid:"),
        (f"extra: {'[' * 5000}{']' * 5000}", "nested too deeply"),
        (f"names: [{'a' * 201}]", "exceeds 200 characters"),
        ("#" * files.MAX_YAML_BYTES, "limit of 5 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_data_yaml_is_rejected(tmp_path, lines, message):
    file = write_yolo(tmp_path)
    file.write_text(f"train: images/train\nval: images/val\nkpt_shape: [17, 3]\n{lines}")
    with pytest.raises(UserError, match=message):
        load_yolo_split(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [("scorer: a\nscorer: b", "key scorer occurs"), ("- " * 5000, "nested too deeply"), ("", "no keys")],
    ids=["duplicate", "nested", "empty"],
)
def test_invalid_deeplabcut_config_is_rejected(tmp_path, text, message):
    write_frames(tmp_path, 1)
    (tmp_path / "CollectedData_a.csv").write_text("bodyparts,a,a\ncoords,x,y\n0.png,1,2")
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_path(tmp_path)


@pytest.mark.parametrize(("key", "max_characters"), [("annotations", 0), ("bbox", 10**6)])
def test_duplicate_key_in_coco_file_is_rejected(tmp_path, monkeypatch, key, max_characters):
    monkeypatch.setattr(files, "MAX_FULLY_CHECKED_CHARACTERS", max_characters)
    labels = write_coco(tmp_path)
    labels.write_text(labels.read_text().replace(f'"{key}":', f'"{key}": [], "{key}":'))
    with pytest.raises(UserError, match=f'the key "{key}" twice'):
        load_coco_split(labels)


@pytest.mark.parametrize(
    ("entry", "message"),
    [('"shapes": []', 'the key "shapes" twice'), (f'"flags": {"[" * 10**6}{"]" * 10**6}', "nested too deeply")],
    ids=["duplicate", "nested"],
)
def test_invalid_labelme_file_is_rejected(tmp_path, entry, message):
    path = write_labelme(tmp_path, [make_point("nose", 9)]) / "0.json"
    path.write_text(path.read_text().replace("{", f"{{{entry}, ", 1))
    with pytest.raises(UserError, match=message):
        load_path(tmp_path)


def test_deeply_nested_coco_file_is_rejected(tmp_path):
    labels = write_coco(tmp_path)
    labels.write_text(labels.read_text().replace("{", f'{{"info": {"[" * 10**6}{"]" * 10**6}, ', 1))
    with pytest.raises(UserError, match="nested too deeply"):
        load_path(tmp_path)


def test_total_keypoint_limit_applies_to_every_format(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TOTAL_KEYPOINTS", 1)
    write_frames(tmp_path / "deeplabcut", 1)
    (csv := tmp_path / "deeplabcut/labels.csv").write_text("bodyparts,a,a,b,b\ncoords,x,y,x,y\n0.png,1,2,3,4")
    labelme = write_labelme(tmp_path / "labelme", [make_point("a", 9), make_point("b", 9)])
    for path in (csv, labelme, write_yolo(tmp_path / "yolo"), write_coco(tmp_path)):
        with pytest.raises(UserError, match="exceed the limit of 1 keypoints"):
            load_path(path)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([make_box("rat", 5)] * 2001, "limit of 2,000 boxes"),
        ([make_point(f"p{number}", 9) for number in range(1001)], "1,001 keypoint names. The limit is 1,000"),
    ],
    ids=["boxes", "keypoints"],
)
def test_labelme_file_above_a_limit_is_rejected(tmp_path, shapes, message):
    with pytest.raises(UserError, match=message):
        load_path(write_labelme(tmp_path, shapes))


def test_file_name_above_the_limit_is_rejected(tmp_path):
    labels = edit_json(write_coco(tmp_path), lambda file: file["images"][0].update(file_name="a" * 5000))
    with pytest.raises(UserError, match=r"length <= 4096 .*file_name"):
        load_coco_split(labels)


def test_image_that_is_listed_twice_is_reported(tmp_path):
    labels = edit_json(write_coco(tmp_path), lambda file: file["images"][1].update(file_name="0.jpg"))
    assert f"0.jpg: {labels} lists it more than once" in load_coco_split(labels).describe()


def test_error_names_a_label_file_whose_name_is_not_utf8(tmp_path):
    file, stem = write_yolo(tmp_path), os.fsdecode(b"caf\xe9")
    (tmp_path / "images/val/1.jpg").rename(tmp_path / f"images/val/{stem}.jpg")
    (tmp_path / f"labels/val/{stem}.txt").write_text("0 0.5")
    with pytest.raises(UserError) as error:
        load_yolo_split(file)
    assert f"{stem}.txt, line 1: it has 2 numbers" in str(error.value)
