"""Helpers for fitting a batch of independent problems at once.

Every `fit` takes `sample_mask`, a boolean `(..., N)` mask of the samples that each problem trains
on. Its leading axes (folds, for example) become the leading axes of the fitted buffers. Samples
may be shared, `(N, D)`, or differ by problem, `(..., N, D)`. Targets outside the mask are never
used, and may be NaN.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from ageflow.utils.threads import map_in_threads


class MatrixLike(Protocol):
    """A tensor or an out-of-core matrix: the operations that the iterative solvers need."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def mT(self) -> MatrixLike: ...  # noqa: N802  (torch's name)
    def __rmatmul__(self, factor: Tensor, /) -> Tensor: ...


def create_placeholder_buffer() -> Tensor:
    """Return a buffer that `fit` or loading replaces. Until then, using it fails or gives NaN."""
    return nn.Buffer(torch.tensor(torch.nan))


def create_empty_buffer(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a `(0, *shape)` buffer for an optional tensor."""
    return nn.Buffer(torch.empty(0, *shape, dtype=dtype))


def resolve_sample_mask(sample_mask: Tensor | None, samples: MatrixLike) -> Tensor:
    """Return `sample_mask` or, for None, a `(..., N)` mask of all `(..., N, D)` samples."""
    if sample_mask is None:
        return torch.ones(samples.shape[:-1], dtype=torch.bool, device=samples.device)
    return sample_mask


def compute_masked_mean(sample_mask: Tensor, samples: MatrixLike) -> Tensor:
    """Return the `(..., 1, D)` mean of each problem's `(..., N, D)` samples."""
    weights = sample_mask.to(samples.dtype) / sample_mask.sum(dim=-1, keepdim=True).clamp(min=1)
    return weights.unsqueeze(-2) @ samples


def center_masked(sample_mask: Tensor, samples: Tensor) -> Tensor:
    """Subtract each problem's mean from `(..., N, D)` samples, and zero those outside the mask."""
    row_mask = sample_mask.unsqueeze(-1)
    samples = samples.where(row_mask, 0)
    return (samples - compute_masked_mean(sample_mask, samples)) * row_mask


def standardize_masked(sample_mask: Tensor, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `center_masked` to `(..., N, D)` samples, and scale each column to unit variance.

    Returns:
        The samples, and the `(..., 1, D)` mean and standard deviation, which is 1 for a constant.
    """
    mean, centered = compute_masked_mean(sample_mask, samples), center_masked(sample_mask, samples)
    deviation = compute_masked_mean(sample_mask, centered.square()).sqrt()
    tolerance = 100 * torch.finfo(samples.dtype).eps * mean.abs()
    deviation = deviation.where(deviation > tolerance, 1)
    return centered / deviation, mean, deviation


def compute_masked_range(sample_mask: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(..., 1)` minimum and maximum of `(..., N)` values; 0 for an empty mask."""
    minimum = values.where(sample_mask, torch.inf).amin(dim=-1, keepdim=True)
    maximum = values.where(sample_mask, -torch.inf).amax(dim=-1, keepdim=True)
    return minimum.nan_to_num(posinf=0), maximum.nan_to_num(neginf=0)


def count_distinct_samples(sample_mask: Tensor, samples: Tensor) -> Tensor:
    """Count each problem's `(..., N, D)` samples that differ by more than rounding error."""
    samples = center_masked(sample_mask, samples)
    # Sorting by a projection makes copies adjacent, and moves the other samples to the end.
    keys, order = samples.sum(dim=-1).where(sample_mask, torch.inf).sort(dim=-1)
    steps = samples.take_along_dim(order.unsqueeze(-1), dim=-2).diff(dim=-2).abs().amax(dim=-1)
    tolerance = 1e-5 * samples.abs().amax(dim=(-2, -1)).unsqueeze(-1)
    return ((steps > tolerance) & keys[..., 1:].isfinite()).sum(dim=-1) + sample_mask.any(dim=-1)


def fit_in_groups(
    fit_group: Callable[[Tensor, Tensor, Tensor], None],
    sample_mask: Tensor,
    samples: Tensor,
    widths: Tensor,
) -> None:
    """Run an iterative fit on groups of problems, each gathered down to its training samples.

    Args:
        fit_group: Takes `(M,)` indices into the flattened problems, their `(M, n)` mask, and their
            `(M, n, D)` samples in float32, zero outside the mask.
        sample_mask: `(..., N)`.
        samples: `(..., N, D)`, with the same leading axes.
        widths: For each problem, the number of values that its fit computes per sample. A group
            has one width. Problems along axes that `sample_mask` lacks share their samples.
    """
    groups = list(_iterate_groups(sample_mask, samples, widths))
    if sample_mask.is_cpu and len(groups) >= torch.get_num_threads():
        # Small products run faster on one core each than on all cores in turn.
        list(map_in_threads(lambda group: fit_group(*group), groups, "Training"))
    else:
        for group in groups:
            fit_group(*group)


def _iterate_groups(
    sample_mask: Tensor, samples: Tensor, widths: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    samples = samples.reshape(-1, *samples.shape[-2:])
    masks = sample_mask.reshape(samples.shape[:-1])
    mask_indices = torch.arange(len(masks), device=masks.device).view(sample_mask.shape[:-1])
    mask_indices = mask_indices.expand_as(widths).flatten()
    sorted_masks, order = masks.sort(dim=-1, descending=True, stable=True)
    for width in reversed(widths.unique().tolist()):
        problems = (widths.flatten() == width).nonzero()[:, 0]
        counts, ranks = masks.sum(dim=-1)[mask_indices[problems]].sort(descending=True, stable=True)
        sample_counts, start = counts.clamp(min=1).tolist(), 0
        while start < len(problems):
            count = sample_counts[start]
            group_size = max(get_working_set_size(masks) // (count * width), 1)
            group = problems[ranks[start : start + group_size]]
            indices = mask_indices[group]
            mask, row_indices = sorted_masks[indices, :count], order[indices, :count]
            yield group, mask, samples[indices[:, None], row_indices].float() * mask[..., None]
            start += group_size


def get_working_set_size(reference_tensor: Tensor) -> int:
    """Return the element count that fits a CPU's cache, or saturates a GPU."""
    return 2**19 if reference_tensor.is_cpu else 2**26


def iterate_problems(
    sample_mask: Tensor, samples: Tensor, *columns: Tensor
) -> Iterator[tuple[tuple[int, ...], list[Tensor]]]:
    """Iterate over the problems that have samples, for fits that cannot be batched.

    Args:
        sample_mask: `(..., N)`.
        samples: `(..., N, D)`.
        columns: `(..., N)` values of each sample, such as targets.

    Yields:
        The problem's index, and its `(n, D)` samples followed by each of its `(n,)` columns.
    """
    tensors = [samples.expand(*sample_mask.shape, -1), *(c.expand_as(sample_mask) for c in columns)]
    for index in itertools.product(*map(range, sample_mask.shape[:-1])):
        if len(row_indices := sample_mask[index].nonzero()[:, 0]):
            yield index, [tensor[index][row_indices] for tensor in tensors]
