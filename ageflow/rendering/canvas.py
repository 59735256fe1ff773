"""Applying changes of color, texture and shape to the face in an image."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ageflow.appearance.filters import (
    apply_smoothstep,
    build_pyramid,
    collapse_pyramid,
    resize_images,
    resize_to_photo,
)
from ageflow.appearance.frame import (
    ANCHOR_RADIUS,
    FRAME_RADIUS,
    convert_from_log,
    convert_to_log,
    create_grid,
    map_points,
    sample_images,
    upsample_grid,
)
from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.rendering.images import convert_to_image, convert_to_pixels
from ageflow.rendering.located_face import LocatedFace

# In face sizes. It includes shoulder-length hair.
_CANVAS_RADIUS = 2.0


class Amounts(NamedTuple):
    """Fractions of the difference between two prototypes."""

    shape: float = 1
    color: float = 1
    texture: float = 1


class FaceChange(NamedTuple):
    """A change of the face on a `FaceCanvas` of `h` by `w` pixels."""

    shape: Tensor  # (L, 2) landmark displacements in face coordinates
    color: Tensor  # (1, 3, h, w) offsets to the log intensities
    detail_gain: Tensor  # (1, 1, h, w) factors for the detail that is too fine for the canvas
    neck_narrowing: float = 0  # A fraction of the neck's width.
    recolor: Callable[[Tensor], Tensor] | None = None  # Maps the pixels at full resolution.


class FaceCanvas:
    """The surroundings of `face`, scaled to the resolution of a frame but not warped.

    Changes are computed at this resolution, and applied to the original pixels as gains.

    Args:
        reference: `(L, 2)` mean shape that defines the face coordinates, on the device to use.
        frame_size: The prototypes' side in pixels.

    Attributes:
        colors: `(1, 3, h, w)` log intensities.
        points: `(h, w, 2)` face coordinates of each pixel, by a spline through the landmarks.
        resolution: Pixels per face size.
    """

    def __init__(self, face: LocatedFace, reference: Tensor, frame_size: int) -> None:
        self.face, self.reference = face, reference
        self.resolution = frame_size / (2 * FRAME_RADIUS)
        self._origin, end = _compute_region(face.landmarks, face.photo.size, _CANVAS_RADIUS)
        box = (*self._origin.tolist(), *end.tolist())
        self._pixels = convert_to_log(convert_to_pixels(face.photo.crop(box), reference.device))
        self._landmarks = (face.landmarks - self._origin).to(reference)
        self._rotation_scale, self._translation = estimate_similarity_transform(
            reference, self._landmarks
        )
        extent = (end - self._origin).to(reference)
        size = (extent * self.resolution / self._rotation_scale[0].norm()).ceil().clamp(min=2)
        self.colors = resize_images(self._pixels, size.flip(0).int().tolist())
        self._detail = self._pixels - resize_to_photo(self.colors, self._pixels.shape[2:])
        first_center = extent / size / 2 - 0.5
        grid = create_grid(first_center, extent - 1 - first_center, 160)
        coordinates = map_points(grid, self._landmarks, reference)
        self.points = upsample_grid(coordinates[None], self.colors.shape[2:])[0]

    def project_frames(self, frames: Tensor, radius: float = FRAME_RADIUS) -> Tensor:
        """Warp `(1, C, S, S)` `frames`, which span `radius` face sizes, to `(1, C, h, w)`."""
        grid = self.points[None] / radius
        return grid_sample(frames, grid, "bicubic", "border", align_corners=False)

    def scale_bands(self, residuals: Tensor, gains: Tensor) -> Tensor:
        """Return the change that scales each band of `residuals` by its `(1, K, h, w)` `gains`."""
        bands = build_pyramid(residuals, gains.shape[1])
        factors = (gains - 1).split(1, dim=1)
        return collapse_pyramid(
            [b * resize_images(f, b.shape[2:]) for b, f in zip(bands, factors, strict=True)]
        )

    def render_change(self, change: FaceChange) -> LocatedFace:
        """Return the changed face, with its new landmarks, in a copy of its image."""
        size = self._pixels.shape[2:]
        offsets = resize_to_photo(torch.cat([change.color, change.detail_gain - 1], dim=1), size)
        log_pixels = (self._pixels + offsets[:, :3]).addcmul(offsets[:, 3:], self._detail)
        pixels = convert_from_log(log_pixels)
        if change.recolor:
            pixels = change.recolor(pixels)
        target = self._landmarks + change.shape @ self._rotation_scale
        if change.shape.any():
            narrow_neck = partial(self._compute_neck_offsets, change.neck_narrowing)
            pixels = warp_face(pixels, self._landmarks, target, narrow_neck)
        image = self.face.photo.copy()
        image.paste(convert_to_image(pixels[0]), tuple(self._origin.tolist()))
        return self.face._replace(photo=image, landmarks=target.cpu() + self._origin)

    def _compute_neck_offsets(self, fraction: float, points: Tensor) -> Tensor:
        """Return sampling offsets for `(..., 2)` pixel `points` that point away from the spine."""
        coordinates = (points - self._translation) @ self._rotation_scale.inverse()
        x, y = coordinates.split(1, dim=-1)
        falloff = apply_smoothstep(coordinates.norm(dim=-1, keepdim=True), 1.25, 0.65)
        offsets: Tensor = (
            fraction * x * apply_smoothstep(y, 0.25, 0.6) * falloff * self._rotation_scale[0]
        )
        return offsets


def warp_face(
    pixels: Tensor,
    source: Tensor,
    target: Tensor,
    compute_offsets: Callable[[Tensor], Tensor] = torch.zeros_like,
) -> Tensor:
    """Warp `(1, C, H, W)` `pixels` from `(L, 2)` landmarks `source` to `target`.

    Hair and neck follow, and the far background stays in place.

    Args:
        compute_offsets: Gives further sampling offsets for `(h, w, 2)` output pixels.
    """
    start, end = _compute_region(target.cpu(), (pixels.shape[3], pixels.shape[2]), ANCHOR_RADIUS)
    points = create_grid(start.to(target), (end - 1).to(target), 128)
    grid = map_points(points, target, source, fixed_background=True) + compute_offsets(points)
    (left, top), (right, bottom), warped = start.tolist(), end.tolist(), pixels.clone()
    size = [bottom - top, right - left]
    # In a tight crop, repeating the edge pixels would leave streaks.
    warped[..., top:bottom, left:right] = sample_images(pixels, grid[None], size, "reflection")
    return warped


def _compute_region(
    landmarks: Tensor, image_size: tuple[int, int], radius: float
) -> tuple[Tensor, Tensor]:
    """Return the integer corners of the image's part within `radius` face sizes of the face."""
    low, high = landmarks.aminmax(dim=0)
    center, margin = (low + high) / 2, radius * (high - low).max()
    end = (center + margin + 1).ceil().minimum(torch.tensor(image_size))
    return (center - margin).floor().clamp(min=0).int(), end.int()
