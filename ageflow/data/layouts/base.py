"""The base classes and the registry of data layouts."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar, override

from ageflow.config.data import DataConfig
from ageflow.config.validation import validate_choice
from ageflow.data.faces import Gender
from ageflow.data.readers.labels import match_split
from ageflow.data.readers.rows import Row
from ageflow.errors import AgeflowError, add_error_context
from ageflow.registry import Registry

# A layout that matches a smaller fraction of the images is not a candidate.
_MIN_MATCH_FRACTION = 0.1


class Layout(ABC):
    """A convention by which a directory of images gives their labels.

    Attributes:
        title: The data set's name in messages.
        has_label_files: Whether the layout is detected by label files of its own. It then takes
            precedence over file name patterns, and no table is joined unless one is named.
    """

    title: ClassVar[str]
    has_label_files: ClassVar[bool] = False

    @abstractmethod
    def count_matches(self, directory: Path, rows: list[Row]) -> int:
        """Return how many of the unlabeled `rows`, one per image in `directory`, fit the layout."""

    @abstractmethod
    def label_rows(self, directory: Path, rows: list[Row], config: DataConfig) -> list[Row]:
        """Set the labels of `rows`, and return those that belong to the data set."""


class FileNameLayout(Layout):
    """A layout whose labels are in the file names.

    Attributes:
        pattern: A regular expression for the stem. Its groups `subject`, `age` and `gender` are
            labels, and other named groups become extra columns.
        example: A file name for error messages.
        gender_codes: The meaning of `gender` values other than the usual words.
    """

    pattern: ClassVar[str]
    example: ClassVar[str]
    gender_codes: ClassVar[Mapping[str, Gender]] = {}

    def __init__(self) -> None:
        self._regex = re.compile(self.pattern, re.IGNORECASE | re.ASCII)

    @override
    def count_matches(self, directory: Path, rows: list[Row]) -> int:
        return sum(bool(self._regex.fullmatch(row.image_path.stem)) for row in rows)

    @override
    def label_rows(self, directory: Path, rows: list[Row], config: DataConfig) -> list[Row]:
        for row in rows:
            if match := self._regex.fullmatch(row.image_path.stem):
                fields = {key: value.strip() for key, value in match.groupdict().items()}
                row.set_labels(fields, row.image_path, self.gender_codes)
                row.others = {k: fields[k] for k in fields if k not in {"subject", "age", "gender"}}
            else:
                row.problems.append(
                    f"{row.image_path}: is not named as in {self.title}, like {self.example}"
                )
        return rows


LAYOUTS = Registry[Layout]("ageflow.data.layouts")


def find_split_root(directory: Path) -> Path:
    """Return the parent of `directory` if that is named as a split, and else `directory`."""
    absolute = directory.resolve()
    return absolute.parent if match_split(absolute.name) else directory


def select_layout(
    name: str | None, directory: Path, rows: list[Row], *, has_table: Callable[[], bool]
) -> Layout | None:
    """Return the layout of a directory, or None if it has none.

    Args:
        name: The value of `data.layout`. None detects the layout.
        directory: The data directory.
        rows: One unlabeled row per image.
        has_table: Returns whether there is a label table. A layout must then match most `rows`.
    """
    layouts = {key: create_layout() for key, create_layout in LAYOUTS.items()}
    if name is not None:
        return validate_choice("data.layout", name, {**layouts, "plain": None})
    with add_error_context(directory):
        counts = {key: layout.count_matches(directory, rows) for key, layout in layouts.items()}
    counts = {key: n for key, n in counts.items() if n >= _MIN_MATCH_FRACTION * len(rows)}
    counts = {key: n for key, n in counts.items() if layouts[key].has_label_files} or counts
    if not counts or (max(counts.values()) <= len(rows) / 2 and has_table()):
        return None
    if len(counts) > 1:
        matches = " and ".join(f"{count} fit {layouts[key].title}" for key, count in counts.items())
        choices = " or ".join(f"data.layout={key}" for key in counts)
        raise AgeflowError(f"{directory}: of its {len(rows)} image names, {matches}: set {choices}")
    return layouts[min(counts)]
