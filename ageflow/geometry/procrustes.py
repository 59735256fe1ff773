"""Procrustes analysis: removing translation, rotation and scale, but never a reflection."""

import torch
from torch import Tensor

# The mean is a power iteration, which gains about two digits per iteration on faces.
_ITERATION_COUNT = 10


def normalize_shapes(shapes: Tensor) -> Tensor:
    """Center `(..., L, 2)` shapes on the origin, and scale each to unit norm."""
    centered = shapes - shapes.mean(dim=-2, keepdim=True)
    return centered / centered.square().sum(dim=(-2, -1), keepdim=True).sqrt()


def align_shapes(shapes: Tensor, reference: Tensor) -> Tensor:
    """Align `(..., L, 2)` shapes to an `(L, 2)` reference by least squares."""
    centroid = reference.mean(dim=0)
    unit, target = normalize_shapes(shapes), reference - centroid
    rotated = torch.stack([-unit[..., 1], unit[..., 0]], dim=-1)
    # A shape and its 90-degree rotation are an orthonormal basis of its rotated, scaled copies.
    cosine = (unit * target).sum(dim=(-2, -1), keepdim=True)
    sine = (rotated * target).sum(dim=(-2, -1), keepdim=True)
    return cosine * unit + sine * rotated + centroid


def compute_procrustes_distance(shapes: Tensor, reference: Tensor) -> Tensor:
    """Compute the `(...)` distances in [0, 1] of `(..., L, 2)` shapes from `(L, 2)` `reference`."""
    unit = normalize_shapes(reference)
    return (align_shapes(shapes, unit) - unit).square().sum(dim=(-2, -1)).sqrt()


def compute_mean_shape(shapes: Tensor) -> Tensor:
    """Compute the generalized Procrustes mean of `(N, L, 2)` shapes.

    Returns:
        An `(L, 2)` shape of unit norm, at the mean rotation of `shapes`.
    """
    mean = normalize_shapes(shapes[0])
    for _ in range(_ITERATION_COUNT):
        mean = normalize_shapes(align_shapes(shapes, mean).mean(dim=0))
    rotated = align_shapes(mean, normalize_shapes(shapes).mean(dim=0))
    # Opposite rotations cancel, which leaves the mean rotation undefined.
    return torch.where(rotated.norm() > 1e-3, normalize_shapes(rotated), mean)


def estimate_similarity_transform(source: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit `source @ rotation_scale + translation` to each target by least squares.

    Args:
        source: `(..., L, 2)` points.
        targets: `(..., L, 2)` points, broadcast against `source`.

    Returns:
        `rotation_scale` as `(..., 2, 2)` and `translation` as `(..., 1, 2)`.
    """
    source_centroid = source.mean(dim=-2, keepdim=True)
    centered = source - source_centroid
    cross = centered.transpose(-1, -2) @ targets / centered.square().sum(dim=(-2, -1), keepdim=True)
    xx, xy, yx, yy = cross.flatten(-2).unbind(-1)
    cosine, sine = xx + yy, xy - yx
    rotation_scale = torch.stack([cosine, sine, -sine, cosine], dim=-1).view_as(cross)
    return rotation_scale, targets.mean(dim=-2, keepdim=True) - source_centroid @ rotation_scale


def align_to_targets(source: Tensor, targets: Tensor) -> Tensor:
    """Align `(..., L, 2)` `source` to each of `(..., L, 2)` `targets` by least squares."""
    rotation_scale, translation = estimate_similarity_transform(source, targets)
    return source @ rotation_scale + translation


def invert_similarity_transform(rotation_scale: Tensor) -> Tensor:
    """Invert `(..., 2, 2)` scaled rotations in closed form, since ONNX has no matrix inverse."""
    return rotation_scale.transpose(-1, -2) / rotation_scale.square().sum(dim=-1, keepdim=True)
