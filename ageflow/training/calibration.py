"""Calibrating the fits of a batch of folds on validation photos or on out-of-fold errors."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ageflow.data.faces import Face, Label
from ageflow.data.splits import encode_subject_ids
from ageflow.errors import AgeflowError
from ageflow.estimators.calibration import Calibration
from ageflow.model.spec import PipelineSpec
from ageflow.training.data_module import FaceDataModule
from ageflow.training.fold_fitter import FoldFitter, FoldOutputs
from ageflow.training.folds import Folds, split_inner_folds
from ageflow.training.plan import Plan
from ageflow.utils.cache import Tensors
from ageflow.utils.curves import pause_curves

_COLUMNS = {"age": ("age_low", "age_high"), "gender": ("p_male",)}


def encode_sources(faces: Sequence[Face]) -> Tensor:
    """Return the `(N,)` index of each face's data source."""
    return encode_subject_ids([face.dataset or "" for face in faces])


def fit_calibration(
    calibration: Calibration,
    label: Label,
    estimates: Tensor,
    targets: Tensor,
    sources: Tensor,
    distributions: Tensor | None = None,
) -> str | None:
    """Fit the part of `calibration` for `label`.

    Args:
        calibration: Changed in place.
        label: Age or gender.
        estimates: `(N,)` estimates of held-out photos; NaN for the others.
        targets: `(N,)`.
        sources: `(N,)` from `encode_sources`.
        distributions: `(N, C)` age distributions, if the final estimator gave `estimates`.

    Returns:
        A note for the user, if there are too few estimates to fit it.
    """
    if label == "age":
        fitted = calibration.fit_age(estimates, targets, distributions, sources).ends
    else:
        fitted = calibration.fit_gender(estimates, targets, sources).slope
    if len(fitted):
        return None
    return (
        f"The {label} is not calibrated: too few people are held out, since that takes "
        f"{calibration.get_min_sample_count()} labeled photos."
    )


class FoldCalibrator:
    """Fits a calibration for each of `folds`.

    Attributes:
        calibrations: One for each fold.
        notes: For each label that a fold could not calibrate, a note that gives the cause.
    """

    def __init__(self, data: FaceDataModule, folds: Folds, plan: Plan) -> None:
        self.data, self.folds, self.plan = data, folds, plan
        self.calibrations = [Calibration(coverage=plan.coverage) for _ in range(len(folds.repeats))]
        self._sources = encode_sources(data.faces).to(data.device)
        self.notes: dict[Label, str] = {}

    def calibrate_outputs(self, spec: PipelineSpec, outputs: FoldOutputs) -> Tensors:
        """Calibrate the fits that gave `outputs`, and return their `(p, N)` calibrated columns."""
        label, data, held_out = spec.label, self.data, outputs.held_out
        calibrations = [self.calibrations[index] for index in outputs.fold_indices.tolist()]
        distributions: Sequence[Tensor | None] = [None] * len(calibrations)
        if data.count_validation_photos(label) >= calibrations[0].get_min_sample_count():
            held_out = outputs.estimates.where(data.validation_mask, torch.nan)
            if outputs.estimator is not None and outputs.codes is not None:
                batched = outputs.estimator.compute_distribution(outputs.codes)
                distributions = [batched] if batched.ndim == 2 else batched.unbind()
        elif held_out is None:
            held_out = self._estimate_out_of_fold(spec, outputs.fold_indices)
        results = []
        for calibration, held, estimates, distribution in zip(
            calibrations, held_out, outputs.estimates, distributions, strict=True
        ):
            if note := fit_calibration(
                calibration, label, held, data.labels[label], self._sources, distribution
            ):
                self.notes.setdefault(label, note)
            results.append(
                calibration.compute_interval(estimates, distribution)
                if label == "age"
                else calibration.compute_male_probability(estimates)[:, None]
            )
        return dict(zip(_COLUMNS[label], torch.stack(results).unbind(dim=-1), strict=True))

    @cached_property
    def _inner_folds(self) -> tuple[FoldFitter, Tensor]:
        inner, held_out = split_inner_folds(
            self.folds, self.data.subjects, self.plan.calibration_folds, self.plan.seed
        )
        return FoldFitter(self.data, inner, self.plan.specs), held_out

    def _estimate_out_of_fold(self, spec: PipelineSpec, fold_indices: Tensor) -> Tensor:
        """Estimate each training photo by a fit without its subject: `(p, N)`, NaN elsewhere."""
        (fitter, held_out), count = self._inner_folds, self.plan.calibration_folds
        indices = (fold_indices[:, None] * count + torch.arange(count).to(fold_indices)).flatten()
        held_out = held_out[indices].view(len(fold_indices), count, -1)
        try:
            with pause_curves():
                estimates = torch.cat([each.estimates for each in fitter.fit(spec, indices, {})])
        except AgeflowError as error:
            self.notes[spec.label] = (
                f"The {spec.label} is not calibrated: a calibration fold failed: {error}."
            )
            estimates = torch.full_like(held_out, torch.nan, dtype=torch.float64)
        estimates = estimates.view_as(held_out).where(held_out, 0).sum(dim=1)
        return estimates.where(held_out.any(dim=1), torch.nan)
