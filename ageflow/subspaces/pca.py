"""Principal component analysis."""

from typing import override

import torch
from torch import Tensor
from torch.nn.functional import pad

from ageflow.linalg.batched import MatrixLike, center_masked, resolve_sample_mask
from ageflow.linalg.block_krylov import compute_krylov_axes
from ageflow.linalg.downdate import compute_downdated_axes, is_downdate_efficient
from ageflow.linalg.gram import compute_principal_coordinates, exceeds_exact_solver_limit
from ageflow.subspaces.base import Subspace

# Scores below this fraction of the first component's are float32 rounding error.
_RANK_TOLERANCE = 1e-5
# With more elements, a copy of the samples for every problem takes too much memory.
_MAX_COPIED_ELEMENTS = 100_000


class PCA(Subspace):
    """The orthonormal axes of greatest variance. Each one's largest training score is positive."""

    @override
    def _fit_weights(
        self, samples: MatrixLike, targets: Tensor | None, sample_mask: Tensor
    ) -> Tensor:
        axes = _compute_padded_axes(samples, sample_mask, self.components)
        scores = center_masked(sample_mask, (axes @ samples.mT).mT)
        # The scores fix the signs, since unlike the axes they are the same in any coordinates.
        largest = scores.gather(-2, scores.abs().argmax(dim=-2, keepdim=True)).mT
        nonzero = largest.abs() > _RANK_TOLERANCE * largest[..., :1, :].abs()
        return axes * largest.sign() * nonzero

    @override
    def decode(self, scores: Tensor) -> Tensor:
        return self.mean + scores @ self.weights


def _compute_padded_axes(samples: MatrixLike, sample_mask: Tensor, count: int) -> Tensor:
    axes = _compute_axes(samples, sample_mask, count)
    return pad(axes, (0, 0, 0, count - axes.shape[-2]))


def _compute_axes(samples: MatrixLike, sample_mask: Tensor, count: int) -> Tensor:
    """Return at most `count` principal axes, `(..., K, D)`, from the fastest applicable solver."""
    sample_count, dimension = samples.shape[-2:]
    shared = len(samples.shape) == 2
    if not isinstance(samples, Tensor) or (
        shared and exceeds_exact_solver_limit(min(sample_count, dimension))
    ):
        return compute_krylov_axes(samples, sample_mask, count)
    if shared and dimension >= sample_count:
        coordinates = compute_principal_coordinates(samples)
        axes = _compute_axes(coordinates, sample_mask, count)
        coefficients = (axes / coordinates.square().sum(dim=0)) @ coordinates.T
        return (coefficients - coefficients.mean(dim=-1, keepdim=True)).to(samples.dtype) @ samples
    if shared and is_downdate_efficient(sample_mask, dimension, count):
        return compute_downdated_axes(samples.double(), sample_mask, count).to(samples.dtype)
    if shared and sample_mask.ndim > 1 and samples.numel() > _MAX_COPIED_ELEMENTS:
        subsets = (samples[mask] for mask in sample_mask.flatten(0, -2))
        results = [_compute_padded_axes(s, resolve_sample_mask(None, s), count) for s in subsets]
        return torch.stack(results).view(*sample_mask.shape[:-1], count, dimension)
    centered = center_masked(sample_mask, samples.double())
    vectors: Tensor = torch.linalg.eigh(centered.mT @ centered).eigenvectors
    return vectors.flip(-1)[..., :count].mT.to(samples.dtype)
