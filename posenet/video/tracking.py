"""The pipeline stages that assign track ids and smooth keypoints. Importing this module takes about a second."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from supervision import Detections
from trackers import ByteTrackTracker

from posenet.config.schema import TrackerSettings
from posenet.media.video import Frame
from posenet.structures.poses import NO_TRACK, Poses

TRACK_BUFFER_FPS = 30  # `trackers` counts lost_track_buffer in frames at this rate, regardless of the video's
OUTAGE_SECONDS = 10  # after a longer gap between frames, an overlapping box may be another instance
CLASS_OFFSET = 1e5  # in pixels, so that boxes of different classes never overlap

MIN_CUTOFF_HZ = 1.0
VELOCITY_CUTOFF_HZ = 1.0
CUTOFF_PER_SPEED = 10.0  # Hz per box size per second, which makes the filter scale-invariant
FILTER_TIMEOUT_SECONDS = 0.5


class Tracker:
    """Assigns track ids, counted from 1, with the ByteTrack implementation of Roboflow's `trackers`."""

    def __init__(self, settings: TrackerSettings) -> None:
        self._settings, self._max_time_step = settings, settings.lost_seconds / 2 or math.inf
        self._tracker: ByteTrackTracker | None = None  # it needs the frame rate, which the first frame provides
        self._previous_time = self._skipped_seconds = 0.0

    def process_poses(self, poses: Poses, frame: Frame) -> Poses:
        assert frame.time is not None
        if self._tracker is None:
            self._tracker = ByteTrackTracker(
                frame_rate=frame.fps,
                lost_track_buffer=round(self._settings.lost_seconds * TRACK_BUFFER_FPS),
                track_activation_threshold=self._settings.min_score,
                high_conf_det_threshold=self._settings.min_score,
                minimum_consecutive_frames=self._settings.min_frames,
                minimum_iou_threshold=self._settings.min_iou,
            )
        # Dropped and skipped frames are not missed detections, so a low frame rate must not end the tracks.
        elif (time_step := frame.time - self._previous_time) < OUTAGE_SECONDS:
            self._skipped_seconds += max(time_step - self._max_time_step, 0)
        self._previous_time = frame.time
        boxes = poses.boxes + CLASS_OFFSET * poses.classes[:, None]
        # ByteTrack reorders its input, so each detection carries its index.
        detections = Detections(boxes, confidence=poses.scores, data={"index": np.arange(len(poses))})
        tracked = self._tracker.update(detections, timestamp=frame.time - self._skipped_seconds)
        track_ids = np.full(len(poses), NO_TRACK)
        if len(tracked) and tracked.tracker_id is not None:
            indices = np.asarray(tracked.data["index"], np.int64)
            track_ids[indices] = np.where(tracked.tracker_id < 0, NO_TRACK, tracked.tracker_id + 1)
        return replace(poses, track_ids=track_ids)


class _FilterState(NamedTuple):
    time: float
    positions: np.ndarray  # (K, 2) in pixels
    velocities: np.ndarray  # (K, 2) in pixels per second


class KeypointSmoother:
    """Applies the One Euro filter (Casiez et al., 2012), whose cutoff rises with speed, to each track's keypoints."""

    def __init__(self) -> None:
        self._states: dict[int, _FilterState] = {}

    def process_poses(self, poses: Poses, frame: Frame) -> Poses:
        assert poses.track_ids is not None and frame.time is not None
        self._states = {
            track_id: state
            for track_id, state in self._states.items()
            if 0 < frame.time - state.time <= FILTER_TIMEOUT_SECONDS
        }
        keypoints = poses.keypoints.copy()
        for index in np.flatnonzero(poses.track_ids != NO_TRACK):
            track_id, positions = int(poses.track_ids[index]), poses.keypoints[index, :, :2]
            velocities = np.zeros_like(positions)
            if state := self._states.get(track_id):
                elapsed, displacements = frame.time - state.time, positions - state.positions
                size = max(math.sqrt(np.prod(poses.boxes[index, 2:] - poses.boxes[index, :2])), 1)
                velocity_factor = _compute_smoothing_factor(VELOCITY_CUTOFF_HZ, elapsed)
                velocities = state.velocities + velocity_factor * (displacements / elapsed - state.velocities)
                cutoffs = MIN_CUTOFF_HZ + CUTOFF_PER_SPEED * np.linalg.norm(velocities, axis=1, keepdims=True) / size
                positions = state.positions + _compute_smoothing_factor(cutoffs, elapsed) * displacements
            self._states[track_id] = _FilterState(frame.time, positions, velocities)
            keypoints[index, :, :2] = positions
        return replace(poses, keypoints=keypoints)


def _compute_smoothing_factor(cutoff_hz: float | np.ndarray, elapsed_seconds: float) -> float | np.ndarray:
    return 1 / (1 + 1 / (2 * math.pi * cutoff_hz * elapsed_seconds))
