"""Photos annotated with the boxes and estimates of their faces."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ageflow.data.faces import decode_gender
from ageflow.inference.face_results import OK, TOO_SMALL, FaceResult
from ageflow.utils.files import check_file_signature, replace_atomically

_SIGNATURE = b"drawn by ageflow"


def draw_annotations(photo: Image.Image, face_results: Sequence[FaceResult]) -> Image.Image:
    """Return an RGB copy of `photo` with a box and a label for each of `face_results`."""
    image = photo.convert("RGB")
    draw_context = ImageDraw.Draw(image)
    # Small faces first, so that the labels of large ones are on top.
    for face in reversed(face_results):
        left, top, right, _ = face.box
        color = "#ffd400" if face.status == OK else "#c8c8c8"
        font_size = max((right - left) // 9, 11)
        draw_context.rectangle(face.box, outline=color, width=max(font_size // 8, 1))
        if face.status == TOO_SMALL:
            continue
        age = "" if math.isnan(face.age) else f"{face.age:.0f}"
        label = f"{age} {decode_gender(face.gender_score) or ''}".strip() or "no age"
        font = ImageFont.load_default(font_size)
        width, height = draw_context.textlength(label, font) + font_size / 2, 1.3 * font_size
        x, y = max(min(left, image.width - width), 0), max(top - height, 0)
        draw_context.rectangle((x, y, x + width, y + height), color)
        draw_context.text((x + width / 2, y + height / 2), label, "black", font, "mm")
    return image


def save_drawing(image: Image.Image, path: Path) -> None:
    """Save `image` as JPEG. An existing `path` is replaced only if it is an earlier drawing."""
    check_file_signature(path, _SIGNATURE, "drawing")
    with replace_atomically(path) as temporary_path:
        image.save(temporary_path, "JPEG", quality=90, comment=_SIGNATURE)
