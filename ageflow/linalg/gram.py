"""Exact coordinates for high-dimensional vectors, from their Gram matrix."""

from typing import Any

import torch
from torch import Tensor

# Past this many samples, iterative solvers cost less than the Gram matrix and its eigenvectors.
MAX_SAMPLES = 4000

_CHUNK_COLUMNS = 8192


def exceeds_exact_solver_limit(sample_count: int) -> bool:
    """Return whether `sample_count` samples are fitted by the iterative solvers."""
    return sample_count > MAX_SAMPLES


def compute_symmetric_product(matrix: Tensor) -> Tensor:
    """Return `matrix @ matrix.T`. NumPy computes only one triangle of it, and torch both."""
    if not matrix.is_cpu:
        return matrix @ matrix.T
    array = matrix.detach().numpy()
    return torch.from_numpy(array @ array.T)


def compute_gram_matrix(samples: Tensor) -> Tensor:
    """Return the `(N, N)` float64 inner products of the centered `(N, D)` samples."""
    # On a CPU all steps stay in NumPy, since its thread pool and torch's would contend for cores.
    array: Any = samples.numpy(force=True) if samples.is_cpu else samples
    gram = samples.new_zeros(len(samples), len(samples), dtype=torch.float64)
    accumulator = gram.numpy() if samples.is_cpu else gram
    # Short sums in the samples' precision, accumulated in float64, are both fast and accurate.
    for start in range(0, samples.shape[1], _CHUNK_COLUMNS):
        columns = array[:, start : start + _CHUNK_COLUMNS]
        centered = columns - columns.mean(0)
        accumulator += centered @ centered.T
    return gram


def compute_principal_coordinates(samples: Tensor) -> Tensor:
    """Convert `(N, D)` samples to `(N, R)` float64 scores on all their principal axes, `R < N`.

    Distances are preserved, so PCA or PLS of any subset gives the same scores as on the samples
    themselves. No label is used.
    """
    variances, vectors = torch.linalg.eigh(compute_gram_matrix(samples))
    nonzero = variances > variances[-1] * max(torch.finfo(samples.dtype).eps, 1e-14)
    nonzero[0] = False  # Centering removes one dimension, whatever the rounding error.
    coordinates: Tensor = vectors[:, nonzero] * variances[nonzero].sqrt()
    return coordinates.flip(1)
