"""The `trainer` section."""

from dataclasses import dataclass, field, fields
from typing import Any

from ageflow.config.validation import (
    validate_choice,
    validate_integer,
    validate_non_negative,
    validate_positive,
)
from ageflow.errors import AgeflowError

MAX_BATCH_SIZE = 65_536
MAX_DEVICES = 64
_PRECISIONS = dict.fromkeys(["32-true", "bf16-mixed", "16-mixed", "32", "bf16", "16"])
_MINIMUM_COUNTS = {
    "num_nodes": 1,
    "max_epochs": 1,
    "min_epochs": 0,
    "max_steps": 1,
    "min_steps": 0,
    "accumulate_grad_batches": 1,
    "check_val_every_n_epoch": 1,
    "num_sanity_val_steps": -1,
    "log_every_n_steps": 1,
}


# The kinds of fit that an argument of Lightning's `Trainer` affects.
_ANY, _GRADIENT, _FINE_TUNING = ({"scope": name} for name in ("any", "gradient", "fine_tuning"))


@dataclass
class TrainerConfig:
    """The run's devices, and the arguments of Lightning's `Trainer`. `None` keeps the default.

    `conf/trainer/default.yaml` documents the fields that are ageflow's own.
    """

    accelerator: str = "auto"
    gpu: int | None = None
    batch_size: int | None = None
    default_root_dir: str | None = None
    devices: Any = None
    num_nodes: int | None = None
    strategy: str | None = None
    logger: Any = field(default_factory=dict)
    callbacks: Any = None

    profiler: Any = field(default=None, metadata=_ANY)
    deterministic: bool | str | None = field(default=None, metadata=_ANY)
    benchmark: bool | None = field(default=None, metadata=_ANY)
    enable_progress_bar: bool | None = field(default=None, metadata=_ANY)

    precision: str | None = field(default=None, metadata=_GRADIENT)
    max_epochs: int | None = field(default=None, metadata=_GRADIENT)
    min_epochs: int | None = field(default=None, metadata=_GRADIENT)
    max_steps: int | None = field(default=None, metadata=_GRADIENT)
    min_steps: int | None = field(default=None, metadata=_GRADIENT)
    max_time: Any = field(default=None, metadata=_GRADIENT)
    gradient_clip_val: float | None = field(default=None, metadata=_GRADIENT)
    gradient_clip_algorithm: str | None = field(default=None, metadata=_GRADIENT)
    fast_dev_run: bool | int | None = field(default=None, metadata=_GRADIENT)
    detect_anomaly: bool | None = field(default=None, metadata=_GRADIENT)
    enable_model_summary: bool | None = field(default=None, metadata=_GRADIENT)

    # These need mini-batches or a validation loop.
    accumulate_grad_batches: int | None = field(default=None, metadata=_FINE_TUNING)
    limit_train_batches: int | float | None = field(default=None, metadata=_FINE_TUNING)
    limit_val_batches: int | float | None = field(default=None, metadata=_FINE_TUNING)
    val_check_interval: int | float | None = field(default=None, metadata=_FINE_TUNING)
    check_val_every_n_epoch: int | None = field(default=None, metadata=_FINE_TUNING)
    num_sanity_val_steps: int | None = field(default=None, metadata=_FINE_TUNING)
    log_every_n_steps: int | None = field(default=None, metadata=_FINE_TUNING)

    def __post_init__(self) -> None:
        validate_choice(
            "accelerator", self.accelerator, dict.fromkeys(["auto", "cpu", "gpu", "cuda"])
        )
        if self.gpu is not None:
            validate_integer("gpu", self.gpu, minimum=0)
        if self.batch_size is not None:
            validate_integer("batch_size", self.batch_size, maximum=MAX_BATCH_SIZE)
        for name, minimum in _MINIMUM_COUNTS.items():
            if (count := getattr(self, name)) is not None:
                validate_integer(name, count, minimum=minimum, maximum=10**9)
        # Fine-tuning keeps the best validated state, so it needs batches of both kinds.
        for name in ("limit_train_batches", "limit_val_batches"):
            if (limit := getattr(self, name)) is not None:
                validate_positive(name, limit)
        if self.gradient_clip_val is not None:
            validate_non_negative("gradient_clip_val", self.gradient_clip_val, maximum=1e9)
        if isinstance(self.deterministic, str) and self.deterministic != "warn":
            raise AgeflowError(
                f"deterministic must be true, false or warn, got {self.deterministic!r}"
            )
        if self.precision is not None:
            # A true precision other than 32 would convert the geometry, which needs float32.
            validate_choice("precision", self.precision, _PRECISIONS)
        self._validate_devices()

    def _validate_devices(self) -> None:
        if isinstance(self.devices, list):
            indices = {validate_integer("devices", index, minimum=0) for index in self.devices}
            if not 0 < len(indices) == len(self.devices):
                raise AgeflowError(f"devices must list distinct GPU indices, got {self.devices}")
            if self.gpu is not None:
                raise AgeflowError("devices lists GPUs, so trainer.gpu and cuda:N cannot be set")
        elif self.devices not in (None, "auto", -1):
            validate_integer("devices", self.devices, maximum=MAX_DEVICES)
        if self.strategy not in (None, "auto") and not str(self.strategy).startswith("ddp"):
            raise AgeflowError(
                f"strategy must be auto or one of the ddp strategies, got {self.strategy!r}: "
                "every rank needs the whole model"
            )

    def get_options(self, *scopes: str) -> dict[str, Any]:
        """Return the `Trainer` arguments that are set, of `any`, `gradient` or `fine_tuning`."""
        return {
            option.name: value
            for option in fields(self)
            if option.metadata.get("scope") in scopes
            and (value := getattr(self, option.name)) is not None
        }

    def get_gradient_options(self) -> dict[str, Any]:
        """Return the `Trainer` arguments that are set and change what gradient descent learns."""
        return self.get_options("gradient", "fine_tuning")
