import numpy as np
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from ageflow.estimators.svm import LinearSVM


@pytest.mark.parametrize("cost", [0.05, 1.0, 30.0])
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_svm_matches_scikit_learn_in_each_fold(cost, noise):
    codes = torch.randn(150, 6).double() * torch.arange(1, 7) + 1
    signs = (codes[:, 0] - 0.7 + noise * torch.randn(150)).sign()
    sample_mask = torch.arange(150) % 3 != torch.arange(3)[:, None]
    for mask, actual in zip(
        sample_mask, LinearSVM(cost=cost).fit(codes, signs, sample_mask)(codes), strict=True
    ):
        reference = make_pipeline(StandardScaler(), SVC(kernel="linear", C=cost, tol=1e-9))
        expected = reference.fit(codes[mask], signs[mask]).decision_function(codes)
        np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_svm_with_one_class_predicts_it():
    codes = torch.randn(20, 3)
    assert (LinearSVM().fit(codes, -torch.ones(20))(codes) < 0).all()
