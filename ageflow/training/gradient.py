"""Trains a user's `nn.Module` that has no `fit` method by gradient descent, under Lightning."""

from collections.abc import Callable
from typing import Any, override

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from ageflow.config.trainer import TrainerConfig
from ageflow.training.trainer import create_trainer, run_trainer
from ageflow.utils.curves import is_recording_curves, record_curve


class _FullBatchTraining(LightningModule):
    """Takes one AdamW step per epoch, with a cosine decay of the learning rate."""

    def __init__(
        self,
        module: nn.Module,
        compute_loss: Callable[[], Tensor],
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        super().__init__()
        self.module, self.compute_loss = module, compute_loss
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.losses: list[Tensor] = []

    @override
    def train_dataloader(self) -> list[int]:
        return [0]

    @override
    def training_step(self, *_: Any) -> Tensor:
        loss = self.compute_loss()
        self.losses.append(loss.detach())
        if not self.trainer.barebones:
            self.log("train_loss", loss, batch_size=1)
        return loss

    @override
    def configure_optimizers(self) -> Any:
        parameters = [each for each in self.module.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(
            parameters, self.learning_rate, weight_decay=self.weight_decay
        )
        step_count = int(self.trainer.estimated_stepping_batches)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)]


def fit_by_gradient_descent(
    module: nn.Module,
    compute_loss: Callable[[], Tensor],
    *,
    epochs: int,
    learning_rate: float,
    weight_decay: float,
    config: TrainerConfig,
) -> None:
    """Train `module` in place with full-batch AdamW. It stays on its device, in evaluation mode.

    Args:
        compute_loss: Returns the scalar loss on the whole training set.
        epochs: The number of steps, unless `config.max_epochs` is set.
        config: The user's `Trainer` arguments.
    """
    device = next(module.parameters()).device
    training = _FullBatchTraining(module.train(), compute_loss, learning_rate, weight_decay)
    with torch.enable_grad():
        run_trainer(create_trainer("custom", config, max_epochs=epochs), training)
    # Lightning moves a module to the CPU after a fit.
    module.to(device).eval().zero_grad()
    if training.losses and is_recording_curves():
        record_curve("custom/loss", torch.stack(training.losses))
