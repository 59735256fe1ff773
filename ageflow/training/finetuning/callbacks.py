"""Lightning callbacks for fine-tuning."""

from typing import Any, override

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

# Averaging after every step would cost as many kernel launches as the optimizer does.
_UPDATE_INTERVAL = 4


class MovingAverage(Callback):
    """Validates an exponential moving average of the trained tensors, with `decay` for each step.

    The average stays in the module until training continues, so a checkpoint that validation
    triggers holds it. Lightning's `WeightAveraging` would also round the model's index buffers.
    """

    def __init__(self, decay: float) -> None:
        self.decay, self.is_swapped = decay, False
        self.averages: list[Tensor] = []

    @override
    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.tensors = [each.detach() for each in module.parameters() if each.requires_grad]
        for layer in module.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
                self.tensors += [each for each in layer.buffers() if each.is_floating_point()]
        self.averages = [
            each.to(module.device, copy=True) for each in self.averages or self.tensors
        ]
        self.step = trainer.global_step

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step - self.step >= _UPDATE_INTERVAL:
            self._update_averages(trainer.global_step)

    @override
    def on_validation_start(self, trainer: Trainer, _: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._update_averages(trainer.global_step)
            self._set_swapped(True)

    @override
    def on_train_batch_start(self, *_: Any) -> None:
        self._set_swapped(False)

    @override
    def on_train_epoch_end(self, *_: Any) -> None:
        self._set_swapped(False)

    def _update_averages(self, step: int) -> None:
        # The warm-up keeps the initial weights from dominating a short run.
        decay = min(self.decay, (1 + step) / (10 + step)) ** (step - self.step)
        get_ema_multi_avg_fn(decay)(self.averages, self.tensors, None)
        self.step = step

    @torch.no_grad()
    def _set_swapped(self, swapped: bool) -> None:
        if swapped != self.is_swapped:
            self.is_swapped = swapped
            for tensor, average in zip(self.tensors, self.averages, strict=True):
                previous = tensor.clone()
                tensor.copy_(average)
                average.copy_(previous)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"averages": self.averages}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.averages = state_dict["averages"]
