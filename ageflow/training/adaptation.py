"""Fitting a trained model's calibration, and optionally its heads, to new photos."""

import copy
from collections.abc import Sequence

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch import Tensor

from ageflow.config.schema import Config
from ageflow.data.faces import Face, FaceCollection, encode_labels, to_face_collection
from ageflow.data.fingerprints import (
    check_train_test_overlap,
    compute_fingerprints,
    merge_fingerprints,
)
from ageflow.data.splits import assign_folds, encode_subject_ids
from ageflow.data.summary import describe_sources, summarize_dataset
from ageflow.errors import AgeflowError, add_error_context
from ageflow.estimators.base import Estimator
from ageflow.estimators.calibration import Calibration
from ageflow.metrics.errors import ESTIMATE_NAMES
from ageflow.metrics.summary import summarize_validation
from ageflow.model.face_model import FaceModel
from ageflow.model.metadata import AdaptationSummary
from ageflow.model.spec import PipelineSpec
from ageflow.training.calibration import encode_sources, fit_calibration
from ageflow.training.landmark_annotation import LandmarkAnnotator
from ageflow.training.loggers import track_run
from ageflow.training.model_outputs import find_foreign_landmarks, map_codes
from ageflow.training.predefined import select_training_data
from ageflow.training.trainer_devices import resolve_device
from ageflow.utils.cache import Tensors
from ageflow.utils.curves import pause_curves
from ageflow.validation.images import group_subjects_and_duplicates


def adapt(
    model: FaceModel,
    faces: FaceCollection | Sequence[Face],
    config: Config,
    *,
    logger: Logger | Sequence[Logger] | None = None,
    callbacks: Sequence[Callback] = (),
) -> FaceModel:
    """Return a copy of `model` that is recalibrated on `faces`, which it must not have seen.

    With `trained.refit_heads` its estimators are refitted too. A label that too few of the faces
    have keeps its estimator and its calibration. `protocol=predefined` leaves out test photos.

    Args:
        model: A trained model.
        faces: The data set.
        config: From `make_config`.
        logger: Lightning loggers, in addition to the configured ones.
        callbacks: Lightning callbacks, in addition to the configured ones.
    """
    with track_run(config, logger, callbacks) as run:
        data = select_training_data(to_face_collection(faces), config.protocol)
        model = _adapt_model(copy.deepcopy(model), data, config)
        run.log_results(model.metadata["adaptations"][-1])
    return model


@torch.no_grad()
def _adapt_model(model: FaceModel, data: FaceCollection, config: Config) -> FaceModel:
    refit = config.trained.refit_heads
    parts = {f"the model's {part}": each for part, each in model.get_fingerprints().items()}
    check_train_test_overlap(data.faces + data.unannotated, parts, "adapt it on other photos")
    data = _annotate_for_model(model, data, config)
    subject_ids = encode_subject_ids(group_subjects_and_duplicates(data.faces)[0], seed=config.seed)
    model.to(resolve_device(config.trainer))
    outputs = _run_heads(model, data.faces, config.trainer.batch_size, keep_codes=refit)
    model, labels = model.cpu(), encode_labels(data.faces)
    adapted_labels: list[str] = []
    calibration, sources = (
        Calibration(coverage=config.calibration.coverage),
        encode_sources(data.faces),
    )
    for spec in model.recipes:
        label, targets = spec.label, labels[spec.label]
        known = targets[~targets.isnan()]
        if len(known) < calibration.get_min_sample_count() or len(known.unique()) < 2:
            continue
        if refit:
            with add_error_context(f"learning {label}"):
                head, estimates = _refit_head(
                    spec, outputs[f"{label}_codes"], targets, subject_ids, config.calibration.folds
                )
            setattr(model, label, head)
            distributions = None
        else:
            estimates, distributions = outputs[label], outputs[f"{label}_distributions"]
        if label == "age":
            calibration.slope, model.calibration = model.calibration.slope, calibration
        fit_calibration(model.calibration, label, estimates, targets, sources, distributions)
        adapted_labels.append(label)
    if not adapted_labels:
        raise AgeflowError(
            f"adapting needs at least {calibration.get_min_sample_count()} photos with varied ages "
            "or genders, and a few hundred are better"
        )
    model.trained_on = merge_fingerprints(model.trained_on, compute_fingerprints(data.faces))
    for part in ["calibration", *["heads"] * refit]:
        model.metadata["trained_on"].setdefault(part, []).extend(describe_sources(data))
    summary = AdaptationSummary(
        labels=adapted_labels, heads=refit, photos=len(data.faces), **summarize_dataset(data, [])
    )
    model.metadata.setdefault("adaptations", []).append(summary)
    return model.float().eval()


def calibrate_model(model: FaceModel, faces: Sequence[Face], config: Config) -> None:
    """Calibrate `model` in place, if enabled, and store its scores in `metadata["validation"]`.

    Args:
        model: On the device to run on.
        faces: Faces with landmarks, which were held out of the model's fit.
        config: The run's configuration.
    """
    labels, calibration = encode_labels(faces), Calibration(coverage=config.calibration.coverage)
    columns = dict.fromkeys(ESTIMATE_NAMES.values(), torch.full((len(faces),), torch.nan))
    outputs, sources = _run_heads(model, faces, config.trainer.batch_size), encode_sources(faces)
    for label in (spec.label for spec in model.recipes):
        estimates = columns[ESTIMATE_NAMES[label]] = outputs[label]
        if config.calibration.enabled:
            distributions = outputs[f"{label}_distributions"]
            if note := fit_calibration(
                calibration, label, estimates, labels[label], sources, distributions
            ):
                model.metadata["notes"].append(note)
    model.calibration = calibration.to(model.front_end.reference)
    model.metadata["validation"] = dict(summarize_validation(faces, columns))


def _annotate_for_model(model: FaceModel, data: FaceCollection, config: Config) -> FaceCollection:
    if model.landmarker is not None:
        return LandmarkAnnotator(config).annotate_dataset(data, copy.deepcopy(model.landmarker))
    find_foreign_landmarks(model, data.faces + data.unannotated)
    return data


def _refit_head(
    spec: PipelineSpec, codes: Tensor, targets: Tensor, subject_ids: Tensor, fold_count: int
) -> tuple[Estimator, Tensor]:
    """Return a new estimator, and `(N,)` estimates by fits without each photo's subject."""
    sample_mask = ~targets.isnan()
    if len(subject_ids[sample_mask].unique()) < 2:
        raise AgeflowError("trained.refit_heads needs at least 2 people")

    def fit_head(mask: Tensor) -> Estimator:
        return spec.build_estimator().set_groups(subject_ids).fit(codes, targets, mask)

    if (head := fit_head(sample_mask)).held_out is not None:
        return head, head.held_out
    folds = assign_folds(subject_ids, sample_mask, fold_count)
    held_out = folds == torch.arange(fold_count)[:, None]
    with pause_curves():
        estimates = fit_head(sample_mask & ~held_out)(codes)
    return head, estimates.where(held_out, 0).sum(dim=0)


def _run_heads(
    model: FaceModel, faces: Sequence[Face], batch_size: int | None, *, keep_codes: bool = False
) -> Tensors:
    """Return `LABEL` estimates, `LABEL_distributions` and, if asked, `LABEL_codes` on the CPU."""

    def apply_heads(codes: list[Tensor]) -> Tensors:
        outputs: Tensors = {}
        for spec in model.recipes:
            head, inputs = getattr(model, spec.label), codes[0 if spec.label == "age" else -1]
            outputs[spec.label] = head(inputs)
            outputs[f"{spec.label}_distributions"] = head.compute_distribution(inputs)
            if keep_codes:
                outputs[f"{spec.label}_codes"] = inputs
        return outputs

    return map_codes(apply_heads, model, faces, batch_size)
