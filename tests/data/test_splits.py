import contextlib
import json
import random
import struct
import zlib

import numpy as np
import pytest
import yaml

from posenet.data import files
from posenet.data.settings import SplitFiles
from posenet.errors import UserError
from posenet.structures.presets import COCO_NAMES, CROWDPOSE_NAMES
from tests.support import edit_json, load_coco_split, load_yolo_split, write_coco, write_yolo


def test_seeded_fraction_is_held_out_without_validation_split(tmp_path):
    labels = write_coco(tmp_path, images=20)

    def load_names(split, **options):
        return set(load_coco_split(labels, split, val=SplitFiles("", ""), **options).table.file_names)

    assert (len(load_names("val")), len(load_names("val") | load_names("train")), len(load_names("train"))) == (
        2,
        20,
        18,
    )
    assert load_names("val") != load_names("val", val_seed=1)
    assert load_names("val") < load_names("val", val_share=0.3)
    assert "10% of the images are held out" in load_yolo_split(write_yolo(tmp_path, splits=["train"])).describe()


def test_categories_with_different_skeletons_are_rejected_unless_selected(tmp_path):
    def add_categories(file):
        file["categories"] += [{"id": 0, "name": "set"}, {"id": 8, "name": "dog", "keypoints": ["nose"]}]

    labels = edit_json(write_coco(tmp_path), add_categories)
    assert load_coco_split(labels).table.class_names == ("person",)
    dog = {"image_id": 10, "category_id": 8, "bbox": [1, 1, 9, 9], "keypoints": [5, 5, 2]}
    edit_json(labels, lambda file: file["annotations"].append(dog))
    with pytest.raises(UserError, match=r"person \(17 keypoints\), dog \(1 keypoints\).*data.categories="):
        load_coco_split(labels)
    assert load_coco_split(labels, categories=["dog"]).table.keypoints.tolist() == [[[5, 5, 2]]]


def test_nonstandard_ids_paths_and_types_are_normalized(tmp_path):
    original = load_coco_split(write_coco(tmp_path)).table
    (tmp_path / "Sub").mkdir()
    (tmp_path / "1.jpg").rename(tmp_path / "Sub/1.JPG")

    def apply_export_variations(file):
        file["images"] = [
            {"id": "a", "file_name": "/data/upload/3/0.jpg", "width": None},
            {"id": "b", "file_name": "sub\\1.jpg", "width": "96", "height": 64.0},
        ]
        file["categories"][0] |= {"keypoints": [name.title() for name in COCO_NAMES], "skeleton": [[0, 16]]}
        for annotation, image in zip(file["annotations"], "ab", strict=True):
            annotation |= {"image_id": image, "category_id": "7", "iscrowd": False, "area": None}

    table = load_coco_split(edit_json(tmp_path / "labels.json", apply_export_variations)).table
    assert table.file_names.tolist() == ["0.jpg", "Sub/1.JPG"]
    assert np.array_equal(table.image_sizes, original.image_sizes)
    assert np.array_equal(table.keypoints, original.keypoints)
    assert (table.skeleton.sigmas, table.skeleton.edges) == (original.skeleton.sigmas, ((0, 16),))


def test_missing_box_is_derived_from_keypoints(tmp_path):
    annotation = {
        "id": 5,
        "image_id": 10,
        "bbox": [0, 0, 0, 0],
        "area": 0,
        "keypoints": [20, 10, 2, 0, 0, 0, 30, 30, 1],
    }
    split = load_coco_split(write_coco(tmp_path, [annotation], "abc"))
    assert split.table.boxes_xywh.tolist() == [[18, 8, 14, 24]]
    assert "annotation id 5: it has no box" in split.describe()


@pytest.mark.parametrize("format_name", [str, lambda name: name.replace("_", " ").title()])
def test_crowdpose_sigmas_areas_and_ignore_rule_apply_for_any_spelling(tmp_path, format_name):
    annotations = [{"image_id": 10, "bbox": [0, 0, 10, 20], "area": 7, "keypoints": [5, 5, v] * 14} for v in (2, 1)]
    table = load_coco_split(write_coco(tmp_path, annotations, [*map(format_name, CROWDPOSE_NAMES)])).table
    assert table.skeleton.sigmas == pytest.approx(np.repeat([79, 72, 62, 107, 87, 89, 79], 2) / 1000)
    assert table.areas.tolist() == pytest.approx([106, 106])
    assert table.is_scored.tolist() == [True, False]


def write_oversized_png(path):
    def make_chunk(chunk_type, body):
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))

    header = make_chunk(b"IHDR", struct.pack(">IIBBBBB", 13_000, 13_000, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + make_chunk(b"IDAT", b""))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda image, _: image.unlink(), r"1\.jpg: the image is missing"),
        (lambda image, _: image.write_bytes(image.read_bytes()[:-900]), r"1\.jpg: the image is corrupt"),
        (lambda image, _: write_oversized_png(image), "limit of 150 megapixels"),
        (
            lambda _, file: file["images"][1].update(width=64, height=96),
            "96x64 after EXIF rotation, but .* declares 64x96",
        ),
        (lambda _, file: file["annotations"][1].update(bbox=[0, 0, -5, 5]), "entry 1 .* negative side"),
        (lambda _, file: file["annotations"].extend(file["annotations"][1:] * 2000), "limit of 2,000 instances"),
    ],
)
def test_invalid_image_is_rejected_on_load_unless_skipped(tmp_path, corrupt, message):
    labels = edit_json(write_coco(tmp_path), lambda file: corrupt(tmp_path / "1.jpg", file))
    with pytest.raises(UserError, match=message):
        load_coco_split(labels)
    assert "1 invalid images with" in load_coco_split(labels, skip_bad=True).describe()


def test_normalized_coordinates_in_coco_file_are_rejected(tmp_path):
    annotation = {"image_id": 10, "bbox": [0.1, 0.1, 0.5, 0.5], "keypoints": [0.3, 0.3, 2]}
    with pytest.raises(UserError, match="not fractions"):
        load_coco_split(write_coco(tmp_path, [annotation], "a"))


def test_file_above_size_limit_is_rejected_before_reading(tmp_path):
    with (tmp_path / "labels.json").open("wb") as file:
        file.truncate(files.MAX_ANNOTATION_BYTES + 1)
    with pytest.raises(UserError, match="limit of 4,000 MB"):
        load_coco_split(tmp_path / "labels.json")


FUZZ_VALUES = [None, "", "x", "\0", "..", -1, 0, 1e308, 2**70, True, [], [[]], [1], ["a", 2], {}, {"a": 1}]
FUZZ_BYTES = [
    b"",
    b"\0",
    b"\xff",
    b"-",
    b"e999",
    b"nan",
    b":",
    b",",
    b"\n",
    b"\t",
    b"[",
    b"{",
    b'"',
    b"\\",
    b"*a",
    b"9" * 30,
]


def corrupt_value(content, rng):
    key = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if content[key] and isinstance(content[key], dict | list) and rng.random() < 0.85:
        corrupt_value(content[key], rng)
    elif rng.random() < 0.2:
        del content[key]
    else:
        content[key] = rng.choice(FUZZ_VALUES)


@pytest.mark.parametrize("name", ["labels.json", "data.yaml", "labels/val/0.txt", "images/val/0.jpg"])
def test_fuzzed_file_gives_user_error_or_valid_table(tmp_path, name):
    # A corrupted path can be "..", which must not reach the directories of other tests.
    (tmp_path := tmp_path / "grandparent/parent/data").mkdir(parents=True)
    labels = edit_json(write_coco(tmp_path, names="ab"), lambda file: file["categories"][0].update(skeleton=[[1, 2]]))
    file = write_yolo(tmp_path, 2, flip_idx=[1, 0], kpt_names={0: ["a", "b"]}, path=".", nc=1)
    file.write_text(json.dumps(yaml.safe_load(file.read_text()), indent=1))
    original, rng, load_count = (tmp_path / name).read_bytes(), random.Random(0), 0
    for trial in range(600):
        start = rng.randrange(min(len(original), 800))
        (tmp_path / name).write_bytes(
            original[:start] + rng.choice(FUZZ_BYTES) + original[start + rng.choice([0, 1, 9]) :]
        )
        if trial % 2 and original.startswith(b"{"):
            (tmp_path / name).write_bytes(original)
            edit_json(tmp_path / name, lambda content: corrupt_value(content, rng))
        with contextlib.suppress(UserError):
            table = (load_coco_split(labels) if name == "labels.json" else load_yolo_split(file)).table
            assert np.isfinite(table.keypoints).all() and np.isfinite(table.boxes_xywh).all()
            load_count += table.load_image(0).size > 0
    assert 0 < load_count < 600
