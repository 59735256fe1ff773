"""Assigning subjects to folds, so that no subject is on both sides of a split."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ageflow.data.faces import Face
from ageflow.data.readers.paths import normalize_name


def get_subject_names(faces: Sequence[Face]) -> list[str]:
    """Return the normalized subject of each of `faces`, or a unique name if it has none."""
    return [normalize_name(face.subject or f"\0{index:09}") for index, face in enumerate(faces)]


def encode_subject_ids(subjects: Sequence[str], *, seed: int | None = None) -> Tensor:
    """Encode `subjects` as `(N,)` consecutive integers, in sorted order or shuffled by `seed`.

    The shuffle sorts by hash, so the order of two subjects does not depend on the others.
    """

    def hash_name(name: str) -> bytes:
        return hashlib.sha256(f"{seed}:{name!a}".encode()).digest()

    names = sorted(set(subjects), key=None if seed is None else hash_name)
    subject_ids = {name: index for index, name in enumerate(names)}
    return torch.tensor([subject_ids[name] for name in subjects])


def assign_folds(subject_ids: Tensor, sample_mask: Tensor, fold_count: int) -> Tensor:
    """Assign `subject_ids` to `fold_count` folds round-robin.

    Returns:
        `(..., N)` fold indices, -1 where the `(..., N)` `sample_mask` is false.
    """
    subject_ids = subject_ids.expand_as(sample_mask)
    present = torch.zeros_like(subject_ids).scatter_add_(-1, subject_ids, sample_mask.long()) > 0
    ranks = present.cumsum(dim=-1).gather(-1, subject_ids) - 1
    return (ranks % fold_count).where(sample_mask, -1)
