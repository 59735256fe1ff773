"""Ordinary least squares."""

from typing import override

import torch
from torch import Tensor

from ageflow.estimators.base import Estimator, apply_affine, clamp_age
from ageflow.estimators.registry import ESTIMATORS
from ageflow.linalg.batched import (
    center_masked,
    compute_masked_mean,
    create_placeholder_buffer,
    standardize_masked,
)

# Negligible in a determined system. In an underdetermined one it gives the minimum-norm solution.
_RIDGE_PENALTY = 1e-9


@ESTIMATORS["age"].register("linear")
class Linear(Estimator):
    """Estimates age as an affine function of the code, fitted by least squares."""

    trainable_weights = ("weights",)
    trainable_biases = ("offset",)

    def __init__(self) -> None:
        super().__init__()
        self.weights = create_placeholder_buffer()  # (..., F, 1)
        self.offset = create_placeholder_buffer()  # (..., 1, 1)

    def compute_terms(self, codes: Tensor) -> Tensor:
        """Map `(..., B, K)` codes to the `(..., B, F)` regressors."""
        return codes

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        terms, mean, deviation = standardize_masked(sample_mask, self.compute_terms(codes))
        ages = targets.unsqueeze(-1)
        normal_matrix = terms.mT @ terms
        normal_matrix.diagonal(dim1=-2, dim2=-1).add_(_RIDGE_PENALTY)
        solution = torch.linalg.solve(normal_matrix, terms.mT @ center_masked(sample_mask, ages))
        self.weights = solution / deviation.mT
        self.offset = compute_masked_mean(sample_mask, ages) - mean @ self.weights

    def forward(self, codes: Tensor) -> Tensor:
        return clamp_age(apply_affine(self.compute_terms(codes), self.weights, self.offset))
