"""Decoding of image files and PIL images to upright uint8 RGB arrays, and encoding of such arrays."""

import io
import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from posenet.errors import UserError

ImageLike = str | Path | np.ndarray | Image.Image

# The most common formats come first, because Pillow imports the other plugins only when it reaches them.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".mpo"),
    "PNG": (".png",),
    "BMP": (".bmp", ".dib"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "GIF": (),  # a .gif file is read as a video
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2", ".j2k"),
    "HEIF": (".heic", ".heif", ".hif"),
}
IMAGE_SUFFIXES = {suffix for suffixes in FORMATS.values() for suffix in suffixes}
# Most of these are TIFF containers, of which Pillow would decode only the thumbnail.
CAMERA_RAW_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"}
MAX_IMAGE_PIXELS = 150 * 10**6
MAX_IMAGE_SIDE = 10**6  # libpng's limit
REDUCTION_FACTORS = (1, 2, 4, 8)

# The maxima of normalised floats and of 8-, 10-, 12-, 14- and 16-bit sensors. A file does not state which applies.
WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
MIN_RANGE_FRACTION = 0.5

JPEG_END_MARKER = b"\xff\xd9"
JPEG_END_OF_BLOCK = b"\0"
MAX_JPEG_PADDING_BYTES = 8  # hardware encoders leave a few bytes before a marker
ZERO_RUN = bytes(128)
# The symbol whose code is all zeros in the luma's AC Huffman table, which may share a segment with the DC table.
ZERO_CODED_SYMBOL = re.compile(rb"\xff\xc4..(?:\0.{28})?\x10.{16}(.)", re.DOTALL)


class CorruptImageError(UserError):
    pass


class UnsupportedImageError(UserError):
    pass


class ImageTooLargeError(UserError):
    pass


class Orientation(NamedTuple):
    """The operations that make stored pixels upright, applied in this order."""

    transposes: bool = False
    flips_x: bool = False
    flips_y: bool = False

    @classmethod
    def from_display_matrix(cls, matrix: np.ndarray) -> Orientation:
        """Return the orientation nearest to a video's nine-value `matrix`, which maps (x, y) to (ax + cy, bx + dy)."""
        (a, b), (c, d) = matrix.reshape(3, 3)[:2, :2].tolist()
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def make_upright(self, image: np.ndarray) -> np.ndarray:
        """Return `image` transposed and flipped. OpenCV does this several times as fast as Pillow or NumPy."""
        image = cv2.transpose(image) if self.transposes else image
        if self.flips_x or self.flips_y:
            image = cv2.flip(image, -1 if self.flips_x and self.flips_y else int(self.flips_x))
        return image


EXIF_ORIENTATIONS = {
    2: Orientation(flips_x=True),
    3: Orientation(flips_x=True, flips_y=True),
    4: Orientation(flips_y=True),
    5: Orientation(transposes=True),
    6: Orientation(transposes=True, flips_x=True),
    7: Orientation(transposes=True, flips_x=True, flips_y=True),
    8: Orientation(transposes=True, flips_y=True),
}


def read_image(path: Path, reduction: int = 1) -> np.ndarray:
    """Return the upright (H, W, 3) uint8 RGB image, with both sides divided by `reduction` and rounded up.

    `reduction` is one of REDUCTION_FACTORS, at which a JPEG decodes faster.
    """
    try:
        with path.open("rb") as file, open_image(file, path) as image:
            return _decode_image(image, path, reduction)
    except OSError as error:
        raise UserError(f"Cannot read the image {path}: {error.strerror}. Check the path.") from error


def to_rgb_array(image: ImageLike) -> np.ndarray:
    """Return a path or a PIL image decoded to upright (H, W, 3) uint8 RGB, or such an array after validating it."""
    if isinstance(image, str | Path):
        return read_image(Path(image).expanduser())
    if isinstance(image, Image.Image):
        validate_image_size("The PIL image", *image.size)
        return _decode_image(image, getattr(image, "filename", "") or "from PIL")
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size):
        actual = f"{image.dtype} {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UserError(f"An image must be a path, a PIL image or a (height, width, 3) uint8 RGB array, not {actual}.")
    validate_image_size("The array", image.shape[1], image.shape[0])
    return image


def write_image(path: Path, image: np.ndarray) -> None:
    """Encode an (H, W, 3) uint8 RGB `image` in the format that the suffix of `path` names."""
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes())


def open_image(file: BinaryIO, path: str | Path) -> Image.Image:
    """Return a PIL image of which only the header is read. The content determines the format, not the suffix."""
    if Path(path).suffix.lower() in CAMERA_RAW_SUFFIXES:
        raise UnsupportedImageError(f"{path} is a camera raw file, which is not supported. Convert it to JPEG or PNG.")
    is_heif_container = file.read(8)[4:] == b"ftyp"
    if is_heif_container:
        from pillow_heif import register_heif_opener

        register_heif_opener()
    try:
        image = Image.open(file, formats=[name for name in FORMATS if name != "HEIF" or is_heif_container])
    except Image.DecompressionBombError:
        raise _build_size_error(path) from None
    except Exception as error:  # Pillow's plugins raise many error types
        raise _build_decoding_error(path, "its header cannot be parsed") from error
    validate_image_size(path, *image.size)
    return image


def count_pages(path: Path) -> int:
    """Return the number of images in a TIFF stack or an animation. A JPEG's previews and depth maps do not count."""
    if path.suffix.lower() in FORMATS["JPEG"]:
        return 1
    with path.open("rb") as file, open_image(file, path) as image:
        try:
            return getattr(image, "n_frames", 1)
        except Exception:  # the file is corrupt after its first image
            return 1


def read_exif_orientation(image: Image.Image) -> Orientation:
    """Return the orientation in the EXIF data. Pillow reports an AVIF's there, and applies a TIFF's or HEIC's."""
    # getexif() would fall back on XMP, where editors leave stale values that browsers ignore.
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif") or b"")
        return EXIF_ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation, 1), Orientation())
    except SyntaxError, ValueError, struct.error:  # image viewers also ignore malformed EXIF data
        return Orientation()


def validate_image_size(name: object, width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise _build_size_error(f"{name} ({width}x{height})")


def convert_to_rgb8(samples: np.ndarray) -> np.ndarray:
    """Convert high-bit-depth (H, W) or (H, W, 3) `samples` to (H, W, 3) uint8.

    Zero maps to 0 and the smallest sufficient white level to 255. If the samples span less than MIN_RANGE_FRACTION of
    that interval or exceed it, as thermal data does, their minimum and maximum map to 0 and 255 instead.
    """
    if samples.dtype != np.uint16:
        samples = samples.astype(np.float32)
        is_finite = np.isfinite(samples)
        samples[~is_finite] = samples[is_finite].min() if is_finite.any() else 0
    filtered = cv2.medianBlur(samples, 3)  # dead and hot pixels must not determine the range
    low, high = float(filtered.min()), float(filtered.max())
    if low == high:
        low, high = float(samples.min()), float(samples.max())
    white = next((level for level in WHITE_LEVELS if high <= level), None)
    if white and low >= 0 and (high - low >= MIN_RANGE_FRACTION * white or high == low):
        low, high = 0, white
    scale = 255 / (high - low or 1)
    pixels = cv2.addWeighted(samples, scale, samples, 0, -low * scale, dtype=cv2.CV_8U)  # rounds and saturates
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels


def _build_size_error(name: object) -> ImageTooLargeError:
    limits = f"{MAX_IMAGE_PIXELS // 10**6} megapixels or {MAX_IMAGE_SIDE:,} pixels per side"
    return ImageTooLargeError(f"{name} exceeds the limit of {limits}. Downscale or tile it.")


def _build_decoding_error(name: object, reason: str) -> CorruptImageError:
    return CorruptImageError(
        f"The image {name} is corrupt or in an unsupported format ({reason}). Replace it with a valid JPEG or PNG."
    )


def _decode_image(image: Image.Image, name: object, reduction: int = 1) -> np.ndarray:
    try:
        pixels, data = None, _read_encoded_bytes(image)
        if data and isinstance(image, JpegImageFile):
            pixels = _decode_jpeg(image, data, reduction)
        elif data:
            Image.open(io.BytesIO(data)).verify()  # decoding a PNG does not verify its checksums
        samples = _decode_16_bit_colour(data) if data and _is_16_bit_colour(image) else None
        if pixels is None:
            image.load()  # this also reads an EXIF chunk that follows a PNG's pixels
    except Exception as error:  # Pillow's plugins raise many error types
        raise _build_decoding_error(name, str(error).strip()) from error
    if pixels is None:
        pixels = _convert_to_rgb(image) if samples is None else convert_to_rgb8(samples)
        if reduction > 1:
            size = [-(-side // reduction) for side in image.size]
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR_EXACT)
    return read_exif_orientation(image).make_upright(pixels)


def _read_encoded_bytes(image: Image.Image) -> bytes | None:
    """Return the file of a JPEG, PNG or 16-bit colour `image`, or None once it is loaded, drafted or seeked."""
    if not (isinstance(image, ImageFile) and image.fp and image.tile) or image.decoderconfig or image.tell():
        return None
    if image.format not in ("JPEG", "MPO", "PNG") and not _is_16_bit_colour(image):
        return None
    image.fp.seek(0)
    return image.fp.read()


def _convert_to_rgb(image: Image.Image) -> np.ndarray:
    """Return the loaded `image` as (H, W, 3) uint8. The alpha channel is discarded."""
    if image.mode[0] in "IF":  # Pillow would clip these modes at 255
        return convert_to_rgb8(np.asarray(image))
    if image.mode == "P":  # Pillow warns if a palette with transparency is converted directly to RGB
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _is_16_bit_colour(image: Image.Image) -> bool:
    """Return whether Pillow would keep only the high byte of each sample of the unloaded `image`."""
    if not isinstance(image, ImageFile) or image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    decoder_arguments = image.tile[0].args
    return (image.format == "PNG" and ";16" in str(decoder_arguments)) or decoder_arguments == ("RGB", 65535)  # PPM


def _decode_16_bit_colour(data: bytes) -> np.ndarray | None:
    flags = cv2.IMREAD_COLOR_BGR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    return None if samples is None else cv2.cvtColor(samples, cv2.COLOR_BGR2RGB)


def _decode_jpeg(header: JpegImageFile, data: bytes, reduction: int) -> np.ndarray | None:
    """Return (H, W, 3) RGB in the stored orientation, or None for a valid but non-standard file, which Pillow decodes.

    Corrupt data raises ValueError. OpenCV and Pillow would return a shifted or partly grey image for it.
    """
    data = data if data.endswith(JPEG_END_MARKER) else data + JPEG_END_MARKER  # a missing marker loses no pixels
    thumbnails_end = sum(len(content) for _, content in header.applist)
    if "progressive" not in header.info and _has_zeroed_sector(data, thumbnails_end):
        raise ValueError("its scan data is partly overwritten with zeros")
    try:
        simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:  # such as a rare chroma subsampling, or bytes between segments
        return None
    width, height = (-(-side // reduction) for side in header.size) if reduction > 1 else (0, 0)
    try:
        return simplejpeg.decode_jpeg(data, min_width=width, min_height=height)
    except ValueError as error:
        if _is_benign_warning(str(error), data, thumbnails_end):
            return None
        raise


def _has_zeroed_sector(data: bytes, start: int) -> bool:
    """Return whether the scan after offset `start` contains a lost disk sector, which libjpeg often decodes silently.

    A long run of zeros is valid only as trailing padding, or if the all-zero Huffman code means an empty block.
    """
    symbol = ZERO_CODED_SYMBOL.search(data, start)
    if not symbol or symbol[1] == JPEG_END_OF_BLOCK or (run_start := data.find(ZERO_RUN, symbol.end())) < 0:
        return False
    return any(data[run_start : data.find(JPEG_END_MARKER, symbol.end())])


def _is_benign_warning(message: str, data: bytes, start: int) -> bool:
    """Return whether libjpeg's `message` leaves the pixels intact. libjpeg exposes no code for its warnings.

    Extraneous bytes are padding if they are few or identical. Otherwise the decoder has lost synchronisation.
    """
    if match := re.search(r"(\d+) extraneous bytes", message):
        byte_count, end = int(match[1]), data.find(JPEG_END_MARKER, start)
        return byte_count <= MAX_JPEG_PADDING_BYTES or len(set(data[end - byte_count : end])) == 1
    return "Invalid SOS parameters" in message  # written by Samsung phones
