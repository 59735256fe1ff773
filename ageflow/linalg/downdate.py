"""PCA of many training sets that each exclude only a few samples, as in leave-one-person-out.

On the principal axes of all samples, a training set's scatter is a diagonal matrix minus the outer
products of the excluded samples. So an eigenvector with eigenvalue `m` is a linear combination of
those samples, divided axis by axis by `variance - m`. On the minor axes that divisor is smooth, and
a low-degree polynomial in the variance approximates it. Each problem's leading axes therefore lie
in a small known subspace, and one small decomposition in it replaces a large one.
"""

import math

import torch
from torch import Tensor

_TOLERANCE = 1e-7


def is_downdate_efficient(sample_mask: Tensor, dimension: int, count: int) -> bool:
    """Return whether `compute_downdated_axes` is faster than one decomposition per problem."""
    max_excluded, problem_count = int((~sample_mask).sum(dim=-1).max()), sample_mask[..., 0].numel()
    return problem_count > 2 and max_excluded > 0 and 4 * (count + 2 * max_excluded) < dimension


def compute_downdated_axes(samples: Tensor, sample_mask: Tensor, count: int) -> Tensor:
    """Return the `(..., count, D)` principal axes of each problem's subset of `(N, D)` samples."""
    centered = samples - samples.mean(dim=0)
    variances, vectors = (part.flip(-1) for part in torch.linalg.eigh(centered.T @ centered))
    max_excluded = int((~sample_mask).sum(dim=-1).max())
    included, order = (part[..., :max_excluded] for part in sample_mask.sort(dim=-1, stable=True))
    excluded = (centered @ vectors)[order] * ~included.unsqueeze(-1)
    # Excluding samples also moves the mean.
    sample_counts = sample_mask.sum(dim=-1).to(samples)[..., None, None]
    update = torch.cat([excluded, excluded.sum(dim=-2, keepdim=True) / sample_counts.sqrt()], -2)

    major, degree = _select_subspace_size(variances.tolist(), count, max_excluded)
    minor_variances = variances[major:]
    powers = (minor_variances / variances[major - 1]) ** torch.arange(degree).to(samples)[:, None]
    spanning_set = (excluded[..., major:].unsqueeze(-3) * powers.unsqueeze(-2)).flatten(-3, -2)
    minor_basis = torch.linalg.qr(spanning_set.mT).Q

    update = torch.cat([update[..., :major], update[..., major:] @ minor_basis], dim=-1)
    scatter = -update.mT @ update
    scatter[..., :major, :major] += variances[:major].diag()
    scatter[..., major:, major:] += (minor_basis.mT * minor_variances) @ minor_basis
    reduced = torch.linalg.eigh(scatter).eigenvectors.flip(-1)[..., :count].mT
    axes = torch.cat([reduced[..., :major], reduced[..., major:] @ minor_basis.mT], dim=-1)
    return torch.matmul(axes, vectors.T)


def _select_subspace_size(
    variances: list[float], count: int, excluded_count: int
) -> tuple[int, int]:
    """Return the number of major axes to keep, and the polynomial degree that the others need."""
    # The eigenvalues interlace: excluding a sample lowers each by at most one rank.
    min_eigenvalue = variances[count + excluded_count]
    candidates = [(len(variances), 0)]
    for major in range(count + excluded_count + 1, len(variances)):
        if (ratio := min_eigenvalue / max(variances[major], 1e-300)) > 1:
            # Chebyshev's bound on the error of the polynomial.
            degree = math.ceil(-math.log(_TOLERANCE) / math.acosh(2 * ratio - 1))
            candidates.append((major, degree))
    return min(candidates, key=lambda candidate: candidate[0] + candidate[1] * excluded_count)
