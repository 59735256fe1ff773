"""Lanitis's combined hierarchy."""

from collections.abc import Sequence
from functools import partial

from ageflow.estimators.age_specific import AgeSpecific
from ageflow.estimators.appearance_specific import AppearanceSpecific
from ageflow.estimators.base import Estimator
from ageflow.estimators.registry import HIERARCHIES, EstimatorFactory


@HIERARCHIES.register("both")
def create_combined_hierarchy(
    create_estimator: EstimatorFactory,
    *,
    threshold: float = 3.0,
    clusters: int = 7,
    age_limits: Sequence[float] = (10, 20),
    overlap: float = 0.0,
    trust: float = 1.0,
    least_photos: int = 30,
    soft: bool = False,
) -> Estimator:
    """Return an `AppearanceSpecific` hierarchy of `AgeSpecific` experts, with their parameters."""
    create_expert = partial(AgeSpecific, age_limits=age_limits, overlap=overlap, trust=trust)
    return AppearanceSpecific(
        partial(create_expert, create_estimator, least_photos=least_photos, soft=soft),
        threshold=threshold,
        clusters=clusters,
        least_photos=least_photos,
        soft=soft,
    )
