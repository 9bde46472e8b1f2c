"""Frames and predicted poses written as a COCO or YOLO dataset, for correction or for training."""

import json
import logging
import shutil
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from posenet.config.schema import LabelFormat
from posenet.media.drawing import MIN_DRAWN_CONFIDENCE
from posenet.media.images import write_image
from posenet.structures.geometry import box_xyxy_to_xywh
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import Poses
from posenet.structures.skeleton import BOX_AREA_FRACTION
from posenet.system.files import write_atomically, write_text
from posenet.video.results import FrameResult
from posenet.video.sources import NameRegistry, Source, select_image_suffix

log = logging.getLogger(__name__)
VISIBLE = 2  # COCO's visibility flag
MAX_STEM_LENGTH = 55  # in characters, each of up to four bytes
# annotations.json is rewritten after each image until it has this size, and then proportionally less often.
REWRITTEN_BYTES_PER_IMAGE = 10**6
CVAT_PATH = "annotations/person_keypoints_default.json"  # the only path at which CVAT finds the file in an archive


class PseudoLabelDataset:
    """A dataset that all sources add to. It includes frames without detections: they are backgrounds or misses."""

    def __init__(self, directory: Path, label_format: LabelFormat, info: ModelInfo) -> None:
        self._directory, self._info, self._is_coco = directory, info, label_format == "coco"
        self._records: list[tuple[str, str]] = []  # the JSON text of each image and of its annotations
        self._stems, self._annotation_count, self._next_save_count = NameRegistry(), 0, 0
        self._image_directory = directory / ("images" if self._is_coco else "images/train")
        self._image_directory.mkdir(parents=True)
        if not self._is_coco:
            (directory / "labels/train").mkdir(parents=True)
            write_text(directory / "data.yaml", _format_data_yaml(info))

    def add_frame(self, source: Source, result: FrameResult) -> None:
        stem = _sanitize_stem(str(source.relative_path.with_suffix("")))[-MAX_STEM_LENGTH:]
        stem = self._stems.reserve_name((stem or "image") + ("" if result.time is None else f"_{result.frame:06}"))
        name, (height, width) = stem + select_image_suffix(source, result.image), result.image.shape[:2]
        if result.poses.is_truncated:
            log.warning(
                f"The labels of {name} stop at nms.max_detections, with {len(result.poses)} instances. "
                "Training treats the others as background: increase that limit, or label them."
            )
        poses = result.poses[(result.poses.boxes[:, 2:] - result.poses.boxes[:, :2] >= 1).all(1)]
        keypoints = _label_keypoints(poses, width, height)
        if not self._is_coco:  # first, because a kill must not leave an image without labels, which is a background
            (self._directory / f"labels/train/{stem}.txt").write_text(
                _format_yolo_rows(poses, keypoints, width, height)
            )
        with write_atomically(self._image_directory / name) as temporary_path:
            write_image(temporary_path, result.image)
        if self._is_coco:
            self._add_coco_records({"file_name": name, "width": width, "height": height}, poses, keypoints)
            if len(self._records) >= self._next_save_count:
                self._save_annotations()

    def close(self) -> None:
        if self._is_coco:
            self._save_annotations()
            if not (self._directory / CVAT_PATH).is_symlink():  # Windows and some file systems do not support links
                shutil.copyfile(self._directory / "annotations.json", self._directory / CVAT_PATH)

    def _add_coco_records(self, image_record: dict[str, Any], poses: Poses, keypoints: np.ndarray) -> None:
        image_id, first_id = len(self._records) + 1, self._annotation_count + 1
        boxes = box_xyxy_to_xywh(poses.boxes).astype(float).round(2).tolist()
        annotations = [
            {
                "id": first_id + index,
                "image_id": image_id,
                "category_id": int(poses.classes[index]) + 1,
                "bbox": box,
                "area": round(BOX_AREA_FRACTION * box[2] * box[3], 2),
                "keypoints": [value for x, y, v in keypoints[index].round(2).tolist() for value in (x, y, int(v))],
                "num_keypoints": int(np.count_nonzero(keypoints[index, :, 2])),
                "iscrowd": 0,
                "segmentation": [],
            }
            for index, box in enumerate(boxes)
        ]
        self._annotation_count += len(annotations)
        self._records.append((json.dumps({"id": image_id, **image_record}), json.dumps(annotations)[1:-1]))

    def _save_annotations(self) -> None:
        skeleton = self._info.skeleton
        edges = [(start + 1, end + 1) for start, end in skeleton.edges]
        header = {
            "info": {"description": "Draft labels, made by a model", "model_labelled": True},
            "licenses": [],
            "categories": [
                {"id": category_id, "name": name, "supercategory": "", "keypoints": skeleton.names, "skeleton": edges}
                for category_id, name in enumerate(self._info.classes, 1)
            ],
        }
        images = ", ".join(image for image, _ in self._records)
        annotations = ", ".join(annotations for _, annotations in self._records if annotations)
        text = f'{json.dumps(header)[:-1]}, "images": [{images}], "annotations": [{annotations}]}}\n'
        write_text(self._directory / "annotations.json", text)
        self._next_save_count = len(self._records) + len(text) // REWRITTEN_BYTES_PER_IMAGE
        (self._directory / CVAT_PATH).parent.mkdir(exist_ok=True)
        with suppress(OSError):  # the link exists, or links are unsupported
            (self._directory / CVAT_PATH).symlink_to("../annotations.json")


def _sanitize_stem(text: str) -> str:
    """Replace all but letters, digits, hyphens and combining marks, such as Devanagari's vowel signs."""
    characters = (char if char in "-_" or unicodedata.category(char)[0] in "LNM" else " " for char in text)
    return "_".join("".join(characters).split())


def _label_keypoints(poses: Poses, width: int, height: int) -> np.ndarray:
    """Return (N, K, 3) x, y and visibility, all zero for a keypoint of low confidence or on the image's border."""
    points = poses.keypoints[..., :2].astype(float)
    is_inside = ((points > 0) & (points < (width, height))).all(2)
    is_labelled = (poses.keypoints[..., 2] >= MIN_DRAWN_CONFIDENCE) & is_inside
    return np.dstack([points, np.full(is_labelled.shape, VISIBLE)]) * is_labelled[..., None]


def _format_data_yaml(info: ModelInfo) -> str:
    skeleton, classes = info.skeleton, dict(enumerate(info.classes))
    content = {
        "model_labelled": True,
        "train": "images/train",
        "names": classes,
        "kpt_shape": [len(skeleton.names), 3],
        "kpt_names": {index: list(skeleton.names) for index in classes},
        **({"flip_idx": list(skeleton.flip)} if skeleton.flip else {}),
    }
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None)


def _format_yolo_rows(poses: Poses, keypoints: np.ndarray, width: int, height: int) -> str:
    corners = poses.boxes.reshape(-1, 2, 2) / (width, height)
    normalized = (keypoints / (width, height, 1)).reshape(len(poses), 3 * keypoints.shape[1])
    rows = np.column_stack([poses.classes, corners.mean(1), corners[:, 1] - corners[:, 0], normalized])
    return "".join(" ".join(np.format_float_positional(value, 6, trim="-") for value in row) + "\n" for row in rows)
