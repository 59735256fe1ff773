import pytest
import torch

from ageflow.estimators import KernelRidge
from ageflow.estimators.fold_kernels import FeatureDistances, FoldKernels


@pytest.mark.parametrize("has_codes", [False, True])
def test_fold_kernels_match_kernel_ridge_on_concatenated_codes(has_codes):
    subject_ids = torch.randint(12, (70,))
    sample_mask = subject_ids % 5 != torch.arange(3)[:, None]
    features, weights = [torch.randn(70, 40) + 3, 9 * torch.randn(70, 5)], [1.0, 8.0]
    features[0][1], features[1][1] = features[0][0], features[1][0]
    codes = torch.randn(3, 70, 2).double() if has_codes else None
    ages = (30 + features[1][:, 0] + torch.randn(70)).clamp(min=0)
    blocks = [] if codes is None else [codes]
    for feature, weight in zip(features, weights, strict=True):
        variances = [feature[mask].double().var(dim=0, correction=0).sum() for mask in sample_mask]
        blocks.append(feature.double() * (weight / torch.stack(variances)).sqrt()[:, None, None])
    complete = torch.cat(blocks, dim=-1)

    distances = FeatureDistances(features, weights).combine_distances(codes, sample_mask)
    torch.testing.assert_close(distances, torch.cdist(complete, complete).square())
    kernels = FoldKernels(distances, sample_mask)
    for targets, is_age in [(ages, True), ((ages - 30).sign(), False)]:
        reference = KernelRidge(is_age).set_groups(subject_ids).fit(complete, targets, sample_mask)
        actual = kernels.predict(targets, subject_ids, ages=is_age)
        torch.testing.assert_close(
            actual, (reference(complete), reference.held_out), equal_nan=True
        )
