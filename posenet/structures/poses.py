"""`Poses`, the result of a prediction, and its conversions."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from posenet.media.drawing import draw_caption, draw_instances
from posenet.media.images import ImageLike, to_rgb_array
from posenet.structures.geometry import Letterbox, transform_instances
from posenet.structures.skeleton import Skeleton

if TYPE_CHECKING:
    import supervision

NO_TRACK = -1


@dataclass(frozen=True)
class Poses:
    """The N instances detected in one image, in its pixels."""

    boxes: np.ndarray  # (N, 4) x1, y1, x2, y2
    scores: np.ndarray  # (N,)
    classes: np.ndarray  # (N,) indices into the model's class names
    keypoints: np.ndarray  # (N, K, 3) x, y, confidence
    skeleton: Skeleton = field(repr=False)
    track_ids: np.ndarray | None = None  # (N,) when tracking; NO_TRACK until a track is confirmed
    # (N,) estimated pose quality, for ranking. It defaults to `scores`.
    pose_scores: np.ndarray = None  # type: ignore[assignment]
    is_truncated: bool = False  # whether nms.max_detections removed a detection from this image

    def __post_init__(self) -> None:
        if self.pose_scores is None:
            object.__setattr__(self, "pose_scores", self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: int | np.integer | slice | list[int] | np.ndarray) -> Poses:
        """Select instances by a slice, a mask or indices. An integer gives a `Poses` of length 1."""
        indices = [int(rows)] if isinstance(rows, int | np.integer) else rows
        return Poses(
            self.boxes[indices],
            self.scores[indices],
            self.classes[indices],
            self.keypoints[indices],
            self.skeleton,
            None if self.track_ids is None else self.track_ids[indices],
            self.pose_scores[indices],
            self.is_truncated,
        )

    def __iter__(self) -> Iterator[Poses]:
        return (self[row] for row in range(len(self)))

    def transform_points(self, transform: Callable[[np.ndarray], np.ndarray]) -> Poses:
        """Return the instances with their boxes and keypoints mapped by a `transform` of (..., 2) points."""
        boxes, keypoints = transform_instances(transform, self.boxes, self.keypoints)
        return replace(self, boxes=boxes.astype(np.float32), keypoints=keypoints)

    def draw(self, image: ImageLike) -> np.ndarray:
        """Return an RGB copy of `image` with the instances drawn. Keypoints of confidence below 0.5 are omitted."""
        annotated = to_rgb_array(image).copy()
        rows = zip(self.scores, self._list_track_ids(), strict=True)
        captions = [f"{score:.2f}" if track_id is None else f"#{track_id}" for score, track_id in rows]
        draw_instances(annotated, self.boxes, self.keypoints, self.skeleton, captions)
        return annotated

    def to_json(self) -> list[dict[str, Any]]:
        """Return one JSON-serialisable dictionary per instance, as under "people" in poses.jsonl."""
        columns = {
            "box": self.boxes.astype(float).round(3).tolist(),
            "score": self.scores.astype(float).round(5).tolist(),
            "pose_score": self.pose_scores.astype(float).round(8).tolist(),
            "class": self.classes.tolist(),
            "keypoints": self.keypoints.astype(float).round(3).tolist(),
            "track_id": self._list_track_ids(),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one flat record per instance, for `pandas.DataFrame` or `csv.DictWriter`."""
        columns = [f"{name}_{suffix}" for name in self.skeleton.names for suffix in ("x", "y", "confidence")]
        return [
            {key: instance[key] for key in ("track_id", "class", "score", "pose_score")}
            | dict(zip(("x1", "y1", "x2", "y2"), instance["box"], strict=True))
            | dict(zip(columns, itertools.chain(*instance["keypoints"]), strict=True))
            for instance in self.to_json()
        ]

    def to_supervision(self) -> supervision.Detections:
        """Return `supervision.Detections`, with the keypoints and pose scores in its `data`."""
        import supervision  # deferred, since the import is slow

        data: dict[str, Any] = {"keypoints": self.keypoints, "pose_scores": self.pose_scores}
        return supervision.Detections(
            self.boxes, confidence=self.scores, class_id=self.classes, tracker_id=self.track_ids, data=data
        )

    def _list_track_ids(self) -> list[int | None]:
        track_ids = [NO_TRACK] * len(self) if self.track_ids is None else self.track_ids.tolist()
        return [None if track_id == NO_TRACK else track_id for track_id in track_ids]


def draw_tile(
    image: np.ndarray,
    boxes: np.ndarray,
    keypoints: np.ndarray,
    skeleton: Skeleton,
    captions: Sequence[str] | None = None,
    title: str = "",
    size: int = 384,
) -> np.ndarray:
    """Return a (size, size, 3) tile of `image` and its instances, scaled before drawing so that lines stay sharp."""
    letterbox = Letterbox.fit_inside(image.shape[1], image.shape[0], (size, size))
    tile = letterbox.apply(image)
    draw_instances(tile, *transform_instances(letterbox.to_input, boxes, keypoints), skeleton, captions)
    if title:
        draw_caption(tile, title, 0, size)
    return tile
