"""The root of the typed configuration."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args, get_type_hints

from ageflow.config.data import DataConfig
from ageflow.config.locate import DetectorConfig, LandmarkerConfig
from ageflow.config.trainer import TrainerConfig
from ageflow.config.training import (
    CacheConfig,
    CalibrationConfig,
    ReportConfig,
    SelectionConfig,
    TextureConfig,
    TrainedConfig,
)
from ageflow.config.tuning import TuningConfig
from ageflow.config.validation import (
    Settings,
    call_with_config,
    validate_integer,
)
from ageflow.errors import AgeflowError


@dataclass
class Config:
    """A validated run configuration.

    A `Settings` section holds a registered name and that class's constructor arguments.
    """

    data: DataConfig
    texture: TextureConfig
    appearance: Settings
    features: dict[str, Settings]
    estimator: Settings
    hierarchy: Settings
    gender: Settings
    landmarker: LandmarkerConfig
    detector: DetectorConfig
    tuning: TuningConfig | None
    calibration: CalibrationConfig
    selection: SelectionConfig
    protocol: Settings
    report: ReportConfig
    trained: TrainedConfig
    trainer: TrainerConfig
    cache: CacheConfig
    seed: int
    repeats: int
    objective: str
    allow_import: list[str]
    logger: Any
    callbacks: Any

    def __post_init__(self) -> None:
        validate_integer("seed", self.seed, minimum=0, maximum=2**32)
        validate_integer("repeats", self.repeats, maximum=100)
        if self.tuning and self.tuning.devices > 1:
            if self.trainer.devices not in (None, self.tuning.devices):
                raise AgeflowError(
                    f"tuning.devices={self.tuning.devices} contradicts "
                    f"trainer.devices={self.trainer.devices}: set only one"
                )
            self.trainer.devices = self.tuning.devices


def build_config(values: dict[str, Any]) -> Config:
    """Convert the resolved `values` of a Hydra config to dataclasses, which validate them.

    Hydra has checked the types against this schema, but it lets `+key=value` add unknown keys.
    """
    values = {"tuning": None, **values}
    for name, annotation in get_type_hints(Config).items():
        schema = next(filter(is_dataclass, (annotation, *get_args(annotation))), None)
        if isinstance(schema, type) and values.get(name) is not None:
            values[name] = call_with_config(name, schema, values[name])
    names = {field.name for field in fields(Config)}
    if unknown_keys := values.keys() - names:
        raise AgeflowError(f"{', '.join(sorted(unknown_keys))} is not a setting")
    if missing_keys := names - values.keys():
        raise AgeflowError(
            f"{min(missing_keys)} is missing: a primary config must list `config` in its defaults"
        )
    return Config(**values)
