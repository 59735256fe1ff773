"""Dispatch of the callbacks in `hydra.callbacks`."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from ageflow.training.trainer_objects import instantiate_target


class HydraCallbacks:
    """Calls the hooks of `hydra.experimental.callback.Callback` on each configured callback."""

    def __init__(self, config: DictConfig) -> None:
        self.callbacks = [
            instantiate_target(f"hydra.callbacks.{name}", OmegaConf.to_object(node))
            for name, node in config.hydra.callbacks.items()
        ]

    def call_hook(self, name: str, **arguments: Any) -> None:
        """Call the hook `name`. As in Hydra, end hooks run in reverse order."""
        for callback in reversed(self.callbacks) if name.endswith("_end") else self.callbacks:
            getattr(callback, name)(**arguments)

    def on_job_start(self, **arguments: Any) -> None:
        """Called by Hydra before the task function."""
        self.call_hook("on_job_start", **arguments)

    def on_job_end(self, **arguments: Any) -> None:
        """Called by Hydra after the task function."""
        self.call_hook("on_job_end", **arguments)
