import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

from ageflow.errors import AgeflowError
from ageflow.estimators.linear import Linear
from ageflow.estimators.quadratic import Quadratic


@pytest.mark.parametrize(
    ("estimator", "squared"), [(Linear(), 0), (Quadratic(), 5), (Quadratic(squared_terms=2), 2)]
)
def test_least_squares_matches_scikit_learn_in_each_fold(estimator, squared):
    codes = torch.randn(60, 5).double()
    ages = 40 + 3 * codes[:, 0] + codes[:, 1] ** 2 + torch.randn(60)
    sample_mask = torch.arange(60) % 3 != torch.arange(3)[:, None]
    terms = torch.cat([codes, codes[:, :squared] ** 2], dim=1)
    for mask, actual in zip(
        sample_mask, estimator.fit(codes, ages, sample_mask)(codes), strict=True
    ):
        expected = LinearRegression().fit(terms[mask], ages[mask]).predict(terms)
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_linear_clamps_negative_ages():
    codes = torch.arange(10.0)[:, None]
    assert Linear().fit(codes, codes[:, 0])(torch.tensor([[-5.0]])) == 0


def test_quadratic_interpolates_underdetermined_system():
    codes, ages = torch.randn(6, 5).double(), 30 + torch.randn(6).double()
    torch.testing.assert_close(Quadratic().fit(codes, ages)(codes), ages, atol=1e-4, rtol=0)


def test_fit_rejects_column_of_targets():
    with pytest.raises(AgeflowError, match=r"got \(10, 2\) and \(10, 1\)"):
        Linear().fit(torch.randn(10, 2), torch.randn(10, 1))
