"""Descriptions of a data set for metrics and model metadata. They contain no file name."""

from collections import Counter
from collections.abc import Sequence
from typing import NotRequired, TypedDict

from ageflow.data.faces import FaceCollection, encode_labels


class DatasetSummary(TypedDict):
    """The number of excluded images by reason, and notes for the reader of a result."""

    left_out: dict[str, int]
    notes: list[str]


class SourceDescription(TypedDict):
    """An entry of a model's `trained_on` metadata: a data set's name and image count."""

    data: str
    photos: NotRequired[int]  # Absent for pretrained weights.


def summarize_dataset(
    data: FaceCollection, duplicates: Sequence[Sequence[str]], *, splits: bool = True
) -> DatasetSummary:
    """Summarize what was excluded from `data`.

    Args:
        data: The data set.
        duplicates: The names of the images in each group of copies.
        splits: Whether to include the notes that concern train/test splits.
    """
    notes, left_out, faces = list(data.notes), dict(+data.left_out), data.faces + data.unannotated
    notes += [f"Photos left out, {reason}: {count}." for reason, count in left_out.items()]
    if data.found:
        notes.append(f"Photos whose landmarks were found by a landmarker: {data.found}.")
    anonymous = {face.dataset for face in faces} - {face.dataset for face in faces if face.subject}
    if splits:
        notes += [
            f"{'The data' if name is None else f'The source {name}'} has no subjects, "
            "so one person may be on both sides of a split."
            for name in sorted(anonymous, key=str)
        ]
    if splits and duplicates:
        notes.append(
            f"Photos that have copies: {len(duplicates)}. Copies stay on one side of "
            "every split; `ageflow check` lists them."
        )
    missing_counts = {
        f"no {label}": int(values.isnan().sum()) for label, values in encode_labels(faces).items()
    }
    missing_counts["no age"] -= sum(face.age_range is not None for face in faces)
    return {"left_out": left_out | missing_counts, "notes": notes}


def describe_sources(data: FaceCollection) -> list[SourceDescription]:
    """Describe each source of `data.faces` by its name, `data.name` or the layout."""
    counts = Counter(face.dataset or data.name or data.layout for face in data.faces)
    return [{"data": name, "photos": count} for name, count in counts.items()]
