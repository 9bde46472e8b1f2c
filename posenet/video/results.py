"""The result of one frame, and running statistics over results: the rows of the subway paper's table 4."""

import time
from collections import Counter, OrderedDict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from posenet.structures.poses import NO_TRACK, Poses

STABLE_TRACK_SECONDS = 1.0
MAX_STORED_TRACKS = 5000  # the least recently seen are evicted


@dataclass(frozen=True)
class FrameResult:
    source: str
    frame: int  # the index, from 0
    time: float | None  # seconds from the first frame; None for an image file
    image: np.ndarray  # (H, W, 3) uint8 RGB
    poses: Poses
    latency: float  # seconds spent on this frame's batch and on tracking
    fps: float  # the nominal frame rate, after subsampling
    total_frames: int | None
    timestamp: datetime | None = None  # when a camera's frame arrived, in UTC
    still: bool = False  # the frame had no ROI, so the poses are those of an earlier frame
    is_warm_up: bool = False  # among the run's first frames, whose latency includes one-time initialisation

    def to_json(self) -> dict[str, Any]:
        """Return this frame's line of poses.jsonl, as built-in types."""
        optional = {"still": self.still, "truncated": self.poses.is_truncated}
        record = self._get_frame_fields() | {name: True for name, is_set in optional.items() if is_set}
        if not self.timestamp:
            del record["timestamp"]
        return record | {"people": self.poses.to_json()}

    def to_rows(self) -> list[dict[str, Any]]:
        """Return this frame's rows of poses.csv: a flat record for each instance."""
        frame_fields = self._get_frame_fields()
        return [frame_fields | row for row in self.poses.to_rows()]

    def _get_frame_fields(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "frame": self.frame,
            "time": None if self.time is None else round(self.time, 4),
            "timestamp": self.timestamp.isoformat(timespec="milliseconds") if self.timestamp else None,
        }


@dataclass
class _Track:
    start_time: float
    detection_count: int = 0
    is_stable: bool = False


class Statistics:
    """Accumulates results in memory that does not grow with the frame count."""

    def __init__(self) -> None:
        self.frame_count = self._still_frame_count = self._truncated_frame_count = self._timed_frame_count = 0
        self._instance_count = self._trackable_count = self._stable_count = 0
        self._score_sum = self._keypoint_confidence_sum = 0.0
        # The timed interval runs from the last warm-up result, or else the first result, to the last result.
        self._start_time = self._end_time = 0.0
        self._latency_histogram = Counter[float]()  # in ms, to three significant digits
        self._tracks = OrderedDict[tuple[str, int], _Track]()

    def add_result(self, result: FrameResult) -> None:
        poses = result.poses
        self._end_time = time.perf_counter()
        if result.is_warm_up or not self.frame_count:
            self._start_time = self._end_time
        else:
            self._timed_frame_count += 1
        self.frame_count += 1
        self._truncated_frame_count += poses.is_truncated
        self._instance_count += len(poses)
        self._score_sum += float(poses.scores.sum())
        self._keypoint_confidence_sum += float(poses.keypoints[..., 2].mean(1).sum())
        if result.still:
            self._still_frame_count += 1
        elif not result.is_warm_up:
            self._latency_histogram[float(f"{1000 * result.latency:.3g}")] += 1
        if poses.track_ids is None or result.time is None:
            return
        self._trackable_count += len(poses)
        for track_id in poses.track_ids[poses.track_ids != NO_TRACK].tolist():
            track = self._tracks.setdefault((result.source, track_id), _Track(result.time))
            self._tracks.move_to_end((result.source, track_id))
            if len(self._tracks) > MAX_STORED_TRACKS:
                self._tracks.popitem(last=False)
            track.detection_count += 1
            # A track's duration includes the period of its latest frame.
            if track.is_stable or result.time + 1 / result.fps - track.start_time >= STABLE_TRACK_SECONDS - 1e-6:
                self._stable_count += 1 if track.is_stable else track.detection_count
                track.is_stable = True

    def to_json(self) -> dict[str, float | None]:
        """Return the statistics of summary.json. The timings exclude warm-up frames, and are None without others."""
        return {
            "frames": self.frame_count,
            **({"still_frames": self._still_frame_count} if self._still_frame_count else {}),
            **({"truncated_frames": self._truncated_frame_count} if self._truncated_frame_count else {}),
            "mean_detection_confidence": _compute_ratio(self._score_sum, self._instance_count),
            "mean_keypoint_confidence": _compute_ratio(self._keypoint_confidence_sum, self._instance_count),
            "people_per_frame": _compute_ratio(self._instance_count, self.frame_count),
            "stable_tracking_ratio": _compute_ratio(self._stable_count, self._trackable_count),
            "frames_per_second": _compute_ratio(self._timed_frame_count, self._end_time - self._start_time),
            "latency_ms_median": self._compute_latency_percentile(50),
            "latency_ms_p95": self._compute_latency_percentile(95),
        }

    def _compute_latency_percentile(self, percentile: float) -> float | None:
        if not self._latency_histogram:
            return None
        latencies, counts = zip(*self._latency_histogram.items(), strict=True)
        return float(np.percentile(latencies, percentile, weights=counts, method="inverted_cdf"))


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
