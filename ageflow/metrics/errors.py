"""The error and the scores of each estimate."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ageflow.data.faces import Face, Label, encode_labels
from ageflow.estimators.som import compute_range_error

# The model output that estimates each label.
ESTIMATE_NAMES: dict[Label, str] = {"age": "age", "gender": "gender_score"}


def compute_errors(label: Label, estimates: Tensor, targets: Tensor) -> Tensor:
    """Return the absolute error in years for age, and 1 for each wrong gender.

    `estimates` and `targets` broadcast. The error is NaN where either is.
    """
    if label == "age":
        return (estimates - targets).abs()
    wrong = ((estimates >= 0) != (targets > 0)).to(targets)
    return wrong.where(~(targets + estimates).isnan(), torch.nan)


def encode_age_bounds(faces: Sequence[Face]) -> Tensor:
    """Return `(N, 2)` bounds in completed years: a face's age range, its age twice, or NaN."""
    bounds = [face.age_range or [torch.nan if face.age is None else face.age] * 2 for face in faces]
    return torch.tensor(bounds, dtype=torch.float64).view(-1, 2)


def compute_scores(faces: Sequence[Face], columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Score `(..., N)` model outputs against the labels of `N` `faces`.

    Returns:
        `(..., N)` values for the keys of `Scores` that apply; NaN without a label or an estimate.
    """
    labels = encode_labels(faces)
    ages, estimates = labels["age"], columns["age"]
    scores = {
        "mae": compute_errors("age", estimates, ages),
        "gender_accuracy": 1 - compute_errors("gender", columns["gender_score"], labels["gender"]),
    }
    if any(face.age_range for face in faces):
        low, high = encode_age_bounds(faces).where(ages.isnan()[:, None], torch.nan).unbind(dim=1)
        scores["age_range_accuracy"] = _indicate_between(estimates.floor(), low.floor(), high)
    if "range_low" in columns:
        scores["range_error"] = compute_range_error(
            ages, columns["range_low"], columns["range_high"]
        )
    if "age_low" in columns:
        scores["coverage"] = _indicate_between(ages, columns["age_low"], columns["age_high"])
    return scores


def _indicate_between(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((low <= values) & (values <= high)).double().where(~(values + low).isnan(), torch.nan)
