"""The compressed differences between a fine-tuned network and its pretrained weights."""

from typing import Any, Self, override

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# Quantized values share one scale in blocks of this length.
_BLOCK_LENGTH = 64


class WeightDeltas(nn.Module):
    """One buffer for each changed tensor, named by its path with `/` in place of `.`.

    A low-rank matrix is the two buffers `PATH:left` and `PATH:right`. A quantized one is
    `PATH:codes`, two 4-bit values in each byte, and `PATH:scales`.
    """

    @torch.no_grad()
    def fit(
        self, pretrained: nn.Module, tuned: nn.Module, *, rank: int | None, quantize: bool
    ) -> Self:
        """Store `tuned - pretrained`. Vectors are exact, and matrices have half precision at most.

        Args:
            pretrained: The network before fine-tuning.
            tuned: The network after it.
            rank: Truncate matrices to this rank, where that saves space. None is full rank.
            quantize: Store full-rank matrices in 4 bits.
        """
        self._buffers.clear()
        original = pretrained.state_dict()
        for name, weights in tuned.state_dict().items():
            if weights.is_floating_point() and (delta := weights.cpu() - original[name]).any():
                for suffix, tensor in _compress_delta(delta, rank, quantize).items():
                    self.register_buffer(name.replace(".", "/") + suffix, tensor.contiguous())
        return self

    def list_changed_tensors(self) -> set[str]:
        """Return the names, in the network's state dict, of the tensors that have a delta."""
        return {key.partition(":")[0].replace("/", ".") for key in self._buffers}

    def add_to(self, network: nn.Module) -> None:
        """Add the deltas to the pretrained `network` in place."""
        weights, deltas = network.state_dict(), self.state_dict()
        for name in self.list_changed_tensors():
            key, target = name.replace(".", "/"), weights[name]
            if f"{key}:left" in deltas:
                delta = deltas[f"{key}:left"] @ deltas[f"{key}:right"]
            elif f"{key}:codes" in deltas:
                codes = deltas[f"{key}:codes"]
                levels = torch.cat([codes >> 4, codes & 15], dim=1) - 7.5
                delta = (levels * deltas[f"{key}:scales"]).flatten()[: target.numel()]
            else:
                delta = deltas[key]
            target += delta.view_as(target).to(target)

    @override
    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._buffers.clear()
        for key, tensor in state_dict.items():
            self.register_buffer(key.removeprefix(prefix), tensor.clone())


def _compress_delta(delta: Tensor, rank: int | None, quantize: bool) -> dict[str, Tensor]:
    """Return the stored tensors of `delta`, by the suffix of their names."""
    if delta.ndim < 2:
        # Half precision could make a batch norm's small variance negative.
        return {"": delta}
    matrix = delta.flatten(1)
    if rank is not None and rank * sum(matrix.shape) < matrix.numel():
        left, singular_values, right = torch.linalg.svd(matrix, full_matrices=False)
        roots = singular_values[:rank].sqrt()
        factors = {":left": left[:, :rank] * roots, ":right": right[:rank] * roots[:, None]}
        return {suffix: factor.half().float() for suffix, factor in factors.items()}
    if not quantize:
        return {"": delta.half().float()}
    blocks = pad(delta.flatten(), (0, -delta.numel() % _BLOCK_LENGTH)).view(-1, _BLOCK_LENGTH)
    scales = (blocks.abs().amax(dim=1, keepdim=True) / 8).half().float()
    levels = (blocks / scales).nan_to_num().add(7.5).round().clamp(0, 15).to(torch.uint8)
    high, low = levels.chunk(2, dim=1)
    return {":codes": high << 4 | low, ":scales": scales}
