"""The training and evaluation sections. `conf/config.yaml` documents each field."""

from dataclasses import dataclass
from typing import Any

from ageflow.config.limits import MAX_AGE
from ageflow.config.validation import (
    validate_boolean,
    validate_integer,
    validate_non_negative,
    validate_positive,
)


@dataclass
class TextureConfig:
    """The arguments of `FrontEnd`."""

    size: int
    colour: bool


@dataclass
class CalibrationConfig:
    """How intervals and probabilities are calibrated."""

    enabled: bool
    in_evaluate: bool
    coverage: float
    folds: int

    def __post_init__(self) -> None:
        validate_boolean("enabled", self.enabled)
        validate_boolean("in_evaluate", self.in_evaluate)
        validate_positive("coverage", self.coverage, below=1)
        validate_integer("folds", self.folds, minimum=2, maximum=100)


@dataclass
class SelectionConfig:
    """The inner cross-validation that selects among listed hyperparameters."""

    folds: int

    def __post_init__(self) -> None:
        validate_integer("folds", self.folds, minimum=2, maximum=100)


@dataclass
class ReportConfig:
    """The access-control thresholds, and the columns by which metrics are grouped."""

    legal_age: float
    challenge_age: float
    by: Any

    def __post_init__(self) -> None:
        validate_non_negative("legal_age", self.legal_age, maximum=MAX_AGE)
        validate_non_negative("challenge_age", self.challenge_age, maximum=MAX_AGE)


@dataclass
class TrainedConfig:
    """The saved model that `evaluate` scores or `adapt` adapts."""

    model: str | None
    refit_heads: bool

    def __post_init__(self) -> None:
        validate_boolean("refit_heads", self.refit_heads)


@dataclass
class CacheConfig:
    """The arguments of `Cache`."""

    enabled: bool
    limit_gb: float
