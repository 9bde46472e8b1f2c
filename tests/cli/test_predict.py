import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from posenet.errors import UserError
from posenet.exporting.verify import draw_sample_images
from posenet.media.images import write_image
from tests.support import get_error_message, run_command, write_video
from tests.video.reading import read_frames


@pytest.fixture
def options(random_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return f"ckpt={random_model}", "conf=0", "nms.max_detections=2", "out=out"


def read_records():
    return [json.loads(line) for line in Path("out/poses.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["caméra.mp4", "clip (1).mp4", "a,b=[2].mp4", "it's 10:30 @home.mp4"])
def test_file_names_with_special_characters_need_no_escaping(options, tmp_path, name):
    write_video(tmp_path / name, [0, 0.1, 0.2])
    run_command("predict", *options, f"source={name}", "track=true")
    assert {path.name for path in Path("out").iterdir()} == {name, "poses.jsonl", "summary.json", "tracks.txt"}
    assert [(record["source"], record["frame"], record["time"]) for record in read_records()] == [
        (name, i, i / 10) for i in range(3)
    ]
    assert list(read_records()[0]["people"][0]) == ["box", "score", "pose_score", "class", "keypoints", "track_id"]


def test_directory_with_a_corrupt_file_and_name_collisions(options, tmp_path):
    Path("in/day").mkdir(parents=True)
    for name in ("a.jpg", "a.jpeg", "A.bmp", "day/a.jpg", "z.png"):
        write_image(Path("in", name), draw_sample_images(1, (90, 60))[0])
    for name in ("a.mp4", "a.avi"):
        write_video(Path("in", name), np.arange(3) / 10)
    Path("in/b.jpg").write_text("junk")
    before = {path: path.read_bytes() for path in Path("in").rglob("*.*")}

    assert "in use" in get_error_message("predict", *options[:-1], "source=in", "out=in")
    assert "b.jpg is corrupt" in get_error_message("predict", *options, "source=in", "track=true")
    assert len(read_records()) == 5 + 6
    assert {path.relative_to("out").as_posix() for path in Path("out").rglob("*.*")} == {
        *("A.jpg", "a-2.jpg", "a-3.jpg", "day/a.jpg", "z.png", "a.mp4", "a-2.mp4", "a.tracks.txt", "a-2.tracks.txt"),
        *("poses.jsonl", "summary.json"),
    }
    assert len(json.loads(Path("out/summary.json").read_text())["failures"]) == 1
    assert {path: path.read_bytes() for path in Path("in").rglob("*.*")} == before


def test_second_run_skips_the_first_output_directory(options):
    write_image(Path("a.png"), draw_sample_images(1, (90, 60))[0])
    Path("b.jxl").touch()
    run_command("predict", *options[:-1], "source=.", "out=runs/first")
    run_command("predict", *options, "source=.")
    assert [record["source"] for record in read_records()] == ["a.png"]
    assert {"b.jxl", "runs/first"} <= set(json.loads(Path("out/summary.json").read_text())["passed_over"])


def test_truncated_video_keeps_the_results_of_readable_frames(options):
    path = write_video(Path("a.avi"), np.arange(40) / 10)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "a.avi is truncated" in get_error_message("predict", *options, "source=a.avi", "render=false")
    readable = []
    with pytest.raises(UserError):
        readable.extend(read_frames(path))
    assert len(read_records()) == len(readable) > 10
    assert not list(Path("out").glob("*.mp4"))


def read_summary():
    return json.loads(Path("out/summary.json").read_text())


def test_summary_names_each_incomplete_source(options):
    for name, frame_count in (("exact.mp4", 3), ("long.mp4", 4)):
        write_video(Path(name), np.arange(frame_count) / 10)
    Path("bad.mp4").write_text("junk")
    get_error_message("predict", *options, "source=[exact.mp4,long.mp4,bad.mp4]", "max_frames=3", "render=false")
    summary = read_summary()
    assert [summary["complete"], *(entry["complete"] for entry in summary["sources"].values())] == [0, 1, 0, 0]
    assert summary["incomplete"] == {"long.mp4": "max_frames was reached", "bad.mp4": summary["failures"][0]}


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (KeyboardInterrupt, "the run was interrupted"),
        (OSError(28, "No space left"), "the run failed with No space left"),
    ],
)
def test_summary_reports_an_aborted_run(options, monkeypatch, error, cause):
    def write_until_second_video(writer, result):
        assert (read_summary()["complete"], len(read_summary()["incomplete"])) == (False, 3)  # as SIGKILL leaves it
        if result.source == "b.mp4":
            raise error

    for name in ("a.mp4", "b.mp4", "c.mp4"):
        write_video(Path(name), [0, 0.1])
    monkeypatch.setattr("posenet.video.writers.RecordWriter.write", write_until_second_video)
    with pytest.raises(SystemExit):
        run_command("predict", *options, "source=*.mp4")
    assert (read_summary()["complete"], read_summary()["incomplete"]) == (False, {"b.mp4": cause, "c.mp4": cause})


@pytest.mark.parametrize(("limit", "is_truncated"), [(2, True), (1000, False)])
def test_detection_limit_is_reported_if_exceeded(options, capfd, caplog, limit, is_truncated):
    write_video(Path("a.mp4"), [0, 0.1])
    limit_option = f"nms.max_detections={limit}"
    run_command("predict", *options[:2], limit_option, "source=a.mp4", "track=true", "labels=coco", "out=out")
    assert [record.get("truncated", False) for record in read_records()] == [is_truncated] * 2
    assert read_summary().get("truncated_frames", 0) == 2 * is_truncated
    assert ("a_000001.jpg stop at nms.max_detections" in caplog.text + capfd.readouterr().err) == is_truncated


def test_inputs_wider_than_the_output_codecs_allow(options):
    Path("in").mkdir()
    write_image(Path("in/a.bmp"), np.zeros((4, 66_000, 3), np.uint8))
    Image.new("P", (16_400, 4)).save("in/b.gif")
    run_command("predict", *options, "source=in", "labels=yolo")
    assert {path.name for path in Path("out/preview").iterdir()} == {"a.png", "b.mp4"}
    assert (read_summary()["complete"], read_summary()["incomplete"]) == (True, {})


def test_camera_names_are_literal_and_outputs_stay_in_the_directory(options):
    names = ["Gate 1.2", "Gate 1.3", "Cam #2", "Bob's office", "मुख्य द्वार" * 12, "../${oc.env:HOME}", "..", "a: b?"]
    write_video(Path("a.mp4"), [0])
    Path("cameras.txt").write_text("".join(f"{name} = a.mp4\n" for name in names), encoding="utf-8")
    run_command("predict", *options, "source=cameras.txt")
    assert [record["source"] for record in read_records()] == list(read_summary()["sources"]) == names
    files = [name for entry in read_summary()["sources"].values() for name in entry["files"]]
    assert files[:4] == [f"{name}.mp4" for name in names[:4]]
    assert sorted(files) == sorted(path.name for path in Path("out").glob("[!.]*.mp4"))


@pytest.mark.parametrize("option", ["every=10000000000", "segment=1e-9", "tracker.min_frames=1000000"])
def test_out_of_range_option_is_named(options, option):
    assert option.partition("=")[0] in get_error_message("predict", *options, "source=a.mp4", "track=true", option)


def test_smooth_and_ground_truth_require_tracking(options):
    write_video(Path("a.mp4"), [0])
    for option in ("smooth=true", "ground_truth=truth.txt"):
        assert "track=true" in get_error_message("predict", *options, "source=a.mp4", option)


@pytest.mark.slow
def test_published_weights_track_the_pets_video(published_weights, assets, tmp_path):
    video = assets / "data/video/pets09_s2l1"
    options = (f"source={video}.avi", f"ground_truth={video}_gt.txt", "imgsz=1280", "track=true", "max_frames=30")
    run_command("predict", f"ckpt={published_weights}", *options, f"out={tmp_path}")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert min(summary["recall"], summary["precision"], summary["idf1"]) > 0.75
