"""Running the fine-tuning loop with early stopping and checkpoints, and keeping its best state."""

import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar
from lightning.pytorch.loggers import CSVLogger

from ageflow.config.trainer import TrainerConfig
from ageflow.training.finetuning.callbacks import MovingAverage
from ageflow.training.finetuning.loader import BatchLoader, FineTuningDataModule
from ageflow.training.finetuning.module import MONITORED_METRIC, FineTuningModule
from ageflow.training.trainer import run_gradient_fit
from ageflow.training.trainer_devices import resolve_device
from ageflow.utils.device import CPU

_MAX_GRADIENT_NORM = 5.0


# Lightning rejects two callbacks with one class name and equal settings, and a user may add these.
class _Checkpoint(ModelCheckpoint):
    pass


class _EarlyStopping(EarlyStopping):
    pass


def compute_validation_error(
    module: FineTuningModule, data: FineTuningDataModule, device: torch.device
) -> float:
    """Move `module` to `device`, and return its current validation error."""
    data.move_to(device)
    return module.to(device).compute_metrics(BatchLoader(data, data.validation))[MONITORED_METRIC]


def run_finetuning(
    module: FineTuningModule, data: FineTuningDataModule, directory: Path, config: TrainerConfig
) -> int:
    """Train `module`, resuming from `directory`, and load the state with the lowest error.

    Returns:
        The index of that state in `module.errors`. 0 is the closed-form start.
    """
    last_path, best_path = directory / "last.ckpt", directory / "best.ckpt"
    start_state = {name: each.to(CPU, copy=True) for name, each in module.state_dict().items()}
    if resume := last_path.exists():
        module.on_load_checkpoint(_read_checkpoint(last_path))
    else:
        best_path.unlink(missing_ok=True)
        module.errors = [compute_validation_error(module, data, resolve_device(config))]
    errors = module.errors
    if len(errors) - 1 - errors.index(min(errors)) < module.config.patience:
        if config.devices not in (None, 1):  # Spawned ranks get the data through shared memory.
            data.move_to(CPU)
            data.training.move_to(CPU)
            data.validation.move_to(CPU)
        run_gradient_fit(
            module.cpu(),
            config,
            data,
            resume=last_path if resume else None,
            callbacks=_create_callbacks(module, directory),
            loggers=[CSVLogger(directory, name="log")],
            max_epochs=module.config.epochs,
            gradient_clip_val=_MAX_GRADIENT_NORM,
            num_sanity_val_steps=0,
        )
        if last_path.exists():  # Under DDP, other processes may have done the training.
            module.on_load_checkpoint(_read_checkpoint(last_path))
    best = _read_checkpoint(best_path) if best_path.exists() else None
    if best is None or best["held_out_errors"][-1] >= module.errors[0]:
        module.cpu().load_state_dict(start_state)
        return 0
    module.cpu().load_state_dict(best["state_dict"])
    return len(best["held_out_errors"]) - 1


def _create_callbacks(module: FineTuningModule, directory: Path) -> list[Callback]:
    config = module.config
    stopping = _EarlyStopping(
        MONITORED_METRIC, patience=config.patience, check_on_train_epoch_end=False
    )
    stopping.best_score = torch.tensor(module.errors[0])  # The closed-form start competes too.
    callbacks: list[Callback] = [
        stopping,
        _Checkpoint(
            directory,
            "best",
            monitor=MONITORED_METRIC,
            save_weights_only=True,
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        ),
        _Checkpoint(directory, "last", save_on_train_epoch_end=True, enable_version_counter=False),
    ]
    if config.ema_decay:
        callbacks.append(MovingAverage(config.ema_decay))
    if sys.stderr.isatty():
        callbacks.append(RichProgressBar(console_kwargs={"stderr": True}))
    return callbacks


def _read_checkpoint(path: Path) -> Any:
    return torch.load(path, "cpu", weights_only=True)
