"""Lanitis's age-specific hierarchy."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor

from ageflow.config.limits import MAX_AGE
from ageflow.config.validation import (
    validate_boolean,
    validate_increasing,
    validate_integer,
    validate_non_negative,
)
from ageflow.estimators.base import BatchedHyperparameter, Estimator, broadcast_hyperparameter
from ageflow.estimators.registry import HIERARCHIES, EstimatorFactory
from ageflow.linalg.batched import compute_masked_range, create_placeholder_buffer

_OUTER_EDGE = 1e4


@HIERARCHIES.register("age")
class AgeSpecific(Estimator):
    """A global estimator selects an age range, and that range's expert refines the estimate.

    Args:
        create_estimator: Returns an unfitted estimator.
        age_limits: The last year of each range but the last, which is unbounded.
        overlap: The years beyond its range that an expert also trains on. Its estimates are
            clamped to its training ages.
        trust: The expert's weight in the estimate. The global estimate has the remainder.
        least_photos: A range with fewer training samples keeps the global estimate.
        soft: Blend the experts over a few years around each limit.
    """

    def __init__(
        self,
        create_estimator: EstimatorFactory,
        *,
        age_limits: Sequence[float] = (10, 20),
        overlap: float = 0.0,
        trust: float = 1.0,
        least_photos: int = 30,
        soft: bool = False,
    ) -> None:
        super().__init__()
        self.age_limits = validate_increasing("age_limits", age_limits, maximum=MAX_AGE)
        self.overlap: BatchedHyperparameter
        self.overlap = validate_non_negative("overlap", overlap, maximum=MAX_AGE)
        self.trust: BatchedHyperparameter = validate_non_negative("trust", trust, maximum=1)
        self.least_photos = validate_integer("least_photos", least_photos, minimum=2)
        self.soft = validate_boolean("soft", soft)
        self.rough, self.experts = create_estimator(), create_estimator()
        self.edges = create_placeholder_buffer()  # (R + 1, ..., 1)
        self.youngest = create_placeholder_buffer()  # (R, ..., 1)
        self.oldest = create_placeholder_buffer()  # (R, ..., 1)
        self.share = create_placeholder_buffer()  # (R, ..., 1) each expert's weight

    @override
    def get_batchable_settings(self) -> set[str]:
        return {"overlap", "trust"} | super().get_batchable_settings()

    @override
    def count_base_estimators(self) -> int:
        return (len(self.age_limits) + 1) * self.experts.count_base_estimators()

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        self.rough.fit(codes, targets, sample_mask)
        edges = codes.new_tensor([-_OUTER_EDGE, *self.age_limits, _OUTER_EDGE]) + 0.5
        self.edges = edges = edges.view(-1, *[1] * sample_mask.ndim)
        overlap = broadcast_hyperparameter(self.overlap, codes)
        masks = sample_mask & (targets > edges[:-1] - overlap) & (targets <= edges[1:] + overlap)
        has_expert = masks.sum(dim=-1, keepdim=True) >= self.least_photos
        self.experts.fit(codes, targets, masks & has_expert)
        self.youngest, self.oldest = compute_masked_range(masks, targets)
        self.share = broadcast_hyperparameter(self.trust, codes) * has_expert

    def forward(self, codes: Tensor) -> Tensor:
        coarse: Tensor = self.rough(codes)
        above = (coarse - self.edges).sigmoid() if self.soft else (coarse > self.edges).to(coarse)
        refined = torch.clamp(self.experts(codes), self.youngest, self.oldest)
        return coarse + ((above[:-1] - above[1:]) * self.share * (refined - coarse)).sum(dim=0)
