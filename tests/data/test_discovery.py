import shutil
from collections import Counter
from pathlib import Path

import pytest

from posenet.data.discovery import discover_data_options
from posenet.data.files import reuse_parsed_files
from posenet.errors import UserError
from posenet.media.images import read_image, write_image
from tests.data.label_files import load_path, make_point, write_label_studio_yolo, write_labelme
from tests.support import edit_json, load_yolo_split, write_coco, write_yolo


def edit_labels(path):
    edit_json(path, lambda file: file["annotations"][0].update(bbox=[11, 10, 50, 45]))


def invert_images(directory):
    for path in directory.glob("*.jpg"):
        write_image(path, 255 - read_image(path))


def write_split(root, annotations, images):
    for directory in ((root / annotations).parent, root / images):
        directory.mkdir(parents=True, exist_ok=True)
    write_coco(root / images).rename(root / annotations)
    return {"annotations": str(root / annotations), "images": str(root / images)}


@pytest.mark.parametrize(
    ("train", "val"),
    [
        (("train/_annotations.coco.json", "train"), ("valid/_annotations.coco.json", "valid")),
        (("annotations/flies_train.json", "images/train"), ("annotations/flies_val.json", "images/val")),
        (("annotations/keypoints_Train.json", "Train"), ("annotations/keypoints_Validation.json", "Validation")),
        (("train.json", "images"), ("val.json", "images")),
    ],
)
def test_both_splits_are_discovered_from_either_file_or_the_directory(tmp_path, train, val):
    expected = {"name": "custom", "train": write_split(tmp_path, *train), "val": write_split(tmp_path, *val)}
    assert (
        discover_data_options(tmp_path)
        == discover_data_options(tmp_path / train[0])
        == discover_data_options(tmp_path / val[0])
        == expected
    )


def test_single_file_is_the_training_split_unless_for_evaluation(tmp_path):
    files, no_files = write_split(tmp_path, "result.json", "images"), {"annotations": "", "images": ""}
    assert discover_data_options(tmp_path) == {"name": "custom", "train": files, "val": no_files}
    assert discover_data_options(tmp_path, for_evaluation=True) == {"name": "custom", "train": no_files, "val": files}


def test_yolo_directory_and_official_coco_layout_are_discovered(tmp_path):
    file = write_yolo(tmp_path / "yolo")
    assert discover_data_options(file) == discover_data_options(file.parent) == {"name": "yolo", "file": str(file)}
    for name in ("person_keypoints_train", "person_keypoints_val", "instances_train", "instances_val"):
        write_split(tmp_path / "coco", f"annotations/{name}2017.json", f"{name.split('_')[-1]}2017")
    assert discover_data_options(tmp_path / "coco") == {"name": "coco", "root": str(tmp_path / "coco")}


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent", "absent does not exist"),
        ("far/away", "contains no labels"),
        ("far/away/0.jpg", "does not read"),
        (".", "several label sets: a.json, b.json"),
        ("a.json", "Cannot find the images .* such as 0.jpg"),
    ],
)
def test_discovery_error_states_the_cause(tmp_path, path, message):
    for name in ("a.json", "b.json"):
        write_split(tmp_path, name, "far/away")
    edit_labels(tmp_path / "b.json")
    with pytest.raises(UserError, match=message):
        discover_data_options(tmp_path / path)


@pytest.mark.parametrize(
    "names",
    [
        ("corrected.json", "keypoints.json"),
        ("annotations.json", "annotations/person_keypoints_default.json"),
        ("annotations.json", "export/annotations/person_keypoints_default.json"),
        ("annotations/person_keypoints_train2017.json", "annotations/person_keypoints_train2017_fixed.json"),
        ("labels.json", "test_corrected.json"),
    ],
)
def test_two_coco_files_are_rejected_and_listed(tmp_path, names):
    for name in names:
        write_split(tmp_path, name, "images")
    edit_labels(tmp_path / names[0])
    with pytest.raises(UserError, match=f"several label sets: {', '.join(names)}"):
        discover_data_options(tmp_path)


def test_coco_file_beside_a_pair_of_splits_is_not_dropped(tmp_path, capsys):
    for name in ("train", "val", "test"):
        write_split(tmp_path, f"{name}.json", "images")
    assert discover_data_options(tmp_path)["val"]["annotations"] == str(tmp_path / "val.json")
    assert "test.json is not read" in capsys.readouterr().out
    write_split(tmp_path, "new_batch.json", "images")
    with pytest.raises(UserError, match=r"new_batch\.json, train\.json"):
        discover_data_options(tmp_path)


@pytest.mark.parametrize("corrupt", [lambda text: text.encode("utf-16"), lambda text: text.encode()[:-30]])
def test_unreadable_label_file_is_not_skipped(tmp_path, corrupt):
    (tmp_path / "corrected.json").write_bytes(corrupt(write_coco(tmp_path).read_text()))
    with pytest.raises(UserError, match=r"corrected\.json, labels\.json"):
        discover_data_options(tmp_path)


def test_drafts_with_an_equal_copy_and_previews_are_one_label_set(tmp_path):
    expected = write_split(tmp_path, "annotations.json", "images")
    write_split(tmp_path, "annotations/person_keypoints_default.json", "preview")
    invert_images(tmp_path / "preview")
    (tmp_path / "summary.json").write_text('{"frames": 2}')
    assert discover_data_options(tmp_path)["train"] == expected


@pytest.mark.parametrize(
    ("name", "write_labels"),
    [
        ("fixed.yaml", lambda root: (root / "fixed.yaml").write_text("{train: images/val, kpt_shape: [17, 3]}")),
        ("labels.json", write_coco),
        ("new/0.json", lambda root: write_labelme(root / "new", [make_point("nose", 9)])),
        ("new/CollectedData.csv", lambda root: (root / "new/CollectedData.csv").touch()),
    ],
)
def test_second_label_set_beside_data_yaml_is_rejected(tmp_path, name, write_labels):
    file = write_yolo(tmp_path)
    (tmp_path / "new").mkdir()
    write_labels(tmp_path)
    with pytest.raises(UserError, match=f"data.yaml, {name}"):
        discover_data_options(tmp_path)
    assert discover_data_options(file) == {"name": "yolo", "file": str(file)}


@pytest.mark.parametrize("name", ["val_images", "images/val", "valid", "holdout", "images2"])
def test_frame_name_that_matches_two_images_is_rejected(tmp_path, name):
    write_split(tmp_path, "train.json", "images")
    write_split(tmp_path, "val.json", name)
    invert_images(tmp_path / name)
    (tmp_path / name / "1.jpg").unlink()  # the incomplete directory still counts
    with pytest.raises(UserError, match=rf"val\.json lists 0\.jpg, which can be .*/images/0\.jpg or .*/{name}/0\.jpg"):
        discover_data_options(tmp_path)


def test_each_split_uses_the_directory_that_is_named_after_it(tmp_path):
    expected = {split: write_split(tmp_path, f"{split}.json", f"{split}_images") for split in ("train", "val")}
    invert_images(tmp_path / "val_images")
    shutil.copytree(tmp_path / "val_images", tmp_path / "masks")
    assert discover_data_options(tmp_path) == {"name": "custom", **expected}


def test_yaml_that_lists_coco_files_is_read_with_its_flip_and_sigmas(tmp_path):
    for split in ("train", "val"):
        (directory := tmp_path / "images" / split).mkdir(parents=True)
        write_coco(directory, names=["ear1", "ear2"]).rename(tmp_path / f"{split}.json")
    file = tmp_path / "spec.yaml"
    file.write_text("{train: train.json, val: val.json, kpt_shape: [2, 3], flip_idx: [1, 0], kpt_oks_sigmas: 0.1}")
    table = load_path(tmp_path).table
    assert (table.files_read, table.image_directory) == ((str(file), str(tmp_path / "val.json")), directory)
    assert table.keypoints[0].tolist() == [[20, 15, 2], [21, 16, 2]]
    assert (table.skeleton.names, table.skeleton.flip, table.skeleton.sigmas) == (("ear1", "ear2"), (1, 0), (0.1, 0.1))
    file.write_text("{train: train.json, val: val.json, kpt_shape: [3, 3]}")
    with pytest.raises(UserError, match=r"kpt_shape \[3, 3\], but .*val\.json has 2 keypoints"):
        load_yolo_split(file)


def test_label_studio_yolo_export_needs_no_data_yaml(tmp_path):
    rows = "0 0.25 0.5 0.25 0.5 0.25 0.5 2 0.0 0.0 0\n0 0.75 0.5 0.25 0.5 0.75 0.5 2 0.75 0.25 2"
    write_label_studio_yolo(tmp_path, ["person"], ["head", "hip"], [rows] * 4)
    table = load_path(tmp_path).table
    assert (table.skeleton.names, table.class_names, len(table.image_indices)) == (("head", "hip"), ("person",), 8)
    assert table.keypoints[:2].tolist() == [[[24, 32, 2], [0, 0, 0]], [[72, 32, 2], [72, 16, 2]]]
    assert len(load_path(tmp_path / "notes.json", "train", for_evaluation=False).table.image_ids) == 3
    for path in (tmp_path / "images").iterdir():
        path.unlink()
    with pytest.raises(UserError, match="Export as `YOLO with Images`"):
        load_path(tmp_path)


@pytest.mark.parametrize("path", ["yolo", "yolo/data.yaml", "coco", "coco/val.json", "listed", "single", "labelme/val"])
def test_reuse_parsed_files_opens_each_file_once_for_discovery_and_both_splits(tmp_path, monkeypatch, path):
    write_yolo(tmp_path / "yolo")
    write_split(tmp_path / "single", "labels.json", "images")
    for split in ("train", "val"):
        write_labelme(tmp_path / "labelme" / split, [make_point("nose", 9)])
        for name in ("coco", "listed"):
            write_split(tmp_path / name, f"{split}.json", f"images/{split}")
    (tmp_path / "listed/data.yaml").write_text("{train: train.json, val: val.json, kpt_shape: [17, 3]}")
    open_counts, open_file = Counter(), Path.open

    def count_open(file, *arguments, **keywords):
        open_counts[file] += file.suffix in (".yaml", ".json")
        return open_file(file, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", count_open)
    with reuse_parsed_files():
        for split in ("train", "val"):
            assert len(load_path(tmp_path / path, split, for_evaluation=False).table.image_ids)
    # Format detection also opens a labelme file, because caching its embedded image would cost too much memory.
    assert max(open_counts.values()) == (2 if "labelme" in path else 1)


def test_edit_after_reuse_parsed_files_is_read(tmp_path):
    labels = write_coco(tmp_path)
    with reuse_parsed_files():
        assert load_path(labels).table.boxes_xywh[0, 0] == 10
    edit_labels(labels)
    with reuse_parsed_files():
        assert load_path(labels).table.boxes_xywh[0, 0] == 11
