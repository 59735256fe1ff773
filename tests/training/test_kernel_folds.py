from dataclasses import replace

import pytest
import torch

from ageflow.evaluation.evaluate import evaluate

SETTINGS = ["experiment=detail", "protocol=two_fold", "appearance.components=10"]
COLUMNS = ["age", "age_low", "age_high", "gender_score", "p_male"]


@pytest.mark.parametrize(
    "override", ["seed=1", "appearance.name=sam", "features.detail.components=5"]
)
def test_shared_kernels_match_separate_fits(faces, config, monkeypatch, override):
    faces = [replace(face, gender=None) for face in faces[:3]] + faces[3:]

    def compute_table():
        rows = evaluate(faces, config(*SETTINGS, override)).predictions
        return torch.tensor([[row[name] for name in COLUMNS] for row in rows])

    actual = compute_table()
    monkeypatch.setattr("ageflow.training.fold_fitter.can_share_kernels", lambda *_: False)
    torch.testing.assert_close(actual, compute_table(), atol=1e-4, rtol=0)


def test_age_and_gender_share_one_decomposition(faces, config, monkeypatch):
    shapes, eigh = [], torch.linalg.eigh

    def record_shape(matrices):
        shapes.append(matrices.shape)
        return eigh(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", record_shape)
    evaluate(faces, config(*SETTINGS))
    assert [shape for shape in shapes if shape[-1] == 48] == [(2, 2, 48, 48)]
