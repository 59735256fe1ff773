"""ageflow's own additions to Lightning's `Trainer`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, override

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ageflow.utils.files import replace_atomically
from ageflow.utils.progress import show_progress


class TransientProgressBar(Callback):
    """Shows each epoch's progress on standard error, if that is a terminal."""

    def __init__(self) -> None:
        self.bar = ExitStack()

    @override
    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:
            title = "Fitting" if trainer.max_epochs == 1 else f"Epoch {trainer.current_epoch + 1}"
            bar = show_progress(title, int(trainer.num_training_batches))
            self.advance = self.bar.enter_context(bar)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:
            self.advance()

    @override
    def on_train_epoch_end(self, *_: Any) -> None:
        self.bar.close()

    @override
    def on_exception(self, *_: Any) -> None:
        self.bar.close()


class ValidateAtMaxSteps(Callback):
    """Validates when `max_steps` ends a fit inside an epoch, so that its last state can be kept."""

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= trainer.global_step >= trainer.max_steps


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces checkpoints atomically. Lightning's default may copy across file systems."""

    @override
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replace_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            torch.save(checkpoint, file)
