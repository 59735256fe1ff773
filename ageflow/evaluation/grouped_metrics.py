"""The metrics of a run's predictions: overall, and for each value of a data column."""

from collections.abc import Sequence

from ageflow.config.training import ReportConfig
from ageflow.data.faces import Face, encode_labels
from ageflow.data.groups import group_by_column
from ageflow.data.splits import encode_subject_ids
from ageflow.errors import add_error_context
from ageflow.evaluation.predictions import FoldPredictions
from ageflow.metrics.access import compute_access_metrics
from ageflow.metrics.errors import compute_errors, compute_scores, encode_age_bounds
from ageflow.metrics.summary import compute_mean, summarize_scores
from ageflow.metrics.types import Metrics


def group_faces(faces: Sequence[Face], config: ReportConfig) -> dict[str, dict[str, list[int]]]:
    """Return, for each column in `report.by`, the indices of the `faces` with each value.

    Several sources add the column `dataset`.
    """
    columns = config.by if isinstance(config.by, list) else [config.by]
    columns = ["dataset"] * any(face.dataset for face in faces) + columns
    with add_error_context("report.by"):
        return {
            str(name): group_by_column(faces, str(name)) for name in columns if name is not None
        }


def compute_metrics(predictions: FoldPredictions, config: ReportConfig) -> Metrics:
    """Score `predictions` as a whole, and in the groups that `config` names."""
    metrics = _score_photos(predictions, config)
    metrics["folds"] = int(predictions.test_folds.max()) + 1
    if columns := group_faces(predictions.faces, config):
        metrics["by"] = {
            name: {
                k: _score_photos(predictions.select_photos(v), config) for k, v in groups.items()
            }
            for name, groups in columns.items()
        }
    return metrics | predictions.run_summary


def _score_photos(predictions: FoldPredictions, config: ReportConfig) -> Metrics:
    faces, columns, test_mask = predictions.faces, predictions.columns, predictions.test_folds >= 0
    ages, subject_ids = encode_labels(faces)["age"], encode_subject_ids(predictions.subjects)
    metrics = summarize_scores(compute_scores(faces, columns), ages, subject_ids, predictions.seeds)
    if "age_low" in columns:
        metrics["mean_width"] = compute_mean(columns["age_high"] - columns["age_low"])
    has_age = ~columns["age"].isnan()
    answered = has_age | ~columns["gender_score"].isnan()
    metrics["answered"] = compute_mean(answered[test_mask].double())
    if "landmark_error" in columns:
        metrics["landmark_error"] = compute_mean(columns["landmark_error"])
        errors = compute_errors("age", columns["age_with_marks"], ages)
        metrics["mae_with_marks"] = compute_mean(errors[has_age])
    metrics["access"] = None
    if has_age.any():
        metrics["access"] = compute_access_metrics(
            columns["age"], encode_age_bounds(faces), test_mask, subject_ids, config
        )
    return metrics
