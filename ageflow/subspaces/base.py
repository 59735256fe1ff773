"""The base class of PCA and PLS."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from ageflow.config.validation import validate_integer
from ageflow.linalg.batched import (
    MatrixLike,
    compute_masked_mean,
    create_placeholder_buffer,
    resolve_sample_mask,
)
from ageflow.linalg.fitted_module import FittedModule


class Subspace(FittedModule, ABC):
    """Encodes `(..., B, D)` vectors as `(..., B, K)` scores.

    Components are nested: the first `k` equal those of a fit with `k`. Those past the rank of the
    training samples are zero.

    Args:
        components: `K`.
    """

    supervised = False
    trainable_weights = ("weights",)

    def __init__(self, components: int) -> None:
        super().__init__()
        self.components = validate_integer("components", components)
        self.mean = create_placeholder_buffer()  # (..., 1, D)
        self.weights = create_placeholder_buffer()  # (..., K, D)
        self.mean_scores = create_placeholder_buffer()  # (..., 1, K)

    @torch.no_grad()
    def fit(
        self, samples: MatrixLike, targets: Tensor | None = None, sample_mask: Tensor | None = None
    ) -> Self:
        """Fit one subspace for each problem.

        Args:
            samples: `(..., N, D)`.
            targets: `(N,)` or `(N, T)`, for a supervised subspace.
            sample_mask: `(..., N)` the training samples of each problem. None selects all.
        """
        sample_mask = resolve_sample_mask(sample_mask, samples)
        self.mean = compute_masked_mean(sample_mask, samples)
        self.weights = self._fit_weights(samples, targets, sample_mask).contiguous()
        self.mean_scores = self.mean @ self.weights.mT
        return self

    @abstractmethod
    def _fit_weights(
        self, samples: MatrixLike, targets: Tensor | None, sample_mask: Tensor
    ) -> Tensor: ...

    def forward(self, vectors: Tensor) -> Tensor:
        # Centering last avoids a copy of the vectors for each problem. It also lets them be any
        # `MatrixLike`, which TorchScript would not accept as the annotation.
        return (self.weights @ vectors.transpose(-1, -2)).transpose(-1, -2) - self.mean_scores

    @abstractmethod
    def decode(self, scores: Tensor) -> Tensor:
        """Reconstruct `(..., B, D)` vectors from `(..., B, K)` scores."""
