"""Labeled faces and collections of them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from PIL import Image
from torch import Tensor

type Gender = Literal["female", "male"]
type Label = Literal["age", "gender"]
type Split = Literal["train", "val", "test"]
type Box = tuple[float, float, float, float]
type AgeRange = tuple[float, float]

MAX_PHOTOS = 250_000


@dataclass(frozen=True)
class Face:
    """One face in one image, with its labels.

    Attributes:
        name: The identifier in results, usually the image's relative path.
        photo: The image, or its path.
        landmarks: `(L, 2)` as `(x, y)` in 0-based pixel centers; `(0, 2)` if not annotated.
        subject: The person's identifier. Cross-validation keeps a subject in one fold.
        age: The age in years.
        gender: The apparent gender.
        others: The remaining columns of the label table, by heading.
        origin: The manifest and line that name the image.
        landmark_source: The file and record that the landmarks were read from.
        box: `(left, top, right, bottom)` of the labeled face, in pixels of the upright image.
        age_range: `(low, high)` in completed years, both inclusive, if the label is a range.
            `age` is then None. An open range ends at 0 or at `MAX_AGE`.
        split: The predefined split.
        dataset: The name of the data source, if there are several.
        weight: The sampling weight in training.
    """

    name: str
    photo: Path | Image.Image
    landmarks: Tensor
    subject: str | None = None
    age: float | None = None
    gender: Gender | None = None
    others: Mapping[str, str] = field(default_factory=dict)
    origin: str | None = None
    landmark_source: str | None = None
    box: Box | None = None
    age_range: AgeRange | None = None
    split: Split | None = None
    dataset: str | None = None
    weight: float = 1.0

    @property
    def source(self) -> str:
        """The image's identifier in error messages."""
        name = self.photo if isinstance(self.photo, Path) else self.name
        return f"{self.origin}: {name}" if self.origin else str(name)


@dataclass
class FaceCollection:
    """The usable faces of a data set, and a record of everything that was excluded.

    Attributes:
        faces: The faces that have landmarks.
        kind: A description of the data layout.
        name: The value of `data.name`.
        notes: Messages for the results. They contain no file name.
        left_out: The number of excluded images, by reason.
        problems: Errors that prevent training.
        remarks: Errors of images that are excluded anyway.
        invalid: Faces that have an error.
        unannotated: Valid faces without landmarks.
        unlabeled: Faces without an age or a gender. Only a landmarker trains on them.
        undetected: Faces for which the landmarker found no usable landmarks.
        found: The number of `faces` whose landmarks come from a landmarker.
        lines: The polylines of the landmark template, as lists of point indices.
    """

    faces: list[Face]
    kind: str = "faces"
    name: str | None = field(default=None, kw_only=True)
    notes: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    invalid: list[Face] = field(default_factory=list)
    unannotated: list[Face] = field(default_factory=list)
    unlabeled: list[Face] = field(default_factory=list)
    undetected: list[Face] = field(default_factory=list)
    found: int = 0
    lines: list[list[int]] = field(default_factory=list)

    @property
    def layout(self) -> str:
        """`kind` without the name of the label table."""
        return self.kind.partition(", with labels from")[0]


def to_face_collection(faces: FaceCollection | Sequence[Face]) -> FaceCollection:
    """Wrap `faces` in a `FaceCollection`, unless it is one."""
    return faces if isinstance(faces, FaceCollection) else FaceCollection(list(faces))


def decode_gender(score: float) -> Gender | None:
    """Return the gender for `score`: male from 0 up (Bukar et al. 2016), None for NaN."""
    if math.isnan(score):
        return None
    return "male" if score >= 0 else "female"


def encode_labels(faces: Sequence[Face]) -> dict[Label, Tensor]:
    """Return `(N,)` ages in years and genders as +1 (male) or -1 (female); NaN if missing."""
    signs = {"female": -1.0, "male": 1.0, None: math.nan}
    ages = [math.nan if face.age is None else face.age for face in faces]
    return {
        "age": torch.tensor(ages, dtype=torch.float64),
        "gender": torch.tensor([signs[face.gender] for face in faces], dtype=torch.float64),
    }
