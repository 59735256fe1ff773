"""Batches of training folds, and the inner folds of nested cross-validation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ageflow.data.splits import assign_folds, encode_subject_ids
from ageflow.errors import AgeflowError


class Folds(NamedTuple):
    """`P` training sets, drawn from the same `N` photos."""

    train_mask: Tensor  # (P, N)
    repeats: Tensor  # (P,) the index of each fold's repeat, which is added to the run's seeds


def mask_unlabeled(sample_mask: Tensor, targets: Tensor) -> Tensor:
    """Remove from a `(..., N)` mask the photos whose target is NaN, unless all targets are."""
    if targets.isnan().all():
        return sample_mask
    sample_mask = sample_mask & ~targets.isnan()
    if not sample_mask.any(dim=-1).all():
        raise AgeflowError("a training fold has no photo with this label: label more people")
    return sample_mask


def split_inner_folds(
    folds: Folds, subjects: Sequence[str], fold_count: int, seed: int
) -> tuple[Folds, Tensor]:
    """Split the subjects of each of `P` training sets into `fold_count` folds.

    Returns:
        The `P * fold_count` inner folds, and the `(P * fold_count, N)` photos that each holds out.
    """
    repeats, device = folds.repeats.tolist(), folds.train_mask.device
    shuffled = {repeat: encode_subject_ids(subjects, seed=seed + repeat) for repeat in set(repeats)}
    subject_ids = torch.stack([shuffled[repeat] for repeat in repeats]).to(device)
    assignment = assign_folds(subject_ids, folds.train_mask, fold_count)
    held_out = assignment.unsqueeze(1) == torch.arange(fold_count, device=device)[:, None]
    train_mask = (folds.train_mask.unsqueeze(1) & ~held_out).flatten(0, 1)
    return Folds(train_mask, folds.repeats.repeat_interleave(fold_count)), held_out.flatten(0, 1)
