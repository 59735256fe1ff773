"""Aggregating per-photo errors: overall with confidence intervals, by age band and by seed."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from ageflow.data.faces import Face
from ageflow.data.groups import assign_age_bands, format_age_band, group_by_column
from ageflow.metrics.errors import compute_scores
from ageflow.metrics.types import Interval, Metrics

# All the resamples at once would take gigabytes, with tens of thousands of subjects.
_RESAMPLE_COUNT, _RESAMPLE_BATCH_SIZE = 2000, 200
_MAX_CUMULATIVE_ERROR = 20
_MIN_BAND_COUNT = 7  # As in Bukar's table.


def compute_mean(values: Tensor) -> float | None:
    """Return the mean of the `values` that are not NaN, or None if there are none."""
    mean = float(values.nanmean())
    return None if math.isnan(mean) else mean


def compute_bootstrap_interval(values: Tensor, subject_ids: Tensor, seed: int) -> Interval:
    """Return a 95% percentile interval for the mean of `(..., N)` `values`, ignoring NaN.

    Whole subjects are resampled, by their `(N,)` `subject_ids`: one subject's errors are
    correlated, so resampling photos would give too narrow an interval.
    """
    known = ~values.isnan()
    _, subjects, counts = subject_ids.expand_as(values)[known].unique(
        return_inverse=True, return_counts=True
    )
    if len(counts) < 2:
        return None
    totals, generator = subjects.bincount(values[known]), torch.Generator().manual_seed(seed)
    resamples = (
        torch.randint(len(counts), (_RESAMPLE_BATCH_SIZE, len(counts)), generator=generator)
        for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE)
    )
    means = torch.cat([totals[each].sum(dim=1) / counts[each].sum(dim=1) for each in resamples])
    return [float(means.quantile(level)) for level in (0.025, 0.975)]


def compute_cumulative_score(age_errors: Tensor) -> dict[str, float] | None:
    """Return the fraction of `age_errors` of at most each whole number of years, ignoring NaN."""
    errors = age_errors[~age_errors.isnan()]
    if not len(errors):
        return None
    limits = range(_MAX_CUMULATIVE_ERROR + 1)
    return {str(limit): float((errors <= limit).double().mean()) for limit in limits}


def summarize_scores(
    scores: Mapping[str, Tensor], ages: Tensor, subject_ids: Tensor, seeds: Sequence[int]
) -> Metrics:
    """Average per-photo scores over all repeats. Counts take each photo once.

    Args:
        scores: `(R, N)` values for keys of `Scores`, at least `mae` and `gender_accuracy`. NaN
            where a photo is not tested, or lacks the label.
        ages: `(N,)` true ages.
        subject_ids: `(N,)`.
        seeds: The seed of each repeat.
    """
    scored = {name: ~values.isnan().all(dim=0) for name, values in scores.items()}
    has_age, tested = scored["mae"], torch.stack(list(scored.values())).any(dim=0)

    def average_scores(mask: Tensor, repeats: int | slice = slice(None)) -> dict[str, float | None]:
        return {name: compute_mean(values[repeats, mask]) for name, values in scores.items()}

    bands = assign_age_bands(ages).where(tested, -1)
    metrics: dict[str, object] = {
        "n": int((has_age if has_age.any() else tested).sum()),
        **average_scores(tested),
        "n_age": int(has_age.sum()),
        "n_gender": int(scored["gender_accuracy"].sum()),
        "people": len(subject_ids[tested].unique()),
        **{
            f"{name}_interval": compute_bootstrap_interval(values, subject_ids, seeds[0])
            for name, values in scores.items()
        },
        "cumulative_score": compute_cumulative_score(scores["mae"]),
        "by_age_band": [
            {"band": format_age_band(band), "n": int((bands == band).sum())}
            | average_scores(bands == band)
            for band in range(max(_MIN_BAND_COUNT, int(bands.max()) + 1))
        ],
    }
    if "age_range_accuracy" in scores:
        metrics["n_age_range"] = int(scored["age_range_accuracy"].sum())
    if len(seeds) > 1:
        repeats = [average_scores(tested, repeat) for repeat in range(len(seeds))]
        for name in scores:
            means = [mean for repeat in repeats if (mean := repeat[name]) is not None]
            metrics[f"{name}_spread"] = statistics.stdev(means) if len(means) > 1 else None
        metrics["by_seed"] = [{"seed": s, **each} for s, each in zip(seeds, repeats, strict=True)]
    return cast(Metrics, metrics)


def summarize_validation(faces: Sequence[Face], columns: Mapping[str, Tensor]) -> Metrics:
    """Return the mean scores of `(N,)` outputs on `faces`, overall and by source."""
    scores = compute_scores(faces, columns)

    def average_scores(indices: list[int]) -> Metrics:
        means = {name: compute_mean(values[indices]) for name, values in scores.items()}
        return cast(Metrics, {"n": len(indices)} | means)

    metrics = average_scores(list(range(len(faces))))
    if any(face.dataset for face in faces):
        groups = group_by_column(faces, "dataset")
        metrics["by"] = {"dataset": {name: average_scores(each) for name, each in groups.items()}}
    return metrics
