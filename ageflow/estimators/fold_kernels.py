"""Cross-validation of `KernelRidge` from distances, with the work that folds share done once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ageflow.estimators.kernel_ridge import RELATIVE_GAMMAS, compute_squared_distances
from ageflow.estimators.ridge import invert_age_root, solve_ridge
from ageflow.linalg.gram import compute_gram_matrix


class FeatureDistances:
    """Squared distances over features that enter the code whole, which a fold only rescales.

    Args:
        features: `(N, D)` each. There must be at least one.
        weights: Each feature's total variance in a fold's code.
    """

    def __init__(self, features: Sequence[Tensor], weights: Sequence[float]) -> None:
        grams = torch.stack([compute_gram_matrix(feature.double()) for feature in features])
        norms = grams.diagonal(dim1=-2, dim2=-1)
        self._distances = (norms.unsqueeze(-1) + norms.unsqueeze(-2) - 2 * grams).clamp_(min=0)
        self._weights = grams.new_tensor(weights)

    def combine_distances(self, codes: Tensor | None, sample_mask: Tensor) -> Tensor:
        """Return the `(P, N, N)` squared distances between the complete codes of `P` folds.

        Args:
            codes: `(P, N, K)` the other parts of the code, if there are any.
            sample_mask: `(P, N)` the samples whose variance scales each feature.
        """
        variances = _compute_mean_distance(self._distances.unsqueeze(1), sample_mask).T / 2
        scales = (self._weights / variances).where(variances > 1e-12, 0)
        distances: Tensor = torch.tensordot(scales, self._distances, dims=1)
        if codes is not None:
            distances += compute_squared_distances(codes, codes)
        return distances


class FoldKernels:
    """The eigendecompositions of `P` folds' kernel matrices, which all their labels share.

    Args:
        distances: `(P, N, N)` squared distances between codes.
        sample_mask: `(P, N)` each fold's training samples, of which it needs at least one.
    """

    def __init__(self, distances: Tensor, sample_mask: Tensor) -> None:
        self._counts = sample_mask.sum(dim=-1).tolist()
        mask, order = sample_mask.sort(dim=-1, descending=True, stable=True)
        mask, self._indices = mask[:, : max(self._counts)], order[:, : max(self._counts)]
        mean_distances = _compute_mean_distance(distances, sample_mask).clamp(min=1e-12)
        self._gammas = distances.new_tensor(RELATIVE_GAMMAS) / mean_distances[:, None]  # (P, G)
        self._distances = distances.take_along_dim(self._indices[:, :, None], dim=1)  # (P, n, N)
        training_distances = self._distances.take_along_dim(self._indices[:, None], dim=2)
        # Smaller folds are padded with zeros, which only add zero eigenvalues.
        training_distances.masked_fill_(~(mask[:, None] & mask[:, :, None]), torch.inf)
        kernels = (-self._gammas[..., None, None] * training_distances[:, None]).exp_()
        eigenvalues, self._bases = torch.linalg.eigh(kernels)
        self._eigenvalues = eigenvalues.clamp(min=0)

    def predict(self, targets: Tensor, groups: Tensor, *, ages: bool) -> tuple[Tensor, Tensor]:
        """Fit each fold to `(N,)` targets and subject ids, as `KernelRidge(ages)` does.

        Returns:
            The `(P, N)` estimates, and the `(P, N)` held-out estimates of the training samples.
        """
        targets, groups = targets.to(self._bases), groups.to(self._bases.device)
        estimates, held_out = targets.new_full((2, len(self._counts), len(targets)), torch.nan)
        for fold, count in enumerate(self._counts):
            indices = self._indices[fold, :count]
            solutions = [
                solve_ridge(values, basis[:count], targets[indices], groups[indices], ages=ages)
                for values, basis in zip(self._eigenvalues[fold], self._bases[fold], strict=True)
            ]
            best, gamma = min(
                zip(solutions, self._gammas[fold], strict=True), key=lambda c: c[0].loss
            )
            kernel = (-gamma * self._distances[fold, :count]).exp_()
            estimates[fold] = best.dual_weights @ kernel + best.offset
            held_out[fold, indices] = best.held_out
        if ages:
            return invert_age_root(estimates), invert_age_root(held_out)
        return estimates, held_out


def _compute_mean_distance(distances: Tensor, sample_mask: Tensor) -> Tensor:
    """Average `(..., N, N)` distances over the pairs in `(..., N)` masks: twice the variance."""
    weights = sample_mask.to(distances) / sample_mask.sum(dim=-1, keepdim=True)
    return torch.einsum("...i,...ij,...j->...", weights, distances, weights)
