"""A grid of faces with their landmarks and mesh drawn on."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torch import Tensor

from ageflow.data.faces import Face
from ageflow.data.photos import open_image, read_image_size
from ageflow.errors import AgeflowError, escape_control_characters
from ageflow.geometry.mesh import Mesh
from ageflow.utils.threads import map_in_threads

_TILE_SIZE, _CAPTION_HEIGHT, _COLUMN_COUNT = 300, 36, 6
# Tiles are drawn at this scale and downsampled, to anti-alias the lines.
_OVERSAMPLING = 2


def draw_contact_sheet(entries: Sequence[tuple[Face, str]], mesh: Mesh | None) -> Image.Image:
    """Tile `(face, caption)` entries. Triangles of `mesh` that the landmarks invert are red."""
    columns = min(_COLUMN_COUNT, len(entries))
    size = columns * _TILE_SIZE, math.ceil(len(entries) / columns) * (_TILE_SIZE + _CAPTION_HEIGHT)
    sheet = Image.new("RGB", size, "white")
    draw_context, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    tiles = map_in_threads(lambda entry: _draw_tile(entry[0], mesh), entries, "Drawing")
    for index, (tile, (face, caption)) in enumerate(zip(tiles, entries, strict=True)):
        left, top = index % columns * _TILE_SIZE, index // columns * (_TILE_SIZE + _CAPTION_HEIGHT)
        sheet.paste(tile, (left, top))
        name = escape_control_characters(face.name)
        name = name if len(name) <= 38 else f"...{name[-36:]}"
        draw_context.text(
            (left + 4, top + _TILE_SIZE + 1), f"{name}\n{caption}", "black", font, spacing=2
        )
    return sheet


def _draw_tile(face: Face, mesh: Mesh | None) -> Image.Image:
    side = _TILE_SIZE * _OVERSAMPLING
    tile, points = Image.new("RGB", (side, side), "gray"), face.landmarks + 0.5
    low, high = points.amin(dim=0), points.amax(dim=0)
    # An unreadable photo leaves the tile gray; the report lists its error.
    with suppress(AgeflowError, OSError):
        size = torch.tensor(read_image_size(face.photo))
        if ((points < 0) | (points > size)).any(dim=1).float().mean() > 0.5:
            low, high = low.clamp(max=0), high.maximum(size)
        window_size = 1.2 * float((high - low).max())
        with open_image(
            face.photo, min_side=math.ceil(side * int(size.min()) / window_size)
        ) as image:
            scale = image.width / int(size[0])
            box = (
                torch.cat([(low + high - window_size) / 2, (low + high + window_size) / 2]) * scale
            )
            extent = Image.Transform.EXTENT, box.tolist(), Image.Resampling.BILINEAR
            tile = image.transform(tile.size, *extent, fillcolor="gray").convert("RGB")
    window_size = 1.2 * float((high - low).max())
    tile_points = ((points - (low + high) / 2) / window_size + 0.5).mul(side).tolist()
    draw_context = ImageDraw.Draw(tile, "RGBA")
    if mesh and len(tile_points) == len(mesh.vertices):
        corners = mesh.vertices[mesh.triangles]
        # Thin triangles invert under normal pose changes.
        well_shaped = (
            _compute_signed_areas(corners).abs()
            > torch.cdist(corners, corners).amax(dim=(1, 2)) ** 2 / 6
        )
        inverted = well_shaped & (
            _compute_signed_areas(corners) * _compute_signed_areas(points[mesh.triangles]) < 0
        )
        for triangle, is_inverted in zip(mesh.triangles.tolist(), inverted.tolist(), strict=True):
            fill, outline = (
                ((255, 0, 0, 90), "red") if is_inverted else (None, (255, 255, 255, 110))
            )
            draw_context.polygon(
                [tuple(tile_points[corner]) for corner in triangle],
                fill,
                outline,
                1 + 2 * is_inverted,
            )
    for index, point in enumerate(tile_points):
        draw_context.circle(
            point,
            5 if len(tile_points) < 100 else 3.5,
            ImageColor.getrgb(f"hsv({300 * index // len(tile_points)},100%,100%)"),
            "black",
        )
    return tile.reduce(_OVERSAMPLING)


def _compute_signed_areas(triangles: Tensor) -> Tensor:
    """Compute twice the signed areas of `(T, 3, 2)` triangles."""
    areas: Tensor = torch.linalg.det(triangles[:, 1:] - triangles[:, :1])
    return areas
