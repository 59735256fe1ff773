"""Linear ridge regression, for age or gender."""

from typing import override

import torch
from torch import Tensor

from ageflow.estimators.base import Estimator, apply_affine
from ageflow.estimators.registry import ESTIMATORS
from ageflow.estimators.ridge import compute_spectrum, invert_age_root, solve_ridge
from ageflow.linalg.batched import create_placeholder_buffer, iterate_problems, standardize_masked


@ESTIMATORS["age"].register("ridge", True)
@ESTIMATORS["gender"].register("ridge", False)
class LinearRidge(Estimator):
    """Ridge regression on standardized codes. Leave-one-group-out validation sets the penalty.

    Args:
        ages: Whether the targets are ages, or gender signs.
    """

    trainable_weights = ("weights",)
    trainable_biases = ("offset",)

    def __init__(self, ages: bool = True) -> None:
        super().__init__()
        self.ages = ages
        self.mean = create_placeholder_buffer()  # (..., 1, K)
        self.deviation = create_placeholder_buffer()  # (..., 1, K)
        self.weights = create_placeholder_buffer()  # (..., K, 1)
        self.offset = create_placeholder_buffer()  # (..., 1, 1)

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        codes, self.mean, self.deviation = standardize_masked(sample_mask, codes)
        self.weights = torch.zeros_like(self.mean.mT)
        self.offset = torch.zeros_like(self.mean[..., :1])
        held_out = torch.full_like(targets, torch.nan)
        problems = iterate_problems(sample_mask, codes, targets, self.get_subject_ids(sample_mask))
        for index, (samples, sample_targets, groups) in problems:
            values, basis = compute_spectrum(samples)
            solution = solve_ridge(values, basis, sample_targets, groups, ages=self.ages)
            self.weights[index][:, 0] = solution.dual_weights @ samples
            self.offset[index] = solution.offset
            held_out[index][sample_mask[index]] = solution.held_out
        self.held_out = invert_age_root(held_out) if self.ages else held_out

    def forward(self, codes: Tensor) -> Tensor:
        outputs = apply_affine((codes - self.mean) / self.deviation, self.weights, self.offset)
        return invert_age_root(outputs) if self.ages else outputs
