"""Prediction intervals and probabilities, calibrated on an estimator's held-out errors."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ageflow.config.limits import MAX_AGE
from ageflow.config.validation import validate_positive
from ageflow.estimators.age_distribution import compute_quantile
from ageflow.estimators.ridge import compute_age_root
from ageflow.linalg.batched import create_empty_buffer
from ageflow.linalg.fitted_module import FittedModule

_QUANTILE_COUNT = 400
# The smoothing kernel's bandwidth, in roots of age. It widens to span the minimum sample count.
_BANDWIDTH, _MIN_NEIGHBORS = 0.3, 60
_MIN_SPREAD = 0.15
# The weight of a sample of a rare age, relative to one of the most common age.
_MAX_AGE_WEIGHT = 10
# Smaller sources get a weight in proportion to their size, since their quantiles are noisy.
_MIN_SOURCE_SIZE = 200


class Calibration(FittedModule):
    """Normalized conformal intervals for age, and Platt scaling for gender.

    An error is divided by a spread on its side of the estimate. If `fit_age` gets distributions,
    that is the distance from the median to the nominal quantile of the face's own distribution.
    Otherwise it is the typical error at the estimated age, from the table `spreads`.

    An output is NaN unless it was fitted on at least `get_min_sample_count()` samples.

    Args:
        coverage: The probability that an interval contains the true age.
    """

    def __init__(self, *, coverage: float = 0.9) -> None:
        super().__init__()
        self.coverage = validate_positive("coverage", coverage, below=1)
        self.spreads = create_empty_buffer(2)  # (A, 2) below and above each integer estimate
        self.ends = create_empty_buffer()  # (2,) the interval's bounds, as normalized errors
        self.errors = create_empty_buffer()  # (Q,) evenly spaced quantiles of normalized errors
        self.slope = create_empty_buffer()  # (1,) log odds of male per unit of gender score

    def get_min_sample_count(self) -> int:
        """Return the sample count below which even the largest error is no valid bound."""
        return math.ceil(2 / (1 - self.coverage) - 1 - 1e-9)

    def fit_age(
        self,
        estimates: Tensor,
        ages: Tensor,
        distributions: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Self:
        """Fit to `N` held-out samples. Those with a NaN estimate or age are ignored.

        Args:
            estimates: `(N,)`.
            ages: `(N,)` true ages.
            distributions: The estimator's `(N, C)` `compute_distribution`. Unless `C` is 0, the
                other methods then need the distributions too.
            sources: `(N,)` integer ids. Each source has the same weight, whatever its size.
        """
        valid = ~(estimates + ages).isnan()
        estimates, ages = estimates[valid].double(), ages[valid].double()
        if (count := len(ages)) < self.get_min_sample_count():
            return self
        weights = _compute_source_weights(sources, valid)
        if distributions is None or distributions.shape[-1] == 0:
            self.spreads = _fit_spread_table(estimates, ages, weights)
        else:
            self.spreads, distributions = ages.new_empty(0, 2), distributions[valid].double()
        scores, order = self._normalize_errors(estimates, ages - estimates, distributions).sort()
        weights, level = weights[order], (1 - self.coverage) / 2
        lower = _find_lower_bound(scores, weights, level)
        upper = _find_lower_bound(scores.flip(0), weights.flip(0), level)
        self.ends = torch.cat([lower.clamp(max=0), upper.clamp(min=0)])
        cumulative = weights.cumsum(dim=0)
        levels = torch.linspace(0, 1, min(count, _QUANTILE_COUNT)).to(weights)
        positions = (weights[0] / 2).lerp(cumulative[-1] - weights[-1] / 2, levels)
        self.errors = scores[torch.searchsorted(cumulative, positions)]
        return self

    def fit_gender(self, scores: Tensor, signs: Tensor, sources: Tensor | None = None) -> Self:
        """Fit to `(N,)` held-out scores, true signs and sources. A score of 0 maps to one half."""
        margins = (scores * signs).double()
        valid = ~margins.isnan()
        if len(margins := margins[valid]) < self.get_min_sample_count():
            return self
        # Platt's target is below 1, which keeps the slope finite.
        target = (len(margins) + 1) / (len(margins) + 2)
        slopes = torch.logspace(-3, 2, 300).to(margins) / margins.abs().mean().clamp(min=1e-12)
        logits = slopes[:, None] * margins
        losses = (softplus(logits) - target * logits) @ _compute_source_weights(sources, valid)
        self.slope = slopes[losses.argmin(dim=0, keepdim=True)]
        return self

    def compute_interval(self, estimates: Tensor, distributions: Tensor | None = None) -> Tensor:
        """Return the `(B, 2)` bounds for `(B,)` estimates and `(B, C)` distributions."""
        if self.ends.numel() == 0:
            return torch.full_like(estimates, float("nan")).unsqueeze(-1).repeat(1, 2)
        spreads = self._compute_spreads(estimates, distributions)
        return (estimates.unsqueeze(-1) + spreads * self.ends).clamp(min=0)

    def compute_probability_at_least(
        self, estimates: Tensor, threshold: float, distributions: Tensor | None = None
    ) -> Tensor:
        """Return the `(B,)` probabilities of at least `threshold` completed years."""
        if self.errors.numel() == 0:
            return torch.full_like(estimates, torch.nan)
        # Labels are integers, so the boundary between 17 and 18 is at 17.5.
        scores = self._normalize_errors(estimates, threshold - 0.5 - estimates, distributions)
        counts = (self.errors >= scores.unsqueeze(-1)).sum(dim=-1).to(estimates)
        probabilities = (counts + 0.5) / (len(self.errors) + 1)
        return (probabilities if threshold > 0 else torch.ones_like(counts)) + 0 * estimates

    def compute_male_probability(self, scores: Tensor) -> Tensor:
        """Map `(B,)` gender scores to probabilities."""
        if self.slope.numel() == 0:
            return torch.full_like(scores, float("nan"))
        return torch.sigmoid(scores * self.slope)

    def _normalize_errors(
        self, estimates: Tensor, errors: Tensor, distributions: Tensor | None
    ) -> Tensor:
        below, above = self._compute_spreads(estimates, distributions).unbind(dim=-1)
        return errors / below.where(errors < 0, above)

    def _compute_spreads(self, estimates: Tensor, distributions: Tensor | None) -> Tensor:
        if self.spreads.numel() > 0:
            year = estimates.nan_to_num().clamp(0, self.spreads.shape[0] - 2).long()
            fraction = (estimates - year).unsqueeze(-1).to(self.spreads.dtype)
            return self.spreads[year].lerp(self.spreads[year + 1], fraction)
        if distributions is None:
            raise ValueError("this calibration needs the estimator's distributions")
        lower = compute_quantile(distributions, (1 - self.coverage) / 2)
        upper = compute_quantile(distributions, (1 + self.coverage) / 2)
        # With a floor of half a year, the label's rounding does not count as a large error.
        return torch.stack([estimates - lower, upper - estimates], dim=-1).clamp(min=0.5)


def _compute_source_weights(sources: Tensor | None, valid: Tensor) -> Tensor:
    """Return weights of the `valid` samples, at most 1, that give each source the same total."""
    sources = torch.zeros_like(valid) if sources is None else sources.to(valid.device)
    _, indices, sizes = sources[valid].unique(return_inverse=True, return_counts=True)
    weights: Tensor = sizes.min().clamp(min=_MIN_SOURCE_SIZE) / sizes.double()
    return weights.clamp(max=1)[indices]


def _find_lower_bound(scores: Tensor, weights: Tensor, level: float) -> Tensor:
    """Return the weighted conformal `level` quantile of sorted `(N,)` scores, as `(1,)`."""
    # The test sample has weight 1, and may fall below every score.
    cumulative = weights.cumsum(dim=0) - weights + 1
    count = (cumulative <= level * (weights.sum() + 1) + 1e-9).sum(dim=0, keepdim=True)
    return scores[(count - 1).clamp(min=0)]


def _fit_spread_table(estimates: Tensor, ages: Tensor, sample_weights: Tensor) -> Tensor:
    """Return the `(A, 2)` kernel-smoothed RMS error below and above each integer estimate."""
    roots, errors = compute_age_root(estimates), ages - estimates
    grid = compute_age_root(torch.arange(MAX_AGE + 2).to(roots)).clamp(roots.min(), roots.max())
    distances = (grid[:, None] - roots).abs()
    radius = distances.kthvalue(min(_MIN_NEIGHBORS, len(ages)), dim=1, keepdim=True).values
    kernel = (-(distances / radius.clamp(min=_BANDWIDTH)).square() / 2).exp()
    weights = kernel * _compute_age_weights(ages) * sample_weights
    # Errors grow with the root of age, which extrapolates to ages with few neighbors.
    one_sided = torch.stack([-errors, errors], dim=1).clamp(min=0) / roots[:, None]
    spreads = (weights @ one_sided.square() / weights.sum(dim=1, keepdim=True)).sqrt()
    spreads = (0.9 * spreads + 0.1 * spreads.mean(dim=1, keepdim=True)) * grid[:, None]
    return spreads.clamp(min=_MIN_SPREAD)


def _compute_age_weights(ages: Tensor) -> Tensor:
    """Return inverse-density weights, so that common ages do not set their neighbors' spread."""
    grid = compute_age_root(torch.arange(MAX_AGE + 1).to(ages))
    distances = (grid[:, None] - compute_age_root(ages)) / _BANDWIDTH
    density = (-distances.square() / 2).exp().sum(dim=1)
    return (density.max() / density).clamp(max=_MAX_AGE_WEIGHT)[ages.round().long()]
