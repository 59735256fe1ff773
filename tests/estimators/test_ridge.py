import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge as ReferenceKernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from ageflow.estimators import AgeDistribution, KernelRidge, LinearRidge, ridge


@pytest.fixture
def problem():
    codes = torch.randn(90, 6).double()
    ages = (25 + 8 * codes[:, 0] + 3 * codes[:, 1] ** 2 + 2 * torch.randn(90)).clamp(min=0)
    return codes, ages, torch.randint(25, (90,))


@pytest.mark.parametrize("dimension", [6, 200])
def test_held_out_estimates_match_leave_one_group_out_refits(problem, monkeypatch, dimension):
    codes, ages, subject_ids = problem
    codes = torch.cat([codes, torch.randn(90, dimension - 6)], dim=1)
    monkeypatch.setattr(ridge, "_PENALTIES", [0.3])
    actual = ridge.solve_ridge(
        *ridge.compute_spectrum(codes), ages, subject_ids, ages=True
    ).held_out
    reference = Ridge(alpha=0.3 * float(codes.square().sum()) / 90)
    roots, groups = np.sqrt(ages.numpy() + 1), subject_ids.numpy()
    expected = cross_val_predict(
        reference, codes.numpy(), roots, groups=groups, cv=LeaveOneGroupOut()
    )
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_kernel_ridge_matches_scikit_learn(problem, monkeypatch):
    codes, ages, _ = problem
    monkeypatch.setattr(ridge, "_PENALTIES", [0.1])
    estimator, new_codes = KernelRidge().fit(codes, ages), torch.randn(20, 6).double()
    reference = ReferenceKernelRidge(alpha=0.1, kernel="rbf", gamma=float(estimator.sharpness))
    reference.fit(codes.numpy(), np.sqrt(ages.numpy() + 1) - float(estimator.offset))
    expected = (reference.predict(new_codes.numpy()) + float(estimator.offset)) ** 2 - 1
    np.testing.assert_allclose(estimator(new_codes), expected, atol=1e-6)


def test_kernel_ridge_nystrom_approximates_exact_fit(problem):
    codes, ages, _ = problem
    exact, approximate = (KernelRidge(centres=count).fit(codes, ages) for count in (90, 70))
    assert approximate.centres.shape == (70, 6)
    assert (exact(codes) - approximate(codes)).abs().mean() < 0.6


@pytest.mark.parametrize("create_estimator", [KernelRidge, LinearRidge, AgeDistribution])
def test_batched_fit_matches_fits_on_masked_samples_alone(problem, create_estimator):
    codes, ages, subject_ids = problem
    sample_mask = torch.stack([subject_ids % 3 != fold for fold in range(3)])
    batched = create_estimator().set_groups(subject_ids).fit(codes, ages, sample_mask)(codes)
    for mask, actual in zip(sample_mask, batched, strict=True):
        separate = create_estimator().set_groups(subject_ids[mask]).fit(codes[mask], ages[mask])
        torch.testing.assert_close(actual, separate(codes))


def test_age_distribution_starts_at_ridge_estimate_and_has_gradients(problem):
    codes, ages, _ = problem
    head = AgeDistribution().fit(codes, ages)
    assert (head(codes) - head.centre(codes)).abs().max() < 0.6
    assert torch.autograd.gradcheck(head, codes[:3].clone().requires_grad_())


def test_age_distillation_is_cross_entropy_to_teacher_distribution(problem):
    codes, ages, _ = problem
    student, teacher = AgeDistribution().fit(codes, ages), AgeDistribution().fit(codes, ages + 5)
    distributions = teacher.compute_distribution(codes)
    actual = student.compute_distillation_loss(codes, teacher(codes), distributions, ages=True)
    entropy = -(distributions * student.compute_logits(codes).log_softmax(dim=1)).sum(dim=1)
    torch.testing.assert_close(actual, entropy + (student(codes) - teacher(codes)).abs() / 10)


def test_gender_distillation_is_minimal_at_teacher_score(problem):
    codes = problem[0].requires_grad_()
    student = LinearRidge(ages=False).fit(codes, codes[:, 0].sign())
    for shift in (-0.2, 0, 0.2):
        loss = student.compute_distillation_loss(codes, student(codes).detach() + shift, ages=False)
        slopes = torch.autograd.grad(loss.sum(), codes)[0] @ (student.weights / student.deviation.T)
        assert (slopes.round(decimals=9).sign() == -np.sign(shift)).all()
