"""Conversion of decoded images and arrays to upright 8-bit sRGB or grayscale."""

from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms
from torch import Tensor

from ageflow.errors import AgeflowError

# The transpose that makes an image upright, by EXIF orientation.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, or 1 if the tag is missing or unreadable."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        # Some writers store the tag as BYTE, ASCII or RATIONAL instead of SHORT.
        orientation = int(value[0] if isinstance(value, bytes | tuple) else value)
    except Exception:  # Pillow's EXIF parser raises many types, and the pixels are still valid.
        return 1
    return orientation if orientation in _TRANSPOSES else 1


def normalize_image(image: Image.Image) -> Image.Image:
    """Convert a loaded image to upright sRGB in mode `RGB`, or to mode `L` if it is grayscale.

    The result is `image` itself if nothing changes. Otherwise it has no metadata, so that a second
    call applies neither the orientation nor the color profile again.
    """
    converted = _apply_color_profile(_convert_to_8_bits(image), image.info.get("icc_profile"))
    if converted.mode == "CMYK":
        converted = converted.convert("RGB")
    # `ImageOps.exif_transpose` also rewrites the EXIF block, which fails on any mistyped tag.
    if (transpose := _TRANSPOSES.get(read_exif_orientation(image))) is not None:
        converted = converted.transpose(transpose)
    if converted is not image:
        converted.info = {}
    return converted


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    if image.mode in {"RGB", "L", "CMYK"}:
        return image
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these modes at 255.
        levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        levels = levels * (255 / _get_full_range(image, float(levels.max())))
        return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.mode in {"1", "LA"}:
        return image.convert("L")
    # A palette with transparency converts without a warning only through RGBA.
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")


def _get_full_range(image: Image.Image, maximum: float) -> float:
    """Return the value that represents white in an image of more than 8 bits."""
    if image.mode.startswith("I;16"):
        tiff_tags = getattr(image, "tag_v2", {})
        return 4095 if tiff_tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    if image.format == "PPM" and image.mode == "I":
        return 65535
    # 32-bit images do not state their range. Highlights may exceed the conventional ones.
    return next((limit for limit in (1, 255, 65535) if maximum <= 2 * limit), maximum)


def _apply_color_profile(image: Image.Image, profile: object) -> Image.Image:
    transform = isinstance(profile, bytes) and _build_srgb_transform(profile, image.mode)
    if not transform:
        return image
    converted = transform.apply(image)
    return converted.convert("L") if image.mode == "L" else converted


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is equivalent to sRGB, damaged, or not for `mode`."""
    try:
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except OSError, ImageCms.PyCMSError:
        return None
    colors = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * np.uint8(51)
    probe = Image.fromarray(colors).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None


def convert_array(pixels: NDArray[Any] | Tensor) -> Image.Image:
    """Convert an `(H, W)` or `(H, W, C)` array, or a `(C, H, W)` tensor, to an image.

    Values are uint8, uint16, or floats in [0, 1].
    """
    shape = tuple(pixels.shape)
    if isinstance(pixels, Tensor):
        pixels = pixels.float() if pixels.is_floating_point() else pixels
        pixels = (pixels.movedim(0, -1) if pixels.ndim == 3 else pixels).numpy(force=True)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in {1, 3, 4} or pixels.size == 0:
        raise AgeflowError(f"has shape {shape}, not (H, W, 3) as an array or (3, H, W) as a tensor")
    if pixels.dtype == np.uint16:
        pixels = pixels / np.float32(65535)
    if pixels.dtype.kind == "f" and pixels.min() >= -0.01 and pixels.max() <= 1.01:
        pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise AgeflowError(
            f"holds {pixels.dtype} from {pixels.min():g} to {pixels.max():g}, "
            "not uint8 or floats in [0, 1]"
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3])
