"""Ridge regression, with the penalty selected by closed-form leave-one-group-out validation."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ageflow.config.limits import MAX_AGE

# Relative to the mean eigenvalue of the kernel matrix.
_PENALTIES = [10 ** (step / 2) for step in range(-6, 4)]
_MAX_CHUNK_ROWS = 4096


class RidgeSolution(NamedTuple):
    """A fit to `n` samples, in which ages are on the scale of `compute_age_root`."""

    dual_weights: Tensor  # (n,)
    offset: Tensor  # ()
    held_out: Tensor  # (n,) each target's estimate by the fit without its group
    loss: float  # The mean validation loss of `held_out`.


def compute_age_root(ages: Tensor) -> Tensor:
    """Map ages to a scale on which faces change at a roughly constant rate."""
    return (ages + 1).sqrt()


def invert_age_root(roots: Tensor, max_age: float = MAX_AGE) -> Tensor:
    """Invert `compute_age_root`, and clamp the ages to `[0, max_age]`."""
    return (roots.clamp(min=1).square() - 1).clamp(max=max_age)


def compute_spectrum(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nonzero eigenvalues of `features @ features.T` and its `(n, R)` eigenvectors."""
    wide = features.shape[1] > len(features)
    values, vectors = torch.linalg.eigh(features @ features.T if wide else features.T @ features)
    nonzero = values > 1e-10 * values[-1]
    values, vectors = values[nonzero], vectors[:, nonzero]
    return values, vectors if wide else (features @ vectors).div_(values.sqrt())


def solve_ridge(
    eigenvalues: Tensor, basis: Tensor, targets: Tensor, groups: Tensor, *, ages: bool
) -> RidgeSolution:
    """Fit ridge regression with an unpenalized offset, at the best penalty.

    Args:
        eigenvalues: `(R,)` of the kernel matrix.
        basis: `(n, R)` its eigenvectors.
        targets: `(n,)`.
        groups: `(n,)` subject ids.
        ages: Fit roots of ages, and validate in years. Otherwise the targets are signs, which are
            validated by the squared hinge loss.
    """
    responses = compute_age_root(targets) if ages else targets
    penalties = basis.new_tensor(_PENALTIES)[:, None] * eigenvalues.sum().clamp(min=1e-12)
    inverse = 1 / (eigenvalues + penalties / len(basis))
    shrinkage = eigenvalues * inverse
    # The offset is refitted in each fit that leaves a group out.
    ones_residuals = 1 - (shrinkage * basis.sum(dim=0)) @ basis.T
    offsets = (ones_residuals @ responses / ones_residuals.sum(dim=1))[:, None]
    projections = (responses - offsets) @ basis
    residuals = responses - offsets - (shrinkage * projections) @ basis.T

    offset_factors = ones_residuals / ones_residuals.sum(dim=1, keepdim=True).sqrt()
    errors = torch.empty_like(residuals)
    for rows in _iterate_group_indices(groups):
        group_basis = basis[rows]
        for index, scales in enumerate(shrinkage.sqrt()):
            factor = torch.cat([group_basis * scales, offset_factors[index, rows, None]], dim=-1)
            errors[index, rows] = _compute_held_out_residuals(residuals[index, rows], factor)
    # A single group cannot be left out, and the largest penalty is then the safest.
    held_out = (responses - errors).where((groups != groups[0]).any(), torch.nan)
    if ages:
        losses = (invert_age_root(held_out) - targets).abs()
    else:
        losses = (1 - held_out * targets).clamp(min=0).square()
    loss, reversed_index = losses.mean(dim=1).nan_to_num(1e9).flip(0).min(dim=0)
    best = len(_PENALTIES) - 1 - int(reversed_index)
    dual_weights = basis @ (projections[best] * inverse[best])
    return RidgeSolution(dual_weights, offsets[best, 0], held_out[best], float(loss))


def _iterate_group_indices(groups: Tensor) -> Iterator[Tensor]:
    """Yield `(G, size)` sample indices, each of `G` groups of equal size."""
    _, group_indices, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = (sizes[group_indices] * len(sizes) + group_indices).argsort(stable=True)
    distinct_sizes, counts = torch.stack(sizes.unique(return_counts=True)).tolist()
    lengths = [size * count for size, count in zip(distinct_sizes, counts, strict=True)]
    for size, indices in zip(distinct_sizes, order.split(lengths), strict=True):
        yield from indices.view(-1, size).split(max(_MAX_CHUNK_ROWS // size, 1))


def _compute_held_out_residuals(residuals: Tensor, factor: Tensor) -> Tensor:
    """Convert `(G, size)` training residuals to those of the fit without each group.

    A group's block of the hat matrix is `factor @ factor.mT`, for `(G, size, R + 1)` factors.
    """
    # Woodbury's identity keeps the cost linear in `size`, if one group has thousands of samples.
    tall = factor.shape[1] > factor.shape[2]
    system = -(factor.mT @ factor if tall else factor @ factor.mT)
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    column = residuals.unsqueeze(-1)
    solution: Tensor = torch.linalg.solve_ex(system, factor.mT @ column if tall else column).result
    return (column + factor @ solution if tall else solution).squeeze(-1)
