import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from posenet.data.validation import VALID, probe_image
from posenet.errors import UserError
from posenet.media.images import IMAGE_SUFFIXES, read_image, to_rgb_array

PIXELS = np.kron(np.array([[(220, 30, 30), (30, 220, 30), (30, 30, 220)]]), np.ones((16, 16, 1))).astype(np.uint8)
TILES = np.vstack([PIXELS, PIXELS // 3])  # it has no rotational or mirror symmetry
NOISE = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 255, (192, 192, 3), dtype=np.uint8), (0, 0), 1)


def assert_read_as(path, expected, tolerance=4):
    """Check the pixels from a path and from an unloaded and a loaded PIL image, and the size from `probe_image`."""
    for pixels in (read_image(path), to_rgb_array(Image.open(path)), to_rgb_array(Image.open(path).copy())):
        assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
        assert np.abs(pixels.astype(int) - expected)[8::16, 8::16].max() <= tolerance
    for decode in (False, True):
        assert probe_image(str(path), decode) == (VALID, *expected.shape[1::-1])


def encode_image(pixels, image_format="JPEG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def get_upright_tiles(orientation):
    return np.array(
        ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(TILES, "PNG", exif=build_exif(orientation)))))
    )


def build_png_chunk(chunk_type, content):
    return struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_orientation_is_applied(tmp_path, image_format, orientation):
    (tmp_path / "a").write_bytes(
        encode_image(
            TILES, image_format, exif=build_exif(orientation), **({} if image_format == "TIFF" else {"quality": 100})
        )
    )
    assert_read_as(tmp_path / "a", get_upright_tiles(orientation))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_heic_orientation_is_applied(tmp_path, orientation):
    heif = pillow_heif.from_bytes("RGB", TILES.shape[1::-1], TILES.tobytes())
    heif.save(tmp_path / "a.heic", exif=build_exif(orientation), quality=95, enc_params={"preset": "ultrafast"})
    assert_read_as(tmp_path / "a.heic", get_upright_tiles(orientation))


def test_png_exif_chunk_after_the_pixel_data_is_applied(tmp_path):
    data = encode_image(TILES, "PNG")
    (tmp_path / "a.png").write_bytes(data[:-12] + build_png_chunk(b"eXIf", build_exif(6)[6:]) + data[-12:])
    assert_read_as(tmp_path / "a.png", get_upright_tiles(6))


@pytest.mark.parametrize("tags", [{"exif": b"Exif\0\0junk"}, {"exif": build_exif(0)}, {"xmp": b'tiff:Orientation="6"'}])
def test_invalid_exif_and_xmp_orientations_are_ignored(tmp_path, tags):
    (tmp_path / "a.jpg").write_bytes(encode_image(TILES, quality=98, **tags))
    assert_read_as(tmp_path / "a.jpg", TILES)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *(("RGB", name) for name in ("é 1.JPG", "a.jfif", "a.jpe", "a.bmp", "a.ppm", "a.jp2")),
        *(("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("RGBA", "a.png"), ("RGBA", "a.webp"), ("P", "a.png"), ("P", "a.tif")),
    ],
)
def test_colour_modes_decode_to_the_same_pixels(tmp_path, mode, name):
    options = {} if name == "a.tif" else {"quality": 98}
    Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name, **options)
    assert (tmp_path / name).suffix.lower() in IMAGE_SUFFIXES
    assert_read_as(tmp_path / name, PIXELS)


@pytest.mark.parametrize(
    ("dtype", "white_level", "suffix"),
    [
        *((np.uint8, 255, ".png"), (np.uint16, 65535, ".png"), (np.uint16, 65535, ".pgm"), (">u2", 65535, ".tif")),
        *((np.int32, 255, ".tif"), (np.int32, 65535, ".tif"), (np.float32, 1, ".tif"), (np.float32, 255, ".tif")),
    ],
)
def test_grey_images_of_any_depth_become_8_bit_rgb(tmp_path, dtype, white_level, suffix):
    Image.fromarray((PIXELS[..., 0] * (white_level / 255)).astype(dtype)).save(tmp_path / f"a{suffix}")
    assert_read_as(tmp_path / f"a{suffix}", PIXELS[..., [0, 0, 0]], tolerance=0)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_colour_becomes_8_bit(tmp_path, name):
    cv2.imwrite(str(tmp_path / name), PIXELS[..., ::-1].astype(np.uint16) * 257)
    assert_read_as(tmp_path / name, PIXELS, tolerance=0)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "grey.pgm", "rgb.png", "rgb.tif", "rgb.ppm", "rgba.png"])
def test_sensor_depths_in_16_bit_files_match_the_8_bit_image(tmp_path, name, bit_depth):
    expected = TILES[..., [0, 0, 0]] if "grey" in name else TILES
    samples = np.rint(expected * ((2**bit_depth - 1) / 255)).astype(np.uint16)
    conversion = {"grey": cv2.COLOR_RGB2GRAY, "rgb": cv2.COLOR_RGB2BGR, "rgba": cv2.COLOR_RGB2BGRA}[name[:-4]]
    cv2.imwrite(str(tmp_path / name), cv2.cvtColor(samples, conversion))
    assert np.array_equal(read_image(tmp_path / name), expected)
    assert np.array_equal(to_rgb_array(Image.open(tmp_path / name)), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_colour_applies_orientation_once(suffix, orientation, tmp_path):
    data = cv2.imencode(suffix, TILES[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    if suffix == ".png":
        data = data[:33] + build_png_chunk(b"eXIf", build_exif(orientation)[6:]) + data[33:]
    else:  # replace the PlanarConfiguration entry, whose value is the default, with an Orientation entry
        data = data.replace(struct.pack("<2HIH", 284, 3, 1, 1), struct.pack("<2HIH", 274, 3, 1, orientation))
    (tmp_path / "a").write_bytes(data)
    assert_read_as(tmp_path / "a", get_upright_tiles(orientation), tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "defects"),
    [
        (np.uint16, 29315, 31015, (0, 65535)),  # centikelvin
        (np.uint16, 7800, 8310, (0, 16383)),  # raw 14-bit counts
        (np.float32, 20, 37, (np.nan, np.inf)),  # degrees Celsius
        (np.float32, -15, 30, (-np.inf, 900)),
        (np.int32, 293150, 310150, (0, 10**6)),  # millikelvin
    ],
)
def test_thermal_range_is_stretched_despite_defective_pixels(tmp_path, dtype, low, high, defects):
    expected = np.kron([[0, 51, 255], [102, 204, 153]], np.ones((16, 16))).astype(np.uint8)
    samples = (low + expected / 255 * (high - low)).astype(dtype)
    samples[3, 3], samples[20, 20] = defects
    Image.fromarray(samples).save(tmp_path / "a.tif")
    assert_read_as(tmp_path / "a.tif", np.dstack([expected] * 3), tolerance=1)


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (65535, 255), (np.nan, 0), (-3, 0), (1e9, 0)])
def test_constant_high_bit_depth_image_is_read(value, expected):
    assert (to_rgb_array(Image.fromarray(np.full((4, 4), value, np.float32))) == expected).all()


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_pixels_equal_opencvs_at_each_reduction(tmp_path, image_format, reduction):
    (tmp_path / "a").write_bytes(encode_image(NOISE[:96], image_format, exif=build_exif(6)))
    flags = cv2.IMREAD_COLOR_RGB | getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{reduction}", 0)
    assert np.array_equal(read_image(tmp_path / "a", reduction), cv2.imread(str(tmp_path / "a"), flags))


def test_trailing_bytes_are_ignored_and_truncation_raises(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8)).save(path)
    data, original = path.read_bytes(), read_image(path)
    path.write_bytes(data + b"trailer")
    assert np.array_equal(read_image(path), original)
    for corrupt_data in (data[: len(data) // 2], b"", b"text"):
        path.write_bytes(corrupt_data)
        with pytest.raises(UserError, match=r"a\.jpg is corrupt"):
            read_image(path)


@pytest.mark.parametrize(
    "modify_jpeg",
    [
        lambda data: data[:-2],
        lambda data: data[:-2] + bytes(500) + data[-2:],
        lambda data: data + bytes(500) + b"a motion photo's video",
        lambda data: data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
        lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2"),
        lambda data: data.replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0"),
    ],
    ids=["no end marker", "padding", "trailer", "gap in the header", "JFIF 2", "Samsung's scan header"],
)
def test_non_standard_jpeg_decodes_to_the_same_pixels(tmp_path, modify_jpeg):
    original = encode_image(NOISE)
    (tmp_path / "a.jpg").write_bytes(modify_jpeg(original))
    assert modify_jpeg(original) != original
    assert np.array_equal(read_image(tmp_path / "a.jpg"), Image.open(io.BytesIO(original)))


@pytest.mark.parametrize("options", [{"optimize": True}, {"progressive": True}])
def test_uniform_jpeg_encoded_as_zeros_is_valid(tmp_path, options):
    flat = np.vstack([NOISE[:16], np.full((1600, 192, 3), 128, np.uint8), NOISE[:16]])
    (tmp_path / "a.jpg").write_bytes(encode_image(flat, **options))
    assert_read_as(tmp_path / "a.jpg", np.array(Image.open(tmp_path / "a.jpg")))


@pytest.mark.parametrize("filler", [bytes(512), b"", b"\xff" * 512, np.random.default_rng(0).bytes(512)], ids=len)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_corrupt_pixel_data_raises(tmp_path, image_format, filler):
    data, path = encode_image(NOISE, image_format, quality=90), tmp_path / "a"
    for start in range(2000, 7000, 1000):
        path.write_bytes(data[:start] + filler + data[start + 512 :])
        for image in (path, Image.open(path)):
            with pytest.raises(UserError, match="a is corrupt"):
                to_rgb_array(image)
        assert probe_image(str(path), decode=True)[0] != VALID


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"\xff\x0a" + bytes(50), id="JPEG XL"),
        pytest.param(cv2.imencode(".hdr", np.ones((8, 8, 3), np.float32))[1].tobytes(), id="Radiance HDR"),
        pytest.param(cv2.imencode(".tif", np.ones((8, 8, 3), np.float32))[1].tobytes(), id="float RGB TIFF"),
        pytest.param(encode_image(PIXELS).replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), id="12-bit JPEG"),
        pytest.param(encode_image(PIXELS, "TGA"), id="TGA"),
        pytest.param(b"<!DOCTYPE html><title>Not found</title>", id="HTML"),
    ],
)
def test_unsupported_format_is_rejected(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.jpg .* unsupported format"):
        read_image(tmp_path / "a.jpg")


def test_camera_raw_file_is_not_read_as_its_thumbnail(tmp_path):
    (tmp_path / "a.dng").write_bytes(encode_image(PIXELS, "TIFF"))
    with pytest.raises(UserError, match=r"a\.dng is a camera raw file"):
        read_image(tmp_path / "a.dng")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixel_limit_is_checked_before_decoding(tmp_path):
    data = encode_image(PIXELS, "PNG")
    for side in (13_000, 30_000):  # Pillow's own limit is between these
        header = build_png_chunk(b"IHDR", struct.pack(">2I", side, side) + data[24:29])
        (tmp_path / f"{side}.png").write_bytes(data[:8] + header + data[33:])
    array = np.broadcast_to(np.uint8(0), (13_000, 13_000, 3))
    for image in (*tmp_path.iterdir(), Image.open(tmp_path / "13000.png"), array):
        with pytest.raises(UserError, match="limit of 150 megapixels"):
            to_rgb_array(image)
