"""An estimator of each face's probability distribution over ages."""

from typing import override

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ageflow.config.limits import MAX_AGE
from ageflow.estimators.base import Estimator
from ageflow.estimators.linear_ridge import LinearRidge
from ageflow.estimators.registry import ESTIMATORS
from ageflow.estimators.ridge import compute_age_root
from ageflow.linalg.batched import compute_masked_mean, create_placeholder_buffer

# The deviation of a soft label, in roots of age: under a year for an infant, and two at fifty.
_LABEL_DEVIATION = 0.14


@ESTIMATORS["age"].register("distribution")
class AgeDistribution(Estimator):
    """Estimates the median of a distribution over the `C` integer ages from 0.

    `fit` gives a Gaussian around a ridge estimate. Fine-tuning also trains each face's deviation,
    and a logit for each age.
    """

    trainable_weights = ("weights",)
    trainable_biases = ("offsets",)

    def __init__(self) -> None:
        super().__init__()
        self.centre = LinearRidge(ages=True)
        self.roots = create_placeholder_buffer()  # (C,) of each age
        self.weights = create_placeholder_buffer()  # (..., K, 1 + C) log deviation, then logits
        self.offsets = create_placeholder_buffer()  # (..., 1, 1 + C)

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        self.held_out = held_out = self.centre.fit(codes, targets, sample_mask).held_out
        assert held_out is not None
        self.roots = compute_age_root(torch.arange(MAX_AGE + 1).to(codes))
        residuals = (compute_age_root(held_out) - compute_age_root(targets)).nan_to_num()
        variance = compute_masked_mean(sample_mask, residuals[..., None].square())
        self.weights = codes.new_zeros(*targets.shape[:-1], codes.shape[-1], 1 + len(self.roots))
        self.offsets = torch.zeros_like(self.weights[..., :1, :])
        self.offsets[..., :1] = variance.clamp(min=0.01).log() / 2

    def compute_logits(self, codes: Tensor) -> Tensor:
        """Map `(..., B, K)` codes to `(..., B, C)` logits."""
        standardized = (codes - self.centre.mean) / self.centre.deviation
        outputs = standardized @ self.weights + self.offsets
        center = standardized @ self.centre.weights + self.centre.offset
        deviation = outputs[..., :1].clamp(-3, 2).exp()
        return outputs[..., 1:] - ((self.roots - center) / deviation).square() / 2

    @override
    def compute_distribution(self, codes: Tensor) -> Tensor:
        return self.compute_logits(codes).softmax(dim=-1)

    def forward(self, codes: Tensor) -> Tensor:
        median = compute_quantile(self.compute_distribution(codes), 0.5)
        return median.clamp(0, self.roots.shape[0] - 1)

    def compute_soft_labels(self, ages: Tensor) -> Tensor:
        """Return a narrow `(B, C)` distribution around each of `(B,)` ages."""
        distances = (self.roots - compute_age_root(ages)[:, None]) / _LABEL_DEVIATION
        return (-distances.square() / 2).softmax(dim=1)

    @override
    def compute_loss(self, codes: Tensor, targets: Tensor, *, ages: bool) -> Tensor:
        return self.compute_distillation_loss(codes, targets, ages=ages)

    @override
    def compute_distillation_loss(
        self,
        codes: Tensor,
        teacher_estimates: Tensor,
        teacher_distributions: Tensor | None = None,
        *,
        ages: bool,
    ) -> Tensor:
        if teacher_distributions is None or teacher_distributions.shape[-1] == 0:
            teacher_distributions = self.compute_soft_labels(teacher_estimates)
        loss = cross_entropy(self.compute_logits(codes), teacher_distributions, reduction="none")
        return loss + super().compute_loss(codes, teacher_estimates, ages=ages) / 2


def compute_quantile(distributions: Tensor, level: float) -> Tensor:
    """Return the `(...)` quantiles of `(..., C)` probabilities of the integer ages from 0.

    Each age's probability is spread evenly over half a year on either side.
    """
    excess = distributions.cumsum(dim=-1) - level
    return (1 - excess / distributions.clamp(min=1e-12)).clamp(0, 1).sum(dim=-1) - 0.5
