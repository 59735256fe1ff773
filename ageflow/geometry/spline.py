"""Thin-plate spline interpolation."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def interpolate_thin_plate(
    points: Tensor, values: Tensor, queries: Tensor, smoothing: float
) -> Tensor:
    """Fit a smoothed thin-plate spline and evaluate it.

    Args:
        points: `(L, 2)` control points.
        values: `(L, C)` values at `points`.
        queries: `(N, 2)` coordinates at which to evaluate the spline.
        smoothing: The regularization weight. kornia's spline has none, and is ill-conditioned
            when two control points nearly coincide, as on a closed mouth.

    Returns:
        `(N, C)` values at `queries`.
    """

    def compute_basis(coordinates: Tensor) -> Tensor:
        squares = torch.cdist(coordinates, points).square()
        return torch.cat([squares.xlogy(squares), pad(coordinates, (0, 1), value=1)], dim=1)

    basis = compute_basis(points) + smoothing * torch.eye(len(points), len(points) + 3).to(points)
    system = torch.cat([basis, pad(basis[:, -3:].T, (0, 3))])
    weights: Tensor = torch.linalg.solve(system, pad(values, (0, 0, 0, 3)))
    return compute_basis(queries) @ weights
