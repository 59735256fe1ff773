"""The adapter that makes an `Estimator` of any `nn.Module` with `forward(codes)`."""

from collections.abc import Callable
from functools import partial
from typing import Any, override

import torch
from torch import Tensor, nn

from ageflow.config.validation import (
    Settings,
    call_with_config,
    validate_integer,
    validate_non_negative,
    validate_positive,
)
from ageflow.data.faces import Label
from ageflow.errors import AgeflowError
from ageflow.estimators.base import Estimator, clamp_age, compute_supervised_loss
from ageflow.estimators.registry import ESTIMATORS
from ageflow.linalg.batched import create_placeholder_buffer, iterate_problems, standardize_masked
from ageflow.plugins import build_module, register_tensor_attributes, resize_state
from ageflow.utils.gradient_descent import get_module_trainer

_PROBE_SAMPLE_COUNT = 16


def build_estimator(section: str, settings: Settings, label: Label) -> Estimator:
    """Build the estimator of `label` that a config's `section` describes, adapted if necessary."""
    arguments = dict(settings)
    optimizer, seed = arguments.pop("_optimizer_", {}), arguments.pop("_seed_", 0)
    create_module = partial(build_module, section, arguments, ESTIMATORS[label])
    module = create_module()
    if optimizer and not _needs_optimizer(module):
        raise AgeflowError(
            f"{section}._optimizer_ has no effect: {type(module).__name__} is not trained by "
            "gradient descent"
        )
    if isinstance(module, Estimator):
        return module
    adapter = partial(CustomEstimator, create_module, label == "age", seed)
    return call_with_config(f"{section}._optimizer_", adapter, optimizer)


class CustomEstimator(Estimator):
    """Holds one instance of a user's module for each problem.

    A module with `fit(codes, targets)` is fitted by that, on float32 tensors. One with parameters
    instead is trained by gradient descent, between a standardization of the codes and an affine
    map of its outputs to the targets' scale.

    Args:
        create_module: Returns an unfitted module that maps `(B, K)` codes to `(B,)` or `(B, 1)`.
        ages: Whether the targets are ages, or gender signs.
        seed: For torch's generators, while a module is created and fitted.
        epochs: The number of full-batch AdamW steps.
        learning_rate: The initial rate of the cosine schedule.
        weight_decay: AdamW's.
    """

    __jit_ignored_attributes__ = (*Estimator.__jit_ignored_attributes__, "create_module")  # type: ignore[assignment]

    def __init__(
        self,
        create_module: Callable[[], nn.Module],
        ages: bool = True,
        seed: int = 0,
        *,
        epochs: int = 200,
        learning_rate: float = 0.01,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.create_module, self.ages, self.seed = create_module, ages, seed
        self.epochs = validate_integer("epochs", epochs, maximum=1_000_000)
        self.learning_rate = validate_positive("learning_rate", learning_rate)
        self.weight_decay = validate_non_negative("weight_decay", weight_decay, maximum=1e6)
        self.is_restorable = True
        self.instances = nn.ModuleList()  # One for each problem, flattened.
        self.has_samples = create_placeholder_buffer()  # (...) bool
        self.mean = create_placeholder_buffer()  # (..., 1, K)
        self.deviation = create_placeholder_buffer()  # (..., 1, K)
        self.scale = create_placeholder_buffer()  # (..., 1)
        self.offset = create_placeholder_buffer()  # (..., 1)

    @property
    @override
    def needs_optimizer(self) -> bool:
        return _needs_optimizer(self.create_module())

    @override
    def list_trainable_weights(self) -> list[str]:
        names = {name for name, p in self.create_module().named_parameters() if p.requires_grad}
        return [name for name, _ in self.named_parameters() if name.split(".", 2)[2] in names]

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        self.has_samples = sample_mask.any(dim=-1)
        self.mean = codes.new_zeros(*sample_mask.shape[:-1], 1, codes.shape[-1])
        self.deviation = torch.ones_like(self.mean)
        self.offset = torch.zeros_like(targets[..., :1])
        self.scale = torch.ones_like(self.offset)
        if needs_optimizer := self.needs_optimizer:
            codes, self.mean, self.deviation = standardize_masked(sample_mask, codes)
        modules, batches = [], []
        with torch.random.fork_rng(devices=[codes.device] if codes.is_cuda else []):
            for index, batch in iterate_problems(sample_mask, codes.float(), targets.float()):
                modules.append(module := self._fit_module(*batch))
                outputs = _check_outputs(module, batch[0][:_PROBE_SAMPLE_COUNT])
                if len(modules) == 1:
                    self.is_restorable = self._can_restore(module, batch[0], outputs)
                if needs_optimizer:
                    # Training starts near the mean target, whatever the module's output range.
                    self.scale[index] = batch[1].std(correction=0)
                    self.offset[index] = batch[1].mean() - self.scale[index] * outputs.mean()
                    batches.append((*batch, self.scale[index].float(), self.offset[index].float()))
            if batches:
                self._train_modules(nn.ModuleList(modules), batches)
        self._set_instances(partial(next, iter(modules)))
        self.requires_grad_(False)

    def _fit_module(self, codes: Tensor, targets: Tensor) -> nn.Module:
        torch.default_generator.manual_seed(self.seed)
        if codes.is_cuda:
            torch.cuda.default_generators[codes.device.index].manual_seed(self.seed)
        module = self.create_module()
        register_tensor_attributes(module)
        if fit := getattr(module.to(codes.device), "fit", None):
            with torch.enable_grad():
                fit(codes, targets)
            register_tensor_attributes(module)
        return module.to(codes.device).eval()

    def _train_modules(self, modules: nn.ModuleList, batches: list[tuple[Tensor, ...]]) -> None:
        """Train all problems in one loop. They share no parameter, so Adam keeps them apart."""

        def compute_loss() -> Tensor:
            losses = []
            for module, (codes, targets, scale, offset) in zip(modules, batches, strict=True):
                estimates = module(codes).flatten() * scale + offset
                losses.append(compute_supervised_loss(estimates, targets, ages=self.ages).mean())
            return torch.stack(losses).mean()

        get_module_trainer()(
            modules.train(),
            compute_loss,
            epochs=self.epochs,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
        )
        modules.eval().zero_grad()

    def _set_instances(self, get_module: Callable[[], nn.Module]) -> None:
        flags = self.has_samples.flatten().tolist()
        self.instances = nn.ModuleList(get_module() if flag else _Zero() for flag in flags)

    def _can_restore(self, module: nn.Module, codes: Tensor, expected: Tensor) -> bool:
        """Return whether a new instance with the tensors of `module` gives the same outputs."""
        restored = self.create_module().to(codes.device).eval()
        try:
            resize_state(restored, module.state_dict(), "", codes.device)
            restored.load_state_dict(module.state_dict())
            return bool(restored(codes[: len(expected)]).allclose(expected, equal_nan=True))
        except Exception:  # The module's own code fails in any way if its state is incomplete.
            return False

    def forward(self, codes: Tensor) -> Tensor:
        codes = (codes - self.mean) / self.deviation
        batches = codes.reshape(-1, len(self.instances), codes.shape[-2], codes.shape[-1])
        outputs: list[Tensor] = []
        for index, module in enumerate(self.instances):
            output = module(batches[:, index].flatten(0, 1))
            outputs.append(output.reshape(batches.shape[0], codes.shape[-2]))
        estimates = torch.stack(outputs, dim=1).reshape(codes.shape[:-1]) * self.scale + self.offset
        return clamp_age(estimates) if self.ages else estimates

    @override
    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_restorable:
            raise AgeflowError(
                f"{type(self.create_module()).__name__} cannot be saved, since its tensors do not "
                "restore it: keep what fit learns in tensors, and create submodules in __init__"
            )
        super()._save_to_state_dict(*args, **kwargs)

    @override
    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._set_instances(self.create_module)
        self.instances.to(self.mean.device).eval()
        resize_state(self.instances, state_dict, f"{prefix}instances.", self.mean.device)
        for parameter in self.parameters():
            parameter.requires_grad = False  # Lazy parameters refuse `requires_grad_`.


class _Zero(nn.Module):
    """Stands in for a hierarchy's expert that has no samples, and so no weight."""

    def forward(self, codes: Tensor) -> Tensor:
        return torch.zeros_like(codes[:, 0])


def _needs_optimizer(module: nn.Module) -> bool:
    return not hasattr(module, "fit") and any(each.requires_grad for each in module.parameters())


def _check_outputs(module: nn.Module, codes: Tensor) -> Tensor:
    """Return `module(codes)`, which also initializes lazy layers, if it has a valid shape."""
    outputs = module(codes)
    if not isinstance(outputs, Tensor) or outputs.shape not in {(len(codes),), (len(codes), 1)}:
        actual = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise AgeflowError(
            f"{type(module).__name__}.forward must return a tensor of shape (B,) or (B, 1), "
            f"got {actual} for codes of shape {tuple(codes.shape)}"
        )
    return outputs
