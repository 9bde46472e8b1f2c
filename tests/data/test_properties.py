"""Property tests: labels survive a round trip through each format, and transforms move keypoints with their pixels."""

import csv
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from posenet.data.transforms.base import Sample
from posenet.data.transforms.pipeline import Augmenter, AugmentSettings
from posenet.structures.geometry import PAD_GREY, Letterbox
from tests.data.label_files import (
    HEIGHT,
    WIDTH,
    load_path,
    make_point,
    write_frames,
    write_label_studio_yolo,
    write_labelme,
)

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
SIZE = np.array([WIDTH, HEIGHT])
# Among them are YAML's keywords, CSV's separators and non-ASCII letters.
KEYPOINT_NAMES = ["snout", "no", "left ear", "right ear", "null", "tail, tip", 'the "hip"', "鼻", "épaule: 1", "07"]
CLASS_NAMES = ["mouse", "off", "żuk #2"]


class Instance(NamedTuple):
    class_name: str
    box: list[float]  # xywh
    keypoints: list[tuple[float, float, int]]


class Labels(NamedTuple):
    keypoint_names: list[str]
    images: list[list[Instance]]


@st.composite
def draw_labels(draw, visibilities, max_instances):
    names = draw(st.lists(st.sampled_from(KEYPOINT_NAMES), min_size=1, max_size=5, unique=True))

    def draw_instance(is_complete):
        left, top = draw(st.floats(1, WIDTH - 10)), draw(st.floats(1, HEIGHT - 10))
        width, height = draw(st.floats(4, WIDTH - 1 - left)), draw(st.floats(4, HEIGHT - 1 - top))
        keypoints, labelled_index = [], draw(st.integers(0, len(names) - 1))
        for index in range(len(names)):
            choices = visibilities if is_complete or index == labelled_index else [0, *visibilities]
            x, y = draw(st.floats(left + 0.5, left + width - 0.5)), draw(st.floats(top + 0.5, top + height - 0.5))
            keypoints.append((x, y, v) if (v := draw(st.sampled_from(choices))) else (0, 0, 0))
        return Instance(draw(st.sampled_from(CLASS_NAMES)), [left, top, width, height], keypoints)

    # labelme lists no keypoints, so the first image's instances have all of them.
    counts = [draw(st.integers(1, max_instances)), *draw(st.lists(st.integers(0, max_instances), max_size=2))]
    return Labels(names, [[draw_instance(index == 0) for _ in range(count)] for index, count in enumerate(counts)])


def write_coco_records(directory, labels, annotations, categories):
    write_frames(directory / "images", len(labels.images))
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(len(labels.images))]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "result.json").write_text(json.dumps(content, ensure_ascii=False), "utf-8")


def get_coco_annotations(labels):
    return [
        {
            "image_id": index,
            "category_id": CLASS_NAMES.index(instance.class_name),
            "bbox": instance.box,
            "keypoints": np.ravel(instance.keypoints).tolist(),
        }
        for index, instances in enumerate(labels.images)
        for instance in instances
    ]


def export_coco(directory, labels):
    categories = [{"id": i, "name": name, "keypoints": labels.keypoint_names} for i, name in enumerate(CLASS_NAMES)]
    write_coco_records(directory, labels, get_coco_annotations(labels), categories)


def export_label_studio_coco(directory, labels):
    boxes = get_coco_annotations(labels)
    poses = [{"image_id": box["image_id"], "category_id": 9, "keypoints": box.pop("keypoints")} for box in boxes]
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)]
    categories.append({"id": 9, "name": "default", "keypoints": labels.keypoint_names})
    write_coco_records(directory, labels, boxes + poses, categories)


def export_label_studio_yolo(directory, labels):
    def format_row(instance):
        corner, sides = np.reshape(instance.box, (2, 2)) / SIZE
        keypoints = np.divide(instance.keypoints, [*SIZE, 1]).ravel()
        return " ".join(map(str, [CLASS_NAMES.index(instance.class_name), *(corner + sides / 2), *sides, *keypoints]))

    texts = ["\n".join(map(format_row, instances)) for instances in labels.images]
    write_label_studio_yolo(directory, CLASS_NAMES, labels.keypoint_names, texts)


def export_yolo(directory, labels):
    export_label_studio_yolo(directory, labels)
    (directory / "notes.json").unlink()
    names = labels.keypoint_names
    description = {"val": "images", "names": CLASS_NAMES, "kpt_shape": [len(names), 3], "kpt_names": names}
    (directory / "data.yaml").write_text(yaml.safe_dump(description, allow_unicode=True), "utf-8")


def export_labelme(directory, labels):
    def make_shapes(instances):
        for group, (class_name, (left, top, width, height), keypoints) in enumerate(instances):
            corners = [[left, top + height], [left + width, top]]
            yield {"label": class_name, "points": corners, "shape_type": "rectangle", "group_id": group}
            points = zip(labels.keypoint_names, keypoints, strict=True)
            yield from (make_point(name, x, y, group, difficult=v == 1) for name, (x, y, v) in points if v)

    write_labelme(directory, *(list(make_shapes(instances)) for instances in labels.images))


def export_deeplabcut(directory, labels):
    write_frames(video := directory / "labeled-data/video", len(labels.images))
    count = max(map(len, labels.images))
    columns = [("me", f"rat{n}", name, axis) for n in range(count) for name in labels.keypoint_names for axis in "xy"]
    titles = ("scorer", "individuals", "bodyparts", "coords")
    rows = [[title, "", "", *cells] for title, *cells in zip(titles, *columns, strict=True)]
    for index, instances in enumerate(labels.images):
        cells = [value if v else "" for instance in instances for *xy, v in instance.keypoints for value in xy]
        rows.append(["labeled-data", "video", f"{index}.png", *cells, *[""] * (len(columns) - len(cells))])
    with (video / "CollectedData_me.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    config = {"scorer": "me", "video_sets": {"/videos/video.avi": {}}, "multianimalbodyparts": labels.keypoint_names}
    (directory / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("export", "visibilities", "max_instances"),
    [
        (export_coco, [2, 1], 3),
        (export_yolo, [2, 1], 3),
        (export_labelme, [2, 1], 3),
        (export_deeplabcut, [2], 3),
        (export_label_studio_yolo, [2], 3),
        (export_label_studio_coco, [2], 1),
    ],
)
@settings(SEEDED, max_examples=40)
@given(data=st.data())
def test_labels_are_equal_after_a_round_trip(export, visibilities, max_instances, data):
    labels = data.draw(draw_labels(visibilities, max_instances))
    with tempfile.TemporaryDirectory() as temporary_path:
        (directory := Path(temporary_path, "dataset")).mkdir()
        export(directory, labels)
        table = load_path(directory).table
    expected = [instance for instances in labels.images for instance in instances]
    expected_images = [f"{index}.png" for index, instances in enumerate(labels.images) for _ in instances]
    assert [Path(name).name for name in table.file_names[table.image_indices]] == expected_images
    assert sorted(table.skeleton.names) == sorted(labels.keypoint_names)
    order = [table.skeleton.names.index(name) for name in labels.keypoint_names]
    np.testing.assert_allclose(table.keypoints[:, order], [instance.keypoints for instance in expected], atol=1e-9)
    if export is not export_deeplabcut:  # it has no boxes, classes or backgrounds
        np.testing.assert_allclose(table.boxes_xywh, [instance.box for instance in expected], atol=1e-9)
        assert [table.class_names[index] for index in table.classes] == [instance.class_name for instance in expected]
        assert len(table.image_ids) == len(labels.images)


def make_coordinate_image(width, height, blue):
    """Return an image whose red and green are each pixel's column and row, so that a pixel identifies its origin."""
    columns, rows = np.meshgrid(np.arange(width), np.arange(height))
    return np.dstack([columns, rows, np.full_like(rows, blue)]).astype(np.uint8)


def interpolate_origin(image, x, y):
    """Return the source position that `image` shows at (x, y), or None at the edge of a source."""
    left, top = int(np.floor(x - 0.5)), int(np.floor(y - 0.5))
    window = image[max(top - 1, 0) : top + 3, max(left - 1, 0) : left + 3].astype(float)
    if window.shape[:2] != (4, 4) or np.ptp(window[..., 2]):
        return None
    x_weight, y_weight = x - 0.5 - left, y - 0.5 - top
    return np.einsum("i,j,ijc->c", [1 - y_weight, y_weight], [1 - x_weight, x_weight], window[1:3, 1:3, :2]) + 0.5


@settings(SEEDED, max_examples=150)
@given(st.integers(16, 255), st.integers(16, 255), st.integers(2, 12), st.floats(0.2, 0.8), st.floats(0.2, 0.8))
def test_letterbox_moves_points_with_their_pixels(width, height, stride_count, x_fraction, y_fraction):
    side, point = 32 * stride_count, np.array([x_fraction * width, y_fraction * height])
    for letterbox in (Letterbox.fit(width, height, side), Letterbox.fit_inside(width, height, (side, side + 64))):
        image, moved_point = letterbox.apply(make_coordinate_image(width, height, 0)), letterbox.to_input(point)
        np.testing.assert_allclose(letterbox.to_source(moved_point), point)
        assert image[int(moved_point[1]), int(moved_point[0]), 2] == 0
        if min(letterbox.scaled_size) >= 12:  # the 4x4 window then lies inside the image
            np.testing.assert_allclose(interpolate_origin(image, *moved_point), point, atol=0.75)


IMGSZ, FLIP_INDICES = 128, [0, 2, 1]
PROBABILITIES = st.sampled_from([0, 0.5, 1])
AUGMENT_SETTINGS = st.builds(
    AugmentSettings,
    **dict.fromkeys(["mosaic", "final_epochs_without_mosaic", "full_strength_epochs"], st.just(0)),
    **dict.fromkeys(["hue", "saturation", "value"], st.just(0)),
    **dict.fromkeys(["shrink", "flip", "flip_vertical", "focus"], PROBABILITIES),
    scale=st.floats(0, 0.6),
    shrink_to=st.floats(0.3, 1),
    crop=st.sampled_from([1, 0.75, 0.5]),
    shift=st.floats(0, 0.3),
    rotate=st.sampled_from([0, 15, 180]),
    transforms=st.permutations(["rotate", "hsv", "flip", "flip_vertical"]),
)


def make_source(index, rng):
    """Return one instance of class `index`, which is also the image's blue. Each visibility identifies a keypoint."""
    size = rng.permutation([IMGSZ, rng.integers(48, IMGSZ + 1)])
    keypoints = np.column_stack([rng.uniform(8, size - 8, (3, 2)), [1, 2, 3]])
    return Sample(
        make_coordinate_image(*size, index), np.array([[4.0, 4, *(size - 4)]]), np.array([index]), keypoints[None]
    )


def augment_sources(sources, augment_settings, seed):
    side = augment_settings.get_input_side(IMGSZ)
    augmenter = Augmenter(augment_settings, IMGSZ, FLIP_INDICES)
    return augmenter(np.empty((side, side, 3), np.uint8), sources, np.random.default_rng(seed))


def compute_signed_area(keypoints):
    return np.linalg.det(keypoints[1:, :2] - keypoints[0, :2])


def test_augmentation_moves_keypoints_with_their_pixels():
    errors = []

    @settings(SEEDED, max_examples=300)
    @given(AUGMENT_SETTINGS, st.sampled_from([1, 4]), st.integers(0, 2**32))
    def check_sample(augment_settings, source_count, seed):
        sources = [make_source(index, np.random.default_rng([seed, index])) for index in range(source_count)]
        sample = augment_sources(sources, augment_settings, seed)
        for box, index, keypoints in zip(sample.boxes, sample.classes, sample.keypoints, strict=True):
            original = sources[index].keypoints[0]
            # A flipped instance has its left and right swapped, which preserves the orientation of the triangle.
            assert compute_signed_area(keypoints) * compute_signed_area(original) > 0
            for x, y, identifier in keypoints[keypoints[:, 2] > 0]:
                assert (box[:2] - 1e-6 <= (x, y)).all() and (box[2:] + 1e-6 >= (x, y)).all()
                if (origin := interpolate_origin(sample.image, x, y)) is not None:
                    assert sample.image[int(y), int(x), 2] == index != PAD_GREY
                    errors.append(origin - original[int(identifier) - 1, :2])
                    assert np.abs(errors[-1]).max() < 1.25  # the resampled coordinates are rounded to 8 bits

    check_sample()
    assert len(errors) > 400
    assert np.abs(np.mean(errors, 0)).max() < 0.2


@settings(SEEDED, max_examples=30)
@given(AUGMENT_SETTINGS, st.floats(0.1, 1), st.integers(0, 2**32))
def test_colour_jitter_does_not_move_labels(augment_settings, strength, seed):
    sources = [make_source(100, np.random.default_rng(seed))]
    jittered_settings = msgspec.structs.replace(augment_settings, hue=strength, saturation=strength, value=strength)
    expected, actual = (augment_sources(sources, one, seed) for one in (augment_settings, jittered_settings))
    np.testing.assert_array_equal(actual.keypoints, expected.keypoints)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
