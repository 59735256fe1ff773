"""Composition of a run's `Config` with Hydra."""

import hashlib
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ageflow.config.schema import Config, build_config
from ageflow.data.faces import Label
from ageflow.errors import AgeflowError, add_error_context
from ageflow.estimators import ESTIMATORS
from ageflow.utils.files import read_text

# The config group under which a user's file is stored.
CONFIG_FILE_GROUP = "config_file"
_ESTIMATOR_GROUPS: dict[str, Label] = {"estimator": "age", "gender": "gender"}
_COMPONENT_GROUPS = ("appearance", "estimator", "hierarchy", "gender", "protocol")

ConfigStore.instance().store(name="ageflow_schema", node=Config, provider="ageflow")


@dataclass(frozen=True)
class ConfigSources:
    """A user's own configs.

    Attributes:
        file: A YAML file that is merged over the defaults and the experiment.
        directory: A directory with more options for the config groups.
        name: The primary config. One in `directory` must list `config` in its defaults.
    """

    file: Path | None = None
    directory: Path | None = None
    name: str = "config"


def make_config(
    *overrides: str,
    config_file: str | PathLike[str] | None = None,
    config_dir: str | PathLike[str] | None = None,
) -> Config:
    """Compose and validate the config that a command would use.

    Args:
        overrides: Hydra overrides, such as `"experiment=sam"`.
        config_file: A YAML file to merge under the overrides, like `--config`.
        config_dir: A directory with more options for the config groups, like `--config-dir`.
    """
    file, directory = (Path(path) if path else None for path in (config_file, config_dir))
    with initialize_hydra(ConfigSources(file, directory), overrides) as (_, all_overrides):
        return resolve_config(compose("config", all_overrides))


def resolve_config(config: DictConfig) -> Config:
    """Resolve the interpolations of a composed `config`, and validate it."""
    with convert_config_errors():
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return build_config(cast(dict[str, Any], values))


@contextmanager
def initialize_hydra(
    sources: ConfigSources, overrides: Sequence[str], job_name: str = "ageflow"
) -> Iterator[tuple[ConfigLoader, list[str]]]:
    """Initialize Hydra for the block, also inside a caller's own Hydra application.

    Yields:
        Hydra's config loader, and `overrides` preceded by one that selects `sources.file`.
    """
    search_path = ["pkg://ageflow.conf"]
    if sources.directory:
        if not sources.directory.is_dir():
            raise AgeflowError(f"{sources.directory}: the config directory does not exist")
        search_path.append(f"file://{sources.directory.absolute()}")
    outer_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_search_path(search_path, job_name), convert_config_errors():
            loader = GlobalHydra.instance().config_loader()
            for override in overrides:
                group, _, names = override.partition("=")
                for name in names.split(","):
                    _store_registered_name(group, name, loader)
            selection = [_store_file(sources.file, overrides, loader)] if sources.file else []
            yield loader, [*selection, *overrides]
    finally:
        GlobalHydra.instance().hydra = outer_hydra


def _store_registered_name(group: str, name: str, loader: ConfigLoader) -> None:
    """Make a registered estimator that has no YAML file an option of its config `group`."""
    label = _ESTIMATOR_GROUPS.get(group)
    if label and name not in loader.get_group_options(group) and name in list(ESTIMATORS[label]):
        settings = {"name": name}
        node = settings if label == "age" else {"appearance": {}, "estimator": settings}
        ConfigStore.instance().store(name, node, group=group)


def _store_file(path: Path, overrides: Sequence[str], loader: ConfigLoader) -> str:
    """Store the config file at `path` in `ConfigStore`, and return the override that selects it."""
    with add_error_context(path), convert_config_errors():
        node = OmegaConf.create(read_text(path, limit_mb=1))
        values = OmegaConf.to_container(node)
        if not isinstance(values, dict):
            raise AgeflowError("a config file must be a mapping of keys to values")
        defaults = values.setdefault("defaults", [])
        if not isinstance(defaults, list):
            raise AgeflowError(f"defaults must be a list, got {defaults!r}")
    overridden_keys = {override.partition("=")[0] for override in overrides}
    for group in _COMPONENT_GROUPS:
        # A section that names its component must not be merged with another component's keys.
        if (name := _get_component_name(group, values.get(group))) is None:
            continue
        if group in overridden_keys:
            del values[group]
        elif all(f"override /{group}" not in str(item) for item in defaults):
            _store_registered_name(group, name, loader)
            defaults.append({f"override /{group}": name})
    option = f"file_{hashlib.sha256(repr(values).encode()).hexdigest()[:16]}"
    ConfigStore.instance().store(option, values, group=CONFIG_FILE_GROUP, package="_global_")
    return f"{CONFIG_FILE_GROUP}={option}"


def _get_component_name(group: str, section: object) -> str | None:
    """Return the option of the config `group` that a file's `section` names, if it names one."""
    if group == "gender" and isinstance(section, dict):
        return _get_component_name("estimator", section.get("estimator")) if section else "none"
    if not isinstance(section, dict):
        return None
    return "custom" if section.get("_target_") else section.get("name")


@contextmanager
def convert_config_errors() -> Iterator[None]:
    """Re-raise the errors of Hydra, OmegaConf and the YAML parser as `AgeflowError`."""
    try:
        yield
    except OverrideParseException as error:
        raise AgeflowError(_describe_parse_error(error.override)) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise AgeflowError(_describe_config_error(error)) from error
    except ValueError as error:
        if not str(error).startswith("Config group override"):
            raise
        raise AgeflowError(str(error)) from error


def _describe_config_error(error: BaseException) -> str:
    message = str(error).partition("\nConfig search path")[0]
    message, _, details = message.partition("\n    full_key: ")
    if key := details.partition("\n")[0].strip():
        message = f"{key}: {message}"
    if message.startswith("Error merging") and error.__cause__:
        return f"{message}: {_describe_config_error(error.__cause__)}"
    if match := re.search(
        r"Could not find 'hydra/(?:sweeper/(optuna)|launcher/(joblib|sub))", message
    ):
        message = f"{message.strip()}\nInstall ageflow's extra `{match[1] or 'launchers'}`"
    if message.endswith("because 'tuning' is None"):
        message += ": select tuning=end_to_end first"
    return message.strip()


def _describe_parse_error(override: str) -> str:
    key, _, value = override.partition("=")
    if not value or not key.isascii() or " " in key:
        return f"cannot parse the override {shlex.quote(override)}: expected key=value"
    is_list = value.startswith("[") and value.endswith("]")
    items = [item.strip() for item in value[1:-1].split(",")] if is_list else [value]
    quoted = ",".join(QuotedString(item, Quote.double).with_quotes() for item in items)
    example = f"{key}=[{quoted}]" if is_list else f"{key}={quoted}"
    return (
        f"cannot parse the override {shlex.quote(override)}. If the value is text, quote it for "
        f"both Hydra and the shell: {shlex.quote(example)}"
    )
