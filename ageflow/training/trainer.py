"""Runs a fit under Lightning's `Trainer`."""

import csv
import logging
import signal
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException  # type: ignore[attr-defined]

from ageflow.config.trainer import TrainerConfig
from ageflow.errors import AgeflowError, Terminated
from ageflow.training.trainer_callbacks import (
    AtomicCheckpointIO,
    TransientProgressBar,
    ValidateAtMaxSteps,
)
from ageflow.training.trainer_context import CURRENT_RUN, FitKind
from ageflow.training.trainer_devices import get_device_arguments
from ageflow.training.trainer_objects import create_profiler

# These log the hardware and a few tips for each `Trainer`, and signals that ageflow reports itself.
_BANNER_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.trainer.connectors.signal_connector",
)


def run_fit(
    module: LightningModule, config: TrainerConfig, data: LightningDataModule | None = None
) -> None:
    """Run one epoch of a `module` whose steps are closed-form fits, on one device."""
    run_trainer(create_trainer("closed_form", config, max_epochs=1), module, data)


def run_gradient_fit(
    module: LightningModule,
    config: TrainerConfig,
    data: LightningDataModule | None = None,
    *,
    resume: Path | None = None,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    **defaults: Any,
) -> Trainer:
    """Fine-tune `module` on all of the run's devices, and return the finished `Trainer`.

    Args:
        config: The user's `Trainer` arguments, which override `defaults`.
        resume: A checkpoint to resume from.
        callbacks: Used in addition to the user's.
        loggers: Used in addition to the user's.
        defaults: Arguments for the `Trainer`.
    """
    trainer = create_trainer("fine_tuning", config, callbacks, loggers, **defaults)
    run_trainer(trainer, module, data, resume)
    return trainer


def create_trainer(
    kind: FitKind,
    config: TrainerConfig,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    **defaults: Any,
) -> Trainer:
    """Create the `Trainer` for a fit of `kind`. See `run_gradient_fit` for the other arguments.

    Only the run's main fits get the user's arguments, loggers and callbacks.
    """
    run = CURRENT_RUN.get()
    options: dict[str, Any] = {}
    user_callbacks: list[Callback] = []
    if run is None or run.main_fit == kind:
        scopes = {"closed_form": [], "custom": ["gradient"]}.get(kind, ["gradient", "fine_tuning"])
        options = config.get_options("any", *scopes)
        if "profiler" in options:
            options["profiler"] = create_profiler(config, run.fit_count if run else 0)
    if run and run.main_fit == kind:
        user_loggers, user_callbacks = run.start_fit()
        # The other kinds log nothing through the `Trainer` unless a callback does.
        if kind == "fine_tuning" or user_callbacks:
            loggers = [*user_loggers, *loggers]
    has_own_bar = "enable_progress_bar" in options or _contains_callback(
        user_callbacks, ProgressBar
    )
    if has_own_bar:
        callbacks = [each for each in callbacks if not isinstance(each, ProgressBar)]
    callbacks = [*callbacks, *user_callbacks]
    is_bare = not (options or callbacks or loggers)
    if not (has_own_bar or kind == "custom" or _contains_callback(callbacks, ProgressBar)):
        callbacks.append(TransientProgressBar())
    if "max_steps" in options:
        callbacks.append(ValidateAtMaxSteps())

    arguments = get_device_arguments(config, distributed=kind == "fine_tuning")
    arguments["plugins"].append(AtomicCheckpointIO())
    arguments |= {
        "barebones": is_bare and kind != "fine_tuning",
        "callbacks": callbacks,
        "logger": list(loggers) or False,
        "default_root_dir": config.default_root_dir,
        "use_distributed_sampler": False,
        "enable_checkpointing": _contains_callback(callbacks, Checkpoint),
        "enable_progress_bar": _contains_callback(callbacks, ProgressBar),
        "enable_model_summary": _contains_callback(callbacks, ModelSummary),
        "enable_autolog_hparams": False,
    }
    if loggers and kind != "fine_tuning":
        arguments["log_every_n_steps"] = 1
    try:
        with _suppress_banners():
            return Trainer(**arguments | defaults | options)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        keys = [*options, *["strategy"] * bool(config.strategy)]
        if not (keys or user_callbacks):
            raise
        names = ", ".join(f"trainer.{key}" for key in keys) or "callbacks"
        raise AgeflowError(f"{names}: Lightning rejects the value: {error}") from error


def run_trainer(
    trainer: Trainer,
    module: LightningModule,
    data: LightningDataModule | None = None,
    resume: Path | None = None,
) -> None:
    """Call `trainer.fit`. SIGINT raises `KeyboardInterrupt`, and SIGTERM raises `Terminated`."""
    try:
        with _suppress_banners():
            trainer.fit(module, datamodule=data, ckpt_path=resume, weights_only=True)
    except BaseException as error:
        if trainer.world_size > 1 and trainer.strategy.launcher:
            trainer.strategy.launcher.kill(signal.SIGKILL)
        # Lightning turns SIGINT into an exit, which would also end a caller's program.
        if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise error.__context__ from None
        if _is_configuration_error(error):
            raise AgeflowError(
                f"Lightning rejects a trainer setting or callback: {error}"
            ) from error
        # Lightning turns SIGTERM into an exit with code 0, or ignores it during the last step.
        if not trainer.received_sigterm:
            raise
    if trainer.received_sigterm:
        raise Terminated
    trainer.strategy.barrier()
    if trainer.world_size > 1 or trainer.strategy.launcher:
        _reload_csv_headers(run.loggers if (run := CURRENT_RUN.get()) else [])


def _is_configuration_error(error: BaseException) -> bool:
    """Return whether Lightning itself raised `error` to reject an argument."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("lightning.") and isinstance(
        error, MisconfigurationException | RuntimeError | ValueError
    )


def _contains_callback(callbacks: Sequence[Callback], base: type) -> bool:
    return any(isinstance(callback, base) for callback in callbacks)


def _reload_csv_headers(loggers: Sequence[Logger]) -> None:
    """Tell each `CSVLogger` of the columns that its copy in a spawned rank has added."""
    for logger in loggers:
        if isinstance(logger, CSVLogger) and Path(logger.experiment.metrics_file_path).exists():
            with Path(logger.experiment.metrics_file_path).open(newline="") as file:
                logger.experiment.metrics_keys = next(csv.reader(file))


@contextmanager
def _suppress_banners() -> Iterator[None]:
    """Filter out Lightning's banners and tips, which would repeat for each fold, in the block."""

    def is_important(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    for name in _BANNER_LOGGERS:
        logging.getLogger(name).addFilter(is_important)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for name in _BANNER_LOGGERS:
            logging.getLogger(name).removeFilter(is_important)
