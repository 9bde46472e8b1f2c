"""Reading of URLs and webcams in a thread that keeps only the newest frame and reconnects after a failure."""

import errno
import io
import itertools
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from queue import Empty, Full, Queue
from urllib.parse import urlsplit

import av
import cv2
from av.container import InputContainer

from posenet.config.schema import DEFAULT_FPS, StreamSettings
from posenet.errors import UserError
from posenet.media.video import DECODER_LIMITS, Frame, decode_frames
from posenet.video.sources import Source

RETRY_SECONDS, OUTAGE_RETRY_SECONDS = 0.5, 3.0
TIMEOUT_SECONDS = 10.0
TLS_DEFAULT_PORTS = {"https": 443, "rtsps": 322, "rtmps": 443}
MAX_SEGMENT_BYTES = 10**9
ESCAPING_HINT = "In a password, write / ? # as %2F %3F %23"


class AuthenticationError(UserError):
    pass


class CameraReader(threading.Thread):
    """Reads a webcam or a URL, and sets `frame_ready_event` whenever `poll` has something to report.

    It reconnects until `stop` is called. The URL of a recording yields every frame once.
    """

    def __init__(self, source: Source, settings: StreamSettings, frame_ready_event: threading.Event) -> None:
        super().__init__(daemon=True)
        self._source, self._settings, self._frame_ready_event = source, settings, frame_ready_event
        self._queue: Queue[Frame] = Queue(1)
        self._stop_event, self._frame_numbers = threading.Event(), itertools.count(step=settings.every)
        self._first_arrival_time = self._last_arrival_time = 0.0
        self._outage_error: UserError | None = None
        self._exit_exception: Exception | None = None
        # Opened in the caller's thread, because macOS can request camera permission only from the main thread.
        self._webcam = _open_webcam(source, settings.every) if source.type == "webcam" else None
        self.start()

    def poll(self) -> Frame | UserError | None:
        """Return the queued frame, else the cause of an outage, else None.

        After the last frame, raise StopIteration or the error that ended the thread.
        """
        exit_exception, outage_error = self._exit_exception, self._outage_error  # read first, so no frame is lost
        with suppress(Empty):
            return self._queue.get_nowait()
        if exit_exception:
            raise exit_exception
        return outage_error

    def stop(self) -> None:
        self._stop_event.set()

    def run(self) -> None:
        try:
            self._read_frames()
            self._exit_exception = StopIteration()
        except Exception as error:
            self._exit_exception = error
        self._frame_ready_event.set()

    def _read_frames(self) -> None:
        previous_fingerprint = None
        while not self._stop_event.is_set():
            failure, is_recording, should_detect_replay, first_checksum, frame_count = None, False, False, 0, 0
            try:
                frames, is_recording, should_detect_replay = self._open_connection()
                with closing(frames):
                    for frame in itertools.takewhile(lambda _: not self._stop_event.is_set(), frames):
                        first_checksum = first_checksum if frame_count else zlib.crc32(frame.image)
                        frame_count += 1
                        (self._enqueue_frame if is_recording else self._replace_frame)(frame)
                        self._frame_ready_event.set()
            except UserError as error:
                # A rejected login is not retried, because cameras lock an account after a few attempts.
                if is_recording or (isinstance(error, AuthenticationError) and not self._last_arrival_time):
                    raise
                failure = error
            if is_recording:
                return
            if should_detect_replay and frame_count and (first_checksum, frame_count) == previous_fingerprint:
                raise UserError(
                    f"{self._source.name} sent the same frames twice, so it is a recording. Its server states no "
                    "length, so it was read as a camera, which drops frames. Download it and pass the file."
                )
            previous_fingerprint = first_checksum, frame_count
            self._update_outage_error(failure)
            self._stop_event.wait(OUTAGE_RETRY_SECONDS if self._outage_error else RETRY_SECONDS)

    def _open_connection(self) -> tuple[Generator[Frame], bool, bool]:
        """Return the frames, whether they are a recording, and whether a repetition of them would reveal one."""
        if self._source.type == "webcam":
            frames, self._webcam = self._webcam or _open_webcam(self._source, self._settings.every), None
            return frames, False, False
        container = _open_url(self._source, self._settings)
        frames = decode_frames(container, self._source.name, self._settings.every, is_url=True)
        is_recording = _has_known_length(container) and not self._last_arrival_time
        return frames, is_recording, container.format.name != "mpjpeg"  # MJPEG cameras repeat a placeholder image

    def _update_outage_error(self, failure: UserError | None) -> None:
        name, timeout = self._source.name, self._settings.reconnect
        if not self._last_arrival_time:
            self._outage_error = failure or UserError(f"{name} sent no frame. Check the camera.")
        elif time.monotonic() - self._last_arrival_time >= timeout:
            self._outage_error = UserError(
                f"{name} sent no frame for {timeout:g} s. Check the camera, or increase reconnect=."
            )
        self._frame_ready_event.set()

    def _replace_frame(self, frame: Frame) -> None:
        # Frames are timed by arrival, because a camera's clock restarts with each connection, and MJPEG has none.
        self._last_arrival_time, self._outage_error = time.monotonic(), None
        self._first_arrival_time = self._first_arrival_time or self._last_arrival_time
        seconds = self._last_arrival_time - self._first_arrival_time
        with suppress(Empty):
            self._queue.get_nowait()
        self._queue.put(Frame(frame.image, next(self._frame_numbers), seconds, frame.fps, None, datetime.now(UTC)))

    def _enqueue_frame(self, frame: Frame) -> None:
        self._outage_error = None
        while not self._stop_event.is_set():
            with suppress(Full):
                return self._queue.put(frame, timeout=RETRY_SECONDS)


def _open_webcam(source: Source, every: int) -> Generator[Frame]:
    """Open the webcam immediately, in the calling thread, and return a generator of one frame in `every`."""
    capture = cv2.VideoCapture(int(source.location))
    if not capture.isOpened():
        capture.release()
        raise UserError(
            f"Cannot open {source.name}. Check its number, the camera permission, and that it is not in use."
        )
    return _read_webcam(capture, every)


def _read_webcam(capture: cv2.VideoCapture, every: int) -> Generator[Frame]:
    try:
        fps = capture.get(cv2.CAP_PROP_FPS)
        for index in itertools.count():
            if (image := capture.read()[1]) is None:
                return
            if index % every == 0:
                yield Frame(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), 0, 0, (fps if fps > 0 else DEFAULT_FPS) / every)
    finally:
        capture.release()


def _open_url(source: Source, settings: StreamSettings) -> InputContainer:
    """Open `source.location`, or raise a UserError that names the cause and contains no credentials."""
    av.logging.set_level(None)  # FFmpeg's log repeats URLs, and importing torchvision may enable it
    scheme, _, remainder = source.location.partition("://")
    scheme = scheme.lower()  # FFmpeg's protocol names are case-sensitive
    tls_options = {"tls_verify": str(int(settings.tls_verify)), "ca_file": _find_ca_file(settings)}
    if settings.tls_hostname:
        tls_options["verifyhost"] = settings.tls_hostname
    options, io_open = DECODER_LIMITS | tls_options, None
    if scheme == "rtsp" and settings.rtsp_transport == "auto":
        options["rtsp_flags"] = "prefer_tcp"  # UDP loses packets, which corrupts frames
    elif scheme == "rtsp":
        options["rtsp_transport"] = settings.rtsp_transport
    elif scheme == "https" and ".m3u8" in remainder.lower():  # the HLS demuxer does not forward TLS options
        options["http_persistent"], io_open = "0", partial(_download_hls_file, tls_options)
    try:
        return av.open(f"{scheme}://{remainder}", options=options, timeout=TIMEOUT_SECONDS, io_open=io_open)
    except av.FFmpegError as error:
        is_rejected = isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError)
        cause = _describe_failure(error, source.location, settings)
    # Raised outside the handler, so that it is not chained to FFmpeg's error, which contains the URL.
    raise (AuthenticationError if is_rejected else UserError)(f"Cannot open {source.name}: {cause}.")


def _has_known_length(container: InputContainer) -> bool:
    """Return whether the server states a duration or a size. An HLS or DASH size is only that of the playlist."""
    return bool(container.duration or (container.size and container.format.name not in ("hls", "dash", "sdp")))


def _find_ca_file(settings: StreamSettings) -> str:
    """Return the trusted certificates' path. The one compiled into PyAV's FFmpeg exists only on Red Hat systems."""
    if ca_file := settings.ca_file or ssl.get_default_verify_paths().cafile:
        return ca_file
    import certifi

    return certifi.where()


def _download_hls_file(tls_options: Mapping[str, str], url: str, _flags: int, options: Mapping[str, str]) -> io.BytesIO:
    """Return a playlist, key or segment. FFmpeg's `data` demuxer passes the bytes through."""
    options = {**options, **tls_options, "protocol_whitelist": "https,http,tls,tcp,crypto,httpproxy"}
    content = io.BytesIO()
    with av.open(url, format="data", options=options, timeout=TIMEOUT_SECONDS) as container:
        for packet in container.demux():
            if content.write(bytes(packet)) and content.tell() > MAX_SEGMENT_BYTES:
                raise UserError(f"An HLS segment exceeds the limit of {MAX_SEGMENT_BYTES // 10**6} MB.")
    content.seek(0)
    return content


def _describe_failure(error: av.FFmpegError, url: str, settings: StreamSettings) -> str:
    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        return f"{error.strerror}. Check the user name and the password"
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or TLS_DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return f"its host or port is invalid. {ESCAPING_HINT}"
    if isinstance(error, av.HTTPNotFoundError):
        return f"{error.strerror}. Check the path"
    if isinstance(error, av.ProtocolNotFoundError):
        return f"the protocol {parts.scheme}:// is not supported. Use rtsp, rtsps, http or https"
    if isinstance(error, av.ExitError):
        cause = f"no data arrived within {TIMEOUT_SECONDS:g} s. Check the host and the port"
    elif error.errno in (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ETIMEDOUT):
        cause = f"{error.strerror}. Check the host and the port"
    elif "@" in parts.path + parts.query + parts.fragment:  # the parsed host may be a part of the credentials
        cause = str(error.strerror)
    elif host and (connection_cause := _diagnose_connection(parts.scheme, host, port, settings)):
        cause = connection_cause
    elif parts.scheme == "rtsp":
        cause = f"RTSP setup failed ({error.strerror}). Check the port, or set rtsp_transport= to udp or tcp"
    elif isinstance(error, av.InvalidDataError | av.EOFError):
        cause = "the response is not a video. Check the path"
    else:
        cause = str(error.strerror)
    return f"{cause}. {ESCAPING_HINT}" if "@" in parts.path + parts.query + parts.fragment else cause


def _diagnose_connection(scheme: str, host: str, port: int | None, settings: StreamSettings) -> str:
    """Repeat the name lookup and the TLS handshake, for whose failures FFmpeg reports only an I/O error."""
    try:
        socket.getaddrinfo(host, port)
        if scheme in TLS_DEFAULT_PORTS and port:
            context = ssl.create_default_context(cafile=_find_ca_file(settings))
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg is not strict either
            if not settings.tls_verify:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            with socket.create_connection((host, port), TIMEOUT_SECONDS) as connection:
                context.wrap_socket(connection, server_hostname=settings.tls_hostname or host).close()
    except socket.gaierror, UnicodeError:
        return "its host name cannot be resolved. Check the spelling"
    except ssl.SSLCertVerificationError as error:
        is_name_mismatch = "mismatch" in error.verify_message
        hint = (
            "Set tls_hostname= to the name in the certificate"
            if is_name_mismatch
            else "Set ca_file= to a PEM file with the camera's certificate or its issuer's"
        )
        reason = "it was issued for another host name" if is_name_mismatch else error.verify_message
        return f"its TLS certificate was rejected ({reason}). {hint}, or disable the check with tls_verify=false"
    except OSError as error:
        return f"the TLS handshake failed ({getattr(error, 'reason', None) or error}). Check the scheme and the port"
    return ""
