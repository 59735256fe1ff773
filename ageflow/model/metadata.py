"""The JSON metadata of a model. The keys are stored in model files."""

from typing import Any, NotRequired, TypedDict

from ageflow.data.summary import SourceDescription


class TuningSummary(TypedDict):
    """The result of fine-tuning. An error is the MAE plus 4 times the gender error rate."""

    held_out_photos: int
    held_out_errors: list[float]  # Before fine-tuning, and after each epoch.
    epochs_kept: int
    stored_error: NotRequired[float]  # With the backbone in its stored form.


class AdaptationSummary(TypedDict):
    """One run of `adapt`."""

    labels: list[str]
    heads: bool
    photos: int
    left_out: dict[str, int]
    notes: list[str]


class ModelMetadata(TypedDict, total=False):
    """What a model was trained on, and how."""

    ageflow_version: str
    photos: int
    people: int
    landmarks: int
    age_range: list[float] | None
    left_out: dict[str, int]
    notes: list[str]
    config: dict[str, Any]
    trained_on: dict[str, list[SourceDescription]]  # By component.
    tuning: TuningSummary
    validation: dict[str, Any]  # The metrics on the `val` split.
    adaptations: list[AdaptationSummary]
