import numpy as np
import pytest
import torch
from sklearn import decomposition

from ageflow.linalg.downdate import is_downdate_efficient
from ageflow.linalg.gram import compute_principal_coordinates
from ageflow.subspaces.pca import PCA


def draw_samples(sample_count, dimension):
    return torch.randn(sample_count, dimension).double() / torch.arange(1, dimension + 1).sqrt() + 3


def assert_matches_scikit_learn(actual, train, samples):
    expected = decomposition.PCA(actual.shape[1], svd_solver="full").fit(train).transform(samples)
    signs = np.sign((expected * actual.numpy()).sum(axis=0))
    np.testing.assert_allclose(actual, expected * signs, atol=1e-6)


@pytest.mark.parametrize(("sample_count", "dimension"), [(60, 10), (20, 300)])
def test_pca_matches_scikit_learn_on_new_samples(sample_count, dimension):
    train, new_samples = draw_samples(sample_count + 5, dimension).split(sample_count)
    assert_matches_scikit_learn(PCA(6).fit(train)(new_samples), train, new_samples)


@pytest.mark.parametrize(("fold_count", "downdated"), [(2, False), (40, True)])
def test_pca_matches_scikit_learn_in_each_fold(fold_count, downdated):
    samples = draw_samples(130, 100)
    sample_mask = torch.arange(130) % fold_count != torch.arange(fold_count)[:, None]
    assert is_downdate_efficient(sample_mask, 100, 5) == downdated
    for mask, actual in zip(
        sample_mask, PCA(5).fit(samples, sample_mask=sample_mask)(samples), strict=True
    ):
        assert_matches_scikit_learn(actual, samples[mask], samples)


def test_pca_at_full_rank_decodes_exactly_and_pads_with_zeros():
    samples = draw_samples(6, 20)
    pca = PCA(8).fit(samples)
    torch.testing.assert_close(pca.decode(pca(samples)), samples)
    assert not pca.weights[5:].any()


def test_principal_coordinates_preserve_distances():
    samples = draw_samples(15, 5000)
    coordinates = compute_principal_coordinates(samples)
    torch.testing.assert_close(torch.pdist(coordinates), torch.pdist(samples))


def test_block_krylov_matches_exact_solver(monkeypatch):
    samples = torch.randn(300, 200).double() * 0.9 ** torch.arange(200) + 5
    sample_mask = torch.rand(3, 300) < 0.8
    exact = PCA(8).fit(samples, sample_mask=sample_mask)(samples)
    monkeypatch.setattr("ageflow.linalg.gram.MAX_SAMPLES", 100)
    torch.testing.assert_close(PCA(8).fit(samples, sample_mask=sample_mask)(samples), exact)
