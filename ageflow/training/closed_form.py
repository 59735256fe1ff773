"""The Lightning module that fits pipelines in closed form. Training is its one-fold case."""

from collections import defaultdict
from functools import partial
from typing import override

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from ageflow.appearance.encoder import Encoder
from ageflow.appearance.trajectory import AgeTrajectory
from ageflow.data.faces import Label
from ageflow.estimators.base import Estimator
from ageflow.estimators.calibration import Calibration
from ageflow.metrics.errors import ESTIMATE_NAMES
from ageflow.model.face_model import FaceModel
from ageflow.model.spec import PipelineSpec
from ageflow.training.calibration import FoldCalibrator
from ageflow.training.data_module import FaceDataModule
from ageflow.training.fold_fitter import FoldFitter
from ageflow.training.folds import Folds
from ageflow.training.plan import Plan
from ageflow.training.selection import select_hyperparameters
from ageflow.utils.cache import Tensors


class ClosedFormFitting(LightningModule):
    """Each step selects, fits and calibrates the pipelines of a batch of folds.

    Attributes:
        columns: `(R, N)` outputs of each photo in each repeat, from the fold that tests it; NaN if
            none does.
        selected: For each label, the spec that each fold used.
        calibration_notes: For each label that a fold could not calibrate, the cause.
        model: The fitted model, if `data` is `standalone`.
    """

    model: FaceModel

    def __init__(self, data: FaceDataModule, plan: Plan) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.data, self.plan = data, plan
        self.selected: dict[Label, list[PipelineSpec]] = {label: [] for label in plan.candidates}
        self.calibration_notes: dict[Label, str] = {}

    @override
    def setup(self, stage: str) -> None:
        create_column = partial(torch.full_like, self.data.test_folds.double(), torch.nan)
        columns = {name: create_column() for name in ESTIMATE_NAMES.values()}
        self.columns: Tensors = defaultdict(create_column, columns)

    @override
    def configure_optimizers(self) -> None:
        return None

    @override
    @torch.no_grad()
    def training_step(self, folds: Folds) -> None:
        data, plan, modules = self.data, self.plan, {}
        selected = select_hyperparameters(data, folds, plan)
        fitter = FoldFitter(data, folds, plan.specs, standalone=data.standalone)
        calibrator = FoldCalibrator(data, folds, plan)
        for label, specs in plan.candidates.items():
            self.selected[label] += [specs[index] for index in selected[label].tolist()]
            for index in selected[label].unique().tolist():
                fold_indices = (selected[label] == index).nonzero()[:, 0]
                for outputs in fitter.fit(specs[index], fold_indices, {}):
                    columns = {ESTIMATE_NAMES[label]: outputs.estimates} | outputs.details
                    if plan.calibration_folds and not data.labels[label].isnan().all():
                        columns |= calibrator.calibrate_outputs(specs[index], outputs)
                    self._record_columns(columns, folds, outputs.fold_indices)
                    if data.standalone and outputs.estimator is not None:
                        modules[label] = outputs.encoder, outputs.estimator
        self.calibration_notes |= calibrator.notes
        if modules:
            self.model = self._assemble_model(modules, calibrator.calibrations[0])

    def _record_columns(self, columns: Tensors, folds: Folds, fold_indices: Tensor) -> None:
        fold, photo = (~folds.train_mask[fold_indices]).nonzero(as_tuple=True)
        destination = folds.repeats[fold_indices][fold].cpu(), photo.cpu()
        for name, values in columns.items():
            self.columns[name][destination] = values[fold, photo].cpu().double()

    def _assemble_model(
        self, modules: dict[Label, tuple[Encoder, Estimator]], calibration: Calibration
    ) -> FaceModel:
        data, specs = self.data, [specs[0] for specs in self.selected.values()]
        model = FaceModel(data.front_end, data.feature_extractors, specs, metadata={})
        for label, (encoder, estimator) in modules.items():
            model.encoders[0 if label == "age" else -1] = encoder
            setattr(model, label, estimator)
            if model.population is None and encoder.appearance is not None:
                codes = encoder.appearance(data.features)
                labels = {
                    k: v.where(~data.validation_mask, torch.nan) for k, v in data.labels.items()
                }
                model.population = AgeTrajectory().fit(codes, data.features, labels)
        model.calibration = calibration
        return model.float()
