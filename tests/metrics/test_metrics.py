import json

import pytest
import torch
from scipy.stats import bootstrap

from ageflow.metrics.summary import compute_bootstrap_interval, summarize_scores


def test_summary_matches_manual_calculation():
    scores = {
        "mae": torch.tensor([[1.0, 2, 3, 10]]),
        "gender_accuracy": torch.tensor([[1, 0, 1, torch.nan]]),
    }
    metrics = summarize_scores(
        scores, torch.tensor([0.0, 10, 11, 35]), torch.tensor([0, 0, 1, 2]), [0]
    )
    assert (metrics["n"], metrics["people"], metrics["mae"]) == (4, 3, 4)
    assert metrics["gender_accuracy"] == pytest.approx(2 / 3)
    assert [metrics["cumulative_score"][h] for h in ("0", "2", "9", "10")] == [0, 0.5, 0.75, 1]
    bands = {band["band"]: band["mae"] for band in metrics["by_age_band"][:4]}
    assert bands == {"0-10": 1.5, "11-20": 3, "21-30": None, "31-40": 10}
    assert "NaN" not in json.dumps(metrics)


def test_bootstrap_resamples_subjects():
    subject_errors = torch.rand(40).double()
    subject_ids = torch.arange(40).repeat_interleave(10)
    expected = bootstrap([subject_errors.numpy()], lambda x: x.mean(), method="percentile", rng=0)
    actual = compute_bootstrap_interval(subject_errors[subject_ids], subject_ids, seed=0)
    assert actual == pytest.approx(list(expected.confidence_interval), abs=0.01)
