"""Opening and decoding image files with Pillow."""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from io import BytesIO
from typing import IO

from PIL import Image, UnidentifiedImageError

from ageflow.errors import AgeflowError

# Phone cameras reach 200 megapixels.
MAX_MEGAPIXELS = 256

_PIXEL_LIMIT_MESSAGE = f"is past the limit of {MAX_MEGAPIXELS} megapixels"
_PIXEL_LIMIT_LOCK = threading.Lock()
# Pillow opens these too, but they hold video, data or programs.
_EXCLUDED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF", "WMF"}
_JPEG_FORMATS = {"JPEG", "MPO"}
_JPEG_END_MARKER = b"\xff\xd9"


@cache
def get_formats_by_suffix() -> dict[str, str]:
    """Return Pillow's still-image formats by lower-case file suffix."""
    formats = Image.registered_extensions()
    return {suffix: name for suffix, name in formats.items() if name not in _EXCLUDED_FORMATS}


@cache
def _get_readable_formats() -> list[str]:
    photo_formats = set(get_formats_by_suffix().values())
    return [name for name in Image.ID if name in photo_formats]


@contextmanager
def convert_decoder_errors() -> Iterator[None]:
    """Convert the exceptions that image decoders raise on bad input to `AgeflowError`."""
    try:
        yield
    except AgeflowError, FileNotFoundError, PermissionError, IsADirectoryError:
        raise
    except UnidentifiedImageError as error:
        raise AgeflowError("is not an image in a known format, such as JPEG or PNG") from error
    except Image.DecompressionBombError as error:
        raise AgeflowError(_PIXEL_LIMIT_MESSAGE) from error
    except (
        *(OSError, SyntaxError, ValueError, EOFError, RuntimeError),
        *(TypeError, LookupError, ArithmeticError, struct.error),
    ) as error:
        raise AgeflowError(f"is a damaged image: {error}") from error


@contextmanager
def _override_pixel_limit() -> Iterator[None]:
    """Replace Pillow's pixel limit, which has no per-call setting, and restore it on exit."""
    with _PIXEL_LIMIT_LOCK:
        previous, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_MEGAPIXELS * 1_000_000
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous


def read_header(file: IO[bytes]) -> Image.Image:
    """Open a seekable binary `file` without decoding its pixels."""
    try:
        image: Image.Image = Image.open(file, formats=_get_readable_formats())
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        with _override_pixel_limit():
            image = Image.open(file, formats=_get_readable_formats())
    except UnidentifiedImageError:
        # Unlike `register_heif_opener`, this leaves Pillow's plugin registry unchanged.
        from pillow_heif import HeifImageFile, is_supported

        file.seek(0)
        if not is_supported(file):
            raise
        image = HeifImageFile(file)  # type: ignore[no-untyped-call]
    if image.width * image.height > MAX_MEGAPIXELS * 1_000_000:
        raise AgeflowError(_PIXEL_LIMIT_MESSAGE)
    return image


def request_reduction(image: Image.Image, max_reduction: int) -> int:
    """Make a JPEG decode at 1/2, 1/4 or 1/8 size, up to `max_reduction`. Return the factor."""
    if max_reduction < 2 or image.format not in _JPEG_FORMATS:
        return 1
    width, height = image.size
    draft = image.draft(None, (max(width // max_reduction, 1), max(height // max_reduction, 1)))
    return round(width / draft[1][2]) if draft else 1


def decode_pixels(image: Image.Image, file: IO[bytes], reduction: int) -> Image.Image:
    """Load `image`, which was opened from `file` and set to decode at 1/`reduction` size."""
    # Pillow's TIFF decoder checks the limit again.
    exceeds_limit = image.width * image.height > (Image.MAX_IMAGE_PIXELS or float("inf"))
    try:
        with _override_pixel_limit() if exceeds_limit and image.format == "TIFF" else nullcontext():
            image.load()
    except OSError:
        if image.format not in _JPEG_FORMATS:
            raise
        file.seek(0)
        if (repaired := _decode_unterminated_jpeg(file.read(), reduction)) is None:
            raise
        return repaired
    return image


def _decode_unterminated_jpeg(content: bytes, reduction: int) -> Image.Image | None:
    """Decode a JPEG that lacks only its end marker. Return None if image data is missing.

    Given an end marker, libjpeg silently fills in missing data. Complete data is recognized by
    decoding to the same pixels whatever bytes follow it.
    """

    def decode_with_suffix(suffix: bytes) -> Image.Image:
        image = read_header(BytesIO(content.removesuffix(b"\xff") + suffix))
        request_reduction(image, reduction)
        image.load()
        return image

    image = decode_with_suffix(_JPEG_END_MARKER)
    # A baseline JPEG needs only the decoder's lookahead, and raises if rows are then missing.
    is_progressive = "progressive" in image.info
    padding = bytes(range(254, 0, -1)) * 4 + _JPEG_END_MARKER if is_progressive else b"\x55" * 16
    return image if decode_with_suffix(padding).tobytes() == image.tobytes() else None
