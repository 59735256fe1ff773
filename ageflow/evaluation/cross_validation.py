"""Cross-validating closed-form pipelines on faces with landmarks, many folds at a time."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from ageflow.config.schema import Config
from ageflow.data.faces import FaceCollection
from ageflow.data.splits import get_subject_names
from ageflow.errors import AgeflowError
from ageflow.evaluation.predictions import FoldPredictions, summarize_run
from ageflow.evaluation.protocols import split_faces
from ageflow.linalg.gram import MAX_SAMPLES, exceeds_exact_solver_limit
from ageflow.training.closed_form import ClosedFormFitting
from ageflow.training.data_module import FaceDataModule
from ageflow.training.plan import make_plan
from ageflow.training.trainer import run_fit

_MAX_LARGE_FOLDS = 2000


def cross_validate(data: FaceCollection, config: Config, seeds: Sequence[int]) -> FoldPredictions:
    """Estimate each photo of `data` by the fold that tests it, once for each of `seeds`."""
    plan = make_plan(config, data)
    if all(getattr(face, label) is None for face in data.faces for label in plan.candidates):
        raise AgeflowError("the data has no ages or genders to score against")

    split_repeats = partial(split_faces, data.faces, config.protocol, seeds)
    data_module = FaceDataModule(data, config, split_repeats, plan.count_folds_per_step)
    # This split, before copies merge their subjects, reports a bad protocol before any decoding.
    fold_count = int(split_repeats(get_subject_names(data.faces)).max()) + 1
    if exceeds_exact_solver_limit(len(data.faces)) and fold_count > _MAX_LARGE_FOLDS:
        raise AgeflowError(
            f"past {MAX_SAMPLES} photos the limit is {_MAX_LARGE_FOLDS} folds, and this "
            f"protocol has {fold_count}: set protocol=kfold"
        )
    fitting = ClosedFormFitting(data_module, plan)
    run_fit(fitting, config.trainer, data_module)

    summary = summarize_run(data, data_module.duplicates)
    summary["notes"] += [*plan.notes, *fitting.calibration_notes.values()]
    if plan.needs_selection:
        summary["chosen"] = {k: list(map(asdict, specs)) for k, specs in fitting.selected.items()}
    subjects, test_folds = data_module.subjects, data_module.test_folds
    return FoldPredictions(data.faces, subjects, seeds, test_folds, dict(fitting.columns), summary)
