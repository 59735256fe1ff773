"""Classification by Mahalanobis distance to each class's centroid."""

from typing import Self

import torch
from torch import Tensor

from ageflow.linalg.batched import create_placeholder_buffer, standardize_masked
from ageflow.linalg.fitted_module import FittedModule

_EMPTY_CLASS_LOGIT = -1e9


class Centroids(FittedModule):
    """Maps `(..., B, K)` codes to `(..., B, C)` class logits, by linear discriminant analysis.

    Most classes have fewer samples than `K`, so their covariance is pooled. It is also shrunk
    toward the overall variances, with the weight of `K` samples.
    """

    trainable_weights = ("weights",)
    trainable_biases = ("offsets",)

    def __init__(self) -> None:
        super().__init__()
        self.weights = create_placeholder_buffer()  # (..., K, C)
        self.offsets = create_placeholder_buffer()  # (..., 1, C)

    def fit(self, codes: Tensor, class_masks: Tensor, *, use_priors: bool = False) -> Self:
        """Fit to `(..., N, K)` codes and `(..., C, N)` masks. The priors are the class sizes."""
        standardized, mean, deviation = standardize_masked(class_masks.any(dim=-2), codes)
        sizes = class_masks.sum(dim=-1, keepdim=True).to(codes.dtype)
        centroids = class_masks.to(codes.dtype) @ standardized / sizes.clamp(min=1)
        scatter = standardized.mT @ standardized - centroids.mT @ (sizes * centroids)
        dimension = codes.shape[-1]
        scatter.diagonal(dim1=-2, dim2=-1).add_(dimension)
        degrees_of_freedom = (sizes - 1).clamp(min=0).sum(dim=-2, keepdim=True) + dimension
        weights = torch.linalg.solve_ex(scatter / degrees_of_freedom, centroids.mT).result
        self.weights = weights / deviation.mT
        offsets = -(weights * centroids.mT).sum(dim=-2, keepdim=True) / 2 - mean @ self.weights
        if use_priors:
            offsets = offsets + sizes.mT.log()
        self.offsets = offsets.where(sizes.mT > 0, _EMPTY_CLASS_LOGIT)
        return self

    def forward(self, codes: Tensor) -> Tensor:
        return codes @ self.weights + self.offsets
