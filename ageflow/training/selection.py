"""Selecting hyperparameters inside each training set."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ageflow.data.faces import Label
from ageflow.errors import AgeflowError
from ageflow.metrics.errors import compute_errors
from ageflow.model.spec import PipelineSpec
from ageflow.training.data_module import FaceDataModule
from ageflow.training.fold_fitter import FoldFitter
from ageflow.training.folds import Folds, split_inner_folds
from ageflow.training.plan import Plan
from ageflow.utils.curves import pause_curves


def select_hyperparameters(data: FaceDataModule, folds: Folds, plan: Plan) -> dict[Label, Tensor]:
    """Return, for each label, the `(P,)` index of each fold's best spec in `plan.candidates`.

    Candidates are scored on the validation photos or, if none has the label, by cross-validation
    over the fold's training subjects alone.
    """

    @cache
    def create_fitter(*, use_validation: bool) -> tuple[FoldFitter, Tensor]:
        inner, held_out = folds, data.validation_mask.expand_as(folds.train_mask)
        if not use_validation:
            inner, held_out = split_inner_folds(
                folds, data.subjects, plan.selection_folds, plan.seed
            )
        if not inner.train_mask.any(dim=-1).all():
            raise AgeflowError(
                "selecting among listed settings needs at least 2 people to train on"
            )
        return FoldFitter(
            data, inner, [s for specs in candidates.values() for s in specs]
        ), held_out

    selected = {label: torch.zeros_like(folds.repeats) for label in plan.candidates}
    candidates = {label: specs for label, specs in plan.candidates.items() if len(specs) > 1}
    for label, specs in candidates.items():
        fitter, held_out = create_fitter(use_validation=data.count_validation_photos(label) > 0)
        errors = torch.empty(len(specs), len(held_out), dtype=torch.float64, device=data.device)
        for indices in _group_batchable_specs(specs):
            with pause_curves():
                errors[indices] = _sum_errors(fitter, [specs[i] for i in indices], held_out)
        selected[label] = errors.unflatten(1, (len(folds.repeats), -1)).sum(dim=-1).argmin(dim=0)
    return selected


def _group_batchable_specs(specs: Sequence[PipelineSpec]) -> list[list[int]]:
    """Group the indices of specs that differ only in batchable hyperparameters."""
    groups: dict[str, list[int]] = {}
    batchable = specs[0].build_estimator().get_batchable_settings()
    for index, spec in enumerate(specs):
        fixed = [
            {name: value for name, value in section.items() if name not in batchable}
            for section in (spec.appearance, spec.estimator, spec.hierarchy, spec.blocks)
        ]
        groups.setdefault(repr(fixed), []).append(index)
    return list(groups.values())


def _sum_errors(fitter: FoldFitter, specs: Sequence[PipelineSpec], held_out: Tensor) -> Tensor:
    """Return `(len(specs), P)` total errors on `held_out`; infinite where a fit diverges."""
    label, settings = specs[0].label, [spec.estimator | spec.hierarchy for spec in specs]
    # A single value gets an axis too: a batched fit that diverges gives NaN, and does not raise.
    names = sorted(specs[0].build_estimator().get_batchable_settings() & settings[0].keys())
    grid = {name: sorted({each[name] for each in settings}) for name in names}
    grid_indices = [tuple(grid[name].index(each[name]) for name in grid) for each in settings]
    targets, totals = fitter.data.labels[label], []
    for outputs in fitter.fit(specs[0], torch.arange(len(held_out), device=held_out.device), grid):
        errors = compute_errors(label, outputs.estimates, targets).nan_to_num(torch.inf)
        total = errors.where(held_out[outputs.fold_indices] & ~targets.isnan(), 0).sum(dim=-1)
        total = total.expand(*map(len, grid.values()), -1)
        totals.append(torch.stack([total[index] for index in grid_indices]))
    return torch.cat(totals, dim=1)
