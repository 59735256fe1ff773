from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

from ageflow.estimators import (
    ESTIMATORS,
    HIERARCHIES,
    AgeSpecific,
    AppearanceSpecific,
    KernelRidge,
    Linear,
)

SMALL_SETTINGS = {"mlp": {"epochs": 40}, "som": {"grid_size": 4, "epochs": 10, "lvq_epochs": 3}}


@pytest.fixture
def problem():
    ages = torch.randint(60, (240,)).double()
    codes = torch.randn(240, 3).double()
    codes[:, 0] = ages.sqrt() + 0.3 * codes[:, 0]
    return codes, ages


@pytest.fixture(params=[(e, h) for e in ESTIMATORS["age"] for h in HIERARCHIES], ids="-".join)
def create_estimator(request):
    name, hierarchy = request.param
    return partial(
        HIERARCHIES[hierarchy], partial(ESTIMATORS["age"][name], **SMALL_SETTINGS.get(name, {}))
    )


def test_batched_fit_matches_separate_fits(create_estimator, problem):
    codes, ages = problem
    sample_mask = torch.arange(240) < torch.tensor([[240], [150], [20]])
    for mask, actual in zip(
        sample_mask, create_estimator().fit(codes, ages, sample_mask)(codes), strict=True
    ):
        expected = create_estimator().fit(codes[mask], ages[mask])(codes)
        torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


def test_soft_form_has_correct_gradients(create_estimator, problem):
    estimator = create_estimator().fit(*problem).soften()
    codes = problem[0][(problem[1] - 30).abs().argsort()[:4]].requires_grad_()
    assert torch.autograd.grad(estimator(codes).sum(), codes)[0].any(dim=1).all()
    assert torch.autograd.gradcheck(estimator, codes)


def test_constant_target_and_constant_column_give_that_target(create_estimator, problem):
    codes = problem[0] * torch.tensor([1, 1, 0])
    actual = create_estimator().fit(codes, torch.full((240,), 21.0))(codes)
    torch.testing.assert_close(actual, torch.full_like(actual, 21), atol=0.5, rtol=0)


def test_age_specific_matches_paper_algorithm(problem):
    codes, ages = (part.numpy() for part in problem)
    coarse = LinearRegression().fit(codes, ages).predict(codes)
    expected = np.empty(240)
    for group in range(3):
        mask, routed = (np.digitize(values, [10.5, 20.5]) == group for values in (ages, coarse))
        local = LinearRegression().fit(codes[mask], ages[mask]).predict(codes[routed])
        expected[routed] = local.clip(ages[mask].min(), ages[mask].max())
    np.testing.assert_allclose(AgeSpecific(Linear).fit(*problem)(problem[0]), expected, atol=1e-6)


def test_age_specific_keeps_global_estimate_for_small_ranges(problem):
    actual = AgeSpecific(Linear, least_photos=200).fit(*problem)(problem[0])
    torch.testing.assert_close(actual, Linear().fit(*problem)(problem[0]))


def test_appearance_specific_fits_outlier_cluster():
    outliers = torch.arange(600) < 90
    codes = (torch.rand(600, 2).double() - 0.5) * torch.tensor([3.4, 0.3])
    codes[:, 1] += outliers
    ages = 50 + torch.where(outliers, -8, 8) * codes[:, 0]

    def compute_error(estimator):
        return (estimator.fit(codes, ages)(codes) - ages)[outliers].abs().mean()

    assert compute_error(AppearanceSpecific(Linear, threshold=5)) < compute_error(Linear()) / 2


@pytest.mark.parametrize(
    ("hierarchy", "expert_count"), [("age", 3), ("appearance", 7), ("both", 21)]
)
def test_hierarchy_counts_base_estimators_of_its_experts(hierarchy, expert_count):
    actual = HIERARCHIES[hierarchy](KernelRidge).count_base_estimators()
    assert actual == expert_count * KernelRidge().count_base_estimators()


def test_state_dict_loads_into_unfitted_estimator(create_estimator, problem):
    fitted, loaded = create_estimator().fit(*problem), create_estimator()
    loaded.load_state_dict(fitted.state_dict())
    assert loaded(problem[0]).equal(fitted(problem[0]))
