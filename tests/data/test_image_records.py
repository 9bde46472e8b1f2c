import itertools
import json
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from posenet.data import leaks
from posenet.data.leaks import (
    list_digests,
    match_images,
    merge_records,
    record_images,
    remove_leaked_images,
    resample_held_out,
)
from posenet.data.readers.coco import read_coco


def draw_scene(seed, size=(640, 480)):
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(rng.integers(30, 220, (12, 16, 3), np.uint8), size, interpolation=cv2.INTER_CUBIC)
    return cv2.add(smooth, rng.integers(0, 12, smooth.shape, np.uint8))


def write_table(directory, images, positions, suffix=".png", **save_options):
    """Write one instance per image. `positions` are the first keypoint's x, as fractions of the width."""
    directory.mkdir()
    records, annotations = [], []
    for index, (image, position) in enumerate(zip(images, positions, strict=True)):
        height, width = image.shape[:2]
        Image.fromarray(image).save(directory / f"{index}{suffix}", compress_level=1, **save_options)
        records.append({"id": index, "file_name": f"{index}{suffix}", "width": width, "height": height})
        keypoints = [round(position * width, 3), height / 2, 2, width / 2, height / 4, 2]
        annotations.append({"image_id": index, "category_id": 1, "bbox": [0, 0, width, height], "keypoints": keypoints})
    categories = [{"id": 1, "name": "animal", "keypoints": ["head", "tail"]}]
    path = directory / "labels.json"
    path.write_text(json.dumps({"images": records, "annotations": annotations, "categories": categories}))
    return read_coco(path, directory)


def record_all_images(table):
    return record_images(table, np.arange(len(table.image_ids)))


def find_matches(train, val):
    return np.flatnonzero(match_images(record_all_images(train), val)[0]).tolist()


@pytest.mark.parametrize(
    ("suffix", "quality", "size"), [(".jpg", 60, (640, 480)), (".webp", 80, (640, 480)), (".jpg", 90, (480, 360))]
)
def test_reencoded_and_resized_copies_match_even_with_other_labels(tmp_path, suffix, quality, size):
    train = write_table(tmp_path / "train", map(draw_scene, range(3)), [0.1] * 3)
    images = [cv2.resize(draw_scene(seed), size, interpolation=cv2.INTER_AREA) for seed in (2, 7, 0)]
    val = write_table(tmp_path / "val", images, [0.3, 0.1, 0.1], suffix, quality=quality)
    assert find_matches(train, val) == [0, 2]
    assert remove_leaked_images(train, np.arange(3), val)[0].tolist() == [1]


def test_frames_that_differ_less_than_encodings_match_only_with_equal_labels(tmp_path):
    background = draw_scene(0)
    frames = [cv2.circle(background.copy(), (300 + step, 240), 4, (0, 0, 0), -1) for step in range(6)]
    positions = [(300 + step) / 640 for step in range(6)]
    train = write_table(tmp_path / "train", frames[:3], positions[:3])
    val = write_table(tmp_path / "val", frames[2:], positions[2:], ".jpg", quality=85)
    assert find_matches(train, val) == [0]
    assert remove_leaked_images(train, np.arange(3), val)[0].tolist() == [0, 1]


@pytest.mark.parametrize("video", ["pets09_s2l1.avi", "indoor.mp4"])
def test_neighbouring_frames_of_real_fixed_cameras_do_not_match(assets, tmp_path, video):
    with av.open(assets / "data/video" / video) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in itertools.islice(container.decode(video=0), 12)]
    positions = np.linspace(0.3, 0.31, 12)
    train = write_table(tmp_path / "train", frames[::2], positions[::2], ".jpg", quality=95)
    assert find_matches(train, write_table(tmp_path / "val", frames, positions, ".jpg", quality=70)) == [
        *range(0, 12, 2)
    ]


def test_large_split_is_not_decoded_and_matches_by_digest_or_unique_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(leaks, "MAX_SKETCHED_IMAGES", 3)
    images = [draw_scene(seed, (64, 48)) for seed in range(6)]
    train = write_table(tmp_path / "train", images[:4], [0.1, 0.2, 0.3, 0.3])
    val = write_table(tmp_path / "val", [images[0], images[4], images[5]], [0.1, 0.3, 0.4], ".jpg")
    monkeypatch.setattr(type(train), "load_image", None)
    assert len(record_all_images(train).without_sketches) == 4 * 16
    assert find_matches(train, val) == [0]
    assert find_matches(train, replace(train, keypoints=train.keypoints + 1)) == [0, 1, 2, 3]


def test_stored_row_definition_is_pinned(tmp_path):
    image = np.repeat(
        (np.add.outer(np.arange(64) * 3, np.arange(96) ** 2 // 40) % 256).astype(np.uint8)[..., None], 3, 2
    )
    record = record_all_images(write_table(tmp_path / "train", [image], [0.25], ".bmp"))
    expected = "0060316500603165c66e772087be20225519bd838dfc75038a089ef8178ab03535d7959cd0508f1e"
    assert record.with_sketches[8:].hex() == expected
    assert list_digests(merge_records(record, record)) == [record.with_sketches[:8].hex()]


def test_held_out_images_are_resampled_from_untrained_images(tmp_path):
    table = write_table(tmp_path / "all", [draw_scene(seed, (64, 48)) for seed in range(8)], np.linspace(0.1, 0.9, 8))
    is_val, digests = np.isin(np.arange(8), [0, 1, 7]), table.image_digests.astype(str).tolist()
    train, val = table.select(~is_val), table.select(is_val)

    def resample_indices(trained_indices):
        held_out = resample_held_out(train, val, record_images(table, np.array(trained_indices)), 0)
        return held_out and {digests.index(digest) for digest in held_out}

    assert resample_indices([2, 3]) is None
    assert resample_indices([0, 1, 2, 3, 4]) in ({5, 7}, {6, 7})
    assert len(resample_indices([0, 1]) - {0, 1}) == 3
    assert resample_indices(range(8)) is None
