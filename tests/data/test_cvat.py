"""CVAT exports the extent of a skeleton's keypoints as its box."""

import numpy as np
import pytest

from posenet.data.readers.common import compute_keypoint_extents, compute_padded_boxes
from tests.support import edit_json, load_coco_split, load_yolo_split, write_coco, write_yolo

KEYPOINTS = [24, 16, 2, 90, 5, 0, 48, 48, 1]
EXTENT, PADDED_BOX, DRAWN_BOX = [24, 16, 24, 32], [20.8, 12.8, 30.4, 38.4], [12, 8, 48, 48]


@pytest.mark.parametrize(
    "add_signature",
    [
        lambda file: file.update(licenses=[{"name": "", "id": 0, "url": ""}]),
        lambda file: file["annotations"][0].update(attributes={"occluded": False}),
    ],
)
def test_coco_export_has_only_its_extent_boxes_padded(tmp_path, add_signature):
    annotations = [{"image_id": 10, "bbox": box, "area": 768, "keypoints": KEYPOINTS} for box in (EXTENT, DRAWN_BOX)]
    labels = write_coco(tmp_path, annotations, "abc")
    assert load_coco_split(labels).table.boxes_xywh.tolist() == [EXTENT, DRAWN_BOX]
    split = load_coco_split(edit_json(labels, add_signature))
    np.testing.assert_allclose(split.table.boxes_xywh, [PADDED_BOX, DRAWN_BOX])
    np.testing.assert_allclose(split.table.areas, [0.53 * 30.4 * 38.4, 768])
    assert "CVAT exported the keypoints' extent as its box" in split.describe()
    assert load_coco_split(labels, reader_version=1).table.boxes_xywh.tolist() == [EXTENT, DRAWN_BOX]


@pytest.mark.parametrize(("prefix", "expected"), [("data/", PADDED_BOX), ("./", EXTENT)])
def test_yolo_export_has_its_extent_boxes_padded(tmp_path, prefix, expected):
    file = write_yolo(tmp_path, 2, val="val.txt")
    (tmp_path / "val.txt").write_text(f"{prefix}images/val/0.jpg\n")
    (tmp_path / "labels/val/0.txt").write_text("0 0.375 0.5 0.25 0.5 0.25 0.25 2 0.5 0.75 1")
    np.testing.assert_allclose(load_yolo_split(file).table.boxes_xywh, [expected])


def test_padding_restores_the_area_of_coco_boxes(coco_mini):
    keypoints, boxes = coco_mini.keypoints[coco_mini.has_keypoints], coco_mini.boxes_xywh[coco_mini.has_keypoints]
    extent_ratio, padded_ratio = (
        np.median(compute_boxes(keypoints)[:, 2:].prod(1) / boxes[:, 2:].prod(1))
        for compute_boxes in (compute_keypoint_extents, compute_padded_boxes)
    )
    assert extent_ratio < 0.65
    assert padded_ratio == pytest.approx(1, abs=0.1)
