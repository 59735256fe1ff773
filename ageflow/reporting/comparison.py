"""Paired differences between runs, and the settings in which runs differ."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ageflow.metrics.scores import SCORES
from ageflow.reporting.runs import Document, Run

_RESAMPLE_COUNT = 2000
_LABEL_COLUMNS = ("dataset", "image", "true_age", "true_age_low", "true_age_high", "true_gender")
# These sections do not affect a run's estimates.
_IGNORED_SECTIONS = {"cache", "callbacks", "logger", "objective", "report"}

type PhotoKey = tuple[str, ...]


class PairedDifference(NamedTuple):
    """The mean over photos of a run's `metric` less that of the baseline run."""

    metric: str
    photo_count: int
    mean: float
    interval: tuple[float, float] | None  # 95%; None with fewer than two subjects

    def format_value(self) -> str:
        """Format the mean and its interval as the metric is formatted."""
        spec = f"+{SCORES[self.metric][1]}"
        ends = " to ".join(format(end, spec) for end in self.interval or ())
        return f"{self.mean:{spec}} ({ends})" if ends else f"{self.mean:{spec}}"


def compare_runs(baseline: Run, run: Run) -> list[PairedDifference] | None:
    """Return a difference for each shared metric, or None if the runs scored different photos.

    A photo's repeats are averaged. A photo that only one run answered is excluded.
    """
    keys = [_get_photo_keys(each) for each in (baseline, run)]
    if set(keys[0]) != set(keys[1]):
        return None
    index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys[0]))}
    indices = [np.array([index_by_key[key] for key in each]) for each in keys]
    subject_ids = _encode_subjects([baseline, run], indices)
    first, second = (dict(_iterate_scores(each)) for each in (baseline, run))
    differences = []
    for metric in (name for name in SCORES if name in first and name in second):
        values = _average_repeats(second[metric], indices[1])
        values -= _average_repeats(first[metric], indices[0])
        if (is_paired := ~np.isnan(values)).any():
            values = values[is_paired]
            interval = _bootstrap_mean(values, subject_ids[is_paired])
            differences.append(
                PairedDifference(metric, len(values), float(values.mean()), interval)
            )
    return differences


def _get_photo_keys(run: Run) -> list[PhotoKey]:
    """Identify each row's photo by its labels too, since data sets reuse file names."""
    return [tuple(row.get(column, "") for column in _LABEL_COLUMNS) for row in run.rows]


def _iterate_scores(run: Run) -> Iterator[tuple[str, NDArray[np.float64]]]:
    """Yield each metric's value for each row; NaN without a label or an estimate."""
    true_ages = run.get_column("true_age")
    yield "mae", np.abs(run.get_column("age") - true_ages)
    low, high = run.get_column("range_low"), run.get_column("range_high")
    yield (
        "range_error",
        np.maximum(low - np.floor(true_ages), np.floor(true_ages) - high).clip(min=0),
    )
    distances = run.compute_range_distances()
    yield "age_range_accuracy", np.where(np.isnan(distances), np.nan, distances == 0)
    pairs = [(row.get("gender"), row.get("true_gender")) for row in run.rows]
    yield "gender_accuracy", np.array([a == b if a and b else np.nan for a, b in pairs], float)


def _average_repeats(
    values: NDArray[np.float64], indices: NDArray[np.int64]
) -> NDArray[np.float64]:
    counts = np.bincount(indices, ~np.isnan(values))
    return np.bincount(indices, np.nan_to_num(values)) / np.where(counts, counts, np.nan)


def _encode_subjects(runs: Sequence[Run], indices: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Return an id for each photo. Either run's subjects and duplicates link photos."""
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import; most reports need none.

    groups = DisjointSet(range(photo_count := int(indices[0].max()) + 1))
    for run, photo_indices in zip(runs, indices, strict=True):
        duplicates = {
            name: group[0] for group in run.metrics.get("duplicates", []) for name in group
        }
        first_photos: dict[tuple[str, str], int] = {}
        for row, index in zip(run.rows, photo_indices.tolist(), strict=True):
            for link in ("subject", row.get("subject")), ("copy", duplicates.get(row["image"])):
                if link[1]:
                    groups.merge(index, first_photos.setdefault((link[0], link[1]), index))
    return np.array([groups[index] for index in range(photo_count)])


def _bootstrap_mean(
    values: NDArray[np.float64], subject_ids: NDArray[np.int64]
) -> tuple[float, float] | None:
    """`compute_bootstrap_interval` in NumPy, so that a report need not import torch."""
    _, subjects, counts = np.unique(subject_ids, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return None
    totals, generator = np.bincount(subjects, values), np.random.default_rng(0)
    resamples = (generator.integers(len(counts), size=len(counts)) for _ in range(_RESAMPLE_COUNT))
    low, high = np.quantile([totals[r].sum() / counts[r].sum() for r in resamples], [0.025, 0.975])
    return float(low), float(high)


def describe_differences(runs: Sequence[Run]) -> list[str]:
    """Label each of `runs` with the settings whose values differ among the runs that have them.

    If that does not tell the runs apart, the labels start with their names.
    """
    configs = [_flatten_config(run.config) for run in runs]
    labels = [
        " ".join(
            f"{key}={value}"
            for key, value in config.items()
            if any(other.get(key, value) != value for other in configs)
        )
        for config in configs
    ]
    if len(set(labels)) == len(labels):
        return labels
    return [
        run.name if label in run.name else f"{run.name}: {label}"
        for run, label in zip(runs, labels, strict=True)
    ]


def _flatten_config(config: Document) -> dict[str, str]:
    def iterate_items(section: Document, prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in section.items():
            if isinstance(value, dict):
                yield from iterate_items(value, f"{prefix}{key}.")
            else:
                text = value if isinstance(value, str) else str(value).lower().replace(" ", "")
                # The option of a config group is stored as its `name`.
                yield f"{prefix}{key}".removesuffix(".name"), text

    sections = {key: value for key, value in config.items() if key not in _IGNORED_SECTIONS}
    settings = {
        "features": ",".join(config.get("features") or ["none"]),
        "tuning": "on" if config.get("tuning") else "none",
    }
    settings = dict(iterate_items(sections, "")) | settings
    settings.pop("tuning.folder", None)
    return settings
