"""The outputs of a run's models on their test photos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ageflow.data.faces import Face, FaceCollection, Split, decode_gender
from ageflow.data.splits import get_subject_names
from ageflow.data.summary import summarize_dataset
from ageflow.metrics.types import Metrics

# A row of predictions.csv. Its columns depend on the model and on the data's own columns.
type PredictionRow = dict[str, Any]


@dataclass(frozen=True)
class FoldPredictions:
    """The outputs for `N` photos in each of `R` repeats."""

    faces: list[Face]
    subjects: list[str]
    seeds: Sequence[int]
    test_folds: Tensor  # (R, N) the index of the fold that tests each photo; -1 if none does
    columns: dict[str, Tensor]  # (R, N) each: `age`, `gender_score` and more; NaN for no output
    run_summary: Metrics  # The keys that describe the data and the run.

    def select_photos(self, indices: list[int]) -> Self:
        """Return the predictions of the photos at `indices`."""
        return replace(
            self,
            faces=[self.faces[index] for index in indices],
            subjects=[self.subjects[index] for index in indices],
            test_folds=self.test_folds[:, indices],
            columns={name: values[:, indices] for name, values in self.columns.items()},
        )

    def select_split(self, split: Split) -> Self:
        """Return the predictions of the photos in the predefined `split`."""
        return self.select_photos([i for i, face in enumerate(self.faces) if face.split == split])

    def append_unanswered(self, faces: list[Face]) -> Self:
        """Add `faces` to the first fold with no outputs, which is what any fold would give."""
        padding = 0, len(faces)
        return replace(
            self,
            faces=self.faces + faces,
            subjects=self.subjects + get_subject_names(self.faces + faces)[len(self.faces) :],
            test_folds=pad(self.test_folds, padding),
            columns={k: pad(v, padding, value=math.nan) for k, v in self.columns.items()},
        )

    def to_rows(self) -> list[PredictionRow]:
        """Return a row for each tested photo in each repeat."""
        table = torch.stack(list(self.columns.values()), dim=-1).tolist()
        has_ranges = any(face.age_range for face in self.faces)
        return [
            _build_row(face, seed, fold, dict(zip(self.columns, values, strict=True)), has_ranges)
            for seed, folds, repeat in zip(self.seeds, self.test_folds.tolist(), table, strict=True)
            for face, fold, values in zip(self.faces, folds, repeat, strict=True)
            if fold >= 0
        ]


def summarize_run(
    data: FaceCollection, duplicates: list[list[str]], *, splits: bool = True
) -> Metrics:
    """Return the metrics that describe `data`. `splits` says whether the run split it."""
    summary = summarize_dataset(data, duplicates, splits=splits)
    return {"left_out": summary["left_out"], "notes": summary["notes"], "duplicates": duplicates}


def _build_row(
    face: Face, seed: int, fold: int, outputs: dict[str, float], has_ranges: bool
) -> PredictionRow:
    row: PredictionRow = {
        "image": face.name,
        "subject": face.subject,
        "seed": seed,
        "fold": fold,
        "true_age": face.age,
        "age": None,  # Fixes the column's position.
        "true_gender": face.gender,
        "gender": decode_gender(outputs["gender_score"]),
    }
    row |= {name: None if math.isnan(value) else value for name, value in outputs.items()}
    if face.dataset:
        row["dataset"] = face.dataset
    if has_ranges:
        row["true_age_low"], row["true_age_high"] = face.age_range or (None, None)
    return row | {f"data_{k}" if k in row else k: v for k, v in face.others.items()}
