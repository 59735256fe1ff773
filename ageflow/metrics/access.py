"""Lanitis's access control: the error rates of a check that admits faces estimated old enough."""

import math

from torch import Tensor

from ageflow.config.training import ReportConfig
from ageflow.metrics.summary import compute_bootstrap_interval
from ageflow.metrics.types import AccessMetrics, Rate

_Z_95 = 1.959964


def compute_access_metrics(
    estimates: Tensor,
    age_bounds: Tensor,
    test_mask: Tensor,
    subject_ids: Tensor,
    config: ReportConfig,
) -> AccessMetrics:
    """Count the minors who pass and the adults who are stopped. A NaN estimate is stopped.

    Args:
        estimates: `(R, N)` estimated ages in each repeat.
        age_bounds: `(N, 2)` bounds of the true ages. A range across the legal age is not counted.
        test_mask: `(R, N)`, true for the photos that count.
        subject_ids: `(N,)`.
        config: The legal age and the challenge age.
    """
    passed = estimates >= config.challenge_age
    return {
        "legal_age": float(config.legal_age),
        "challenge_age": float(config.challenge_age),
        "minors_passed": _compute_rate(
            passed, test_mask & (age_bounds[:, 1] < config.legal_age), subject_ids
        ),
        "adults_stopped": _compute_rate(
            ~passed, test_mask & (age_bounds[:, 0] >= config.legal_age), subject_ids
        ),
    }


def _compute_rate(events: Tensor, mask: Tensor, subject_ids: Tensor) -> Rate:
    counted = mask.any(dim=0)
    if not (count := int(counted.sum())):
        return {"n": 0, "count": 0, "rate": None, "interval": None}
    rate = float(events[mask].double().mean())
    # A bootstrap gives no width to an event that never happened; Wilson's interval does.
    trials = count if 0 < rate < 1 else len(subject_ids[counted].unique())
    ends = compute_wilson_interval(rate, trials)
    ends += compute_bootstrap_interval(events.double().where(mask, math.nan), subject_ids, 0) or []
    interval = [min(ends), max(ends)]
    return {"n": count, "count": round(rate * count), "rate": rate, "interval": interval}


def compute_wilson_interval(rate: float, trials: int) -> list[float]:
    """Return the 95% score interval of a proportion `rate`, observed in `trials` trials."""
    prior = _Z_95**2 / trials
    margin = math.sqrt(prior * rate * (1 - rate) + prior**2 / 4)
    return [min(max((rate + prior / 2 + sign * margin) / (1 + prior), 0), 1) for sign in (-1, 1)]
