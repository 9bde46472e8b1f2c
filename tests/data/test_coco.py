import json

import numpy as np
import pytest

from posenet.data.readers.coco import read_coco
from posenet.errors import UserError
from tests.support import write_coco


def test_table_includes_crowds_and_instances_without_keypoints(coco_mini):
    expected = "230 images (137 with keypoints, 79 backgrounds), 427 instances with keypoints, 257 without, 20 crowds"
    assert coco_mini.describe() == expected


def test_optional_fields_may_be_absent(tmp_path):
    annotation = {"image_id": 11, "bbox": [0, 0, 10, 20], "keypoints": [1, 2, 2] * 17}
    table = read_coco(write_coco(tmp_path, [annotation, {"image_id": 10, "bbox": [1, 2, 3, 4]}]), tmp_path)
    assert table.image_indices.tolist() == [0, 1]
    assert table.has_keypoints.tolist() == [False, True]
    assert table.areas.tolist() == pytest.approx([0.53 * 12, 0.53 * 200])


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    path = write_coco(tmp_path)
    expected = read_coco(path, tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert np.array_equal(read_coco(path, tmp_path).keypoints, expected.keypoints)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda file: file["annotations"][1].update(image_id=99), "entry 1 .* image_id 99"),
        (lambda file: file["annotations"][0].update(category_id=1), "category_id 1"),
        (lambda file: file["annotations"][1]["keypoints"].pop(), "entry 1 .* 50 keypoint values"),
        (lambda file: file["annotations"][1].update(bbox=[0, 0, 5], id=44), "annotation id 44 has 3 box values"),
        (lambda file: file["annotations"][1].update(bbox=[0, 0, "nan", 5]), r"annotations\[1\].bbox\[2\]"),
        (lambda file: file["annotations"][1].update(keypoints=["nan"] * 51), r"annotations\[1\].keypoints\[0\]"),
        (lambda file: file["annotations"][1].update(area=np.nan), "no NaN"),
        (lambda file: file["images"][1].update(id=10), "image id 10 2 times"),
        (lambda file: file["images"][0].pop("file_name"), "file_name"),
        (
            lambda file: [record.pop("keypoints") for record in file["categories"] + file["annotations"]],
            "detection file",
        ),
    ],
)
def test_invalid_record_error_includes_its_location(tmp_path, corrupt, message):
    path = write_coco(tmp_path)
    content = json.loads(path.read_text())
    corrupt(content)
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match=message) as error:
        read_coco(path, tmp_path)
    assert str(path) in str(error.value)


def test_load_image_rejects_size_mismatch(tmp_path):
    path = write_coco(tmp_path)
    path.write_text(path.read_text().replace('"width": 96', '"width": 90'))
    with pytest.raises(UserError, match=r"0\.jpg is 96x64 .* declares 90x64"):
        read_coco(path, tmp_path).load_image(0)
