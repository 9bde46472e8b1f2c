import errno
import resource
import shutil
from contextlib import closing, contextmanager

import av
import numpy as np
import pytest

from posenet.media.mp4 import Mp4Writer
from posenet.system.files import AppendOnlyFile

IRREGULAR_TIMES = [0, 0.1, 0.15, 0.7, 0.8, 2.0]
NOISE = np.random.default_rng(0).integers(0, 255, (60, 48, 64, 3), dtype=np.uint8)


def decode_video(path):
    with av.open(path) as video:
        return list(video.decode(video=0))


@contextmanager
def limit_file_size(size):
    """Make a write beyond `size` bytes partial and the next one fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_video_preserves_irregular_timing_odd_sizes_and_colours(tmp_path):
    with closing(Mp4Writer(tmp_path / "a.mp4", 10, 51, 33)) as writer:
        for time in IRREGULAR_TIMES:
            writer.write(np.full((33, 51, 3), (200, 30, 90), np.uint8), time)
    frames = decode_video(tmp_path / "a.mp4")
    assert [frame.time for frame in frames] == pytest.approx(IRREGULAR_TIMES)
    assert frames[0].to_ndarray(format="rgb24")[10, 10].tolist() == pytest.approx([200, 30, 90], abs=4)
    assert (frames[0].colorspace, frames[0].color_primaries, frames[0].color_trc, frames[0].color_range) == (1, 1, 1, 1)
    luma = 16 + 219 * np.dot([0.2126, 0.7152, 0.0722], [200, 30, 90]) / 255  # BT.709's
    assert frames[0].to_ndarray()[10, 10] == pytest.approx(luma, abs=2)
    content = (tmp_path / "a.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"avcC") < content.index(b"colr") < content.index(b"mdat")
    assert b"moof" not in content
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


@pytest.mark.parametrize(("size", "expected_size"), [((16_400, 32), (16_384, 32)), ((3, 40_001), (2, 16_384))])
def test_video_over_the_h264_size_limit_is_scaled(tmp_path, caplog, size, expected_size):
    with closing(Mp4Writer(tmp_path / "a.mp4", 10, *size)) as writer:
        writer.write(np.zeros((*size[::-1], 3), np.uint8), 0)
    assert [(frame.width, frame.height) for frame in decode_video(tmp_path / "a.mp4")] == [expected_size]
    assert "a.mp4 is scaled" in caplog.text


@pytest.mark.parametrize("fps", [1e-6, 90_000])
def test_extreme_frame_rates_are_encoded(tmp_path, fps):
    with closing(Mp4Writer(tmp_path / "a.mp4", fps, 64, 48)) as writer:
        for index in range(3):
            writer.write(NOISE[index], index / fps)
    assert len(decode_video(tmp_path / "a.mp4")) == 3


def test_unclosed_video_is_decodable(tmp_path):
    with closing(Mp4Writer(tmp_path / "a.mp4", 10, 64, 48)) as writer:
        for index, image in enumerate(NOISE):
            writer.write(image, index / 10)
        shutil.copy(tmp_path / "a.mp4", tmp_path / "killed.mp4")
    times = [frame.time for frame in decode_video(tmp_path / "killed.mp4")]
    assert len(times) >= len(NOISE) - 3
    assert times == pytest.approx(np.arange(len(times)) / 10)


@pytest.mark.parametrize("max_bytes", [20_000, 20_700, 31_000])
def test_video_is_decodable_after_a_full_disk(tmp_path, max_bytes):
    with (
        limit_file_size(max_bytes),
        pytest.raises(OSError, match=r"a\.mp4"),
        closing(Mp4Writer(tmp_path / "a.mp4", 10, 64, 48)) as writer,
    ):
        for index, image in enumerate(NOISE):
            writer.write(image, index / 10)
    assert 3 < len(decode_video(tmp_path / "a.mp4")) < len(NOISE)
    assert (tmp_path / "a.mp4").stat().st_size > 0.8 * max_bytes


def test_failed_defragmentation_keeps_every_frame(tmp_path):
    writer = Mp4Writer(tmp_path / "a.mp4", 10, 64, 48)
    for index, image in enumerate(NOISE):
        writer.write(image, index / 10)
    (tmp_path / ".a.partial.mp4").symlink_to(tmp_path / "absent/a.mp4")
    writer.close()
    assert len(decode_video(tmp_path / "a.mp4")) == len(NOISE)
    assert b"moof" in (tmp_path / "a.mp4").read_bytes()


def test_append_only_file_discards_a_partial_write(tmp_path):
    with closing(AppendOnlyFile(tmp_path / "a")) as file, limit_file_size(10), pytest.raises(OSError) as failure:
        for _ in range(3):
            file.append(b"abc\n")
    assert (failure.value.errno, (tmp_path / "a").read_text()) == (errno.EFBIG, "abc\nabc\n")
