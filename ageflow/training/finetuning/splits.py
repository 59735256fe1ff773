"""The faces that fine-tuning trains on, validates on and fits its closed-form start on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ageflow.config.tuning import TuningConfig
from ageflow.data.faces import Face
from ageflow.data.splits import encode_subject_ids, get_subject_names
from ageflow.errors import AgeflowError
from ageflow.validation.images import group_subjects_and_duplicates


class FineTuningSplit(NamedTuple):
    training: list[Face]
    validation: list[Face]  # Each has an age or a gender.
    subject_count: int


def split_faces(faces: Sequence[Face], config: TuningConfig) -> FineTuningSplit:
    """Validate on the `val` split if there is one, or else on `held_out` of the subjects."""
    held_out = [face.split == "val" for face in faces]
    if any(held_out):
        subject_count = len(set(get_subject_names(faces)))
    else:
        subjects, _ = group_subjects_and_duplicates(faces)
        subject_ids = encode_subject_ids(subjects, seed=config.seed).tolist()
        subject_count = max(subject_ids) + 1
        pairs = zip(subject_ids, faces, strict=True)
        labeled_ids = sorted({subject_id for subject_id, face in pairs if _has_label(face)})
        if (count := len(labeled_ids)) < 2:
            raise AgeflowError(f"tuning needs at least 2 people with labels, got {count}")
        held_out_ids = set(labeled_ids[: min(max(round(config.held_out * count), 1), count - 1)])
        held_out = [subject_id in held_out_ids for subject_id in subject_ids]
    training, validation = [], []
    for face, is_held_out in zip(faces, held_out, strict=True):
        if not is_held_out and face.weight > 0:
            training.append(face)
        elif is_held_out and _has_label(face):
            validation.append(face)
    for name, part in {"training": training, "validation": validation}.items():
        if not any(map(_has_label, part)):
            raise AgeflowError(f"tuning needs {name} faces with an age or a gender, and got none")
    return FineTuningSplit(training, validation, subject_count)


def sample_start_indices(faces: Sequence[Face], config: TuningConfig) -> list[int]:
    """Draw at most `config.start_photos` of the labeled `faces` by weight, without replacement."""
    rng = np.random.default_rng(config.seed)
    keys = {i: rng.exponential() / face.weight for i, face in enumerate(faces) if _has_label(face)}
    return sorted(sorted(keys, key=keys.__getitem__)[: config.start_photos])


def _has_label(face: Face) -> bool:
    return face.age is not None or face.gender is not None
