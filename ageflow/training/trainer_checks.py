"""Rejects the `Trainer` arguments and callbacks that cannot affect a run."""

from collections.abc import Mapping

from lightning.pytorch import Callback, callbacks

from ageflow.config.schema import Config
from ageflow.errors import AgeflowError
from ageflow.training.trainer_context import FitKind

_GRADIENT_CALLBACKS = (
    callbacks.Checkpoint,
    callbacks.EarlyStopping,
    callbacks.GradientAccumulationScheduler,
    callbacks.LearningRateFinder,
    callbacks.LearningRateMonitor,
    callbacks.StochasticWeightAveraging,
    callbacks.Timer,
    callbacks.WeightAveraging,
)
_REASONS = {
    None: "it scores or adapts a saved model, and so uses no Trainer",
    "closed_form": "it trains nothing by gradient descent under Lightning, as tuning=end_to_end "
    "does (the MLP and the SOM have estimator.epochs)",
    "custom": "a custom module is trained in full batches on one device, with no validation loop",
}
_SCOPES = {None: [], "closed_form": ["any"], "custom": ["any", "gradient"]}


def check_trainer_config(
    config: Config, main_fit: FitKind | None, user_callbacks: Mapping[str, Callback]
) -> None:
    """Raise an error that names each `trainer` key or callback that `main_fit` would ignore."""
    trainer = config.trainer
    if trainer.gpu is not None and trainer.accelerator == "cpu":
        raise AgeflowError("trainer.gpu has no effect with trainer.accelerator=cpu")
    if main_fit == "fine_tuning":
        assert config.tuning is not None
        epoch_count = trainer.max_epochs or config.tuning.epochs
        if (trainer.check_val_every_n_epoch or 1) > epoch_count:
            raise AgeflowError(
                f"trainer.check_val_every_n_epoch must be at most the {epoch_count} epochs: only a "
                "validated state can be kept"
            )
        return
    effective = trainer.get_options(*_SCOPES[main_fit])
    keys = [
        key for key in trainer.get_options("any", "gradient", "fine_tuning") if key not in effective
    ]
    devices = len(trainer.devices) if isinstance(trainer.devices, list) else trainer.devices
    distribution = {
        "devices": devices,
        "num_nodes": trainer.num_nodes,
        "strategy": trainer.strategy,
    }
    keys += [key for key, value in distribution.items() if value not in (None, 1, "auto")]
    names = [f"trainer.{key}" for key in keys] + [
        f"{key} ({type(callback).__name__})"
        for key, callback in user_callbacks.items()
        if main_fit is None
        or (main_fit == "closed_form" and isinstance(callback, _GRADIENT_CALLBACKS))
    ]
    if names:
        raise AgeflowError(f"{', '.join(names)} cannot affect this run: {_REASONS[main_fit]}")
