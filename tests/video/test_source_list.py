import traceback
from pathlib import Path

import pytest

from posenet.errors import UserError
from posenet.video.sources import read_source_list, resolve_sources

URL = "rtsp://admin:S3CRET@127.0.0.1/live?channel=1"


@pytest.fixture
def write_list(tmp_path, monkeypatch):
    def write(text):
        Path("cameras.txt").write_text(text, encoding="utf-8")
        return Path("cameras.txt")

    monkeypatch.chdir(tmp_path)
    for name in ("a.mp4", "take #2.mp4", "day=1.mp4", "take=2"):
        Path(name).touch()
    return write


@pytest.mark.parametrize(
    "name",
    ["Cam 1 (north)", "Gate 1.2", "Cam #2", "Cam # 2", "Bob's office", "मुख्य द्वार", "Lobby: east, 2/3", "Q&A", "7"],
)
@pytest.mark.parametrize("template", ["{} = {}", "{}={} # comment = x", '"{}"\t=\t"{}"  #comment'])
def test_any_name_is_accepted(write_list, template, name):
    assert read_source_list(write_list(template.format(name, URL))) == [(name, URL)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{URL} # spare = rtsp://127.0.0.1/2", (None, URL)),
        (f"{URL}#fragment", (None, f"{URL}#fragment")),
        (f'"a = b" = {URL}', ("a = b", URL)),
        ("rtsp://admin:pass word@127.0.0.1", (None, "rtsp://admin:pass word@127.0.0.1")),
        ("a.mp4\t# comment", (None, Path("a.mp4"))),
        ("take #2.mp4 # comment", (None, Path("take #2.mp4"))),
        ("day=1.mp4", (None, Path("day=1.mp4"))),
        ("door=a.mp4", ("door", Path("a.mp4"))),
        ("*.mp4", (None, Path("*.mp4"))),
        ("desk = 0 # USB", ("desk", "0")),
    ],
)
def test_comments_and_separators_are_parsed(write_list, line, expected):
    assert read_source_list(write_list(line)) == [expected]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("north,127.0.0.1,admin,S3CRET", "not a URL"),
        ("north 127.0.0.1 admin S3CRET*", "not a URL"),
        ("password = S3CRET", "the text after = is not a URL"),
        ("north =", "the text after = is not a URL"),
        ("73196420", "not a URL"),
        ("S3CRET" * 100, "not a URL"),
        ("S3CRET\0", "not a URL"),
        (f"north: {URL}", "Write NAME = URL"),
        (f"north,{URL}", "Write NAME = URL"),
        ("admin:S3CRET@127.0.0.1/proxy?source=rtsp://127.0.0.1", "Write NAME = URL"),
        ("rtsp://127.0.0.1/live admin S3CRET", "text follows the URL"),
        ("rtsp://127.0.0.1,admin,S3CRET", "host or port is invalid"),
        ("north = rtsp://admin:S3CRET#1@127.0.0.1", "%23"),
        ("take=2", "both as a source and as NAME = SOURCE"),
    ],
    ids=lambda value: value[:30],
)
def test_error_names_file_line_and_cause_but_no_text(write_list, line, cause):
    with pytest.raises(UserError, match=rf"^cameras\.txt, line 3: .*{cause}") as failure:
        resolve_sources(write_list(f"# cameras\n\n{line}\n"))
    output = "".join(traceback.format_exception(failure.value))
    assert "S3CRET" not in output and "73196420" not in output


def test_numbered_duplicate_does_not_collide_with_another_name(write_list):
    groups = resolve_sources(write_list("a = a.mp4\na = a.mp4\na (2) = a.mp4\n"))
    assert len({group[0].name for group in groups}) == 3


def test_camera_count_is_limited(write_list):
    with pytest.raises(UserError, match=r"1001 URLs and webcams, over the limit of 1000"):
        resolve_sources(write_list("0\n" * 1001))
