"""The loggers and callbacks that the fits of the current run share."""

import copy
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, override

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from ageflow.config.schema import Config
from ageflow.training.trainer_objects import create_callbacks

type FitKind = Literal["closed_form", "custom", "fine_tuning"]


class _PrefixedLogger(Logger):
    """Forwards metrics to `logger` under `prefix`, so that the folds' curves stay apart."""

    def __init__(self, logger: Logger, prefix: str) -> None:
        self.logger, self.prefix = logger, prefix

    def __getattr__(self, name: str) -> Any:
        if name == "logger":  # Not yet set while unpickling.
            raise AttributeError(name)
        return getattr(self.logger, name)

    @property
    @override
    def name(self) -> str | None:
        return self.logger.name

    @property
    @override
    def version(self) -> int | str | None:
        return self.logger.version

    @property
    @override
    def save_dir(self) -> str | None:
        return self.logger.save_dir

    @override
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.logger.log_metrics({self.prefix + key: metrics[key] for key in metrics}, step)

    @override
    def log_hyperparams(self, *arguments: Any, **keywords: Any) -> None:
        """Do nothing: the run has logged its config."""

    @override
    def save(self) -> None:
        self.logger.save()

    @override
    def finalize(self, status: str) -> None:
        self.logger.finalize(status)


class RunContext:
    """The state of one call of `train`, `evaluate` or `adapt`.

    Args:
        config: The run's config.
        main_fit: The kind of fit to which the user's `Trainer` arguments and callbacks apply, or
            `None` if the run uses no `Trainer`. Auxiliary fits of other kinds run without them.
        loggers: All of the run's loggers.
        callbacks: The callbacks that were passed as objects.
    """

    def __init__(
        self,
        config: Config,
        main_fit: FitKind | None,
        loggers: Sequence[Logger],
        callbacks: Sequence[Callback],
    ) -> None:
        self.config, self.main_fit, self.loggers = config, main_fit, list(loggers)
        self.fit_count = 0
        self._initial_states = [(each, copy.deepcopy(each.state_dict())) for each in callbacks]

    def start_fit(self) -> tuple[list[Logger], list[Callback]]:
        """Return the loggers and callbacks for the next main fit, with no state from the last."""
        loggers = self.loggers
        if self.fit_count:
            loggers = [_PrefixedLogger(logger, f"fit_{self.fit_count}/") for logger in loggers]
            for callback, state in self._initial_states:
                callback.load_state_dict(copy.deepcopy(state))
        self.fit_count += 1
        objects = [callback for callback, _ in self._initial_states]
        return loggers, [*create_callbacks(self.config).values(), *objects]


CURRENT_RUN: ContextVar[RunContext | None] = ContextVar("current_run", default=None)
