"""The published figures. These run when AGEFLOW_DATA names a directory that holds fgnet/."""

import pytest

from ageflow.evaluation.evaluate import evaluate
from ageflow.training.config import make_config
from ageflow.training.loading import load_data


def compute_metrics(path, *overrides):
    config = make_config(*overrides)
    return evaluate(load_data(path, config), config).metrics


def test_sam_reproduces_bukar_figures(real_data):
    metrics = compute_metrics(real_data / "fgnet", "experiment=sam")
    assert (metrics["n"], metrics["folds"]) == (1002, 82)
    # A figure much better than the paper's would mean a leak.
    assert 5.2 < metrics["mae"] <= 5.52
    assert metrics["gender_accuracy"] >= 0.75


@pytest.mark.parametrize(
    ("estimator", "score", "maximum"),
    [
        ("quadratic", "mae", 4.4),
        ("distance", "mae", 5.2),
        ("mlp", "mae", 4.78),
        ("som", "range_error", 4.6),
    ],
)
def test_global_estimator_meets_lanitis_figure(real_data, estimator, score, maximum):
    metrics = compute_metrics(
        real_data / "fgnet", "experiment=lanitis", "repeats=5", f"estimator={estimator}"
    )
    assert (metrics["n"], metrics["folds"]) == (911, 2)
    assert 3.5 < metrics[score] <= maximum


def test_london_set_evaluates_as_distributed(real_data):
    metrics = compute_metrics(real_data / "london")
    assert (metrics["n"], metrics["n_gender"], metrics["people"]) == (50, 51, 51)
    assert metrics["gender_accuracy"] > 0.75


def test_utkface_annotated_crops_evaluate(real_data):
    landmarks = f"data.landmarks='{real_data}/utkface/landmark_list_part3.txt'"
    metrics = compute_metrics(real_data / "utkface/train", landmarks, "texture.size=64")
    assert (metrics["n"], metrics["left_out"]["not in the landmark list"]) == (2560, 16549)
    assert metrics["mae"] < 10
