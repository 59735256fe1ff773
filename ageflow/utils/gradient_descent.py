"""Gives estimators the run's Lightning training loop, which they cannot import."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from torch import Tensor, nn

from ageflow.errors import AgeflowError


class ModuleTrainer(Protocol):
    """The signature of `ageflow.training.gradient.fit_by_gradient_descent`."""

    def __call__(
        self,
        module: nn.Module,
        compute_loss: Callable[[], Tensor],
        *,
        epochs: int,
        learning_rate: float,
        weight_decay: float,
    ) -> None: ...


MODULE_TRAINER: ContextVar[ModuleTrainer | None] = ContextVar("module_trainer", default=None)


def get_module_trainer() -> ModuleTrainer:
    """Return the function that trains a module by gradient descent in the current run."""
    if (trainer := MODULE_TRAINER.get()) is None:
        raise AgeflowError(
            "a module without a fit method can be trained only by ageflow.train, evaluate or adapt"
        )
    return trainer
