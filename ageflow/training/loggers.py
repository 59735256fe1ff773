"""Connects a run to its Lightning loggers and callbacks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger

from ageflow.config.paths import without_paths
from ageflow.config.schema import Config
from ageflow.training.gradient import fit_by_gradient_descent
from ageflow.training.plan import check_settings
from ageflow.training.trainer import create_trainer
from ageflow.training.trainer_checks import check_trainer_config
from ageflow.training.trainer_context import CURRENT_RUN, FitKind, RunContext
from ageflow.training.trainer_devices import get_global_rank
from ageflow.training.trainer_objects import create_callbacks, create_loggers
from ageflow.utils.curves import CurveRecorder, use_curve_recorder
from ageflow.utils.gradient_descent import MODULE_TRAINER

# These hold settings, or a value for each group of a user's column.
_UNLOGGED_KEYS = ("config", "chosen", "trained_on", "by")


class RunTracker:
    """Collects a run's results for its loggers."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.metrics: dict[str, float] = {}

    def log_results(self, metrics: Mapping[str, object], config: Config | None = None) -> None:
        """Log each finite number in the nested `metrics`, and `config` if another one ran."""
        self.metrics |= dict(_flatten_metrics(metrics))
        self.config = config or self.config


@contextmanager
def track_run(
    config: Config,
    logger: Logger | Sequence[Logger] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Iterator[RunTracker]:
    """Apply the `trainer`, `logger` and `callbacks` sections to the fits in the block.

    The config, training curves and results are logged when the block ends. A block inside another
    one, such as the training of one fold, belongs to the outer run and logs no results.

    Args:
        logger: Loggers to use in addition to the configured ones.
        callbacks: Callbacks to use in addition to the configured ones.
    """
    tracker = RunTracker(config)
    if CURRENT_RUN.get():
        yield tracker
        return
    objects = [logger] if isinstance(logger, Logger) else list(logger or ())
    callbacks = [callbacks] if isinstance(callbacks, Callback) else callbacks
    main_fit = _get_main_fit(config)
    named_callbacks = {f"callbacks[{index}]": each for index, each in enumerate(callbacks)}
    check_trainer_config(config, main_fit, create_callbacks(config) | named_callbacks)
    if main_fit and (
        config.trainer.get_options("any", "gradient", "fine_tuning") or config.trainer.strategy
    ):
        # Reject invalid values before the slow preparation of the data.
        create_trainer(main_fit, config.trainer)
    loggers = [*create_loggers(config), *objects]
    if loggers and get_global_rank(config.trainer):
        loggers = [DummyLogger()]
    for each in loggers:
        # Fix the version and create the log directory before any rank is spawned.
        getattr(each, "experiment", None)
    recorder, status = CurveRecorder() if loggers else None, "failed"
    try:
        with (
            CURRENT_RUN.set(RunContext(config, main_fit, loggers, callbacks)),
            MODULE_TRAINER.set(partial(fit_by_gradient_descent, config=config.trainer)),
            use_curve_recorder(recorder),
        ):
            yield tracker
        status = "success"
    finally:
        if recorder:
            _write_logs(loggers, tracker, recorder.compute_means(), status)


def _get_main_fit(config: Config) -> FitKind | None:
    if config.trained.model:
        return None
    if config.tuning:
        return "fine_tuning"
    is_custom = any(spec.build_estimator().needs_optimizer for spec in check_settings(config).specs)
    return "custom" if is_custom else "closed_form"


def _write_logs(
    loggers: Sequence[Logger], tracker: RunTracker, curves: dict[int, dict[str, float]], status: str
) -> None:
    hyperparameters = asdict(without_paths(tracker.config))
    for logger in loggers:
        for step, values in curves.items():
            logger.log_metrics(values, step)
        if isinstance(logger, TensorBoardLogger):
            # Its HParams dashboard lists only the runs whose metrics come with this call.
            logger.log_hyperparams(hyperparameters, tracker.metrics or None, step=0)
        else:
            logger.log_hyperparams(hyperparameters)
            if tracker.metrics:
                logger.log_metrics(tracker.metrics, 0)
        logger.save()
        logger.finalize(status)


def _flatten_metrics(
    metrics: Mapping[str, object], prefix: str = ""
) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            if name not in _UNLOGGED_KEYS:
                yield from _flatten_metrics(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield f"{prefix}{name}", float(value)
