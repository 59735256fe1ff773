"""Instantiation of loggers, callbacks and profilers from their `_target_` configs."""

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

from ageflow.config.schema import Config
from ageflow.config.trainer import TrainerConfig
from ageflow.config.validation import validate_choice
from ageflow.errors import AgeflowError

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def instantiate_target(key: str, node: Any, base: type = object, **defaults: object) -> Any:
    """Instantiate the config `node` at `key`, whose `_target_` must give an instance of `base`.

    `defaults` are passed for those parameters of the target that `node` leaves unset.
    """
    if not isinstance(node, dict) or "_target_" not in node:
        raise AgeflowError(f"{key} must have a _target_ that names a class, got {node!r}")
    try:
        # The config is the user's own, so the packages that it names are trusted.
        factory = instantiate(
            node,
            _partial_=True,
            _convert_="all",
            _execution_whitelist_=list(_list_trusted_names(node)),
        )
        parameters = inspect.signature(factory).parameters
        instance = factory(
            **{k: v for k, v in defaults.items() if k in parameters and node.get(k) is None}
        )
    except Exception as error:
        cause = error.__cause__ or error if isinstance(error, InstantiationException) else error
        message = str(cause).partition("\n")[0]
        raise AgeflowError(f"{key}: cannot instantiate {node['_target_']}: {message}") from error
    if not isinstance(instance, base):
        raise AgeflowError(f"{key}: {node['_target_']} is not a Lightning {base.__name__}")
    return instance


def _list_trusted_names(node: object) -> Iterator[str]:
    if isinstance(node, dict):
        if "_target_" in node:
            # The package too, since a name is often re-exported from another of its modules.
            target = str(node["_target_"])
            yield from (target, f"{target.partition('.')[0]}.*")
        node = list(node.values())
    for child in node if isinstance(node, list) else []:
        yield from _list_trusted_names(child)


def list_nodes(config: Config, section: str) -> dict[str, Any]:
    """Return the configs in `section` and `trainer.section` by key.

    Each of the two holds one `_target_` config, or a list or mapping of them.
    """
    nodes: dict[str, Any] = {}
    for key, owner in ((section, config), (f"trainer.{section}", config.trainer)):
        value = getattr(owner, section)
        if isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, dict) and "_target_" not in value:
            nodes |= {f"{key}.{name}": node for name, node in value.items() if node is not None}
        elif value not in (None, False):
            nodes[key] = value
    return nodes


def create_loggers(config: Config) -> list[Logger]:
    """Instantiate the configured loggers, which write under `trainer.default_root_dir`."""
    directory = config.trainer.default_root_dir or "."
    loggers = []
    for key, node in list_nodes(config, "logger").items():
        logger = instantiate_target(key, node, Logger, save_dir=directory)
        if isinstance(logger, TensorBoardLogger) and (
            os.path.expandvars(logger.save_dir) != logger.save_dir
        ):
            raise AgeflowError(
                f"{key}: TensorBoardLogger would expand the environment variable in "
                f"{logger.save_dir}: choose another --out"
            )
        loggers.append(logger)
    return loggers


def create_callbacks(config: Config) -> dict[str, Callback]:
    """Instantiate the configured callbacks, and return them by key."""
    nodes = list_nodes(config, "callbacks")
    return {key: instantiate_target(key, node, Callback) for key, node in nodes.items()}


def create_profiler(config: TrainerConfig, fit_index: int) -> Profiler:
    """Instantiate `config.profiler`. With a `default_root_dir`, it writes a file for each fit."""
    output: dict[str, Any] = {}
    if config.default_root_dir:
        output = {"dirpath": Path(config.default_root_dir, "profiler"), "filename": f"{fit_index}"}
    profiler: Profiler = (
        instantiate_target("trainer.profiler", config.profiler, Profiler, **output)
        if isinstance(config.profiler, dict)
        else validate_choice("trainer.profiler", config.profiler, _PROFILERS)(**output)
    )
    return profiler
