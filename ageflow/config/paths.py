"""The configuration fields that hold file-system paths."""

import copy
from collections.abc import Mapping

from ageflow.config.schema import Config

# The `(section, field)` that each path option of the command sets.
PATH_SETTINGS = {
    "landmarks": ("data", "landmarks"),
    "labels": ("data", "labels"),
    "landmarker": ("landmarker", "model"),
    "model": ("trained", "model"),
    "detector_weights": ("detector", "weights"),
}


def with_paths(config: Config, paths: Mapping[tuple[str, str], str | None]) -> Config:
    """Return a copy of `config` in which each `(section, field)` of `paths` is set."""
    config = copy.deepcopy(config)
    for (section, name), path in paths.items():
        setattr(getattr(config, section), name, path)
    return config


def without_paths(config: Config) -> Config:
    """Return a copy of `config` that names no local file and holds no logger's credentials."""
    config = with_paths(config, dict.fromkeys(PATH_SETTINGS.values()))
    for feature in config.features.values():
        if feature.get("model", "shipped") != "shipped":
            feature["model"] = None
    if config.tuning:
        config.tuning.folder = None
        if config.tuning.teacher != "shipped":
            config.tuning.teacher = None
    config.logger = config.callbacks = config.trainer.logger = config.trainer.callbacks = None
    config.trainer.default_root_dir = config.trainer.profiler = None
    return config
