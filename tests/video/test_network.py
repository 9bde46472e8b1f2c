import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from posenet.errors import UserError
from tests.support import run_command, serve_on_loopback
from tests.video.reading import read_frames
from tests.video.rtsp_camera import RtspCamera
from tests.video.test_decoding import write_timed_video


class FileHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class UnknownLengthHandler(FileHandler):
    def send_header(self, keyword, value):
        if keyword != "Content-Length":
            super().send_header(keyword, value)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A directory with self-signed certificates: loopback.pem for 127.0.0.1, and factory.pem for the name IPC."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    directory = tmp_path_factory.mktemp("certificates")
    for name, subject in (("loopback", "IP:127.0.0.1"), ("factory", "DNS:IPC")):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} "
        command += f"-keyout {name}.key -out {name}.pem -addext subjectAltName={subject}"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture
def start_server(request, tmp_path):
    def start(handler=FileHandler, certificate=None):
        handler = handler if handler is RtspCamera else partial(handler, directory=tmp_path)
        server = servers.enter_context(serve_on_loopback(handler))
        server.handle_error = lambda *_: None  # clients disconnect in mid-response
        if certificate:
            path = request.getfixturevalue("certificates") / certificate
            context, finish_request = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), server.finish_request
            context.load_cert_chain(path.with_suffix(".pem"), path.with_suffix(".key"))

            def finish_tls_request(connection, address):
                with context.wrap_socket(connection, server_side=True) as tls_connection:
                    finish_request(tls_connection, address)

            server.finish_request = finish_tls_request
        server.host = f"admin:hunter2@127.0.0.1:{server.server_port}"
        return server

    with ExitStack() as servers:
        yield start


@pytest.fixture
def start_rtsp_camera(start_server):
    def start(tcp_status=200, certificate=None):
        encoder = av.CodecContext.create("libx264", "w")
        encoder.width, encoder.height, encoder.pix_fmt, encoder.framerate = 64, 48, "yuv420p", 10
        encoder.options = {"tune": "zerolatency"}
        frames = [av.VideoFrame.from_ndarray(np.full((48, 64, 3), 100, np.uint8)) for _ in range(70)]
        server = start_server(RtspCamera, certificate)
        server.access_units = [bytes(packet) for frame in frames for packet in encoder.encode(frame)]
        server.tcp_status, server.transports = tcp_status, []
        return server

    return start


@pytest.fixture(autouse=True)
def skip_reader_join(monkeypatch):
    monkeypatch.setattr("posenet.video.scheduler.JOIN_TIMEOUT_SECONDS", 0)


def read_first_level(url, **options):
    with closing(read_frames(url, reconnect=60, **options)) as frames:
        return next(frames).image.mean()


def get_error_message(url, **options):
    with pytest.raises(UserError) as failure:
        list(read_frames(url, **options))
    assert "hunter2" not in str(failure.value)
    return str(failure.value)


@pytest.mark.parametrize("name", ["a.ts", "a.h264", "a.mkv", "a.avi", "a.m3u8"])
def test_recording_url_yields_every_frame_once(start_server, tmp_path, name):
    write_timed_video(tmp_path / name, range(30))
    frames = list(read_frames(f"http://{start_server().host}/{name}", max_frames=31))
    assert [(25 * frame.time, frame.timestamp) for frame in frames] == [(pytest.approx(i), None) for i in range(30)]


def test_image_url_yields_one_frame(start_server, tmp_path):
    Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg")
    assert len(list(read_frames(f"http://{start_server().host}/a.jpg", reconnect=60, max_frames=2))) == 1


def test_recording_of_unknown_length_is_not_replayed_forever(start_server, tmp_path, monkeypatch):
    monkeypatch.setattr("posenet.video.camera.RETRY_SECONDS", 0)
    write_timed_video(tmp_path / "a.ts", range(30))
    url = f"http://{start_server(UnknownLengthHandler).host}/a.ts"
    assert "is a recording" in get_error_message(url, reconnect=60, max_frames=61)


@pytest.mark.parametrize("name", ["a.ts", "a.m3u8"])
def test_https_uses_the_system_certificates(start_server, certificates, tmp_path, monkeypatch, name):
    write_timed_video(tmp_path / name, range(30))
    url = f"https://{start_server(certificate='loopback').host}/{name}"
    message = get_error_message(url)
    assert "self-signed" in message and "ca_file=" in message and "password" not in message
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "loopback.pem"))
    assert len(list(read_frames(url))) == 30


def test_hls_segment_certificates_are_verified(start_server, certificates, tmp_path):
    playlist = write_timed_video(tmp_path / "a.m3u8", range(30))
    segment_url = f"https://{start_server(certificate='factory').host}/a0.ts"
    playlist.write_text(playlist.read_text().replace("a0.ts", segment_url))
    url = f"https://{start_server(certificate='loopback').host}/a.m3u8"
    assert "Cannot open" in get_error_message(url, ca_file=str(certificates / "loopback.pem"))
    assert len(list(read_frames(url, tls_verify=False))) == 30


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
def test_camera_certificate_options(start_server, start_rtsp_camera, certificates, tmp_path, scheme):
    write_timed_video(tmp_path / "a.ts", range(100, 130))
    server = (start_server if scheme == "https" else start_rtsp_camera)(certificate="factory")
    url, ca_file = f"{scheme}://{server.host}/a.ts", str(certificates / "factory.pem")
    assert "ca_file=" in get_error_message(url)
    assert "ca_file=" in get_error_message(url, ca_file=str(certificates / "loopback.pem"), tls_hostname="IPC")
    assert "tls_hostname=" in get_error_message(url, ca_file=ca_file)
    assert read_first_level(url, ca_file=ca_file, tls_hostname="IPC") == pytest.approx(100, abs=3)
    assert read_first_level(url, tls_verify=False) == pytest.approx(100, abs=3)


def test_command_accepts_ca_file(start_server, certificates, random_model, tmp_path):
    write_timed_video(tmp_path / "a.ts", range(30))
    source, ca_file = f"https://{start_server(certificate='loopback').host}/a.ts", certificates / "loopback.pem"
    run_command("predict", f"ckpt={random_model}", f"source={source}", f"ca_file={ca_file}", f"out={tmp_path}/out")
    assert Path(tmp_path, "out/poses.jsonl").read_text().count("\n") == 30


def test_invalid_ca_file_error_names_the_cause(tmp_path):
    (tmp_path / "a.pem").write_text("text")
    assert "no PEM certificate" in get_error_message([np.zeros((4, 4, 3))], ca_file=str(tmp_path / "a.pem"))
    assert "No such file" in get_error_message([np.zeros((4, 4, 3))], ca_file=str(tmp_path / "b.pem"))


@pytest.mark.parametrize(("tcp_status", "expected_transports"), [(200, ["tcp"]), (461, ["tcp", "udp"])])
def test_rtsp_uses_udp_only_if_tcp_is_rejected(start_rtsp_camera, tcp_status, expected_transports):
    camera = start_rtsp_camera(tcp_status)
    assert read_first_level(f"rtsp://{camera.host}/live") == pytest.approx(100, abs=3)
    assert camera.transports == expected_transports


def test_rtsp_setup_error_suggests_a_working_transport_option(start_rtsp_camera):
    url = f"rtsp://{start_rtsp_camera(tcp_status=400).host}/live"
    assert "rtsp_transport=" in get_error_message(url)
    assert read_first_level(url, rtsp_transport="udp") == pytest.approx(100, abs=3)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{host}/missing.ts", "404 Not Found. Check the path"),
        ("HTTP://{host}/page.html", "not a video"),
        ("https://{host}/page.html", "TLS handshake failed"),
        ("htp://{host}/page.html", "htp:// is not supported"),
        ("rtsp://admin:hunter2@127.0.0.1:{closed_port}/live", "Connection refused"),
    ],
)
def test_open_failure_names_its_cause(start_server, tmp_path, url, cause):
    (tmp_path / "page.html").write_text("<html></html>")
    with socket.socket() as bound_socket:  # bound but not listening
        bound_socket.bind(("127.0.0.1", 0))
        message = get_error_message(url.format(host=start_server().host, closed_port=bound_socket.getsockname()[1]))
    assert cause in message and "password" not in message


def test_dns_failure_error_names_the_cause(monkeypatch):
    def raise_error(error):
        raise error

    monkeypatch.setattr(av, "open", lambda *_, **__: raise_error(av.error.OSError(5, "Input/output error")))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: raise_error(socket.gaierror()))
    assert "cannot be resolved" in get_error_message("rtsp://admin:hunter2@camera.invalid/live")
