"""The shape-free frame of prototypes, and the thin-plate splines into and out of it.

Face coordinates have their origin at the center of the landmarks' bounding box, whose longer side
is 1. The frame is the square of face coordinates within `FRAME_RADIUS`, so unlike the front end's
mesh it includes the forehead, the ears and the neck.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad

from ageflow.appearance.filters import apply_smoothstep
from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.geometry.spline import interpolate_thin_plate

FRAME_RADIUS = 0.95
# At this distance from the face a spline is a similarity transform.
ANCHOR_RADIUS = 1.4
# Splines are evaluated on a grid of this size, and interpolated.
GRID_SIZE = 96
_SMOOTHING = 0.01
# Keeps the logarithm of black finite, and damps the noise in shadows.
_LOG_OFFSET = 0.05


def normalize_shape(shape: Tensor) -> Tensor:
    """Express an `(L, 2)` `shape` in its own face coordinates."""
    low, high = shape.aminmax(dim=0)
    return (shape - (low + high) / 2) / (high - low).max()


def create_grid(start: Tensor, end: Tensor, size: int = GRID_SIZE) -> Tensor:
    """Return `(size, size, 2)` evenly spaced points from the corner `start` to the corner `end`."""
    axis = torch.linspace(0, 1, size, device=start.device)
    return start.lerp(end, torch.stack(torch.meshgrid(axis, axis, indexing="xy"), dim=-1))


def create_frame_grid(size: int, device: torch.device, grid_size: int | None = None) -> Tensor:
    """Return the face coordinates that span the pixel centers of a frame of `size` pixels."""
    corner = torch.full((2,), FRAME_RADIUS * (1 - 1 / size), device=device)
    return create_grid(-corner, corner, grid_size or size)


def map_points(
    points: Tensor, source: Tensor, target: Tensor, *, fixed_background: bool = False
) -> Tensor:
    """Map `(H, W, 2)` `points` by the spline that takes landmarks `source` to `target`.

    A piecewise-affine warp would crease at its triangles, and end at the jaw.

    Args:
        source: `(L, 2)` landmarks.
        target: `(L, 2)` landmarks, or `(B, L, 2)` for a `(B, H, W, 2)` result.
        fixed_background: Whether distant points stay in place. Otherwise they follow the
            similarity transform between the landmarks.
    """
    low, high = source.aminmax(dim=0)
    center, size = (low + high) / 2, (high - low).max()
    landmarks, queries = source, points.flatten(0, 1)
    knots, coordinates = (source - center) / size, (queries - center) / size
    if not fixed_background:
        rotation_scale, translation = estimate_similarity_transform(source, target)
        landmarks, queries = (each @ rotation_scale + translation for each in (source, queries))
    angles = torch.arange(16, device=source.device) * math.tau / 16
    knots = torch.cat([knots, ANCHOR_RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1)])
    residuals = (target - landmarks).movedim(-2, 0)
    values = pad(residuals.flatten(1), (0, 0, 0, len(angles)))
    offsets = interpolate_thin_plate(
        knots.double(), values.double(), coordinates.double(), _SMOOTHING
    )
    offsets = offsets.float().unflatten(1, residuals.shape[1:]).movedim(0, -2)
    falloff = apply_smoothstep(coordinates.norm(dim=1, keepdim=True), ANCHOR_RADIUS, 0.7)
    mapped: Tensor = (queries + falloff * offsets).unflatten(-2, points.shape[:2])
    return mapped


def upsample_grid(grid: Tensor, size: int | torch.Size | list[int]) -> Tensor:
    """Interpolate `(B, h, w, 2)` points to a grid of `size` with the same corners."""
    dense: Tensor = interpolate(grid.permute(0, 3, 1, 2), size, mode="bilinear", align_corners=True)
    return dense.permute(0, 2, 3, 1)


def sample_images(
    images: Tensor, grid: Tensor, size: int | torch.Size | list[int], padding_mode: str = "border"
) -> Tensor:
    """Sample `(B, C, H, W)` `images` at a coarse `(B, h, w, 2)` `grid` of pixel coordinates.

    The result has `size` pixels. `padding_mode` is `grid_sample`'s.
    """
    x, y = (grid + 0.5).unbind(-1)
    normalized = torch.stack([x / images.shape[3], y / images.shape[2]], dim=-1) * 2 - 1
    dense = upsample_grid(normalized, size)
    return grid_sample(images, dense, "bicubic", padding_mode, align_corners=False)


def convert_to_log(images: Tensor) -> Tensor:
    """Convert `images` in [0, 1] to log intensities, where lighting and skin tone are offsets."""
    return (images.clamp(min=0) + _LOG_OFFSET).log()


def convert_from_log(log_images: Tensor) -> Tensor:
    """Invert `convert_to_log`."""
    return log_images.exp() - _LOG_OFFSET
