"""The image pyramid and its tiles, in which the detector searches for faces of any size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from ageflow.data.batches import Coordinates, Pixels
from ageflow.locate.decoded_image import DecodedImage

DEFAULT_MIN_FACE_SIZE = 24
# The width in pixels of the smallest face that the network detects.
MIN_DETECTABLE_WIDTH = 15
# The longer side of the last level, and the maximum ratio between two levels.
COARSEST_SIDE, LEVEL_RATIO = 160, 4
# If a level's shorter side is at most this, its largest prior covers a face that fills the image,
# so a confident detection there ends the search.
FINAL_LEVEL_SIDE = 320
# A face that overflows the image is found in a copy of this size with a margin of half of it.
PADDED_LEVEL_SIDE = 64
# Tiles overlap by the width of the largest face that their level must find.
TILE_SIDE, TILE_OVERLAP = 768, 96
_TILE_EDGE_MARGIN = 4


class Tile(NamedTuple):
    """A network input, with what maps its detections back to the image."""

    pixels: Pixels  # Padded with black to multiples of 32.
    # Image coordinates are (tile coordinates + offset) * scale. Boxes must lie within the bounds.
    geometry: tuple[float, ...]  # Offset x, y; scale x, y; bounds left, top, right, bottom.


class Level(NamedTuple):
    """A resized copy of the image."""

    pixels: Pixels
    scale: tuple[float, float]  # Image pixels per level pixel, in x and y.
    margin: int = 0

    def iterate_tiles(self) -> Iterator[Tile]:
        """Yield overlapping tiles that cover the level."""
        height, width = self.pixels.shape[:2]
        for (left, right), (top, bottom) in product(_split_range(width), _split_range(height)):
            pixels = self.pixels[top:bottom, left:right]
            # Few distinct sizes make larger batches, and let convolutions reuse their plans.
            padded_shape = tuple(max(-(-side // 32) * 32, 64) for side in pixels.shape[:2])
            if padded_shape != pixels.shape[:2]:
                padded = np.zeros(padded_shape + pixels.shape[2:], np.uint8)
                padded[: bottom - top, : right - left] = pixels
                pixels = padded
            # A face that an inner edge cuts is complete in the next tile, or on the next level.
            bounds = (
                _TILE_EDGE_MARGIN if left else -math.inf,
                _TILE_EDGE_MARGIN if top else -math.inf,
                right - left - _TILE_EDGE_MARGIN if right < width else math.inf,
                bottom - top - _TILE_EDGE_MARGIN if bottom < height else math.inf,
            )
            yield Tile(pixels, (left - self.margin, top - self.margin, *self.scale, *bounds))

    def rotate_pixels(self, quarter_turns: int) -> Level:
        """Return the level rotated counterclockwise."""
        scale = self.scale[::-1] if quarter_turns % 2 else self.scale
        return Level(np.rot90(self.pixels, quarter_turns), scale, self.margin)


@dataclass(frozen=True)
class Pyramid:
    """The `levels` of `source`, finest first, rotated counterclockwise by `quarter_turns`."""

    source: DecodedImage
    levels: list[Level]
    quarter_turns: int = 0

    @classmethod
    def from_image(cls, source: DecodedImage, min_face_size: float) -> Self:
        """Build the levels in which faces from `min_face_size` pixels wide are detectable."""
        (width, height), image, levels = source.size, source.image, []
        longer_side = max(width, height)
        finest_side = max(longer_side * min(MIN_DETECTABLE_WIDTH / min_face_size, 1), COARSEST_SIDE)
        step_count = math.ceil(math.log(finest_side / COARSEST_SIDE, LEVEL_RATIO))
        for step in range(step_count, -1, -1):
            side = COARSEST_SIDE * (finest_side / COARSEST_SIDE) ** (step / max(step_count, 1))
            image = _resize_image(image, source.size, side / longer_side)
            levels.append(Level(np.asarray(image), (width / image.width, height / image.height)))
        return cls(source, levels)

    @property
    def nbytes(self) -> int:
        """The memory of the levels."""
        return sum(level.pixels.nbytes for level in self.levels)

    def rotate_levels(self, quarter_turns: int, max_side: float = math.inf) -> Self:
        """Return the rotated pyramid, without the levels whose longer side exceeds `max_side`."""
        levels = [level for level in self.levels if max(level.pixels.shape) <= max_side]
        rotated = [level.rotate_pixels(quarter_turns) for level in levels]
        return replace(self, levels=rotated, quarter_turns=quarter_turns)

    def build_padded_level(self) -> Level:
        """Return a small level with a margin of replicated edge pixels."""
        scale, margin = max(self.source.size) / PADDED_LEVEL_SIDE, PADDED_LEVEL_SIDE // 2
        pixels = np.asarray(_resize_image(self.source.image, self.source.size, 1 / scale))
        padding = [(margin, margin), (margin, margin), (0, 0)][: pixels.ndim]
        level = Level(np.pad(pixels, padding, "edge"), (scale, scale), margin)
        return level.rotate_pixels(self.quarter_turns)

    def map_to_source(self, faces: Coordinates) -> Coordinates:
        """Undo the rotation of `(F, 15)` detector rows."""
        if not self.quarter_turns:
            return faces
        points = faces[:, :14].reshape(-1, 7, 2)
        for turn in reversed(range(self.quarter_turns)):
            points = np.stack([self.source.size[turn % 2] - points[..., 1], points[..., 0]], axis=2)
        points[:, :2].sort(axis=1)
        return np.column_stack([points.reshape(-1, 14), faces[:, 14]])


def _resize_image(image: Image.Image, size: tuple[int, int], factor: float) -> Image.Image:
    width, height = (max(round(length * factor), 1) for length in size)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _split_range(length: int) -> list[tuple[int, int]]:
    starts = range(0, max(length - TILE_OVERLAP, 1), TILE_SIDE - TILE_OVERLAP)
    return [(start, min(start + TILE_SIDE, length)) for start in starts]
