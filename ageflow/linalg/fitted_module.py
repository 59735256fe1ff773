"""The base class of modules whose tensor shapes depend on the training data."""

from operator import attrgetter
from typing import Any, ClassVar, override

import torch
from torch import Tensor, nn

_DEFAULT_SCALE = 0.05


class FittedModule(nn.Module):
    """A module whose buffers `fit` replaces. `load_state_dict` works on an unfitted instance.

    A loaded buffer takes the shape and dtype of the stored tensor, and stays on its own device.
    With `assign=True` it takes the stored tensor itself.

    Attributes:
        trainable_weights: The buffers that fine-tuning may train, in steps relative to their size.
        trainable_biases: The buffers that it may train in steps of a fixed size.
        optional_buffers: The buffers that keep their value if a state dict lacks them.
    """

    trainable_weights: ClassVar[tuple[str, ...]] = ()
    trainable_biases: ClassVar[tuple[str, ...]] = ()
    optional_buffers: ClassVar[tuple[str, ...]] = ()

    def list_trainable_weights(self) -> list[str]:
        """Return `trainable_weights`. Overrides may add descendants' tensors by qualified name."""
        return list(self.trainable_weights)

    @override
    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in self.optional_buffers:
            state_dict.setdefault(prefix + name, getattr(self, name))
        for name, buffer in self._buffers.items():
            if buffer is not None and (stored := state_dict.get(prefix + name)) is not None:
                self._buffers[name] = buffer.new_empty(stored.shape, dtype=stored.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


@torch.no_grad()
def compute_trainable_scales(module: nn.Module) -> dict[str, float]:
    """Find the tensors that fine-tuning may train, in `module` and its descendants.

    These are the fitted buffers that a `FittedModule` declares, and parameters that need gradients.

    Returns:
        A learning rate multiplier for each tensor, by its qualified name. Adam's steps do not
        scale with a tensor, and these tensors differ by many orders of magnitude.
    """
    scales = {}
    for prefix, owner in module.named_modules():
        names = [name for name, each in owner.named_parameters(recurse=False) if each.requires_grad]
        biases = owner.trainable_biases if isinstance(owner, FittedModule) else ()
        weights = owner.list_trainable_weights() if isinstance(owner, FittedModule) else ()
        for name in [*names, *weights, *biases]:
            if (tensor := attrgetter(name)(owner)).numel() and tensor.isfinite().all():
                scale = 0.0 if name in biases else float(tensor.square().mean().sqrt())
                scales[f"{prefix}.{name}".lstrip(".")] = scale or _DEFAULT_SCALE
    return scales
