"""`protocol=predefined`: the train, validation and test splits that come with the data."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ageflow.config.validation import Settings
from ageflow.data.faces import Face, FaceCollection, Split
from ageflow.data.splits import get_subject_names
from ageflow.errors import AgeflowError
from ageflow.metrics.types import SplitOverlap
from ageflow.validation.duplicates import find_copies

# Faces without a split are trained on.
_RANKS: dict[Split | None, int] = {None: 0, "train": 0, "val": 1, "test": 2}


def is_predefined(protocol: Settings) -> bool:
    """Return whether the `protocol` section selects the data's own splits."""
    return protocol.get("name") == "predefined"


def get_validation_mask(faces: Sequence[Face], protocol: Settings) -> Tensor:
    """Return the `(N,)` mask of the `faces` that `protocol` uses for validation."""
    return torch.tensor([face.split == "val" for face in faces]) & is_predefined(protocol)


def transform_faces(
    data: FaceCollection, transform: Callable[[Face], Face | None]
) -> FaceCollection:
    """Return `data` with `transform` applied to each usable face; None removes the face."""

    def transform_all(faces: list[Face]) -> list[Face]:
        return [result for face in faces if (result := transform(face)) is not None]

    return replace(
        data,
        faces=transform_all(data.faces),
        unannotated=transform_all(data.unannotated),
        unlabeled=transform_all(data.unlabeled),
    )


def select_splits(data: FaceCollection, *splits: Split) -> FaceCollection:
    """Return the part of `data` that is in any of `splits`."""
    return transform_faces(data, lambda face: face if (face.split or "train") in splits else None)


def check_splits(data: FaceCollection, *required: Split) -> None:
    """Raise an `AgeflowError` unless `data` has splits, with photos in each of `required`."""
    counts = Counter(face.split for face in data.faces + data.unannotated)
    if counts.keys() == {None}:
        raise AgeflowError(
            "protocol=predefined needs a split column (data.columns.split names one), or "
            "subdirectories named train, val and test; this data has neither"
        )
    counts["train"] += counts.pop(None, 0)
    if missing := [split for split in required if not counts[split]]:
        present = ", ".join(f"{count} {split}" for split, count in (+counts).items())
        raise AgeflowError(f"protocol=predefined needs {missing[0]} photos; the data has {present}")


def find_leaking_faces(faces: Sequence[Face], groups: Sequence[Hashable]) -> list[int]:
    """Return the indices of the `faces` that share their group with a face of a later split."""
    last: dict[Hashable, int] = {}
    for face, group in zip(faces, groups, strict=True):
        last[group] = max(last.get(group, 0), _RANKS[face.split])
    return [i for i, face in enumerate(faces) if _RANKS[face.split] < last[groups[i]]]


def index_duplicates(faces: Sequence[Face], duplicates: Sequence[Sequence[str]]) -> list[int]:
    """Return a group id for each of `faces`, given the names in each group of `duplicates`."""
    ids = {name: -1 - index for index, names in enumerate(duplicates) for name in names}
    return [ids.get(face.name, index) for index, face in enumerate(faces)]


def list_overlapping_groups(faces: Sequence[Face], groups: Sequence[int]) -> list[list[str]]:
    """Return the names of the `faces` in each of the `groups` that spans several splits."""
    names: dict[int, list[str]] = {groups[i]: [] for i in find_leaking_faces(faces, groups)}
    for face, group in zip(faces, groups, strict=True):
        if group in names:
            names[group].append(face.name)
    return list(names.values())


def separate_splits(data: FaceCollection, *required: Split) -> tuple[FaceCollection, SplitOverlap]:
    """Keep each group of copies in its last split alone, so that the test set stays as published.

    Subjects in several splits are only reported: removing them can empty the training set.
    Each of the `required` splits must have photos.
    """
    check_splits(data, *required)
    faces = data.faces + data.unannotated + data.unlabeled
    copy_ids, subjects = find_copies(faces), get_subject_names(faces)
    copies = find_leaking_faces(faces, copy_ids)
    shared = {subjects[i]: faces[i].subject or "" for i in find_leaking_faces(faces, subjects)}
    notes, removed = list(data.notes), {id(faces[index]) for index in copies}
    if count := sum(face.split is None for face in faces):
        notes.append(f"Photos with no split, which count as training photos: {count}.")
    if shared:
        notes.append(
            f"Subjects in more than one split: {len(shared)}. Scores on them are optimistic."
        )
    reasons = Counter(
        f"copies in {faces[i].split or 'train'} of a photo in another split" for i in copies
    )
    data = transform_faces(data, lambda face: None if id(face) in removed else face)
    check_splits(data, *required)
    overlap = SplitOverlap(
        subjects=sorted(shared.values()), copies=list_overlapping_groups(faces, copy_ids)
    )
    return replace(data, notes=notes, left_out=data.left_out + reasons), overlap


def select_training_data(
    data: FaceCollection, protocol: Settings, *required: Split
) -> FaceCollection:
    """Return the faces that a model may be fitted or calibrated on.

    Under `protocol=predefined` these exclude the test photos and their copies, and the `required`
    splits must have photos. Otherwise they are all the faces, with `Face.split` cleared.
    """
    if is_predefined(protocol):
        return select_splits(separate_splits(data, *required)[0], "train", "val")
    if not any(face.split for face in data.faces + data.unannotated):
        return data
    return transform_faces(note_unused_splits(data), lambda face: replace(face, split=None))


def note_unused_splits(data: FaceCollection) -> FaceCollection:
    """Return `data`, with a note if it has several splits, which the protocol ignores."""
    if len({face.split for face in data.faces + data.unannotated} - {None}) < 2:
        return data
    note = "The data's own splits were merged: set protocol=predefined to keep them apart."
    return replace(data, notes=[*data.notes, note])
