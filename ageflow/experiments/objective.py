"""The metric that a job returns to Hydra, and by which a sweep is ranked."""

from collections.abc import Mapping
from typing import Any

DEFAULT_OBJECTIVE = "mae"
_MAXIMIZED = ("accuracy", "cumulative_score", "answered", "coverage")


def get_objective_value(metrics: Mapping[str, Any], objective: str) -> float | None:
    """Return the number at the dotted key `objective`, or `None` if `metrics` has none there.

    If `metrics` has validation metrics, only those are read, so that test rows select nothing.
    """
    value: Any = metrics.get("validation") or metrics
    for key in objective.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return float(value) if isinstance(value, int | float) else None


def is_maximized(objective: str) -> bool:
    """Return whether higher values of the metric `objective` are better."""
    return any(key.endswith(_MAXIMIZED) for key in objective.split("."))
