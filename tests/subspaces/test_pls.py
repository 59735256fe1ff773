import numpy as np
import pytest
import torch
from sklearn.cross_decomposition import PLSRegression

from ageflow.errors import AgeflowError
from ageflow.subspaces import PLS


def draw_problem(sample_count, dimension):
    samples = torch.randn(sample_count, dimension).double() * torch.linspace(0.2, 3, dimension) + 2
    return samples, samples[:, :3].sum(dim=1) + torch.randn(sample_count)


@pytest.mark.parametrize(("sample_count", "dimension"), [(60, 10), (30, 200)])
def test_pls_matches_scikit_learn_in_each_fold(sample_count, dimension):
    samples, targets = draw_problem(sample_count, dimension)
    sample_mask = torch.arange(sample_count) % 4 != torch.arange(4)[:, None]
    for mask, actual in zip(
        sample_mask, PLS(5).fit(samples, targets, sample_mask)(samples), strict=True
    ):
        reference = PLSRegression(5, scale=False).fit(samples[mask], targets[mask])
        expected = reference.transform(samples) / np.linalg.norm(reference.x_scores_, axis=0)
        signs = np.sign((expected * actual.numpy()).sum(axis=0))
        np.testing.assert_allclose(actual, expected * signs, atol=1e-8)


def test_pls_training_scores_are_orthonormal():
    samples, targets = draw_problem(40, 100)
    scores = PLS(8).fit(samples, targets)(samples)
    torch.testing.assert_close(scores.T @ scores, torch.eye(8).double())


def test_pls_loadings_decode_by_least_squares():
    samples, targets = draw_problem(40, 12)
    pls = PLS(4).fit(samples, targets)
    design = torch.cat([pls(samples), torch.ones(40, 1)], dim=1)
    expected = design @ torch.linalg.lstsq(design, samples).solution
    torch.testing.assert_close(pls.decode(pls(samples)), expected)


@pytest.mark.parametrize("pseudoinverse", [False, True])
def test_pls_encoding_inverts_decoding(pseudoinverse):
    pls, scores = PLS(4).fit(*draw_problem(40, 12)), torch.randn(3, 4).double()
    torch.testing.assert_close(pls(pls.decode(scores, pseudoinverse=pseudoinverse)), scores)


def test_pls_ignores_constant_column():
    samples, targets = draw_problem(40, 12)
    padded = torch.cat([samples, torch.full((40, 1), 7.0)], dim=1)
    expected = PLS(4).fit(samples, targets)(samples)
    torch.testing.assert_close(PLS(4).fit(padded, targets)(padded), expected)


def test_pls_components_past_rank_are_zero():
    samples, targets = draw_problem(40, 3)
    assert not PLS(5).fit(samples, targets).weights[3:].any()
    assert not PLS(2).fit(samples, torch.full((40,), 30.0)).weights.any()


@pytest.mark.parametrize(("sample_count", "dimension"), [(60, 10), (30, 200), (20, 20)])
@pytest.mark.parametrize("target_count", [1, 3, 20])
def test_multi_target_pls_matches_scikit_learn_in_each_fold(sample_count, dimension, target_count):
    samples = draw_problem(sample_count, dimension)[0]
    targets = samples @ torch.randn(dimension, target_count).double()
    targets += torch.randn_like(targets)
    sample_mask = torch.arange(sample_count) % 4 != torch.arange(2)[:, None]
    scores = PLS(4).fit(samples, targets, sample_mask)(samples)
    for mask, actual in zip(sample_mask, scores, strict=True):
        reference = PLSRegression(4, scale=False, tol=1e-22, max_iter=10_000)
        reference.fit(samples[mask], targets[mask])
        expected = reference.transform(samples) / np.linalg.norm(reference.x_scores_, axis=0)
        signs = np.sign((expected * actual.numpy()).sum(axis=0))
        np.testing.assert_allclose(actual, expected * signs, atol=1e-7)


@pytest.mark.parametrize("targets", [None, torch.ones(9), torch.ones(2, 10)])
def test_pls_rejects_targets_of_wrong_shape(targets):
    with pytest.raises(AgeflowError, match=r"targets must have shape \(10,\) or \(10, T\)"):
        PLS(2).fit(torch.randn(10, 4), targets)
