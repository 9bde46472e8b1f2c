"""Encoding of H.264 MP4 files that keep the source's timing, play in a browser and survive a killed process."""

import contextlib
import io
import logging
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from posenet.system.files import AppendOnlyFile, write_atomically

log = logging.getLogger(__name__)
TIME_BASE = Fraction(1, 90_000)
MAX_SIDE = 16384  # x264's limit, in pixels
MIN_FPS = 1 / 1001  # the nominal frame rate only guides rate control, because each frame has a timestamp
# An unfragmented MP4 does not play without the index that is written last. With these flags each frame is indexed.
MUXER_OPTIONS = {"movflags": "empty_moov+frag_every_frame+default_base_moof+skip_trailer", "flush_packets": "1"}
# Without B-frames, every player preserves irregular frame intervals.
ENCODER_OPTIONS = {"preset": "superfast", "crf": "23", "bf": "0"}


class Mp4Writer:
    """Writes a fragmented MP4, which is playable at any time, and defragments it in `close`."""

    def __init__(self, path: Path, fps: float, width: int, height: int) -> None:
        self._file, self._buffer = AppendOnlyFile(path), io.BytesIO()
        self._has_failed, self._last_pts, self._reformatter = False, -1, VideoReformatter()
        sink: Any = SimpleNamespace(write=self._buffer.write)  # it has no `seek`, so the muxer only appends
        self._container = av.open(sink, "w", format="mp4", options=MUXER_OPTIONS)
        nominal_fps = Fraction(max(fps, MIN_FPS)).limit_denominator(1001)
        self._stream = self._container.add_stream("libx264", nominal_fps, ENCODER_OPTIONS)
        if (scale := MAX_SIDE / max(width, height)) < 1:
            width, height = max(round(width * scale), 1), max(round(height * scale), 1)
            log.warning(f"{path.name} is scaled to {width}x{height}, H.264's limit. The coordinates are not scaled.")
        self._size = width + width % 2, height + height % 2  # yuv420p needs even sides
        codec = self._stream.codec_context
        codec.width, codec.height, codec.pix_fmt = *self._size, "yuv420p"
        codec.time_base = TIME_BASE
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709

    def write(self, image: np.ndarray, time: float) -> None:
        """Append an (H, W, 3) uint8 RGB `image` that is presented `time` seconds from the start."""
        if image.shape[0] % 2 or image.shape[1] % 2:
            image = np.pad(image, ((0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)), mode="edge")
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(image, format="rgb24"),
            *self._size,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        frame.pts = self._last_pts = max(round(time / TIME_BASE), self._last_pts + 1)
        frame.time_base = TIME_BASE
        self._container.mux(self._stream.encode(frame))
        self._flush_buffer()

    def close(self) -> None:
        with contextlib.closing(self._file):
            with self._container:
                self._container.mux(self._stream.encode())
            self._flush_buffer()
        with contextlib.suppress(OSError, av.FFmpegError):  # without disk space for a copy, the fragmented file remains
            _defragment_file(self._file.path)

    def _flush_buffer(self) -> None:
        """Append the muxed bytes to the file, unless an earlier append failed: later frames reference the lost one."""
        if not self._has_failed:
            self._has_failed = True
            self._file.append(self._buffer.getvalue())
            self._has_failed = False
        self._buffer.truncate(self._buffer.seek(0))


def _defragment_file(path: Path) -> None:
    """Remux `path` into an unfragmented MP4, in which every player and editor can seek."""
    with (
        write_atomically(path) as temporary_path,
        av.open(path) as source,
        av.open(temporary_path, "w", format="mp4", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)
