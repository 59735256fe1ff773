"""Kernel ridge regression, for age or gender."""

from typing import override

import torch
from torch import Tensor

from ageflow.config.validation import validate_integer
from ageflow.estimators.base import Estimator, apply_affine
from ageflow.estimators.registry import ESTIMATORS
from ageflow.estimators.ridge import RidgeSolution, compute_spectrum, invert_age_root, solve_ridge
from ageflow.linalg.batched import create_placeholder_buffer, iterate_problems

# The kernel's gamma, times the mean squared distance between codes. The first is nearly linear.
RELATIVE_GAMMAS = (0.25, 1.0)


@ESTIMATORS["age"].register("kernel_ridge", True)
@ESTIMATORS["gender"].register("kernel_ridge", False)
class KernelRidge(Estimator):
    """A weighted sum of Gaussian kernels, centered on training codes.

    Leave-one-group-out validation selects the kernel's width and the penalty.

    Args:
        ages: Whether the targets are ages, or gender signs.
        centres: The maximum number of kernels. More samples are fitted by Nystrom's method.
    """

    trainable_weights = ("weights",)
    trainable_biases = ("offset",)

    def __init__(self, ages: bool = True, *, centres: int = 2000) -> None:
        super().__init__()
        self.ages, self.max_centers = ages, validate_integer("centres", centres, minimum=2)
        self.mean = create_placeholder_buffer()  # (..., 1, K)
        self.centres = create_placeholder_buffer()  # (..., M, K) minus the mean
        self.sharpness = create_placeholder_buffer()  # (..., 1, 1) gamma
        self.weights = create_placeholder_buffer()  # (..., M, 1)
        self.offset = create_placeholder_buffer()  # (..., 1, 1)

    @override
    def count_base_estimators(self) -> int:
        return 30

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        batch_shape, dimension = sample_mask.shape[:-1], codes.shape[-1]
        count = max(min(int(sample_mask.sum(dim=-1).max()), self.max_centers), 1)
        self.mean, self.centres = (codes.new_zeros(*batch_shape, n, dimension) for n in (1, count))
        self.sharpness, self.offset = (codes.new_zeros(*batch_shape, 1, 1) for _ in range(2))
        self.weights = codes.new_zeros(*batch_shape, count, 1)
        held_out = torch.full_like(targets, torch.nan)
        problems = iterate_problems(sample_mask, codes, targets, self.get_subject_ids(sample_mask))
        for index, (samples, sample_targets, groups) in problems:
            self.mean[index] = samples.mean(dim=0)
            samples -= self.mean[index]
            size = min(count, len(samples))
            positions = torch.linspace(0, len(samples) - 1, size, device=samples.device)
            self.centres[index][:size] = centers = samples[positions.round().long()]
            distances = compute_squared_distances(samples, centers)
            mean_distance = (2 * samples.square().sum(dim=1).mean()).clamp(min=1e-12)
            candidates = [
                (*self._solve_ridge(gamma, distances, centers, sample_targets, groups), gamma)
                for gamma in (relative / mean_distance for relative in RELATIVE_GAMMAS)
            ]
            solution, weights, self.sharpness[index] = min(candidates, key=lambda c: c[0].loss)
            self.weights[index][:size, 0], self.offset[index] = weights, solution.offset
            held_out[index][sample_mask[index]] = solution.held_out
        self.held_out = invert_age_root(held_out) if self.ages else held_out

    def _solve_ridge(
        self, gamma: Tensor, distances: Tensor, centers: Tensor, targets: Tensor, groups: Tensor
    ) -> tuple[RidgeSolution, Tensor]:
        """Return the solution for `(n, M)` squared distances, and the `(M,)` kernel weights."""
        kernel = (-gamma * distances).exp_()
        if len(centers) == len(targets):
            values, basis = torch.linalg.eigh(kernel)
            solution = solve_ridge(values.clamp(min=0), basis, targets, groups, ages=self.ages)
            return solution, solution.dual_weights
        # Nystrom features have the kernel's inner products, within the span of the centers.
        center_kernel = (-gamma * compute_squared_distances(centers, centers)).exp_()
        values, vectors = torch.linalg.eigh(center_kernel)
        nonzero = values > 1e-8 * values[-1]
        whitening = vectors[:, nonzero] / values[nonzero].sqrt()
        features = kernel @ whitening
        del kernel
        solution = solve_ridge(*compute_spectrum(features), targets, groups, ages=self.ages)
        return solution, whitening @ (solution.dual_weights @ features)

    def forward(self, codes: Tensor) -> Tensor:
        distances = compute_squared_distances(codes - self.mean, self.centres)
        outputs = apply_affine((-self.sharpness * distances).exp(), self.weights, self.offset)
        return invert_age_root(outputs) if self.ages else outputs


def compute_squared_distances(codes: Tensor, centers: Tensor) -> Tensor:
    """Return the `(..., B, M)` squared distances of `(..., B, K)` to `(..., M, K)` vectors."""
    norms = codes.square().sum(dim=-1).unsqueeze(-1) + centers.square().sum(dim=-1).unsqueeze(-2)
    return (norms - 2 * codes @ centers.transpose(-1, -2)).clamp(min=0)
