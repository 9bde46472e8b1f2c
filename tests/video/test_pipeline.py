import csv
import itertools
import json
import re
from collections import Counter
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import posenet
from posenet.config.schema import StreamSettings
from posenet.inference.concurrency import PREFETCH_COUNT
from posenet.inference.roi import Roi
from posenet.structures.skeleton import Skeleton
from posenet.video import scheduler
from posenet.video.pipeline import Pipeline, build_pipeline, run_pipelines
from posenet.video.results import FrameResult, Statistics
from posenet.video.sources import resolve_sources
from posenet.video.tracking import Tracker
from posenet.video.writers import encode_csv_header, encode_csv_rows
from tests.support import CHECKOUT, get_error_message, run_command, serve_on_loopback, write_video
from tests.video.test_tracking import create_poses


class FakePredictor:
    """Detects one instance at the first white column of each ROI."""

    imgsz = 640

    def __init__(self, batch_size=1):
        self.batch_sizes = []
        self.backend = SimpleNamespace(
            info=None, batch_size=batch_size, warm_up_calls=0, create_worker_pool=lambda: ThreadPoolExecutor(2)
        )

    def get_full_roi(self, width, height):
        return Roi((0, 0, width, height), (width, height))

    def predict_rois(self, images, rois):
        self.batch_sizes.append(sum(map(len, rois)))
        return [
            create_poses([left for roi in image_rois for left in find_white_columns(image, roi)[:1]])
            for image, image_rois in zip(images, rois, strict=True)
        ]


class TrackFollowingSelector:
    """Selects the columns near each confirmed track, or the full frame if there is none."""

    needs_previous_result = True

    def __init__(self):
        self.calls = []

    def select_rois(self, frame, previous_result):
        self.calls.append((frame.number, previous_result and previous_result.frame))
        height, width = frame.image.shape[:2]
        boxes = previous_result.poses.boxes[previous_result.poses.track_ids > 0] if previous_result else []
        regions = [box + np.array([-10, 0, 10, 0]) for box in boxes] or [np.array([0, 0, width, height])]
        return [Roi.from_box(region, 1, (width, height)) for region in regions]


def find_white_columns(image, roi):
    left, top, right, bottom = roi.region
    return left + np.flatnonzero((image[top:bottom, left:right] == 255).all(2).any(0))


class InlineExecutor(Executor):
    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


@pytest.fixture
def predictor():
    return FakePredictor()


@pytest.fixture
def stream(predictor):
    return posenet.PoseModel(predictor).stream


@pytest.fixture
def options(random_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return f"ckpt={random_model}", "conf=0", "nms.max_detections=2", "out=out"


def create_scene(left=None, size=(160, 640)):
    image = np.zeros((*size, 3), np.uint8)
    image[:, 500:] = 200
    if left is not None:
        image[:100, left : left + 40] = 255
    return image


def create_lit_scene(left=None):
    """Return a scene with ordinary contrast, in which the stillness threshold is at its maximum."""
    return np.maximum(create_scene(left), np.linspace(100, 230, 160, dtype=np.uint8)[:, None, None])


def group_by_source(results, get_value):
    return {name: [get_value(r) for r in results if r.source == name] for name in {r.source for r in results}}


def test_videos_are_interleaved_in_shared_batches_without_dropping_frames(tmp_path):
    predictor = FakePredictor(batch_size=3)
    videos = [write_video(tmp_path / f"{length}.mp4", np.arange(length) / 10) for length in (4, 9, 6)]
    results = list(posenet.PoseModel(predictor).stream([*videos, videos[0]]))
    assert [result.frame for result in results[:16]] == [i // 4 for i in range(16)]
    lengths = {str(video): int(video.stem) for video in videos} | {f"{videos[0]} (2)": 4}
    assert group_by_source(results, lambda r: round(r.image[4:12, 4:12].mean() / 5)) == {
        name: list(range(length)) for name, length in lengths.items()
    }
    assert max(predictor.batch_sizes) == 3


def test_every_subsamples_frames_and_image_files(stream, tmp_path):
    video = write_video(tmp_path / "a.mp4", np.arange(7) / 10)
    for source in (video, [create_scene()] * 7):
        actual = [(r.frame, r.time) for r in stream(source, every=3, fps=10)]
        assert actual == [(i, pytest.approx(i / 10)) for i in (0, 3, 6)]
    for index in range(4):
        Image.fromarray(create_scene()).save(tmp_path / f"{index}.png")
    assert [Path(r.source).stem for r in stream(tmp_path, every=3)] == ["0", "3", "a", "a", "a"]


def test_every_subsamples_a_camera(stream, start_camera):
    results = []
    with pytest.raises(posenet.UserError, match="sent no frame"):
        results.extend(stream(start_camera(frames_per_connection=9).url, every=3, reconnect=0))
    frames = [(result.frame, result.image.mean()) for result in results]
    assert set(frames) <= {(0, 0), (3, 3), (6, 6)}  # a busy consumer may miss any but the last
    assert frames[-1] == (6, 6)


def test_open_recording_count_is_limited(stream, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_OPEN_RECORDINGS", 2)
    assert "".join(result.source for result in stream({name: [create_scene()] * 2 for name in "abc"})) == "ababcc"


def test_each_source_has_a_separate_tracker(stream):
    # One tracker would give the second source's instance the id 2, and lose both in every other frame.
    sources = {"door": [create_scene(10 + i) for i in range(20)], "yard": [create_scene(300 - i) for i in range(20)]}
    results = list(stream(sources, track=True, smooth=True))
    assert group_by_source(results, lambda r: r.poses.track_ids.item()) == {name: [-1] + [1] * 19 for name in sources}
    assert group_by_source(results, lambda r: r.poses.boxes[0, 0])["yard"] == [300 - i for i in range(20)]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("source_type", [list, iter], ids=["thread pool", "sequential"])
@pytest.mark.parametrize("max_open_recordings", [2, 16])
def test_tracks_steer_the_rois_of_the_next_frame(monkeypatch, source_type, max_open_recordings):
    monkeypatch.setattr(scheduler, "MAX_OPEN_RECORDINGS", max_open_recordings)
    starts, predictor, settings = {"a": 100, "b": 200, "c": 300}, FakePredictor(batch_size=4), StreamSettings()
    frames = {name: [create_scene(start + 3 * index) for index in range(12)] for name, start in starts.items()}
    for image in (image for images in frames.values() for image in images[2:]):
        image[:, 0] = 255  # a distractor, which the predictor would report in any full frame
    selectors, lefts = {name: TrackFollowingSelector() for name in starts}, {name: [] for name in starts}
    groups = resolve_sources({name: source_type(images) for name, images in frames.items()})

    def create_pipeline(source):
        return Pipeline(source, selectors[source.name], [Tracker(settings.tracker)])

    for event in run_pipelines(predictor, groups, settings, create_pipeline):
        if isinstance(event, FrameResult):
            lefts[event.source].append(event.poses.boxes[0, 0])
            event.poses.boxes[:] = 0  # the selector must not see a caller's edits
    assert lefts == {name: [start + 3 * index for index in range(12)] for name, start in starts.items()}
    expected_calls = [(0, None), *((index, index - 1) for index in range(1, 12))]
    assert [selector.calls for selector in selectors.values()] == [expected_calls] * 3
    assert predictor.batch_sizes[0] == (min(max_open_recordings, 3) if source_type is list else 1)


@pytest.mark.timeout(60)
def test_camera_frames_wait_for_the_previous_result(predictor, start_camera):
    groups, settings = resolve_sources([start_camera().url, start_camera().url]), StreamSettings(max_frames=5)
    selectors = {group[0].name: TrackFollowingSelector() for group in groups}

    def create_pipeline(source):
        return Pipeline(source, selectors[source.name], [Tracker(settings.tracker)])

    list(run_pipelines(predictor, groups, settings, create_pipeline))
    for selector in selectors.values():
        numbers, previous_numbers = zip(*selector.calls, strict=True)
        assert len(numbers) == 5 and previous_numbers == (None, *numbers[:-1])


@pytest.mark.parametrize("skip_still", [False, True])
def test_full_frame_selection_prefetches_frames(predictor, stream, skip_still):
    predictor.backend.create_worker_pool = InlineExecutor
    results = stream([create_scene(10 * index) for index in range(40)], skip_still=skip_still)
    prefetch_counts = [sum(predictor.batch_sizes) - result.frame - 1 for result in results]
    assert set(prefetch_counts[2:-PREFETCH_COUNT]) == {PREFETCH_COUNT}


def test_writers_are_closed_when_their_source_or_the_run_ends(predictor):
    calls, settings = [], StreamSettings()

    def create_pipeline(source):
        writer = SimpleNamespace(
            write=lambda result: calls.append(f"write {result.source}"),
            close=lambda: calls.append(f"close {source.name}"),
        )
        return build_pipeline(predictor, settings, source, [writer])

    groups = resolve_sources({"short": [create_scene()], "long": [create_scene()] * 9})
    with closing(run_pipelines(predictor, groups, settings, create_pipeline)) as events:
        list(itertools.islice(events, 4))
    assert calls == ["write short", "write long", "close short", "write long", "close long"]


def test_generator_is_not_prefetched_and_may_reuse_its_buffer(stream):
    buffer, positions = create_scene(), []

    def generate_frames():
        for left in range(0, 200, 5):
            buffer[:] = create_scene(left)
            positions.append(left)
            yield buffer

    for result in stream(generate_frames(), track=True, fps=10):
        assert (result.poses.boxes[0, 0], result.time) == (positions[-1], (len(positions) - 1) / 10)
    assert (len(positions), result.poses.track_ids.tolist()) == (40, [1])


def test_frame_sequences_are_accepted_and_invalid_sources_rejected(stream):
    for frames in (np.stack([create_scene(5), create_scene(9)]), (Image.fromarray(create_scene(5)), create_scene(9))):
        assert [result.poses.boxes[0, 0] for result in stream(frames)] == [5, 9]
    for invalid_source, cause in [
        (create_scene(), "call the model itself"),
        ([], "empty"),
        (iter([create_scene() / 1]), "uint8 RGB"),
    ]:
        with pytest.raises(posenet.UserError, match=cause):
            list(stream(invalid_source))
    with pytest.raises(posenet.UserError, match="unknown field `lost`"):
        list(stream([create_scene()], track=True, tracker={"lost": 1}))


def test_skip_still_reuses_poses_until_refresh_interval(stream, predictor):
    noise = np.random.default_rng(0).integers(0, 20, (3, 160, 640, 3), dtype=np.uint8)
    frames = [cv2.add(create_lit_scene(96 if i < 25 else 136), noise[i % 3]) for i in range(40)]
    results = list(stream(frames, track=True, skip_still=True, fps=10))
    assert [result.frame for result in results if not result.still] == [0, 10, 20, 25, 35]
    assert sum(predictor.batch_sizes) == 5
    assert [result.poses.boxes[0, 0] for result in results] == [96] * 25 + [136] * 15
    assert {result.poses.track_ids.item() for result in results[1:25]} == {1}
    assert ("still" in results[0].to_json(), results[1].to_json()["still"]) == (False, True)


def test_slow_small_and_low_contrast_changes_are_detected(stream):
    def get_still_flags(frames):
        return [result.still for result in stream(frames, skip_still=True, refresh=100)]

    fading, small = [create_lit_scene() for _ in range(5)], create_lit_scene()
    for index, image in enumerate(fading):
        image[40:80, 40:80, 2] += 10 * index
    small[33:57, 101:109] += 90
    assert get_still_flags(fading) == [False, True, True, False, True]
    assert get_still_flags([create_lit_scene(), small, create_scene(size=(320, 1280))]) == [False] * 3
    assert get_still_flags([create_scene() // 20, create_scene(100) // 20]) == [False] * 2


@pytest.mark.parametrize("bright_width", [0, 80, 400])
def test_bright_region_does_not_hide_motion_in_a_dim_scene(stream, bright_width):
    frames = [create_lit_scene() // 10 for _ in range(6)]
    for index, frame in enumerate(frames):
        frame[:, :bright_width] = create_lit_scene()[:, :bright_width]
        frame[40:120, 520 + index // 2 * 16 : 550 + index // 2 * 16] += 12
    assert [result.still for result in stream(frames, skip_still=True)] == [False, True] * 3


@pytest.mark.parametrize("track", [False, True])
def test_editing_a_result_does_not_change_later_still_frames(stream, track):
    values = []
    for result in stream([create_scene(96)] * 4, skip_still=True, track=track):
        arrays = [getattr(result.poses, name) for name in ("boxes", "scores", "classes", "keypoints", "pose_scores")]
        values.append((result.still, [array.tolist() for array in arrays]))
        for array in arrays:
            array += 1
    assert values[1:] == [(True, values[0][1])] * 3


@pytest.mark.parametrize("source_type", [list, iter], ids=["thread pool", "sequential"])
def test_frame_rate_and_latency_exclude_warm_up(predictor, stream, monkeypatch, source_type):
    clock, predict_rois = SimpleNamespace(seconds=0.0), predictor.predict_rois

    def predict_with_slow_start(images, rois):
        clock.seconds += 5 if len(predictor.batch_sizes) < 2 else 0.02
        return predict_rois(images, rois)

    predictor.predict_rois, predictor.backend.create_worker_pool = predict_with_slow_start, InlineExecutor
    for module in ("pipeline", "results"):
        monkeypatch.setattr(f"posenet.video.{module}.time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    statistics = Statistics()
    for result in stream(source_type([create_scene(size=(8, 8))] * 40)):
        statistics.add_result(result)
    actual = statistics.to_json()
    assert [actual[key] for key in ("frames", "frames_per_second", "latency_ms_p95")] == pytest.approx([40, 50, 20])


@pytest.mark.timeout(120)
def test_failing_cameras_do_not_block_the_others(stream, start_camera, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "JOIN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("posenet.video.camera.TIMEOUT_SECONDS", 1000)  # waiting for a stalled camera fails the test
    good, other, rejecting = start_camera(), start_camera(), start_camera()
    disconnecting, stalling = start_camera(frames_per_connection=8), start_camera(frames_per_connection=8, stalls=True)
    cameras = {"good": good.url, "other": other.url, "disconnecting": disconnecting.url, "stalling": stalling.url}
    cameras["rejecting"] = rejecting.url.replace("admin", "guest")
    counts, started = Counter(), datetime.now(UTC)
    messages = ("disconnecting sent no frame", "Cannot open rejecting")
    for result in stream(cameras, reconnect=0):
        counts[result.source] += 1
        assert started <= result.timestamp <= datetime.now(UTC)
        if counts >= Counter(good=30, other=30, stalling=1) and all(message in caplog.text for message in messages):
            break
    assert min(counts["good"], counts["other"]) >= 30
    assert 0 < counts["disconnecting"] <= 8
    assert 0 < counts["stalling"] <= 8
    assert [caplog.text.count(message) for message in messages] == [1, 1]


@pytest.mark.timeout(120)
def test_lost_camera_recovers_while_another_source_runs(stream, start_camera, monkeypatch, caplog):
    monkeypatch.setattr("posenet.video.camera.OUTAGE_RETRY_SECONDS", 0.1)
    camera, counts = start_camera(rejection_count=10**6, max_connections=10**9), Counter()

    def generate_frames():
        while not counts["late"]:
            if "Cannot open late" in caplog.text:
                camera.rejection_count, camera.frames_per_connection = 0, 3
            yield create_scene(size=(8, 8))
        camera.max_connections = 0

    with pytest.raises(posenet.UserError, match="Cannot open late"):
        for result in stream({"good": generate_frames(), "late": camera.url}, reconnect=0):
            counts[result.source] += 1
    assert counts["late"] and "late has reconnected" in caplog.text


def test_recording_url_yields_a_result_for_every_frame(stream, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(Path("a.mp4"), np.arange(12) / 10, options={"movflags": "faststart"})
    with serve_on_loopback(SimpleHTTPRequestHandler) as server:
        results = list(stream(f"http://127.0.0.1:{server.server_port}/a.mp4"))
    assert [(r.frame, r.time, r.timestamp) for r in results] == [(i, pytest.approx(i / 10), None) for i in range(12)]


def test_command_line_lists_and_list_files_are_parsed(tmp_path, monkeypatch):
    def list_sources(source):
        return [(member.name, member.relative_path.stem) for group in resolve_sources(source) for member in group]

    monkeypatch.chdir(tmp_path)
    Path("site").mkdir()
    for name in ("a,b.mp4", "[x]", "site/c.mp4"):
        Path(name).touch()
    assert list_sources("[rtsp://u:p@a/1, 'a,b.mp4',0]") == [
        ("rtsp://a/***", "stream1"),
        ("a,b.mp4", "a,b"),
        ("webcam 0", "webcam0"),
    ]
    assert list_sources("[x]") == [("[x]", "[x]")]
    text = '\ufeff# north\r\nc.mp4 \r\n\r\n"a,b.mp4"\r\nmain door = rtsp://a/1\r\nyard=rtsp://a/2\r\nrtsp://a/3\r\n'
    Path("site/all.txt").write_text(text, encoding="utf-8")
    assert [stem for _, stem in list_sources("site/all.txt")] == ["c", "a,b", "main door", "yard", "stream5"]
    with pytest.raises(posenet.UserError, match="Quote a URL") as failure:
        list_sources("[rtsp://u:hun,ter2@a/1]")
    assert "ter2" not in str(failure.value)


def test_command_writes_tracks_and_video_segments_for_each_camera(options, start_camera):
    first, second = start_camera(), start_camera()
    source = f"source=[{first.url},{second.url},http://127.0.0.1:{first.server_port}/video]"
    assert "1 of 3 sources failed" in get_error_message(
        "predict", *options, source, "track=true", "max_frames=15", "segment=0.3"
    )
    records = [json.loads(line) for line in Path("out/poses.jsonl").read_text().splitlines()]
    sources = json.loads(Path("out/summary.json").read_text())["sources"]
    assert [entry["frames"] for entry in sources.values()] == [15, 15, 0]
    assert abs(datetime.fromisoformat(records[0]["timestamp"]) - datetime.now(UTC)).total_seconds() < 60
    for position, entry in enumerate(list(sources.values())[:2], 1):
        tracks, *videos = entry["files"]
        assert (tracks, videos[0]) == (f"stream{position}.tracks.txt", f"stream{position}.mp4")
        assert re.fullmatch(rf"stream{position}_\d{{8}}T\d{{6}}Z\.mp4", videos[1])
        times = []
        for name in videos:
            with av.open(Path("out", name)) as video:
                times.append([frame.time for frame in video.decode(video=0)])
        assert sum(map(len, times)) == 15
        assert all(segment_times[0] == 0 and segment_times[-1] < 0.3 for segment_times in times)
    assert not any(b"hunter2" in path.read_bytes() for path in Path("out").iterdir())


def test_csv_rows_match_jsonl_records(options):
    for name in ("=1+1.mp4", "b.mp4"):
        write_video(Path(name), [0, 0.1])
    run_command("predict", *options, "source=[=1+1.mp4,b.mp4]", "csv=true", "render=false")
    rows = list(csv.DictReader(Path("out/poses.csv").read_text().splitlines()))
    instances = [p for line in Path("out/poses.jsonl").read_text().splitlines() for p in json.loads(line)["people"]]
    assert [(row["source"], row["frame"]) for row in rows[::2]] == [
        (s, f) for f in "01" for s in ("'=1+1.mp4", "b.mp4")
    ]
    assert [float(row["left_wrist_y"]) for row in rows] == pytest.approx(
        [p["keypoints"][9][1] for p in instances], abs=1e-3
    )
    run_command("predict", options[0], "conf=1", "source=b.mp4", "csv=true", "render=false", "out=empty")
    assert Path("empty/poses.csv").read_text() == ",".join(rows[0]) + "\n"


def test_csv_keeps_the_columns_of_repeated_keypoint_names():
    skeleton = Skeleton.from_names(["snout", "ear", "ear", "tail"])
    poses = replace(create_poses([0]), keypoints=np.arange(12.0).reshape(1, 4, 3), skeleton=skeleton)
    frame_result = FrameResult("a", 0, 0.0, create_scene(), poses, 0.01, 10, None)
    (row,) = csv.DictReader((encode_csv_header(frame_result) + encode_csv_rows(frame_result)).decode().splitlines())
    assert [float(row[f"{name}_x"]) for name in ("snout", "ear", "ear_2", "tail")] == [0, 3, 6, 9]


def test_documented_supervision_examples_run(predictor, monkeypatch):
    page = (CHECKOUT / "docs/cameras.md").read_text().partition("## Zones, line counts and blurring")[2]
    zone, line, blur = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    images = [create_scene(None, (400, 640)), *(create_scene(left, (400, 640)) for left in range(200, 400, 10))]
    images[-1][48:52, 408:412] = 0
    model = SimpleNamespace(stream=lambda _, **options: posenet.PoseModel(predictor).stream(images, **options))
    monkeypatch.setattr(posenet, "load", lambda _: model)
    printed = []
    names = {"print": lambda *values: printed.append(values)}
    exec(zone, names)
    assert [count for _, count in printed] == [0] + [int(left + 20 <= 300) for left in range(200, 400, 10)]
    exec(line, names)
    assert sorted(printed[-1]) == [0, 1]
    exec(blur, names)
    assert 0 < names["blurred"][50, 410, 0] < 255 and images[-1][50, 410, 0] == 0
    assert np.array_equal(names["blurred"][:, 440:], images[-1][:, 440:])
