import traceback

import pytest

from posenet.errors import UserError
from posenet.video.sources import find_sources, redact_url, resolve_sources
from tests.video.reading import read_frames


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_relative_paths(source):
    return [source.relative_path.as_posix() for source in find_sources(source)]


def test_directories_and_globs_list_media_in_order(tmp_path):
    create_files(root := tmp_path / "shots [2026]", "b.JPG", "a.mp4", "notes.txt", "._b.JPG", "day/c.png")
    assert list_relative_paths(root) == ["a.mp4", "b.JPG", "day/c.png"]
    assert [source.name for source in find_sources(root / "*/*.png")] == [str(root / "day/c.png")]
    with pytest.raises(UserError, match="matches no image"):
        find_sources(root / "absent.jpg")


def test_every_file_is_listed_or_reported_as_skipped(tmp_path, caplog):
    media_names = ["a.264", "a.heif", "a.jfif", "a.jpe", "a.m2ts", "a.mjpeg"]
    other_names = [*(f"{number}.txt" for number in range(30)), ".b.jpg", "photo", "z.jxl"]
    create_files(tmp_path, *media_names, *other_names, ".git/a.png")
    (tmp_path / "loop").symlink_to(tmp_path)
    skipped_paths = {}
    assert [source.relative_path.name for source in find_sources(tmp_path, skipped_paths)] == media_names
    assert {path.name for path in skipped_paths} == {*other_names, ".git", "loop"}
    assert all(word in caplog.text for word in ("z.jxl", "photo", ".b.jpg", "0.txt", "27 more"))
    with pytest.raises(UserError, match=r"matches no image.*Skipped.*z\.jxl"):
        find_sources(tmp_path / "*.jxl")


def test_output_directories_are_skipped_unless_passed_explicitly(tmp_path, caplog):
    create_files(tmp_path, "a.jpg", "runs/1/poses.jsonl", "runs/1/a.jpg", "runs/1/day/b.jpg")
    assert list_relative_paths(tmp_path) == list_relative_paths(tmp_path / "**/*.jpg") == ["a.jpg"]
    assert caplog.text.count("earlier predictions") == 2
    assert list_relative_paths(tmp_path / "runs/1") == ["a.jpg", "day/b.jpg"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:hunter2@camera:554/Streaming/Channels/101", "rtsp://camera:554/***"),
        ("rtsp://admin:hun@ter2@[::1]:554/h264Preview_01_main", "rtsp://[::1]:554/***"),
        ("rtsp://admin:pass=hunter2@camera", "rtsp://camera"),
        ("rtsp://admin:hun@t/er#2@camera:554/live", "rtsp://***"),
        ("rtsp://hunter2:12/34@camera/live", "rtsp://***"),
        ("rtsp://admin:hun?ter 2@camera/live", "rtsp://***"),
        ("rtsp://admin:hunter2/live", "rtsp://***"),
        ("http://camera/video.cgi?user=admin&pwd=hun@ter2&size=3", "http://camera/***"),
        ("http://camera/video.cgi?pw=hun&ter2", "http://camera/***"),
        ("http://camera/video?src=rtsp%3A%2F%2Fadmin%3Ahunter2%40camera", "http://camera/***"),
        ("http://camera/video#hunter2", "http://camera/***"),
        ("http://camera/video;jsessionid=hunter2", "http://camera/***"),
        ("rtsp://camera/user=admin_password=hunter2_channel=1", "rtsp://camera/***"),
        ("rtmp://server/live/hunter2/1", "rtmp://server/***"),
        ("rtsp://camera/live/1234", "rtsp://camera/***"),
        ("admin:hunter2@camera/live", "camera/***"),
        ("camera/video?p=hunter2", "camera/***"),
        ("10.0.0.2/hunter2", "10.0.0.2/***"),
        ("door=10.0.0.2/hunter2", "***"),
        ("rtsp:/admin:hunter2@camera/live", "***"),
        ("--source=rtsp://admin:hunter2@camera/live?p=hunter2", "***"),
        ("source=[rtsp://a:hunter2@one/live,rtsp://a:hunter2@two/live]", "***"),
        ("photos/a@2x?.jpg", "photos/a@2x?.jpg"),
        ("conf=0.5", "conf=0.5"),
    ],
)
def test_redaction_keeps_only_scheme_host_and_port(url, expected):
    assert redact_url(url) == expected
    try:
        output = repr(find_sources(url))
    except UserError as error:
        output = str(error)
    assert "hun" not in output
    assert "ter2" not in output


def test_cameras_on_one_host_are_numbered_in_list_order():
    groups = resolve_sources(
        [f"rtsp://admin:hunter2@nvr/{path}" for path in ("live?channel=1", "live?channel=2", "door")]
    )
    assert [group[0].name for group in groups] == ["rtsp://nvr/***", "rtsp://nvr/*** (2)", "rtsp://nvr/*** (3)"]


def test_traceback_contains_no_password(camera):
    url = camera.url.replace("admin", "guest")
    with pytest.raises(UserError, match="401") as failure:
        next(read_frames(url))
    assert failure.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))
