"""The headline scores, with their headings and formats."""

from collections.abc import Mapping
from typing import Any

SCORES = {
    "mae": ("MAE", ".2f"),
    "range_error": ("Range error", ".2f"),
    "age_range_accuracy": ("In the labeled range", ".1%"),
    "gender_accuracy": ("Gender", ".1%"),
}


def format_metric(value: float | None, spec: str) -> str:
    """Format `value` with the format specification `spec`, and None as a dash."""
    return "-" if value is None else format(value, spec)


def format_scores(scores: Mapping[str, Any]) -> str:
    """Format those of `SCORES` that `scores` has, in one line."""
    return ", ".join(
        f"{heading} {scores[name]:{spec}}"
        for name, (heading, spec) in SCORES.items()
        if scores.get(name) is not None
    )


def get_ranking_key(scores: Mapping[str, Any]) -> tuple[int, float]:
    """Return a key that sorts the best `scores` first: by the first of `SCORES` that they have."""
    for rank, name in enumerate(SCORES):
        if (value := scores.get(name)) is not None:
            return rank, -value if name.endswith("_accuracy") else value
    return len(SCORES), 0
