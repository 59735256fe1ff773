"""Protocols that split photos by subject. Each returns `(N,)` test fold indices, -1 for none."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ageflow.config.validation import Settings, build_component, validate_integer, validate_positive
from ageflow.data.faces import Face
from ageflow.data.splits import encode_subject_ids
from ageflow.errors import AgeflowError
from ageflow.training.predefined import is_predefined


def _split_lopo(subjects: Sequence[str], seed: int) -> Tensor:
    return encode_subject_ids(subjects)


def _split_kfold(subjects: Sequence[str], seed: int, *, folds: int) -> Tensor:
    if validate_integer("folds", folds, minimum=2) > (count := len(set(subjects))):
        raise AgeflowError(f"folds can be at most {count}, the number of people, got {folds}")
    return encode_subject_ids(subjects, seed=seed) % folds


def _split_holdout(subjects: Sequence[str], seed: int, *, test_share: float) -> Tensor:
    count = len(set(subjects))
    test_count = round(validate_positive("test_share", test_share, below=1) * count)
    return (encode_subject_ids(subjects, seed=seed) < min(max(test_count, 1), count - 1)).long() - 1


_PROTOCOLS: dict[str, Callable[..., Tensor]] = {
    "lopo": _split_lopo,
    "kfold": _split_kfold,
    "holdout": _split_holdout,
    "two_fold": lambda subjects, seed: _split_kfold(subjects, seed, folds=2),
}


def split_subjects(subjects: Sequence[str], protocol: Settings, seed: int) -> Tensor:
    """Return the index of the fold that tests each photo, or -1, given each photo's subject.

    Args:
        subjects: `N` names.
        protocol: The `protocol` section.
        seed: Shuffles the subjects.
    """
    if len(set(subjects)) < 2:
        raise AgeflowError("the data shows one person, and a split by person needs at least 2")
    splitters = {name: partial(split, subjects, seed) for name, split in _PROTOCOLS.items()}
    return build_component("protocol", protocol, splitters)


def split_faces(
    faces: Sequence[Face], protocol: Settings, seeds: Sequence[int], subjects: Sequence[str]
) -> Tensor:
    """Return the `(R, N)` result of `split_subjects` for each of `seeds`.

    The one fold of `protocol=predefined` estimates the validation and the test photos.
    """
    if not is_predefined(protocol):
        return torch.stack([split_subjects(subjects, protocol, seed) for seed in seeds])
    folds = torch.tensor([0 if face.split in {"val", "test"} else -1 for face in faces])
    return build_component(
        "protocol", protocol, {"predefined": lambda: folds.repeat(len(seeds), 1)}
    )
