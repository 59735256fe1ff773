import copy

import pytest
import torch

import ageflow
from ageflow.estimators import AgeDistribution


@pytest.fixture(scope="module")
def distribution_model(model):
    """A model whose calibration reads distributions, the widths of which vary by face."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    codes = torch.randn(200, 13, generator=generator) / 10
    ages = (30 + 60 * codes[:, 0] + 3 * torch.randn(200, generator=generator)).round()
    model.age = AgeDistribution().fit(codes, ages)
    model.age.weights[1, 0] = 0.3
    model.calibration.fit_age(model.age(codes), ages, model.age.compute_distribution(codes))
    return model.float()


def test_predict_gives_each_face_the_width_of_its_distribution(distribution_model, unseen_faces):
    photos, landmarks = [f.photo for f in unseen_faces], [f.landmarks for f in unseen_faces]
    rows = distribution_model.predict(photos, landmarks, threshold=30)
    # Without the log-deviation weight, this ratio is nearly the same for all faces.
    widths = torch.tensor([(r["age_high"] - r["age_low"]) / (r["age"] + 1) ** 0.5 for r in rows])
    assert widths.max() > 1.5 * widths.min()
    assert all((row["p_at_least"] > 0.95) == (row["age_low"] > 29.5) for row in rows)


@pytest.mark.parametrize("format", ["torchscript", "pt2", "onnx"])
def test_export_reproduces_per_face_intervals(distribution_model, format):
    assert ageflow.export(distribution_model, "exported", format) < 1e-3
