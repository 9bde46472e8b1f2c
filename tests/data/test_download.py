import io
import zipfile
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest

from tests.support import get_error_message, run_command, serve_on_loopback

CONTENT = np.random.default_rng(0).bytes(50_000)
MEMBERS = {
    "/zips/val2017.zip": "val2017/1.jpg",
    "/zips/train2017.zip": "train2017/2.jpg",
    "/annotations/annotations_trainval2017.zip": "annotations/person_keypoints_val2017.json",
}


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, buffer = self.server, io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo(MEMBERS[self.path]), CONTENT)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        body = buffer.getvalue()[start:]
        server.requests.append((self.path, start))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(server.corruptions.pop(self.path, bytes)(body))

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with serve_on_loopback(ArchiveHandler) as server:
        server.requests, server.corruptions, server.supports_ranges = [], {}, True
        server.option = f"url=http://127.0.0.1:{server.server_port}"
        yield server


def assert_complete(root):
    assert all((root / member).read_bytes() == CONTENT for member in MEMBERS.values())
    assert not list(root.glob("*.part"))


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes(server, tmp_path, supports_ranges):
    server.supports_ranges = supports_ranges
    server.corruptions["/zips/train2017.zip"] = lambda body: body[:20_000]
    assert "again to resume" in get_error_message("download", server.option, f"root={tmp_path}")
    for _ in range(2):
        run_command("download", server.option, f"root={tmp_path}")
    assert [start for _, start in server.requests] == [0, 0, 20_000 * supports_ranges, 0]
    assert_complete(tmp_path)


def test_corrupt_archive_is_downloaded_again(server, tmp_path):
    server.corruptions["/zips/val2017.zip"] = lambda body: body[:1000] + bytes(10) + body[1010:]
    assert "corrupt" in get_error_message("download", server.option, f"root={tmp_path}")
    run_command("download", server.option, f"root={tmp_path}")
    assert_complete(tmp_path)
