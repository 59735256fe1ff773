"""Listing photos, and reading them from files or memory as upright 8-bit images."""

import hashlib
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ageflow.data.image_conversion import convert_array, normalize_image, read_exif_orientation
from ageflow.data.image_decoding import (
    convert_decoder_errors,
    decode_pixels,
    get_formats_by_suffix,
    read_header,
    request_reduction,
)
from ageflow.errors import AgeflowError
from ageflow.utils.files import check_file, is_hidden
from ageflow.utils.threads import WeightedSemaphore

type EncodedPhoto = str | PathLike[str] | bytes | bytearray | memoryview | IO[bytes]
type Photo = EncodedPhoto | Image.Image | NDArray[Any] | Tensor

MAX_MEGABYTES = 2000

# Pillow has no plugin for these. JPEG XL is unreadable, but is listed so that it gets an error.
_EXTRA_PHOTO_SUFFIXES = {".heic", ".heif", ".hif", ".jxl"}
_OTHER_MEDIA_SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".kdc", ".mrw", ".nef"),
    *(".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
    *(".3gp", ".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm"),
    *(".wmv", ".dcm", ".exr", ".xcf"),
}
_FULL_SIZE_KEY = "ageflow_full_size"
# All threads together hold at most this many decoded pixels, or one photo if it has more.
_PIXEL_SEMAPHORE = WeightedSemaphore(60_000_000)


def is_image_path(path: Path) -> bool:
    """Return whether `path` has the suffix of a photo and is not hidden."""
    suffix = path.suffix.lower()
    is_photo = suffix in get_formats_by_suffix() or suffix in _EXTRA_PHOTO_SUFFIXES
    return is_photo and not is_hidden(path)


def list_files(directory: Path) -> list[Path]:
    """List the files in a directory tree in sorted order, without hidden entries.

    Symbolic links are followed, except to an ancestor of `directory`. A directory with several
    paths is listed once, preferably by the path without a link.
    """
    files, pending, visited = [], deque([directory]), set(directory.resolve().parents)
    while pending:
        if (resolved := (current := pending.popleft()).resolve()) in visited:
            continue
        visited.add(resolved)
        for path in sorted(current.iterdir()):
            if is_hidden(path):
                continue
            if not path.is_dir():
                files.append(path)
            elif path.is_symlink():
                pending.append(path)
            else:
                pending.appendleft(path)
    return sorted(files)


def list_images(directory: Path, skipped: Counter[str] | None = None) -> Iterator[Path]:
    """Yield the photos among `list_files(directory)`.

    Args:
        directory: The root of the tree.
        skipped: Receives the count of other media, such as camera raw files, by lower-case suffix.
    """
    for path in list_files(directory):
        if is_image_path(path):
            yield path
        elif skipped is not None and path.suffix.lower() in _OTHER_MEDIA_SUFFIXES:
            skipped[path.suffix.lower()] += 1


def compute_file_digest(photo: Path | Image.Image) -> str:
    """Return the SHA-256 digest of a file's bytes, or of an in-memory image's pixels."""
    if isinstance(photo, Path):
        check_file(photo, limit_mb=MAX_MEGABYTES)
        with photo.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    image = read_photo(photo)
    return f"{image.size}{hashlib.sha256(image.tobytes()).hexdigest()}"


def read_photo(photo: Photo) -> Image.Image:
    """Decode a photo to an upright image in mode `RGB` (sRGB), or `L` if it is grayscale.

    Args:
        photo: A path, the bytes of an image file, a binary file object, a PIL image, an `(H, W)` or
            `(H, W, C)` array, or a `(C, H, W)` tensor. Floats lie in [0, 1].
    """
    with open_image(photo) as image:
        return image


@contextmanager
def open_image(
    photo: Photo, *, min_side: int | None = None, max_reduction: int = 1
) -> Iterator[Image.Image]:
    """`read_photo` for worker threads, which blocks while other threads hold too many pixels.

    A JPEG file decodes faster at 1/2, 1/4 or 1/8 size; `get_full_size` then maps coordinates back.

    Args:
        photo: See `read_photo`.
        min_side: Allow any reduction that leaves the shorter side at least this long.
        max_reduction: Allow a reduction by up to this factor.
    """
    if isinstance(photo, np.ndarray | Tensor):
        yield convert_array(photo)
        return
    if isinstance(photo, Image.Image):
        with convert_decoder_errors():
            photo.load()
            image = normalize_image(photo)
        image = photo.copy() if image is photo else image
        image.info.pop(_FULL_SIZE_KEY, None)
        yield image
        return
    with _open_binary(photo) as file:
        with convert_decoder_errors():
            image = read_header(file)
            if min_side:
                max_reduction = max(max_reduction, min(image.size) // min_side)
            full_size = _get_upright_size(image) if max_reduction > 1 else None
            reduction = request_reduction(image, max_reduction)
        with _PIXEL_SEMAPHORE.acquire(image.width * image.height):
            with convert_decoder_errors():
                image = normalize_image(decode_pixels(image, file, reduction))
            if reduction > 1:
                image.info[_FULL_SIZE_KEY] = full_size
            yield image


def get_full_size(image: Image.Image) -> tuple[int, int]:
    """Return the upright width and height of an image from `open_image`, before any reduction."""
    size: tuple[int, int] = image.info.get(_FULL_SIZE_KEY, image.size)
    return size


def read_image_size(photo: Photo) -> tuple[int, int]:
    """Return the upright width and height of `photo`. A JPEG or TIFF file is not decoded."""
    if isinstance(photo, np.ndarray | Tensor):
        return convert_array(photo).size
    if isinstance(photo, Image.Image):
        return _get_upright_size(photo)
    with _open_binary(photo) as file, convert_decoder_errors():
        return _get_upright_size(read_header(file))


def read_orientation(photo: Photo) -> int:
    """Return the EXIF orientation, from 1 to 8, that `read_photo` applies to the stored pixels."""
    if isinstance(photo, np.ndarray | Tensor):
        return 1
    if isinstance(photo, Image.Image):
        return read_exif_orientation(photo)
    with _open_binary(photo) as file, convert_decoder_errors():
        return read_exif_orientation(read_header(file))


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow applies the orientation of a TIFF itself, also to its size.
    is_transposed = image.format != "TIFF" and read_exif_orientation(image) >= 5
    return (image.height, image.width) if is_transposed else image.size


@contextmanager
def _open_binary(photo: EncodedPhoto) -> Iterator[IO[bytes]]:
    if isinstance(photo, str | PathLike):
        if check_file(Path(photo), limit_mb=MAX_MEGABYTES) == 0:
            raise AgeflowError("is empty")
        with Path(photo).open("rb") as file:
            yield file
    else:
        yield BytesIO(read_encoded_bytes(photo))


def read_encoded_bytes(source: bytes | bytearray | memoryview | IO[bytes]) -> bytes:
    """Return the content of an image file in memory or in a binary file object.

    As in Pillow, a seekable file object is read from its start. It is left open.
    """
    content: object = source
    if hasattr(source, "read"):
        with convert_decoder_errors():
            if getattr(source, "seekable", bool)():
                source.seek(0)  # type: ignore[union-attr]
            content = source.read(MAX_MEGABYTES * 1_000_000 + 1)
    if not isinstance(content, bytes | bytearray | memoryview):
        raise AgeflowError(
            f"has type {type(source).__name__}: expected a path, bytes, a binary file object, "
            "a PIL image, an array or a tensor"
        )
    if not content:
        raise AgeflowError("is empty")
    if len(content) > MAX_MEGABYTES * 1_000_000:
        raise AgeflowError(f"is past the limit of {MAX_MEGABYTES} MB")
    return bytes(content)
