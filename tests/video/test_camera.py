import itertools
import json
import math
import signal
import subprocess
import sys
import threading
import time

import av
import pytest

from posenet.config.schema import StreamSettings
from posenet.errors import UserError
from posenet.video.camera import CameraReader
from posenet.video.sources import find_sources
from tests.support import CHECKOUT, get_error_message, run_command
from tests.video.reading import read_frames


def wait_until(condition):
    """Poll until `condition()` is true. The test's timeout bounds the wait."""
    while not condition():
        time.sleep(0.01)


@pytest.mark.timeout(120)
def test_unpolled_reader_keeps_only_the_newest_frame(start_camera, monkeypatch):
    monkeypatch.setattr("posenet.video.camera.RETRY_SECONDS", 0.01)
    camera = start_camera(frames_per_connection=60, frame_interval=0)
    reader = CameraReader(find_sources(camera.url)[0], StreamSettings(reconnect=math.inf), threading.Event())
    try:
        wait_until(lambda: len(camera.paths) > 1)  # it reconnects only after it has read all 60 frames
        frame = reader.poll()
        assert (frame.number, frame.image.mean(), reader.poll()) == (59, 59, None)
    finally:
        reader.stop()
        reader.join()


def test_reader_reconnects_and_continues_frame_numbers(start_camera, monkeypatch):
    monkeypatch.setattr("posenet.video.camera.RETRY_SECONDS", 0.01)
    camera, frames = start_camera(max_connections=3, frames_per_connection=10, frame_interval=0.002), []
    for frame in read_frames(camera.url, reconnect=math.inf):
        frames.append(frame)
        if frame.image.mean() == 29:  # the last frame of the third connection
            break
    assert [frame.number for frame in frames] == [frame.image.mean() for frame in frames]
    assert all(a.number < b.number and a.time < b.time for a, b in itertools.pairwise(frames))


def test_silent_camera_fails_after_the_reconnect_timeout(start_camera):
    with pytest.raises(UserError, match=r"sent no frame for 0\.1 s"):
        list(read_frames(start_camera(frames_per_connection=3).url, reconnect=0.1))


@pytest.mark.parametrize("sweep", [(), ("-m", "conf=0,0.5")])
def test_password_appears_in_no_output(camera, random_model, tmp_path, capfd, caplog, sweep):
    camera.max_connections = 2
    camera.url += "&p=hunter2#hunter2"
    av.logging.set_level(av.logging.DEBUG)
    run_command("predict", *sweep, f"ckpt={random_model}", f"source={camera.url}", "max_frames=3", f"out={tmp_path}")
    messages = [
        get_error_message("predict", f"ckpt={random_model}", *options, f"out={tmp_path}/{index}")
        for index, options in enumerate(
            [
                [f"source={camera.url.replace('admin', 'guest')}"],
                [f"source={camera.url}", "trak=true"],
                [f"source={camera.url.replace('http://', '')}"],
                [f"+source={camera.url}"],
                [f"url={camera.url}"],
                [camera.url],
            ]
        )
    ]
    assert camera.paths[0] == "/video?channel=1&p=hunter2"
    assert "401" in messages[0]
    assert "hunter2" not in "".join([*messages, *capfd.readouterr(), caplog.text])
    assert list(tmp_path.rglob("stream.mp4"))
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any("hunter2" in str(path) for path in tmp_path.rglob("*"))


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_valid_outputs_marked_incomplete(camera, random_model, tmp_path, stop_signal):
    options = [f"ckpt={random_model}", f"source={camera.url}", "conf=0", f"out={tmp_path}"]
    poses_path = tmp_path / "poses.jsonl"
    # A test runner in the background makes its children ignore SIGINT. preexec_fn is not thread-safe.
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
    command = [
        sys.executable,
        "-c",
        f"{start} from posenet.cli.main import run_script; run_script('predict')",
        *options,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=CHECKOUT) as process:
        wait_until(
            lambda: process.poll() is not None or (poses_path.exists() and poses_path.read_text().count("\n") >= 20)
        )
        process.send_signal(stop_signal)
        assert process.stderr.read().strip() == b"Stopped."
    records = [json.loads(line) for line in poses_path.read_text().splitlines()]
    with av.open(tmp_path / "stream.mp4") as video:
        assert len(records) - 1 <= len(list(video.decode(video=0))) <= len(records)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["frames"] >= 19
    assert (summary["complete"], list(summary["incomplete"].values())) == (False, ["the run was interrupted"])
