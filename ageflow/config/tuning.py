"""The `tuning` section."""

from dataclasses import dataclass

from ageflow.config.validation import (
    validate_boolean,
    validate_choice,
    validate_integer,
    validate_non_negative,
    validate_positive,
)
from ageflow.errors import AgeflowError

_COMPONENTS = ("head", "subspaces", "landmarks", "backbone")


@dataclass
class TuningConfig:
    """Fine-tuning. `conf/tuning/end_to_end.yaml` documents each field."""

    epochs: int
    patience: int
    held_out: float
    batch_size: int
    rates: dict[str, float]
    layer_decay: float
    weight_decay: float
    frozen_share: float
    batch_norm: bool
    ema_decay: float
    augment: bool
    degradation: str
    jitter: float
    teacher: str | None
    teacher_weight: float
    rank: int | None
    embed: bool
    start_photos: int
    precision: str
    devices: int
    workers: int
    folder: str | None
    seed: int

    def __post_init__(self) -> None:
        for name in ("epochs", "patience", "batch_size"):
            validate_integer(name, getattr(self, name))
        for name in ("batch_norm", "augment", "embed"):
            validate_boolean(name, getattr(self, name))
        if not isinstance(self.rates, dict) or self.rates.keys() != set(_COMPONENTS):
            raise AgeflowError(f"rates must be a group, with the keys {', '.join(_COMPONENTS)}")
        for name, rate in self.rates.items():
            validate_non_negative(f"rates.{name}", rate, maximum=10)
        for name in ("layer_decay", "weight_decay", "teacher_weight"):
            validate_non_negative(name, getattr(self, name), maximum=1)
        validate_non_negative("frozen_share", self.frozen_share, maximum=0.99)
        validate_non_negative("ema_decay", self.ema_decay, maximum=0.99999)
        validate_non_negative("jitter", self.jitter, maximum=0.3)
        validate_positive("held_out", self.held_out, below=1)
        validate_choice("degradation", self.degradation, dict.fromkeys(["mild", "strong"]))
        validate_choice("precision", self.precision, dict.fromkeys(["auto", "mixed", "full"]))
        if self.rank is not None:
            validate_integer("rank", self.rank)
        validate_integer("start_photos", self.start_photos, maximum=1_000_000)
        validate_integer("devices", self.devices, maximum=64)
        validate_integer("workers", self.workers, minimum=0, maximum=256)
        validate_integer("seed", self.seed, minimum=0, maximum=2**32)
        if self.degradation == "strong" and not self.augment:
            raise AgeflowError("degradation=strong has no effect with tuning.augment=false")
