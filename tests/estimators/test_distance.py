import numpy as np
import torch
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from ageflow.estimators.centroids import Centroids
from ageflow.estimators.distance import ShortestDistance


def draw_classes(sample_count):
    ages = torch.tensor([2.0, 3, 10, 30])[torch.randint(4, (sample_count,))].double()
    return (torch.randn(sample_count, 4) @ torch.randn(4, 4)).double() + ages[:, None] / 8, ages


def test_shortest_distance_matches_mahalanobis_nearest_centroid():
    codes, ages = draw_classes(80)
    centroids = torch.stack([codes[ages == age].mean(dim=0) for age in ages.unique()])
    residuals = codes - centroids[ages.unique(return_inverse=True)[1]]
    pooled = residuals.T @ residuals + 4 * codes.var(dim=0, correction=0).diag()
    nearest = cdist(codes, centroids, "mahalanobis", VI=pooled.inverse()).argmin(axis=1)
    torch.testing.assert_close(ShortestDistance().fit(codes, ages)(codes), ages.unique()[nearest])


def test_centroids_match_scikit_learn_lda_on_many_samples():
    ages = torch.randint(5, (20_000,)).clamp(max=2)
    codes = torch.randn(20_000, 3).double() + ages[:, None]
    router = Centroids().fit(codes, ages == torch.arange(3)[:, None], use_priors=True)
    expected = LinearDiscriminantAnalysis().fit(codes, ages).predict_proba(codes)
    np.testing.assert_allclose(router(codes).softmax(dim=1), expected, atol=2e-3)
