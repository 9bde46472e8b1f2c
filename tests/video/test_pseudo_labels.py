import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from posenet.data.readers.coco import read_coco
from posenet.media.images import read_image, write_image
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import COCO_SKELETON
from posenet.video.pseudo_labels import PseudoLabelDataset
from posenet.video.sources import Source
from tests.support import load_yolo_split, run_command, write_video
from tests.video.test_tracking import create_poses, create_result


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_labels_round_trip_with_only_confident_keypoints(tmp_path, label_format):
    poses, image = create_poses([20, 100, 0]), np.zeros((120, 200, 3), np.uint8)
    poses.keypoints[0, 3, 2] = 0.4
    poses.boxes[2, 2] = 0  # an empty box, as after clipping to the image
    poses.keypoints[1, 5, 0] = 200
    with closing(PseudoLabelDataset(tmp_path, label_format, ModelInfo(COCO_SKELETON, ("person",), 64))) as dataset:
        for frame in range(6):
            frame_result = replace(create_result(frame, poses[: 3 * (frame != 5)]), image=image + 40 * frame)
            dataset.add_frame(Source("video", "a", "", Path("day 1/a.mp4")), frame_result)
    if label_format == "coco":
        table = read_coco(tmp_path / "annotations.json", tmp_path / "images")
    else:
        table = load_yolo_split(tmp_path / "data.yaml", "train", val_share=0.2).table
    expected = np.array([[(left, 50, 2)] * 17 for left in (20, 100)], float)
    expected[0, 3] = expected[1, 5] = 0
    rows = table.get_keypoint_instance_indices(table.keypoint_image_indices[0])
    np.testing.assert_allclose(table.keypoints[rows], expected, atol=1e-3)
    np.testing.assert_allclose(table.boxes_xywh[rows], [(20, 0, 40, 100), (100, 0, 40, 100)], atol=1e-3)
    assert (table.skeleton.names, table.skeleton.flip) == (COCO_SKELETON.names, COCO_SKELETON.flip)
    assert table.is_model_labelled
    assert sorted(path.name for path in tmp_path.rglob("*.jpg")) == [f"day_1_a_00000{i}.jpg" for i in range(6)]


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_labels_are_readable_without_close(tmp_path, label_format):
    """Check the files after each `add_frame`, which are those that SIGKILL would leave."""
    dataset = PseudoLabelDataset(tmp_path, label_format, ModelInfo(COCO_SKELETON, ("person",), 64))
    for frame in range(3):
        frame_result = replace(create_result(frame, create_poses([20, 100])), image=np.zeros((120, 200, 3), np.uint8))
        dataset.add_frame(Source("video", "a", "", Path("मुख्य द्वार.mp4")), frame_result)
        if label_format == "coco":
            table = read_coco(tmp_path / "annotations.json", tmp_path / "images")
            assert (len(table.file_names), len(table.keypoints)) == (frame + 1, 2 * frame + 2)
        else:
            assert (tmp_path / f"labels/train/मुख्य_द्वार_00000{frame}.txt").read_text().count("\n") == 2


def test_interrupted_image_write_leaves_no_partial_image(tmp_path, monkeypatch):
    def write_partially(path, _):
        path.write_bytes(b"\xff\xd8")
        assert not list(tmp_path.glob("images/train/[!.]*"))
        raise KeyboardInterrupt

    monkeypatch.setattr("posenet.video.pseudo_labels.write_image", write_partially)
    dataset = PseudoLabelDataset(tmp_path, "yolo", ModelInfo(COCO_SKELETON, ("person",), 64))
    with pytest.raises(KeyboardInterrupt):
        dataset.add_frame(
            Source("video", "a", "", Path("a.mp4")), replace(create_result(0, create_poses([])), image=np.zeros((9, 9)))
        )
    assert not list(tmp_path.glob("images/train/*"))


def test_command_writes_rendered_images_to_the_preview_directory(random_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/images").mkdir(parents=True)
    write_video(Path("in/a.mp4"), np.arange(5) / 10)
    write_image(Path("in/images/b.png"), image := np.full((60, 90, 3), 99, np.uint8))
    options = ("conf=0", "nms.max_detections=2", "source=in", "every=4", "labels=coco", "out=out")
    run_command("predict", f"ckpt={random_model}", *options)
    names = [image["file_name"] for image in json.loads(Path("out/annotations.json").read_text())["images"]]
    assert Path("out/annotations/person_keypoints_default.json").samefile("out/annotations.json")
    assert names == sorted(path.name for path in Path("out/images").iterdir())
    assert names == ["a_000000.jpg", "a_000004.jpg", "images_b.png"]
    assert np.array_equal(read_image(Path("out/images/images_b.png")), image)
    assert not np.array_equal(read_image(Path("out/preview/images/b.png")), image)
