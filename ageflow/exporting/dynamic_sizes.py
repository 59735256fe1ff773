"""Conversions between tensors and sizes that TorchScript and `torch.export` both accept."""

import torch
from torch import Tensor


def get_image_size(image: Tensor) -> Tensor:
    """Return the `(2,)` float32 width and height of a `(B, C, H, W)` image."""
    width = image.new_full([], image.shape[3], dtype=torch.float32)
    return torch.stack([width, image.new_full([], image.shape[2], dtype=torch.float32)])


def to_size(value: Tensor, minimum: int = 1, maximum: int = 1_000_000) -> int:
    """Return a scalar `value` as a size, which the caller keeps from `minimum` to `maximum`."""
    # TorchScript does not compile what is under exactly this condition.
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        size = value.long().item()
        torch._check(size >= minimum)
        torch._check(size <= maximum)
        return size  # type: ignore[return-value]
    return int(value.long().item())
