import random

import pytest

from ageflow.errors import AgeflowError
from ageflow.evaluation.protocols import split_subjects

PROTOCOLS = [
    {"name": "lopo"},
    {"name": "kfold", "folds": 3},
    {"name": "holdout", "test_share": 0.25},
]


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol["name"])
@pytest.mark.parametrize("seed", range(5))
def test_split_assigns_each_subject_to_one_fold(protocol, seed):
    subjects = random.Random(seed).choices("abcdefghijkl", k=80)
    folds = split_subjects(subjects, protocol, seed).tolist()
    assert len(set(zip(subjects, folds, strict=True))) == len(set(subjects))
    assert len(set(folds)) > 1


def test_split_sizes_follow_protocol():
    lopo, kfold, holdout = (
        split_subjects(list("abcdefghijkl"), protocol, 0) for protocol in PROTOCOLS
    )
    assert lopo.tolist() == list(range(12))
    assert kfold.bincount().tolist() == [4, 4, 4]
    assert sorted(holdout.tolist()) == [-1] * 9 + [0] * 3


def test_split_depends_on_seed():
    first, repeated, other = (
        split_subjects(list("abcdefghijkl"), PROTOCOLS[1], seed) for seed in (1, 1, 2)
    )
    assert first.tolist() == repeated.tolist() != other.tolist()


def test_kfold_rejects_more_folds_than_subjects():
    with pytest.raises(AgeflowError, match="at most 2, the number of people"):
        split_subjects(["a", "b", "a"], PROTOCOLS[1], 0)
