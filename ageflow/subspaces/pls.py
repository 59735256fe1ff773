"""Partial least squares regression, for one or several targets."""

from typing import override

import torch
from torch import Tensor

from ageflow.errors import AgeflowError
from ageflow.linalg.batched import MatrixLike, center_masked, create_placeholder_buffer
from ageflow.subspaces.base import Subspace


class PLS(Subspace):
    """The directions whose scores covary most with the targets, which are centered but not scaled.

    The components are those of NIPALS, scaled so that the training scores are orthonormal. For one
    target they are also those of SIMPLS (de Jong, 1993), and covary positively with it.
    """

    supervised = True

    def __init__(self, components: int) -> None:
        super().__init__(components)
        self.loadings = create_placeholder_buffer()  # (..., K, D)

    @override
    def _fit_weights(
        self, samples: MatrixLike, targets: Tensor | None, sample_mask: Tensor
    ) -> Tensor:
        count = samples.shape[-2]
        if targets is None or targets.ndim not in {1, 2} or len(targets) != count:
            actual = None if targets is None else tuple(targets.shape)
            raise AgeflowError(f"targets must have shape ({count},) or ({count}, T), got {actual}")
        targets = targets.reshape(count, -1).T
        weights, scores = _compute_components(samples, targets, sample_mask, self.components)
        self.loadings = scores @ samples
        return weights

    @override
    def decode(self, scores: Tensor, *, pseudoinverse: bool = False) -> Tensor:
        """Reconstruct by least squares or, as in Bukar's Eq. 4, by the weights' pseudoinverse."""
        basis: Tensor = torch.linalg.pinv(self.weights.mT) if pseudoinverse else self.loadings
        return self.mean + scores @ basis


def _compute_components(
    samples: MatrixLike, targets: Tensor, sample_mask: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return the `(..., K, D)` weights, and the `(..., K, N)` scores of the training samples.

    Only the `(T, N)` targets are deflated. So rounding error cannot accumulate in directions that
    no training sample spans, where it would distort the scores of new samples. A component takes
    two products with the samples, which are never copied or centered.
    """
    tolerance = torch.finfo(samples.dtype).eps ** 0.5

    def center_rows(values: Tensor) -> Tensor:
        return center_masked(sample_mask, values.mT).mT

    targets = targets.to(samples.dtype).where(sample_mask.unsqueeze(-2), 0)
    residual, min_residual = center_rows(targets), tolerance * _compute_norm(targets)
    batch_shape = torch.broadcast_shapes(residual.shape[:-2], samples.shape[:-2])
    weights = targets.new_zeros(*batch_shape, count, samples.shape[-1])
    scores = targets.new_zeros(*batch_shape, count, samples.shape[-2])
    active = sample_mask.new_ones(*batch_shape, 1, 1)
    for k in range(count):
        # A problem continues with zeros once its target is explained or its rank is reached.
        active &= _compute_norm(residual) > min_residual
        residual = (residual / _compute_norm(residual)).where(active, 0)
        weight = _compute_leading_direction(residual @ samples)
        if k == 0:
            min_residual = torch.full_like(min_residual, tolerance)
            min_covariance = tolerance * _compute_norm(weight)
        active &= _compute_norm(weight) > min_covariance
        score = center_rows(weight @ samples.mT)
        min_score = tolerance * _compute_norm(score)
        # The second Gram-Schmidt pass removes the rounding error of the first.
        for _ in range(2):
            projection = score @ scores[..., :k, :].mT
            score = score - projection @ scores[..., :k, :]
            weight = weight - projection @ weights[..., :k, :]
        active &= _compute_norm(score) > min_score
        scale = _compute_norm(score).reciprocal().where(active, 0)
        weights[..., k : k + 1, :], scores[..., k : k + 1, :] = weight * scale, score * scale
        basis = scores[..., : k + 1, :]
        residual = center_rows(residual - residual @ basis.mT @ basis)
    return weights, scores


def _compute_leading_direction(covariances: Tensor) -> Tensor:
    """Return the `(..., 1, D)` leading right singular vector of `(..., T, D)`, times its value."""
    if covariances.shape[-2] == 1:
        return covariances
    mixture: Tensor = torch.linalg.eigh(covariances @ covariances.mT).eigenvectors[..., -1:].mT
    # The scores covary positively with the target that has the largest weight.
    signs = mixture.gather(-1, mixture.abs().argmax(dim=-1, keepdim=True)).sign()
    return signs * mixture @ covariances


def _compute_norm(matrices: Tensor) -> Tensor:
    return matrices.square().sum(dim=(-2, -1), keepdim=True).sqrt()
