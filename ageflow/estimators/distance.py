"""Lanitis's shortest-distance classifier."""

from typing import override

import torch
from torch import Tensor

from ageflow.config.validation import validate_boolean
from ageflow.estimators.base import Estimator, compute_selection_weights
from ageflow.estimators.centroids import Centroids
from ageflow.estimators.registry import ESTIMATORS
from ageflow.linalg.batched import create_placeholder_buffer


@ESTIMATORS["age"].register("distance")
class ShortestDistance(Estimator):
    """Estimates the integer age whose centroid is nearest by Mahalanobis distance.

    Args:
        soft: Average all ages, weighted by their likelihood.
    """

    def __init__(self, *, soft: bool = False) -> None:
        super().__init__()
        self.soft = validate_boolean("soft", soft)
        self.centroids = Centroids()
        self.ages = create_placeholder_buffer()  # (C,)

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        years = targets.round().unsqueeze(-2)
        self.ages = torch.arange(int(years.max()) + 1).to(codes)
        self.centroids.fit(codes, (years == self.ages[:, None]) & sample_mask.unsqueeze(-2))

    def forward(self, codes: Tensor) -> Tensor:
        return compute_selection_weights(self.centroids(codes), self.soft) @ self.ages
