import struct
import threading
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from posenet.errors import UserError
from posenet.media.images import read_image
from tests.support import write_video
from tests.video.reading import read_frames

COLOURS = [[(220, 30, 30), (30, 220, 30), (30, 30, 220)], [(20, 20, 20), (235, 235, 235), (200, 160, 40)]]
TILES = np.kron(COLOURS, np.ones((16, 16, 1))).astype(np.uint8)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
def test_video_file_yields_every_frame(tmp_path, suffix):
    frames = list(read_frames(write_video(tmp_path / f"a{suffix}", np.arange(40) / 10)))
    assert [round(frame.image[4:12, 4:12].mean() / 5) for frame in frames] == list(range(40))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_truncated_file_yields_readable_frames_then_raises(tmp_path, suffix):
    options = {"movflags": "faststart"} if suffix == ".mp4" else None
    path = write_video(tmp_path / f"a{suffix}", np.arange(40) / 10, options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frames = []
    with pytest.raises(UserError, match="truncated"):
        frames.extend(read_frames(path))
    assert 10 < len(frames) < 40


def write_timed_video(path, frame_indices, codec="libx264", ticks_per_frame=1, start_seconds=0):
    """Write 25 fps video with B-frames. A gap in `frame_indices` is a gap in time."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, {"bf": "2"})
        stream.cctx.width = stream.cctx.height = 64
        stream.time_base = Fraction(1, 25 * ticks_per_frame)
        for index in frame_indices:
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), index % 200, np.uint8))
            frame.pts = index + round(25 * start_seconds)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("frame_indices", [range(20), [*range(9), *range(14, 25)]], ids=["constant", "gap"])
@pytest.mark.parametrize("codec", ["libx264", "mpeg4", "mpeg2video"])
@pytest.mark.parametrize("suffix", [".avi", ".asf", ".mkv", ".mp4", ".ts"])
def test_b_frames_have_their_presentation_times(tmp_path, suffix, codec, frame_indices):
    frames = read_frames(write_timed_video(tmp_path / f"a{suffix}", frame_indices, codec))
    assert [25 * frame.time for frame in frames] == pytest.approx(list(frame_indices))


def test_avi_ticks_are_not_counted_as_frames(tmp_path):
    frames = list(read_frames(write_timed_video(tmp_path / "a.avi", range(20), ticks_per_frame=24)))
    assert [25 * frame.time for frame in frames] == pytest.approx(list(range(20)))
    assert frames[0].fps == 25


@pytest.mark.parametrize("seconds_before_wrap", [1, 100])
def test_mpeg_ts_clock_wrap_is_not_truncation(tmp_path, seconds_before_wrap):
    frame_indices = [*range(20), *range(25 * seconds_before_wrap, 25 * seconds_before_wrap + 20)]
    path = write_timed_video(tmp_path / "a.ts", frame_indices, start_seconds=2**33 / 90_000 - seconds_before_wrap)
    assert [25 * frame.time for frame in read_frames(path)] == pytest.approx(frame_indices)


@pytest.mark.parametrize("first_start_seconds", [30, 5000])
def test_time_continues_after_a_clock_reset(tmp_path, first_start_seconds):
    first = write_timed_video(tmp_path / "1.ts", range(10), start_seconds=first_start_seconds)
    second = write_timed_video(tmp_path / "2.ts", [0, 1, 2, 7, 8])
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert [25 * frame.time for frame in read_frames(tmp_path / "joined.ts")] == pytest.approx([*range(13), 17, 18])


@pytest.mark.parametrize(("offset", "gain"), [(0, 4), (0, 16), (0, 257), (29_000, 6)])
@pytest.mark.parametrize("pixel_format", ["gray16le", "rgb48le"])
def test_16_bit_video_frame_equals_the_same_image(tmp_path, pixel_format, offset, gain):
    samples = (TILES[..., 0] if pixel_format == "gray16le" else TILES).astype(np.uint16) * gain + offset
    cv2.imwrite(str(tmp_path / "a.png"), samples if samples.ndim == 2 else samples[..., ::-1])
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *samples.shape[:2], pixel_format
        container.mux(stream.encode(av.VideoFrame.from_ndarray(samples, format=pixel_format)) + stream.encode())
    (frame,) = read_frames(tmp_path / "a.mkv")
    assert np.array_equal(frame.image, read_image(tmp_path / "a.png"))
    assert np.ptp(frame.image) > 200


def encode_video(
    path, image=TILES, frame_count=2, codec="libx264", fps=10, configure_stream=lambda stream: None, **conversion
):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, fps, {"x265-params": "log-level=none"} if codec == "libx265" else {})
        stream.codec_context.height, stream.codec_context.width = image.shape[:2]
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        configure_stream(stream)
        for number in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image)).reformat(
                format=stream.codec_context.pix_fmt, **conversion
            )
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def assert_frames_equal(path, expected):
    for frame in read_frames(path):
        assert frame.image.shape == expected.shape
        assert np.abs(frame.image.astype(int) - expected)[8::16, 8::16].max() <= 8


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("rotation_count", range(4))
@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_display_matrix_is_applied(tmp_path, suffix, rotation_count, is_flipped):
    path = encode_video(
        tmp_path / f"a{suffix}",
        configure_stream=lambda s: s.set_display_rotation(90 * rotation_count, hflip=is_flipped),
    )
    assert_frames_equal(path, np.rot90(TILES, rotation_count)[:, :: -1 if is_flipped else 1])


@pytest.mark.parametrize(("name", "rotation_count"), [("a.mp4", 0), ("a.mp4", 1), ("a.ts", 0), ("a.h264", 0)])
@pytest.mark.parametrize("aspect", [Fraction(2), Fraction(1, 2)])
def test_sample_aspect_ratio_is_applied(tmp_path, name, rotation_count, aspect):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = aspect
        stream.set_display_rotation(90 * rotation_count)

    stored = cv2.resize(TILES, None, fx=float(1 / aspect), fy=1, interpolation=cv2.INTER_NEAREST)
    assert_frames_equal(
        encode_video(tmp_path / name, stored, configure_stream=configure_stream), np.rot90(TILES, rotation_count)
    )


@pytest.mark.parametrize(("colour_space", "colour_range"), [(1, 1), (1, 2), (5, 2), (9, 1)])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
def test_colour_space_and_range_tags_are_applied(tmp_path, name, codec, colour_space, colour_range):
    def configure_stream(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = colour_space, colour_range

    assert_frames_equal(
        encode_video(
            tmp_path / name,
            codec=codec,
            configure_stream=configure_stream,
            dst_colorspace=colour_space,
            dst_color_range=colour_range,
        ),
        TILES,
    )


@pytest.mark.parametrize("fps", [10, 50])
@pytest.mark.parametrize(("name", "codec"), [("a.264", "libx264"), ("a.hevc", "libx265"), ("a.m2v", "mpeg2video")])
def test_raw_stream_keeps_its_frame_rate(tmp_path, name, codec, fps):
    image = np.tile(TILES, (4, 4, 1))  # x265 crashes on tiny frames
    frames = list(read_frames(encode_video(tmp_path / name, image, frame_count=6, codec=codec, fps=fps)))
    assert [(frame.time, frame.fps) for frame in frames] == [(pytest.approx(i / fps), fps) for i in range(6)]


def test_missing_frame_rate_logs_the_default(tmp_path, caplog):
    assert [frame.time for frame in read_frames(encode_video(tmp_path / "a.mjpeg", codec="mjpeg"))] == [0, 0.04]
    assert "assume 25 fps" in caplog.text


def test_protocol_like_file_name_and_non_utf8_title_are_accepted(tmp_path):
    path = encode_video(
        tmp_path / "a.mkv", configure_stream=lambda stream: stream.container.metadata.update(title="camera")
    )
    (tmp_path / "pipe:100%d.mkv").write_bytes(path.read_bytes().replace(b"camera", b"cam\xe9ra"))
    assert_frames_equal(tmp_path / "pipe:100%d.mkv", TILES)


def test_unsupported_codec_is_not_reported_as_corruption(tmp_path):
    path = encode_video(tmp_path / "a.avi", codec="mpeg4")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"QQQQ").replace(b"\0\0\1", b"\1\1\1"))
    with pytest.raises(UserError, match="unsupported video codec"):
        next(read_frames(path))


def test_pixel_limit_applies_to_video(tmp_path):
    Image.new("P", (8, 8)).save(path := tmp_path / "a.gif")
    path.write_bytes(path.read_bytes()[:6] + struct.pack("<2H", 13_000, 13_000) + path.read_bytes()[10:])
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W13000 H13000 F25:1\nFRAME\n")
    (tmp_path / "b.y4m").write_bytes(b"YUV4MPEG2 W200 H200 F25:1 A5000:1 Cmono\nFRAME\n" + bytes(200 * 200))
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match="limit of 150 megapixels"):
            next(read_frames(path))


def test_multi_page_tiff_logs_a_warning(tmp_path, caplog):
    Image.fromarray(TILES).save(tmp_path / "a.tif", append_images=[Image.new("RGB", (48, 32))] * 2)
    assert_frames_equal(tmp_path / "a.tif", TILES)
    assert "first of the 3 images" in caplog.text


@pytest.mark.parametrize("name", ["exif6_avif.avif", "hflip.mp4", "sar2.mp4", "cam.m2ts", "chrome.jfif"])
def test_real_files_decode_to_the_reference_image(assets, name):
    actual, expected = (next(read_frames(assets / "data/media" / file)).image for file in (name, "ref.png"))
    assert np.abs(actual.astype(int) - expected).mean() < 10


def test_webcam_opens_in_the_calling_thread_yields_rgb_and_is_released(monkeypatch):
    events = []

    class Camera:
        def __init__(self, number):
            events.append(threading.current_thread())
            self.isOpened, self.get, self.release = lambda: number == 0, lambda _: 30, lambda: events.append("released")
            self.read = lambda: (True, np.full((4, 4, 3), (1, 2, 3), np.uint8))

    monkeypatch.setattr("cv2.VideoCapture", Camera)
    frames = read_frames(0)
    assert next(frames).image[0, 0].tolist() == [3, 2, 1]
    frames.close()
    assert events == [threading.current_thread(), "released"]
    with pytest.raises(UserError, match="Cannot open webcam 1"):
        next(read_frames("1"))
