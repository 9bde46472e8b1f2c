import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from posenet.config.schema import TrackerSettings
from posenet.media.video import Frame
from posenet.structures.poses import NO_TRACK, Poses
from posenet.structures.skeleton import COCO_SKELETON
from posenet.video.metrics import read_ground_truth, score_tracks
from posenet.video.results import FrameResult, Statistics
from posenet.video.tracking import KeypointSmoother, Tracker
from posenet.video.writers import format_mot_lines


def create_poses(lefts, scores=0.8, track_ids=None):
    """Return instances of 40 by 100 pixels, with every keypoint on the left edge."""
    lefts = np.array(lefts, np.float32)
    keypoints = lefts[:, None, None] * np.tile(np.float32([1, 0, 0]), (17, 1)) + np.float32([0, 50, 0.6])
    boxes = lefts[:, None] * np.float32([1, 0, 1, 0]) + np.float32([0, 0, 40, 100])
    scores, track_ids = np.full(len(lefts), scores), None if track_ids is None else np.array(track_ids, int)
    return Poses(boxes, scores, np.zeros(len(lefts), int), keypoints, COCO_SKELETON, track_ids)


def create_result(frame, poses, source="a", latency=0.01):
    return FrameResult(source, frame, frame / 10, None, poses, latency, 10, None)


def run_stage(stage, poses, time, fps=10):
    return stage.process_poses(poses, Frame(None, 0, time, fps))


def test_track_ids_and_keypoints_stay_aligned_when_detections_are_reordered():
    rng, tracker, smoother, assignments = (
        np.random.default_rng(0),
        Tracker(TrackerSettings()),
        KeypointSmoother(),
        set(),
    )
    for frame in range(20):
        order = rng.permutation(3) if frame != 8 else np.arange(0)
        scores = np.where((order == 1) & (frame == 12), 0.12, 0.8)
        poses = create_poses(200 * order + 2 * frame, scores)
        poses = run_stage(smoother, run_stage(tracker, poses, frame / 10), frame / 10)
        assert (poses.keypoints[:, 0, 0] // 200).tolist() == order.tolist()
        assert frame == 0 or NO_TRACK not in poses.track_ids
        assignments |= {
            (track, instance) for track, instance in zip(poses.track_ids, order, strict=True) if track != NO_TRACK
        }
    assert sorted(track for track, _ in assignments) == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [-1, 1, 1, -1, 2, 2]),
        ({"lost_seconds": 3}, [-1, 1, 1, 1, 1, 1]),
        ({"min_frames": 3}, [-1, -1, 1, -1, -1, 2]),
        ({"min_score": 0.9}, [-1] * 6),
        ({"min_iou": 0.99}, [-1] * 6),
    ],
)
def test_tracker_options_change_id_assignment(options, expected):
    tracker, track_ids = Tracker(TrackerSettings(**options)), []
    for frame in range(26):  # the instance is occluded for two seconds
        poses = create_poses([frame / 2] if frame < 3 or frame >= 23 else [])
        track_ids += run_stage(tracker, poses, frame / 10).track_ids.tolist()
    assert track_ids == expected


def test_track_survives_a_low_frame_rate_but_not_an_outage():
    tracker = Tracker(TrackerSettings())
    track_ids = [run_stage(tracker, create_poses([0]), time, fps=25).track_ids[0] for time in (0, 1.5, 3, 8, 30, 31.5)]
    assert track_ids == [-1, 1, 1, 1, -1, 2]


def test_smoothing_reduces_jitter_and_follows_motion():
    def smooth_positions(lefts):
        smoother = KeypointSmoother()
        return np.array(
            [
                run_stage(smoother, create_poses([x], track_ids=[1]), i / 25).keypoints[0, 0, 0]
                for i, x in enumerate(lefts)
            ]
        )

    jitter, ramp = np.random.default_rng(0).normal(100, 1, 200), 4.0 * np.arange(200)
    assert smooth_positions(jitter)[20:].std() < 0.6 * jitter.std()
    assert np.abs(smooth_positions(ramp) - ramp)[20:].max() < 2


def test_statistics_match_computed_values(monkeypatch):
    monkeypatch.setattr("posenet.video.results.time", SimpleNamespace(perf_counter=itertools.count(0, 0.2).__next__))
    statistics = Statistics()
    for frame in range(10):  # track 1 lasts a second, and track 2 half of one
        poses = create_poses([0, 100], [0.9, 0.3], [1, 2]) if frame < 5 else create_poses([0], 0.9, [1])
        statistics.add_result(create_result(frame, poses, latency=(frame + 1) / 100))
    statistics.add_result(create_result(30, create_poses([0], 0.9, [2]), source="another video", latency=0.5))
    assert statistics.to_json() == pytest.approx(
        {
            "frames": 11,
            "mean_detection_confidence": (11 * 0.9 + 5 * 0.3) / 16,
            "mean_keypoint_confidence": 0.6,
            "people_per_frame": 16 / 11,
            "stable_tracking_ratio": 10 / 16,
            "frames_per_second": 5,
            "latency_ms_median": 60,
            "latency_ms_p95": 500,
        }
    )


@pytest.mark.parametrize("tail", ["", ",1,-1,-1,-1", ",1,4.5,-2.5,0", ",1,1,0.8", ",1,0,1", ",1,2,1", ",1,7,1,"])
def test_scores_against_mot_ground_truth(tmp_path, tail):
    ground_truth = "".join(f"{frame},7,0,0,40,100{tail}\r\n" for frame in range(1, 21))
    (tmp_path / "ground_truth.txt").write_text(ground_truth, encoding="utf-8-sig")
    # Of ten frames, the instance is detected in eight, with an id that changes after six. Two boxes are false.
    detections = [create_poses([0], track_ids=[1])] * 6 + [create_poses([0, 300], track_ids=[2, 3])] * 2
    (tmp_path / "tracks.txt").write_text(
        "".join(format_mot_lines(create_result(*entry)) for entry in enumerate(detections))
    )
    scores = score_tracks(read_ground_truth(tmp_path / "ground_truth.txt"), tmp_path / "tracks.txt", frame_count=10)
    assert scores == pytest.approx({"recall": 0.8, "precision": 0.8, "idf1": 0.6})


def test_tracks_count_frames_and_pixels_from_1():
    assert (
        format_mot_lines(create_result(0, create_poses([0], track_ids=[3])))
        == "1,3,1.00,1.00,40.00,100.00,0.8000,-1,-1,-1\n"
    )
