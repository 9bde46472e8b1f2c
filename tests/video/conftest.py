import base64
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler

import cv2
import numpy as np
import pytest

from tests.support import serve_on_loopback


class MjpegCamera(BaseHTTPRequestHandler):
    """Sends a frame every `frame_interval` seconds, with its index as its grey level.

    It answers 503 to the first `rejection_count` requests, and to all after the first `max_connections`.
    """

    def do_GET(self):
        camera = self.server
        if self.headers.get("Authorization") != "Basic " + base64.b64encode(b"admin:hunter2").decode():
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            return self.end_headers()
        camera.paths.append(self.path)
        if not camera.rejection_count < len(camera.paths) <= camera.max_connections:
            return self.send_error(503)
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(ConnectionError):
            for _ in range(camera.frames_per_connection):
                jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), camera.sent_count % 256, np.uint8))[1].tobytes()
                camera.sent_count += 1
                header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                self.wfile.write(header + jpeg + b"\r\n")
                time.sleep(camera.frame_interval)
            camera.disconnect_event.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def start_camera():
    def start(rejection_count=0, max_connections=1, frames_per_connection=1800, stalls=False, frame_interval=1 / 30):
        server = servers.enter_context(serve_on_loopback(MjpegCamera))
        server.paths, server.sent_count, server.disconnect_event = [], 0, threading.Event()
        server.rejection_count, server.max_connections = rejection_count, max_connections
        server.frames_per_connection, server.frame_interval = frames_per_connection, frame_interval
        server.url = f"http://admin:hunter2@127.0.0.1:{server.server_port}/video?channel=1"
        servers.callback(server.disconnect_event.set) if stalls else server.disconnect_event.set()
        return server

    with ExitStack() as servers:
        yield start


@pytest.fixture
def camera(start_camera):
    return start_camera()
