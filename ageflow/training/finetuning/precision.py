"""The precision in which backbones run during fine-tuning."""

import timeit
from functools import cache, partial

import torch
from torch.nn.functional import linear

from ageflow.errors import AgeflowError

_TRAINER_DTYPES = {
    "bf16-mixed": torch.bfloat16,
    "bf16": torch.bfloat16,
    "16-mixed": torch.float16,
    "16": torch.float16,
    "32-true": None,
    "32": None,
}
# Autocast's conversions cost about this much of a matrix product's gain.
_MIN_SPEEDUP = 1.3


def select_autocast_dtype(
    tuning_precision: str, trainer_precision: str | None, device: torch.device
) -> torch.dtype | None:
    """Return the backbones' autocast dtype, or None for float32. `trainer_precision` overrides."""
    if trainer_precision is not None:
        if str(trainer_precision) not in _TRAINER_DTYPES:
            raise AgeflowError(
                "fine-tuning keeps weights and geometry in float32, so trainer.precision must be "
                f"32-true, bf16-mixed or 16-mixed, got {trainer_precision}"
            )
        dtype = _TRAINER_DTYPES[str(trainer_precision)]
        # On the CPU Lightning has no gradient scaler, and also substitutes bfloat16.
        return torch.bfloat16 if dtype and device.type == "cpu" else dtype
    if tuning_precision == "mixed" or (tuning_precision == "auto" and is_bfloat16_fast(device)):
        return torch.bfloat16
    return None


def is_bfloat16_fast(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 kernels that beat its float32 ones."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    flags = torch.cpu.get_capabilities()
    if not any(present for name, present in flags.items() if "bf16" in name):
        return False
    # The flag does not say whether this build of torch has kernels for it.
    return _time_linear(torch.float32) > _MIN_SPEEDUP * _time_linear(torch.bfloat16)


@cache
def _time_linear(dtype: torch.dtype) -> float:
    matrix = torch.ones(512, 512, dtype=dtype)
    return min(timeit.repeat(partial(linear, matrix, matrix), number=1, repeat=8))
