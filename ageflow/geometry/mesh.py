"""The reference mesh: a triangulated shape, and the pixels inside it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ageflow.errors import AgeflowError


class Mesh(NamedTuple):
    """A shape in a square frame, with `T` triangles that cover `P` of the frame's pixels."""

    vertices: Tensor  # (L, 2) in frame pixels
    triangles: Tensor  # (T, 3) vertex indices
    inside: Tensor  # (size, size) mask of the P pixels
    pixel_triangles: Tensor  # (P,) triangle index of each pixel, in row-major order
    pixel_weights: Tensor  # (P, 3) barycentric coordinates in that triangle


def fit_to_frame(shape: Tensor, size: int) -> Tensor:
    """Scale and center an `(L, 2)` shape so that it fills a frame of `size` x `size` pixels."""
    low, high = shape.aminmax(dim=0)
    return (shape - (low + high) / 2) / (high - low).max() * (size - 1) + (size - 1) / 2


def triangulate_shape(shape: Tensor, size: int) -> Mesh:
    """Compute the Delaunay mesh of an `(L, 2)` shape in a frame of `size` x `size` pixels.

    The mesh is on the CPU, in float64.
    """
    # Only fitting needs SciPy, which is slow to import.
    from scipy.spatial import Delaunay, QhullError

    vertices = fit_to_frame(shape.double(), size).numpy(force=True)
    try:
        delaunay = Delaunay(vertices)
    except QhullError as error:
        raise AgeflowError("the landmarks lie on one line, so they enclose no face") from error
    pixels = np.indices((size, size))[::-1].reshape(2, -1).T
    triangle_indices = delaunay.find_simplex(pixels)
    inside = triangle_indices >= 0
    if inside.sum() < size:
        raise AgeflowError("the landmarks lie almost on one line, so they enclose no face")
    affine = delaunay.transform[triangle_indices[inside]]
    weights = np.einsum("pij,pj->pi", affine[:, :2], pixels[inside] - affine[:, 2])
    return Mesh(
        vertices=torch.from_numpy(vertices),
        triangles=torch.from_numpy(delaunay.simplices).long(),
        inside=torch.from_numpy(inside.reshape(size, size)),
        pixel_triangles=torch.from_numpy(triangle_indices[inside]).long(),
        pixel_weights=torch.from_numpy(np.column_stack([weights, 1 - weights.sum(axis=1)])),
    )
