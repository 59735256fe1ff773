"""The Lightning module that fine-tunes a fitted model end to end."""

import math
from collections.abc import Iterable
from typing import Any, override

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torchmetrics import MeanMetric

from ageflow.config.tuning import TuningConfig
from ageflow.model.face_model import FaceModel
from ageflow.training.finetuning.loader import Batch, encode_batch
from ageflow.training.finetuning.parameters import TrainableTensors, list_trained_batch_norms
from ageflow.training.finetuning.targets import compute_training_loss

MONITORED_METRIC = "held_out_error"
_WARMUP_FRACTION, _MIN_WARMUP_STEPS = 0.05, 100
# In the validation error, a wrong gender counts as this many years.
_GENDER_ERROR_YEARS = 4.0
# The error of an estimate that is not finite.
_MAX_AGE_ERROR = 1000.0


class FineTuningModule(LightningModule):
    """Trains the tensors of `model` that `config` selects, starting from its closed-form fit.

    Attributes:
        errors: The validation error of the closed-form start, and of each validation since.
    """

    def __init__(self, model: FaceModel, config: TuningConfig) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.trainable = TrainableTensors(model, config)
        self.age_error, self.gender_error = MeanMetric(), MeanMetric()
        self.errors: list[float] = []

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        # Lightning's mixed precision refuses to clip the gradients of a fused optimizer.
        fused = not isinstance(self.trainer.precision_plugin, MixedPrecision)
        optimizer = torch.optim.AdamW(self.trainable.create_optimizer_groups(), fused=fused)
        step_count = max(self.trainer.estimated_stepping_batches, 1)
        warmup = max(_WARMUP_FRACTION * step_count, min(step_count / 2, _MIN_WARMUP_STEPS))

        def compute_rate_factor(step: int) -> float:
            cosine = (1 + math.cos(math.pi * min(step / step_count, 1))) / 2
            return min((step + 1) / warmup, 1) * cosine

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    @override
    def on_fit_start(self) -> None:
        for feature in self.model.get_feature_extractors():
            if (network := feature.get_network()) is not None:
                feature.train()  # It then skips the mirror image.
                network.eval()
        for layer in list_trained_batch_norms(self.model, self.config):
            layer.train()

    @override
    def on_train_start(self) -> None:
        if self.global_step == 0:
            for logger in self.loggers:
                logger.log_metrics({MONITORED_METRIC: self.errors[0]}, step=0)

    @override
    def training_step(self, batch: Batch) -> Tensor:
        # Only the backbones use autocast, which they enable themselves.
        with torch.autocast(self.device.type, enabled=False):
            loss = compute_training_loss(self.model, encode_batch(self.model, batch), batch.targets)
        self.log("loss", loss, batch_size=len(batch.images))
        return loss

    @override
    def on_train_batch_end(self, *_: Any) -> None:
        # Lightning validates before an early stop, but not when it reaches `max_steps`.
        if self.trainer.global_step == self.trainer.max_steps:
            self.trainer.should_stop = True

    @override
    def validation_step(self, batch: Batch) -> None:
        with torch.autocast(self.device.type, enabled=False):
            estimate = self.model.estimate_from_codes(encode_batch(self.model, batch))
        targets = batch.targets
        age_errors = (estimate.age - targets.ages).abs().nan_to_num(_MAX_AGE_ERROR, _MAX_AGE_ERROR)
        self.age_error.update(age_errors, targets.age_weights)
        is_correct = estimate.gender_score * targets.genders > 0
        self.gender_error.update((~is_correct).float(), targets.gender_weights)

    @override
    def on_validation_epoch_end(self) -> None:
        metrics = self._collect_metrics()
        if not self.trainer.sanity_checking:
            self.errors.append(metrics[MONITORED_METRIC])
            self.log_dict(metrics)

    @torch.no_grad()
    def compute_metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Validate on `batches` outside a `Trainer`."""
        self.eval()
        for batch in batches:
            self.validation_step(batch)
        return self._collect_metrics()

    def _collect_metrics(self) -> dict[str, float]:
        age_error, gender_error = (
            float(metric.compute().nan_to_num()) for metric in (self.age_error, self.gender_error)
        )
        self.age_error.reset()
        self.gender_error.reset()
        metrics = {MONITORED_METRIC: age_error + _GENDER_ERROR_YEARS * gender_error}
        if self.model.age is not None:
            metrics["held_out_mae"] = age_error
        if self.model.gender is not None:
            metrics["held_out_gender_accuracy"] = 1 - gender_error
        return metrics

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["held_out_errors"] = self.errors

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.errors = checkpoint["held_out_errors"]
