"""From a config to the pipeline specs that a run selects from."""

import itertools
import math
from dataclasses import dataclass, field

from ageflow.appearance.model import TooManyComponentsError
from ageflow.config.schema import Config
from ageflow.config.validation import Settings
from ageflow.data.faces import FaceCollection, Label, encode_labels
from ageflow.errors import AgeflowError
from ageflow.model.spec import PipelineSpec
from ageflow.training.features import BLOCK_SETTINGS
from ageflow.training.kernel_folds import can_share_kernels

MAX_CANDIDATES = 1000
# One value of these settings is a list, so their candidates are a list of lists.
_LIST_SETTINGS = {"age_limits"}
# Folds times photos in one step. It bounds the memory, and holds FG-NET's 82 folds.
_MAX_STEP_SIZE = 100_000
# A step's size counts a photo once more for each this many elements of its other features.
_FEATURE_SIZE_UNIT = 400


@dataclass
class Plan:
    """What a run fits in each fold."""

    candidates: dict[Label, list[PipelineSpec]]  # Several specs are selected from.
    selection_folds: int
    calibration_folds: int  # 0 for no calibration
    coverage: float
    seed: int
    notes: list[str] = field(default_factory=list)

    @property
    def specs(self) -> list[PipelineSpec]:
        """The candidates of all labels."""
        return [spec for specs in self.candidates.values() for spec in specs]

    @property
    def needs_selection(self) -> bool:
        """Whether any label has more than one candidate."""
        return any(len(specs) > 1 for specs in self.candidates.values())

    def count_folds_per_step(self, photo_count: int, feature_size: int) -> int:
        """Return how many folds fit in memory, with `feature_size` more elements in each code."""
        fold_size = photo_count * max(self.selection_folds * self.needs_selection, 1)
        # Unsupervised kernel ridge neither copies the features nor calibrates on inner folds.
        if not all(
            can_share_kernels(spec, photo_count) and not spec.build_encoder().supervised
            for spec in self.specs
        ):
            fold_size = max(fold_size, photo_count * self.calibration_folds)
            fold_size *= 1 + feature_size // _FEATURE_SIZE_UNIT
        return max(_MAX_STEP_SIZE // fold_size, 1)


def check_settings(config: Config) -> Plan:
    """Build every candidate of `config`, so that a bad setting is reported before any long work.

    Returns:
        The plan for data that has every label.
    """
    blocks = {
        name: {key: section[key] for key in BLOCK_SETTINGS if key in section}
        for name, section in config.features.items()
    }
    sections = {name: getattr(config, name) for name in ("appearance", "estimator", "hierarchy")}
    plan = Plan(
        candidates={"age": _build_candidates("age", sections | {"blocks": blocks})},
        selection_folds=config.selection.folds,
        calibration_folds=config.calibration.folds * config.calibration.enabled,
        coverage=config.calibration.coverage,
        seed=config.seed,
    )
    if gender := config.gender:
        overrides = {key: value for key, value in gender["appearance"].items() if value is not None}
        sections = {"appearance": config.appearance | overrides, "estimator": gender["estimator"]}
        plan.candidates["gender"] = _build_candidates("gender", sections | {"blocks": blocks})
    return plan


def make_plan(config: Config, data: FaceCollection) -> Plan:
    """Return the plan of `config`, without the labels that cannot be learned from `data`."""
    plan, labels = check_settings(config), encode_labels(data.faces)
    range_count = sum(face.age_range is not None for face in data.faces)
    for label in list(plan.candidates):
        targets = labels[label][~labels[label].isnan()]
        if len(targets) == 0 and _is_unsupervised(plan.candidates[label]):
            plan.notes.append("The data has no ages, so the model gives a place on the map.")
        elif len(targets) == 0 or (label == "gender" and len(targets.unique()) == 1):
            reason = "only one gender" if len(targets) else f"no {label}s"
            if label == "age" and range_count:
                reason = "only age ranges, which `evaluate --model` can score"
            plan.notes.append(f"No {label} is estimated: the data has {reason}.")
            del plan.candidates[label]
        elif missing_count := len(labels[label]) - len(targets):
            kind = "exact age" if label == "age" and range_count else label
            plan.notes.append(f"Photos with no {kind}, left out of learning it: {missing_count}.")
    if len({face.weight for face in data.faces}) > 1:
        plan.notes.append("Each source is subsampled for training, to its weight over the largest.")
    if not plan.candidates:
        raise AgeflowError(f"there is nothing to learn. {' '.join(plan.notes + data.notes)}")
    return plan


def _is_unsupervised(specs: list[PipelineSpec]) -> bool:
    spec, *others = specs
    return not (others or spec.build_encoder().supervised or spec.build_estimator().needs_labels)


def _build_candidates(label: Label, sections: Settings) -> list[PipelineSpec]:
    specs, errors = [], []
    for settings in _expand_grid(sections):
        spec = PipelineSpec(label, **settings)
        spec.build_estimator()
        try:
            spec.build_encoder()
            specs.append(spec)
        except TooManyComponentsError as error:
            # A grid of counts has corners that ask for more than the first two stages give.
            errors.append(error)
    if not specs:
        raise errors[0]
    return specs


def _expand_grid(settings: Settings) -> list[Settings]:
    """Return the Cartesian product of the list-valued `settings`, at any depth."""
    options = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            options[key] = _expand_grid(value)
        elif key in _LIST_SETTINGS and not (
            isinstance(value, list) and value and isinstance(value[0], list)
        ):
            options[key] = [value]
        elif value == []:
            raise AgeflowError(f"{key} is an empty list: give at least one candidate")
        else:
            options[key] = value if isinstance(value, list) else [value]
    if (count := math.prod(map(len, options.values()))) > MAX_CANDIDATES:
        raise AgeflowError(f"the lists make {count} combinations; the limit is {MAX_CANDIDATES}")
    return [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]
