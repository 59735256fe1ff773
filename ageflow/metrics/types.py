"""The structure of `metrics.json`. `docs/evaluation.md` describes each key."""

from typing import TypedDict

from ageflow.config.validation import Settings

type Interval = list[float] | None  # The ends of a 95% confidence interval.


class Scores(TypedDict, total=False):
    """Means over photos. A score is None if no photo has both its label and an estimate."""

    mae: float | None
    gender_accuracy: float | None
    age_range_accuracy: float | None
    range_error: float | None
    coverage: float | None


class AgeBandScores(Scores):
    """The scores of the photos in one band of true ages."""

    band: str
    n: int


class SeedScores(Scores):
    """The scores of one repeat."""

    seed: int


class Rate(TypedDict):
    """An event that happened to `count` of `n` photos."""

    n: int
    count: int
    rate: float | None
    interval: Interval


class AccessMetrics(TypedDict):
    """The errors of an age check that admits estimates of at least `challenge_age`."""

    legal_age: float
    challenge_age: float
    minors_passed: Rate
    adults_stopped: Rate


class SplitOverlap(TypedDict):
    """What occurs in more than one of the data's predefined splits."""

    subjects: list[str]
    copies: list[list[str]]  # The names in each group of copies.


class Metrics(Scores, total=False):
    """The metrics of a run, or of one group of its photos, which lacks the keys from `folds` on."""

    n: int
    n_age: int
    n_age_range: int
    n_gender: int
    people: int
    mae_interval: Interval
    gender_accuracy_interval: Interval
    age_range_accuracy_interval: Interval
    range_error_interval: Interval
    coverage_interval: Interval
    mae_spread: float | None
    gender_accuracy_spread: float | None
    age_range_accuracy_spread: float | None
    range_error_spread: float | None
    coverage_spread: float | None
    cumulative_score: dict[str, float] | None
    by_age_band: list[AgeBandScores]
    by_seed: list[SeedScores]
    mean_width: float | None
    answered: float | None
    landmark_error: float | None
    mae_with_marks: float | None
    access: AccessMetrics | None
    folds: int
    by: dict[str, dict[str, Metrics]]
    validation: Metrics
    split_overlap: SplitOverlap
    left_out: dict[str, int]
    notes: list[str]
    duplicates: list[list[str]]
    chosen: dict[str, list[Settings]]
