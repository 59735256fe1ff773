"""Lanitis's appearance-specific hierarchy."""

from typing import override

import torch
from torch import Tensor

from ageflow.config.validation import validate_boolean, validate_integer, validate_positive
from ageflow.estimators.base import (
    BatchedHyperparameter,
    Estimator,
    broadcast_hyperparameter,
    compute_selection_weights,
)
from ageflow.estimators.centroids import Centroids
from ageflow.estimators.registry import HIERARCHIES, EstimatorFactory
from ageflow.utils.curves import pause_curves

_CLUSTERED_FRACTION = 0.95


@HIERARCHIES.register("appearance")
class AppearanceSpecific(Estimator):
    """A classifier selects a cluster of faces that age alike, and its expert estimates the age.

    Each round fits an expert to the unclustered samples, and those that it fits well form its
    cluster. Rounds end when 95% are clustered. The classifier is linear discriminant analysis,
    with the cluster sizes as priors.

    Args:
        create_estimator: Returns an unfitted estimator.
        threshold: The error, in years, below which a sample joins a round's cluster.
        clusters: The maximum number of rounds.
        least_photos: The minimum number of samples for another round.
        soft: Blend the experts by the classifier's probabilities.
    """

    def __init__(
        self,
        create_estimator: EstimatorFactory,
        *,
        threshold: float = 3.0,
        clusters: int = 7,
        least_photos: int = 30,
        soft: bool = False,
    ) -> None:
        super().__init__()
        self.threshold: BatchedHyperparameter = validate_positive("threshold", threshold)
        self.clusters = validate_integer("clusters", clusters, maximum=50)
        self.least_photos = validate_integer("least_photos", least_photos, minimum=2)
        self.soft = validate_boolean("soft", soft)
        self.experts, self.router = create_estimator(), Centroids()

    @override
    def get_batchable_settings(self) -> set[str]:
        return {"threshold"} | super().get_batchable_settings()

    @override
    def count_base_estimators(self) -> int:
        return self.clusters * self.experts.count_base_estimators()

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        # Clusters come from the base estimator, even where the experts are hierarchies.
        base = self.experts
        while children := base.get_sub_estimators():
            base = children[0]
        sample_counts = sample_mask.sum(dim=-1, keepdim=True)
        min_count = ((1 - _CLUSTERED_FRACTION) * sample_counts).clamp(min=self.least_photos)
        round_masks: list[Tensor] = []
        remaining, cluster_masks = sample_mask, []
        while len(round_masks) < self.clusters and (not round_masks or remaining.any()):
            with pause_curves():
                errors = (base.fit(codes, targets, remaining)(codes) - targets).abs()
            cluster = remaining & (errors < broadcast_hyperparameter(self.threshold, codes))
            # A round with an empty cluster would repeat itself, so it takes all its samples.
            cluster = cluster.where(cluster.any(dim=-1, keepdim=True), remaining)
            round_masks.append(remaining)
            cluster_masks.append(cluster)
            remaining = remaining & ~cluster
            remaining &= remaining.sum(dim=-1, keepdim=True) >= min_count
        self.experts.fit(codes, targets, torch.stack([m.expand_as(remaining) for m in round_masks]))
        self.router.fit(codes, torch.stack(cluster_masks, dim=-2), use_priors=True)

    def forward(self, codes: Tensor) -> Tensor:
        estimates: Tensor = self.experts(codes).movedim(0, -1)
        return (compute_selection_weights(self.router(codes), self.soft) * estimates).sum(dim=-1)
