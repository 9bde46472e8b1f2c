"""Decoding of video files and network streams to upright RGB frames with presentation times."""

import logging
import math
from collections.abc import Generator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from posenet.config.schema import DEFAULT_FPS
from posenet.errors import UserError
from posenet.media.images import MAX_IMAGE_PIXELS, Orientation, convert_to_rgb8, validate_image_size

log = logging.getLogger(__name__)
DECODER_LIMITS = {"max_pixels": str(MAX_IMAGE_PIXELS)}
# These store no presentation timestamps, and those that FFmpeg generates are wrong for B-frames.
DECODE_ORDER_FORMATS = ("avi", "asf", "mxf")
# These store no duration. FFmpeg estimates it from the last packets that are present.
UNSTATED_DURATION_FORMATS = ("mpegts", "mpeg")
MAX_JITTER_SECONDS = 1.0  # a larger backward step is a clock reset
MAX_GAP_SECONDS = 3600.0  # FFmpeg takes an MPEG clock reset for a wrap, and reports a forward step of up to 26.5 hours
DURATION_TOLERANCE_SECONDS = 0.25


class Frame(NamedTuple):
    image: np.ndarray  # (H, W, 3) uint8 RGB
    number: int  # from 0, including frames that were dropped or skipped
    time: float | None  # seconds from the first frame; None for an image file
    fps: float = DEFAULT_FPS  # the nominal frame rate, after subsampling
    total_frames: int | None = None  # after subsampling, if the container states it
    timestamp: datetime | None = None  # when a camera's frame arrived, in UTC


def open_video(path: Path, name: str) -> InputContainer:
    try:
        return av.open(path, options=DECODER_LIMITS)
    except av.FFmpegError as error:
        hint = " It is truncated, or not a video." if isinstance(error, av.InvalidDataError | av.EOFError) else ""
        raise UserError(f"Cannot open {name}: {error.strerror}.{hint}") from error


def decode_frames(container: InputContainer, name: str, every: int, *, is_url: bool = False) -> Generator[Frame]:
    """Yield one frame in `every`, and close `container`. `name` identifies the video in messages.

    A corrupt or truncated video yields its readable frames and then raises UserError.
    """
    with container:
        stream = _select_video_stream(container, name)
        clock, converter = _StreamClock(stream), _FrameConverter(stream, name)
        if not clock.has_stated_fps and (not is_url or container.size):
            log.warning(f"{name} states no frame rate, so its frame times assume {clock.fps:g} fps.")
        total_frames, frame_count, problem = math.ceil(clock.frame_count / every) or None, 0, ""
        try:
            for packet in container.demux():
                clock.record_packet(packet)
                if packet.stream is not stream:
                    continue
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError:
                    frames, problem = [], f"is corrupt near frame {frame_count}"
                for frame in frames:
                    time = clock.compute_time(frame)
                    if frame_count % every == 0:
                        yield Frame(converter.convert_frame(frame), frame_count, time, clock.fps / every, total_frames)
                    frame_count += 1
        except av.FFmpegError as error:
            problem = f"cannot be read further ({error.strerror})"
        problem = clock.describe_truncation() or problem
        if not frame_count and not stream.codec_context.width:  # FFmpeg resets a frame size that it has rejected
            problem = f"is corrupt, or exceeds the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels"
    if problem or not frame_count:
        hint = "If it is a recording, download it and pass the file" if is_url else "Copy it again"
        raise UserError(f"{name} {problem or 'has no frames'}. {frame_count} frames were read. {hint}.")


def _select_video_stream(container: InputContainer, name: str) -> av.VideoStream:
    """Return the first video stream, with cover art as the last choice."""
    streams = sorted(container.streams.video, key=lambda stream: Disposition.attached_pic in stream.disposition)
    if not streams:
        raise UserError(f"{name} has no video stream. Pass a video or an image.")
    if not (codec := streams[0].codec_context):
        raise UserError(f"{name} uses an unsupported video codec. Convert it to H.264.")
    validate_image_size(name, codec.width, codec.height)
    codec.options = dict(DECODER_LIMITS)
    return streams[0]


class _FrameConverter:
    """Converts the frames of one stream to upright uint8 RGB with square pixels."""

    def __init__(self, stream: av.VideoStream, name: str) -> None:
        self._name, self._pixel_aspect_ratio = name, float(stream.sample_aspect_ratio or 1)
        self._reformatter = VideoReformatter()  # VideoFrame.reformat would initialise one for each frame
        self._orientation: Orientation | None = None
        self._pixel_format = "rgb24"

    def convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        # Side data is read only once, because it creates a reference cycle that delays freeing the frame.
        if self._orientation is None:
            self._orientation, self._pixel_format = Orientation(), _select_pixel_format(frame.format)
            if matrix := frame.side_data.get("DISPLAYMATRIX"):
                self._orientation = Orientation.from_display_matrix(np.frombuffer(bytes(matrix), np.int32))
        width = max(round(frame.width * self._pixel_aspect_ratio), 1)
        validate_image_size(self._name, width, frame.height)
        pixels = self._reformatter.reformat(frame, width, frame.height, self._pixel_format).to_ndarray()
        pixels = pixels if pixels.dtype == np.uint8 else convert_to_rgb8(pixels)
        return np.ascontiguousarray(self._orientation.make_upright(pixels))


def _select_pixel_format(source_format: av.VideoFormat) -> str:
    """Return a 16-bit format for sensor data, whose range is unknown, and rgb24 for all else, such as 10-bit YUV."""
    bit_depth = source_format.components[0].bits
    if bit_depth > 8 and source_format.name.startswith(("gray", "ya")):
        return "gray16le"
    return "rgb48le" if bit_depth == 16 and source_format.is_rgb else "rgb24"


class _StreamClock:
    """Converts the timestamps of one video stream to strictly increasing seconds from its first frame."""

    def __init__(self, stream: av.VideoStream) -> None:
        container, self._time_base = stream.container, float(stream.time_base)
        assert isinstance(container, InputContainer)
        format_name, flags = container.format.name, Flags(container.format.flags)
        self._is_raw, self._may_wrap = Flags.no_timestamps in flags, Flags.ts_discont in flags
        self._uses_dts = format_name in DECODE_ORDER_FORMATS
        if self._is_raw:  # FFmpeg substitutes 25 fps for the missing container's rate
            fps = None if stream.cctx.name == "mjpeg" else stream.cctx.framerate
        else:  # an AVI header counts time-base ticks, of which a frame may last many
            fps = stream.guessed_rate if format_name == "avi" else stream.average_rate or stream.guessed_rate
        self.has_stated_fps, self.fps = bool(fps), float(fps or DEFAULT_FPS)
        self.frame_count, self._duration = stream.frames, (container.duration or 0) / av.time_base
        if format_name == "avi":  # FFmpeg shortens the duration of a truncated AVI, but not the tick count
            self._duration = stream.frames * self._time_base
            self.frame_count = round(self._duration * self.fps)
        elif self._is_raw or format_name in UNSTATED_DURATION_FORMATS:
            self._duration = 0
        self._origin: float | None = None
        self._last_time, self._packets_start, self._packets_end = -1 / self.fps, 0.0, -math.inf

    def compute_time(self, frame: av.VideoFrame) -> float:
        """Return the time of the next decoded `frame`. Without a usable timestamp it advances by one frame period."""
        time, timestamp = self._last_time + 1 / self.fps, frame.dts if self._uses_dts else frame.pts
        if timestamp is not None and not self._is_raw:
            seconds = timestamp * self._time_base
            step = 0 if self._origin is None else seconds - self._origin - self._last_time
            if self._origin is None or step < -MAX_JITTER_SECONDS or (self._may_wrap and step > MAX_GAP_SECONDS):
                self._origin = seconds - time
            elif step > self._time_base / 2:
                time = seconds - self._origin
        self._last_time = time
        return time

    def record_packet(self, packet: av.Packet) -> None:
        """Extend the interval that has been read by a `packet` of any stream."""
        if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
            time_base = float(packet.time_base)
            self._packets_start = min(self._packets_start, timestamp * time_base)  # negative before a clock wrap
            self._packets_end = max(self._packets_end, (timestamp + (packet.duration or 0)) * time_base)

    def describe_truncation(self) -> str:
        """Return a message if the recorded packets end before the stated duration, and otherwise an empty string."""
        read_seconds = max(self._packets_end - self._packets_start, 0)
        if read_seconds + max(DURATION_TOLERANCE_SECONDS, 1.5 / self.fps) >= self._duration:
            return ""
        return f"is truncated: it ends at {read_seconds:.1f} of {self._duration:.1f} s"
