"""Tiling images, and saving them with metadata that marks them as synthetic."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from ageflow.errors import AgeflowError
from ageflow.utils.files import check_file_signature, replace_atomically

SIGNATURE = "Synthetic image, made by ageflow"
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".gif": "GIF", ".webp": "WEBP"}
_ANIMATION_SUFFIXES = {".gif", ".webp", ".png"}
# IPTC's digital source type, which photo applications and sites read.
_XMP = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" '
    'Iptc4xmpExt:DigitalSourceType="http://cv.iptc.org/newscodes/digitalsourcetype/'
    'compositeSynthetic"/></rdf:RDF></x:xmpmeta>'
)
_FRAME_MILLISECONDS = 100


def convert_to_pixels(image: Image.Image, device: torch.device) -> Tensor:
    """Convert an RGB `image` to `(1, 3, H, W)` pixels in [0, 1] on `device`."""
    levels = torch.from_numpy(np.array(image)).to(device)
    return levels.permute(2, 0, 1)[None].contiguous() / 255


def convert_to_image(pixels: Tensor) -> Image.Image:
    """Convert `(C, H, W)` `pixels` in [0, 1] to an RGB image."""
    levels = pixels.clamp(0, 1).mul_(255).round_().byte().expand(3, -1, -1)
    return Image.merge("RGB", [Image.fromarray(plane) for plane in levels.numpy(force=True)])


def tile_images(
    rows: Sequence[Sequence[Image.Image]], captions: Sequence[str], row_labels: Sequence[str] = ()
) -> Image.Image:
    """Arrange `rows` of equally sized images in a grid, with `captions` under the columns."""
    width, height = rows[0][0].size
    font_size = max(width // 20, 13)
    font, gap = ImageFont.load_default(font_size), font_size // 3
    margin, x_step, y_step = 3 * font_size * bool(row_labels), width + gap, height + gap
    right, bottom = margin + len(captions) * x_step - gap, len(rows) * y_step
    grid = Image.new("RGB", (right, bottom + 3 * font_size // 2), "white")
    draw_context = ImageDraw.Draw(grid)
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            grid.paste(image, (margin + column * x_step, row * y_step))
    for row, label in enumerate(row_labels):
        draw_context.text((margin / 2, row * y_step + height / 2), label, "black", font, "mm")
    for column, caption in enumerate(captions):
        position = margin + column * x_step + width / 2, bottom
        draw_context.text(position, caption, "black", font, "ma")
    return grid


def has_image_suffix(path: Path) -> bool:
    """Return whether `path` names an image file, in a format that `save` may not support."""
    return path.suffix.lower() in Image.registered_extensions()


def check_output_path(path: Path) -> None:
    """Reject `path` if its suffix is unsupported, or it holds a file that `save` did not write."""
    if path.suffix.lower() not in _FORMATS:
        raise AgeflowError(f"{path}: an image's name must end in {', '.join(_FORMATS)}")
    check_file_signature(path, SIGNATURE.encode(), "image from `render`")


def save(pictures: Image.Image | Sequence[Image.Image], path: str | PathLike[str]) -> None:
    """Save one image, or several as an animation, to `path`, marked as synthetic."""
    first, *other_frames = [pictures] if isinstance(pictures, Image.Image) else pictures
    check_output_path(path := Path(path))
    if other_frames and path.suffix.lower() not in _ANIMATION_SUFFIXES:
        raise AgeflowError(f"{path}: an animation's name must end in .gif, .webp or .png")
    exif, png_info = Image.Exif(), PngInfo()
    exif[ExifTags.Base.ImageDescription] = SIGNATURE
    png_info.add_text("Description", SIGNATURE)
    png_info.add_itxt("XML:com.adobe.xmp", _XMP)
    # Each encoder ignores the options of the others.
    options: dict[str, Any] = {"exif": exif, "xmp": _XMP.encode(), "pnginfo": png_info}
    options |= {"comment": SIGNATURE, "quality": 95, "compress_level": 1}
    options["icc_profile"] = first.info.get("icc_profile")
    if other_frames:
        options |= {"save_all": True, "append_images": other_frames, "loop": 0}
        options["duration"] = _FRAME_MILLISECONDS
    with replace_atomically(path) as temporary_path:
        try:
            first.save(temporary_path, _FORMATS[path.suffix.lower()], **options)
        except ValueError as error:
            raise AgeflowError(str(error)) from error
