"""The `data` section."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ageflow.config.limits import MAX_AGE
from ageflow.config.validation import (
    validate_boolean,
    validate_choice,
    validate_non_negative,
    validate_positive,
)
from ageflow.errors import AgeflowError

_COLUMN_ROLES = (
    "image",
    "landmarks",
    "age",
    "gender",
    "subject",
    "id",
    "age_range",
    "birth_date",
    "photo_date",
    "box",
    "split",
)
_LANDMARK_FORMATS = ("pts", "tem", "ljson", "tps", "xml")


@dataclass
class DataConfig:
    """How a data set is read. `conf/data/default.yaml` documents each field."""

    name: str | None
    layout: str | None
    landmarks: str | bool | None
    landmark_format: str | None
    labels: str | bool | None
    columns: dict[str, Any]
    genders: dict[str, Any]
    min_age: float | None
    max_age: float | None
    skip_bad_rows: bool
    synthetic: dict[str, Any]
    # The configs of earlier runs lack these.
    date_order: str | None = None
    weights: list[float] | None = None

    def __post_init__(self) -> None:
        self.name = None if self.name is None else str(self.name)
        if self.landmark_format is not None:
            formats = dict.fromkeys(_LANDMARK_FORMATS)
            validate_choice("landmark_format", self.landmark_format, formats)
        _validate_keys("columns", self.columns, _COLUMN_ROLES)
        _validate_keys("genders", self.genders, ("female", "male"))
        for name, age in (("min_age", self.min_age), ("max_age", self.max_age)):
            validate_non_negative(name, age or 0, maximum=MAX_AGE)
        validate_boolean("skip_bad_rows", self.skip_bad_rows)
        if self.date_order is not None:
            validate_choice("date_order", self.date_order, dict.fromkeys(("dmy", "mdy")))
        if not isinstance(self.weights, list | None):
            raise AgeflowError(f"weights must be a list, such as [2.5,1], got {self.weights!r}")
        for weight in self.weights or []:
            validate_positive("weights", weight)

    @property
    def landmarks_path(self) -> Path | None:
        """`landmarks` as a path, if it is one."""
        return _to_path(self.landmarks)

    @property
    def labels_path(self) -> Path | None:
        """`labels` as a path, if it is one."""
        return _to_path(self.labels)

    @property
    def landmark_suffix(self) -> str | None:
        """The file suffix of `landmark_format`."""
        return self.landmark_format and f".{self.landmark_format}"

    @property
    def column_overrides(self) -> dict[str, Any]:
        """The entries of `columns` that are not null."""
        return {role: heading for role, heading in self.columns.items() if heading is not None}

    def includes_age(self, age: float | tuple[float, float] | None) -> bool:
        """Return whether an `age` or a whole range is None or within the limits.

        The limits are in completed years, so 35.5 is within a `max_age` of 35.
        """
        if isinstance(age, tuple):
            return all(map(self.includes_age, age))
        maximum = MAX_AGE if self.max_age is None else self.max_age
        return age is None or (self.min_age or 0) <= age < maximum // 1 + 1


def _to_path(value: str | bool | None) -> Path | None:
    return Path(str(value)).expanduser() if value else None


def _validate_keys(name: str, value: object, keys: tuple[str, ...]) -> None:
    if not isinstance(value, dict):
        raise AgeflowError(f"{name} must be a mapping with the keys {', '.join(keys)}")
    for key in value:
        validate_choice(name, key, dict.fromkeys(keys))
