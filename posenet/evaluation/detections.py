"""The detections of a data set as flat arrays, and their conversion to and from COCO's results format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from posenet.data.annotations import AnnotationTable
from posenet.data.files import read_json
from posenet.data.readers.coco import Finite, Id, look_up_ids, stack_keypoints
from posenet.structures.geometry import box_xyxy_to_xywh
from posenet.structures.poses import Poses
from posenet.system.files import write_atomically

RECORDS_PER_CHUNK = 128  # few enough that their lists stay in the CPU cache and trigger no garbage collection


@dataclass(frozen=True)
class Detections:
    """N detections in source-image pixels. The field names are the keys of a run's best_detections.npz."""

    images: np.ndarray  # (N,) indices into the annotation table's images
    classes: np.ndarray  # (N,) indices into its classes
    scores: np.ndarray  # (N,) the ranking of box AP
    boxes_xywh: np.ndarray  # (N, 4)
    keypoints: np.ndarray  # (N, K, 3)
    pose_scores: np.ndarray  # (N,) the ranking of keypoint AP

    @classmethod
    def from_poses(cls, poses_by_image: Sequence[Poses], table_class_indices: np.ndarray) -> Detections:
        """Concatenate the poses, rounded as in predictions.json so that scoring that file gives equal metrics."""

        def concatenate_field(name: str) -> np.ndarray:
            return np.concatenate([getattr(poses, name) for poses in poses_by_image], dtype=np.float64)

        return cls(
            images=np.repeat(np.arange(len(poses_by_image)), [len(poses) for poses in poses_by_image]),
            classes=table_class_indices[concatenate_field("classes").astype(np.int64)],
            scores=concatenate_field("scores").round(8),
            boxes_xywh=box_xyxy_to_xywh(concatenate_field("boxes")).round(3),
            keypoints=concatenate_field("keypoints").round(3),
            pose_scores=concatenate_field("pose_scores").round(8),
        )

    def select(self, rows: np.ndarray) -> Detections:
        return Detections(**{name: column[rows] for name, column in vars(self).items()})

    def to_coco_columns(self, table: AnnotationTable) -> dict[str, np.ndarray]:
        """Return the fields of COCO's results. `score` is the pose score, by which other scorers rank keypoint AP."""
        return {
            "image_id": table.image_ids[self.images],
            "category_id": table.category_ids[self.classes],
            "score": self.pose_scores,
            "bbox": self.boxes_xywh,
            "keypoints": self.keypoints.reshape(-1, 3 * self.keypoints.shape[1]),
        } | ({} if np.array_equal(self.scores, self.pose_scores) else {"box_score": self.scores})

    def to_coco_results(self, table: AnnotationTable) -> list[dict[str, Any]]:
        return to_records(self.to_coco_columns(table))


def to_records(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def write_records(path: Path, columns: dict[str, np.ndarray]) -> None:
    """Write `to_records(columns)` as JSON, in chunks and without building the dictionaries."""
    record_type = msgspec.defstruct("Record", list(columns), gc=False)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(b"[")
        for start in range(0, max(map(len, columns.values())), RECORDS_PER_CHUNK):
            chunk = (column[start : start + RECORDS_PER_CHUNK].tolist() for column in columns.values())
            file.write((b"," if start else b"") + msgspec.json.encode([*map(record_type, *chunk)])[1:-1])
        file.write(b"]")


class CocoResult(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    score: Finite
    keypoints: tuple[Finite, ...]
    bbox: tuple[Finite, Finite, Finite, Finite] | None = None
    box_score: Finite | None = None


def read_results(path: Path, table: AnnotationTable) -> Detections:
    return convert_results(parse_results(path), path, table)


def parse_results(path: Path) -> list[CocoResult]:
    return read_json(path, list[CocoResult], "COCO keypoint results file")


def convert_results(results: Sequence[CocoResult], path: Path, table: AnnotationTable) -> Detections:
    """Return `results` as Detections. A missing `bbox` becomes the extent of the keypoints, as in pycocotools."""
    keypoints = stack_keypoints(
        [result.keypoints for result in results], len(table.skeleton.names), lambda row: f"{path}, entry {row} (from 0)"
    )
    boxes = box_xyxy_to_xywh(np.concatenate([keypoints[..., :2].min(1), keypoints[..., :2].max(1)], axis=1))
    has_box = np.array([result.bbox is not None for result in results], bool)
    boxes[has_box] = np.array([result.bbox for result in results if result.bbox]).reshape(-1, 4)
    return Detections(
        images=look_up_ids(path, "image_id", [result.image_id for result in results], table.image_ids),
        classes=look_up_ids(path, "category_id", [result.category_id for result in results], table.category_ids),
        scores=np.array([result.score if result.box_score is None else result.box_score for result in results], float),
        boxes_xywh=boxes,
        keypoints=keypoints,
        pose_scores=np.array([result.score for result in results], float),
    )
