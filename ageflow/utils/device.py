"""Device selection and host-to-device transfers."""

import re

import torch
from torch import Tensor

from ageflow.errors import AgeflowError

CPU = torch.device("cpu")


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device for `name`: `auto`, `cpu`, `cuda` or `cuda:N`.

    `auto` is the first CUDA GPU, or the CPU if there is none. It never selects Apple's MPS, which
    has no float64. A `torch.device` is returned unchanged.
    """
    if isinstance(name, torch.device):
        return name
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    if not (match := re.fullmatch(r"auto|cuda(?::([0-9]{1,4}))?", name)):
        raise AgeflowError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if (index := int(match[1] or 0)) >= (gpu_count := torch.cuda.device_count()):
        raise AgeflowError(f"device {name} is not available: CUDA finds {gpu_count} GPUs")
    return torch.device("cuda", index)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU `tensor` to `device` through pinned memory, without waiting for the device."""
    if not tensor.numel():
        return torch.empty_like(tensor, device=device)
    source = tensor.pin_memory() if device.type == "cuda" else tensor
    return source.to(device, non_blocking=True)
