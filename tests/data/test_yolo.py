import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from posenet.data import cache
from posenet.data.loader import TrainingBatches
from posenet.data.readers import yolo
from posenet.errors import UserError
from posenet.structures.presets import COCO_NAMES
from posenet.structures.skeleton import COCO_SKELETON
from tests.support import build_settings, load_coco_split, load_yolo_split, write_coco, write_yolo


def assert_same_instances(table, expected):
    for column in ("image_indices", "classes", "boxes_xywh", "areas", "keypoints", "image_sizes"):
        np.testing.assert_allclose(getattr(table, column), getattr(expected, column), atol=1e-9)


def edit_text(path, change, **keywords):
    path.write_text(change(path.read_text()), **keywords)


@pytest.mark.parametrize("values_per_keypoint", [2, 3])
def test_yolo_and_coco_labels_give_equal_targets(tmp_path, values_per_keypoint):
    file = write_yolo(tmp_path, 17, values_per_keypoint, flip_idx=list(COCO_SKELETON.flip))
    tables = load_yolo_split(file).table, load_coco_split(write_coco(tmp_path)).table
    assert tables[0].skeleton == tables[1].skeleton == COCO_SKELETON
    assert_same_instances(*tables)
    recipe = build_settings()
    batches = [
        TrainingBatches(t, t.keypoint_image_indices, 64, 2, 20, recipe.augment, recipe.labels, 0) for t in tables
    ]
    assert len(batches[0].make_batch(0, 0).targets.batch_indices)
    torch.testing.assert_close(*(stream.make_batch(0, 0) for stream in batches))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", ","),
        lambda text: text.replace(" ", "; "),
        lambda text: f"\n\n  {text.strip()}  \r\r",
        lambda text: "0.0" + text[1:].rstrip(),
    ],
)
def test_label_file_is_read_with_any_separator_and_line_ending(tmp_path, change):
    expected = load_yolo_split(write_yolo(tmp_path)).table
    edit_text(tmp_path / "labels/val/1.txt", change, encoding="utf-8", newline="")
    assert_same_instances(load_yolo_split(tmp_path / "data.yaml").table, expected)


@pytest.mark.parametrize(
    "paths",
    [
        "train: images\\train\nval: images\\val\\",
        "path: C:\\Users\\someone\\set\ntrain: images/train\nValid: Images/VAL",
        "train: ../images/train\nval: D:\\data\\set\\images\\val",
        "path: .\ntrain: [images/train]\nval: lists/val.txt",
    ],
)
def test_data_yaml_paths_are_resolved_across_platforms(tmp_path, paths):
    directory = tmp_path / "données (1)"
    expected = load_yolo_split(write_yolo(directory)).table
    (directory / "images/val/1.jpg").rename(directory / "images/val/1.JPG")
    (directory / "labels/val/0.txt").rename(directory / "labels/val/0.TXT")
    (directory / "images/val/._0.jpg").write_bytes(b"macOS")
    (directory / "lists").mkdir()
    (directory / "lists/val.txt").write_text('./images/val/0.jpg\n\n"C:\\set\\images\\val\\1.jpg"\n', "utf-8-sig")
    (directory / "data.yaml").write_text(f"{paths}\nkpt_shape: [17, 3]\nnames:\n  0: no\n", "utf-8-sig", newline="\r\n")
    table = load_yolo_split(directory / "data.yaml").table
    assert_same_instances(table, expected)
    assert table.class_names == ("no",)
    assert table.load_image(1).shape == (64, 96, 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 0.5 0.5 0.2 0.2 0.5 0.5", "it has 7 numbers"),
        ("0 48 32 20 20 0.5 0.5 2", "box is far outside.*not pixels"),
        ("0 0.5 0.5 0.2 0.2 48 32 2", "keypoint is far outside.*not pixels"),
        ("0 0.5 0.5 -0.2 0.2", "negative"),
        ("0 0.5 0.5 0.2 0.2 0.5 0.5 7", "visibility"),
        ("0 0.5 0.5 0.2 0.2 nan 0.5 2", "not finite"),
        ("3 0.5 0.5 0.2 0.2", "class 3 is not in data.yaml"),
        ("0 0,5 0,5 0,2 0,2", "decimal commas"),
        ("person 0.5 0.5 0.2 0.2", "person"),
    ],
)
def test_invalid_row_is_rejected_with_its_location_unless_skipped(tmp_path, row, message):
    file = write_yolo(tmp_path, 1)
    edit_text(tmp_path / "labels/val/1.txt", lambda text: f"{text}\n{row}")
    with pytest.raises(UserError, match=rf"val/1\.txt, line 3: .*{message}(?s:.*)data.skip_bad=true"):
        load_yolo_split(file)
    table = load_yolo_split(file, skip_bad=True).table
    assert (table.file_names.tolist(), table.skipped_image_count) == (["0.jpg"], 1)


def test_utf16_label_file_is_rejected_as_not_utf8(tmp_path):
    file = write_yolo(tmp_path)
    edit_text(tmp_path / "labels/val/1.txt", str, encoding="utf-16")
    with pytest.raises(UserError, match=r"1\.txt: it is not UTF-8"):
        load_yolo_split(file)


def test_keypoint_outside_border_and_box_only_row_are_accepted(tmp_path):
    file = write_yolo(tmp_path, 1)
    (tmp_path / "labels/val/0.txt").write_text("0 0.9 0.5 0.2 0.2 1.02 0.5 2\n0 0.5 0.5 0.2 0.2")
    (tmp_path / "labels/val/1.txt").unlink()
    split = load_yolo_split(file)
    assert split.table.keypoints[0, 0].tolist() == pytest.approx([1.02 * 96, 32, 2])
    assert "(1 with keypoints, 1 backgrounds), 1 instances with keypoints, 1 without" in split.describe()
    assert "0.txt, line 1: a keypoint is just outside" in split.describe()


def test_label_file_that_matches_no_image_is_reported(tmp_path):
    file, labels = write_yolo(tmp_path), tmp_path / "labels/val"
    shutil.copy(labels / "0.txt", labels / "lost.txt")
    assert "lost.txt: it matches no image" in load_yolo_split(file).describe()
    (labels / "0.txt").rename(labels / "0.jpg.txt")
    with pytest.raises(UserError, match=r"0\.jpg\.txt: it matches no image"):
        load_yolo_split(file)


def test_keypoints_align_with_pixels_after_exif_rotation(tmp_path):
    file, exif = write_yolo(tmp_path, 1), Image.Exif()
    upright = np.zeros((64, 96, 3), np.uint8)
    upright[10:20, 15:25] = 255
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "images/val/0.jpg", exif=exif)
    table = load_yolo_split(file).table
    x, y, _ = table.keypoints[0, 0].astype(int)
    assert table.load_image(0)[y, x].min() > 200


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"flip_idx": [1, 2, 0]}, "flip_idx=.* does not undo itself"),
        ({"flip_idx": [1, 0, 2], "kpt_names": {0: ["nose", "l_eye", "r_eye"]}}, "disagrees with the names"),
        ({"kpt_shape": [3, 4]}, "2 or 3"),
        ({"val": "images/valid"}, "val is images/valid, which is not in"),
    ],
)
def test_invalid_data_yaml_is_rejected(tmp_path, entries, message):
    with pytest.raises(UserError, match=message):
        load_yolo_split(write_yolo(tmp_path, 3, **entries))


def test_identity_flip_idx_disables_flipping_and_selects_no_preset(tmp_path):
    file = write_yolo(tmp_path, flip_idx=list(range(17)))
    skeleton = load_yolo_split(file).table.skeleton
    assert "Flipping is off" in skeleton.describe()
    assert set(skeleton.sigmas) == {0.067}
    assert set(load_yolo_split(file, sigmas=0.1).table.skeleton.sigmas) == {0.1}
    assert load_yolo_split(file, skeleton="coco").table.skeleton.names == COCO_NAMES


def test_cache_detects_edit_with_equal_size_and_mtime_and_writes_no_data_file(tmp_path, monkeypatch):
    file, label, reads, read_rows = write_yolo(tmp_path, 1), tmp_path / "labels/val/0.txt", [], yolo.read_rows
    monkeypatch.setattr(cache, "MIN_FILES", 1)
    monkeypatch.setattr(cache, "CLOCK_TICK_NS", 0)
    monkeypatch.setattr(yolo, "read_rows", lambda *arguments: reads.append(1) or read_rows(*arguments))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert_same_instances(load_yolo_split(file).table, load_yolo_split(file).table)
    assert len(reads) == 1
    edit_text(label, lambda text: text.replace(" 2\n", " 1\n"))
    os.utime(label, ns=(before[label],) * 2)
    assert load_yolo_split(file).table.keypoints[0, 0, 2] == 1
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
