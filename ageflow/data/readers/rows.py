"""The labels of each image of a data set, before its landmarks are read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ageflow.data.faces import AgeRange, Box, Gender, Split
from ageflow.data.readers.labels import (
    GenderCodeError,
    is_missing,
    match_split,
    parse_age_label,
    parse_gender,
)
from ageflow.data.readers.landmark_finder import LandmarkFileRecord
from ageflow.errors import AgeflowError, add_error_context

_CONFLICT = (
    "gives {} {} to {}, whose name says otherwise: "
    "give this table as --labels to trust it, or set data.labels=false"
)


@dataclass
class Row:
    """One image and its labels. The fields are those of `Face`, except for these.

    Attributes:
        landmarks: The landmark file or record, if the data set names one.
        bundled_landmarks: Landmarks that a public data set ships. A landmarker overrides them.
        problems: The input errors of this row.
    """

    name: str
    image_path: Path
    origin: str | None = None
    subject: str | None = None
    age: float | None = None
    gender: Gender | None = None
    others: dict[str, str] = field(default_factory=dict)
    landmarks: Path | LandmarkFileRecord | None = None
    bundled_landmarks: LandmarkFileRecord | None = None
    box: Box | None = None
    age_range: AgeRange | None = None
    split: Split | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def source(self) -> str:
        """The row's identifier in error messages."""
        return f"{self.origin}: {self.image_path}" if self.origin else str(self.image_path)

    @property
    def is_labeled(self) -> bool:
        """Whether the row has an age, an age range or a gender."""
        return (self.age, self.age_range, self.gender) != (None, None, None)

    def copy(self) -> Self:
        """Return a row that can be modified independently."""
        return replace(self, others=dict(self.others), problems=list(self.problems))

    @contextmanager
    def collect_errors(self, source: object) -> Iterator[None]:
        """Append an input error to `problems`, prefixed with `source`, instead of raising it."""
        try:
            with add_error_context(source):
                yield
        except AgeflowError as error:
            if isinstance(error.__cause__, GenderCodeError):
                raise  # It affects every row, so skipping rows cannot resolve it.
            self.problems.append(str(error))

    def set_labels(
        self,
        cells: Mapping[str, str],
        source: object,
        gender_codes: Mapping[str, Gender],
        *,
        overwrite: bool = True,
    ) -> None:
        """Parse and set the labels in `cells`.

        Args:
            cells: Text by column role.
            source: The origin of `cells`, for error messages.
            gender_codes: The result of `build_gender_codes`.
            overwrite: If false, a value that differs from the current one is an error.
        """
        with self.collect_errors(source):
            if (age := parse_age_label(cells.get("age", ""))) is not None:
                current = self.age_range or self.age
                if not overwrite and current not in {None, age}:
                    raise AgeflowError(_CONFLICT.format("age", cells["age"], self.name))
                self.age, self.age_range = (None, age) if isinstance(age, tuple) else (age, None)
        with self.collect_errors(source):
            if gender := parse_gender(cells.get("gender", ""), gender_codes):
                if not overwrite and self.gender not in {None, gender}:
                    raise AgeflowError(_CONFLICT.format("gender", cells["gender"], self.name))
                self.gender = gender
        if not is_missing(subject := cells.get("subject", "")):
            self.subject = subject


def assign_splits_by_directory(rows: list[Row]) -> None:
    """Set the missing splits of `rows` from subdirectories such as `train` and `test`."""
    directories = [row.name.rpartition("/")[0] for row in rows]
    splits = {
        directory: next(filter(None, map(match_split, reversed(directory.split("/")))), None)
        for directory in set(directories)
    }
    # One such name alone may be a person's, as in `Val` or `Dev`.
    if len(set(splits.values()) - {None}) > 1:
        for row, directory in zip(rows, directories, strict=True):
            row.split = row.split or splits[directory]


@dataclass
class Listing:
    """The rows of a data set.

    Attributes:
        kind: A description of the data layout.
        rows: One row per image.
        notes: Messages for the results.
        directory: The data directory, if `rows` lists every image in it.
    """

    kind: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    directory: Path | None = None
