"""The linear support vector machine."""

from typing import override

import torch
from torch import Tensor

from ageflow.config.validation import validate_positive
from ageflow.estimators.base import Estimator, apply_affine
from ageflow.estimators.registry import ESTIMATORS
from ageflow.linalg.batched import create_placeholder_buffer, standardize_masked

_MAX_STEPS = 100
_GAP_TOLERANCE = 1e-9


@ESTIMATORS["gender"].register("svm")
class LinearSVM(Estimator):
    """A soft-margin classifier of targets +1 and -1. Its output is the decision function.

    Args:
        cost: The usual C. Codes are standardized, so it means the same for any appearance model.
    """

    trainable_weights = ("weights",)
    trainable_biases = ("offset",)

    def __init__(self, *, cost: float = 1.0) -> None:
        super().__init__()
        self.cost = validate_positive("cost", cost, below=1e6)
        self.weights = create_placeholder_buffer()  # (..., K, 1)
        self.offset = create_placeholder_buffer()  # (..., 1, 1)

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        standardized, mean, deviation = standardize_masked(sample_mask, codes)
        signs = targets.unsqueeze(-1)
        plane = _solve_svm(torch.cat([standardized * signs, signs], dim=-1), self.cost).mT
        self.weights = plane[..., :-1, :] / deviation.mT
        self.offset = plane[..., -1:, :] - mean @ self.weights

    def forward(self, codes: Tensor) -> Tensor:
        return apply_affine(codes, self.weights, self.offset)


def _solve_svm(signed: Tensor, cost: float) -> Tensor:
    """Return the `(..., 1, K + 1)` minimizer of `|w|^2 / 2 + cost * sum(hinge(signed @ (w, b)))`.

    This is a primal-dual interior-point method. Each step solves one system of size `K + 1`, and
    all problems need about the same few steps, so a batch costs little more than one problem. A
    row of zeros has no effect on the solution.
    """
    *batch_shape, sample_count, dimension = signed.shape
    columns = signed.mT.contiguous()
    penalty = signed.new_ones(dimension)
    penalty[-1] = 1e-12  # The offset is unpenalized; this only keeps the system regular.
    plane = signed.new_zeros(*batch_shape, 1, dimension)
    # Each margin is 1 - slack + surplus. `alpha` is the multiplier of `surplus`, `mu` of `slack`.
    surplus = signed.new_ones(*batch_shape, 1, sample_count)
    slack, alpha, mu = (torch.full_like(surplus, value) for value in (2, cost / 2, cost / 2))
    centering = signed.new_full((*batch_shape, 1, 1), 0.1)
    for _ in range(_MAX_STEPS):
        gap = (alpha * surplus + mu * slack).mean(dim=-1, keepdim=True) / 2
        active = gap > _GAP_TOLERANCE * min(cost, 1)
        # A GPU takes all the steps, since this test would synchronize with the host.
        if signed.is_cpu and not active.any():
            break
        target_gap = centering * gap
        scaling = 1 / (surplus / alpha + slack / mu)
        residual = 1 - plane @ columns + target_gap * (1 / alpha - 1 / mu)
        system = (columns * scaling) @ signed + penalty.diag()
        right_side = (alpha + scaling * residual) @ signed - penalty * plane
        d_plane = torch.linalg.solve_ex(system, right_side.mT).result.mT
        d_alpha = scaling * (residual - d_plane @ columns)
        d_surplus = (target_gap - surplus * d_alpha) / alpha - surplus
        d_slack = (target_gap + slack * d_alpha) / mu - slack
        updates = [(alpha, d_alpha), (mu, -d_alpha), (surplus, d_surplus), (slack, d_slack)]
        ratios = torch.cat([(d / value).amin(dim=-1, keepdim=True) for value, d in updates], dim=-1)
        step = 0.99 / (-ratios.amin(dim=-1, keepdim=True)).clamp(min=0.99)
        # After a short step, aim nearer the central path; after a long one, nearer the optimum.
        centering = (1 - step).square().clamp(0.05, 0.5)
        # A converged problem is frozen, so that its solution does not depend on the others.
        for value, d in [(plane, d_plane), *updates]:
            value += (step * d).where(active, 0)
    return plane
