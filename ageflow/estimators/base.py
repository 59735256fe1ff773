"""The base class of all estimators."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ageflow.config.limits import MAX_AGE
from ageflow.errors import AgeflowError
from ageflow.linalg.batched import resolve_sample_mask
from ageflow.linalg.fitted_module import FittedModule

type BatchedHyperparameter = float | Tensor

# An error of this many years costs about as much as a wrong gender.
_YEARS_PER_LOSS_UNIT = 5
_LOGITS_PER_GENDER_SCORE = 4


class Estimator(FittedModule, ABC):
    """Maps `(..., B, K)` codes to `(..., B)` ages or gender scores.

    Attributes:
        needs_labels: Whether `fit` is useless without targets.
        soft: Whether a softmax replaces each argmax, so that gradients flow.
        held_out: `(..., N)` each training sample's estimate by the fit without its group, if
            `fit` has a closed form for that.
    """

    __jit_ignored_attributes__ = ("held_out", "groups")
    __jit_unused_properties__ = ("needs_optimizer",)

    needs_labels = True

    def __init__(self) -> None:
        super().__init__()
        self.soft = False
        self.held_out: Tensor | None = None
        self.groups: Tensor | None = None

    @property
    def needs_optimizer(self) -> bool:
        """Whether `fit` trains by gradient descent under Lightning."""
        return any(child.needs_optimizer for child in self.get_sub_estimators())

    @torch.no_grad()
    def fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor | None = None) -> Self:
        """Fit one estimator for each problem, in float64, and convert it to the codes' dtype.

        Args:
            codes: `(..., N, K)`.
            targets: `(..., N)` ages, or +1 for male and -1 for female.
            sample_mask: `(..., N)` the training samples of each problem. None selects all.
        """
        if codes.ndim < 2 or targets.shape[-1:] != codes.shape[-2:-1]:
            raise AgeflowError(
                "codes and targets must have shapes (..., N, K) and (..., N), got "
                f"{tuple(codes.shape)} and {tuple(targets.shape)}"
            )
        sample_mask = resolve_sample_mask(sample_mask, codes)
        shape = torch.broadcast_shapes(sample_mask.shape, codes.shape[:-1], targets.shape)
        sample_mask = sample_mask.expand(shape)
        self._fit(codes.double(), targets.double().where(sample_mask, 0), sample_mask)
        return self.to(codes.dtype)

    @abstractmethod
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None: ...

    def get_sub_estimators(self) -> list[Estimator]:
        """Return the children that are estimators."""
        return [child for child in self.children() if isinstance(child, Estimator)]

    def count_base_estimators(self) -> int:
        """Return the memory that one problem's fit needs, in units of a linear estimator's."""
        return 1

    def get_batchable_settings(self) -> set[str]:
        """Return the names that `set_batched_hyperparameters` accepts."""
        children = self.get_sub_estimators()
        return {name for child in children for name in child.get_batchable_settings()}

    def set_batched_hyperparameters(self, **settings: Tensor) -> Self:
        """Give each problem of the next fit its own settings, broadcast with its leading axes."""
        for name, values in settings.items():
            if hasattr(self, name) and name in self.get_batchable_settings():
                setattr(self, name, values)
        for child in self.get_sub_estimators():
            child.set_batched_hyperparameters(**settings)
        return self

    def set_groups(self, subject_ids: Tensor) -> Self:
        """Set each sample's `(N,)` subject, for the next fit's leave-one-group-out estimates."""
        self.groups = subject_ids
        for child in self.get_sub_estimators():
            child.set_groups(subject_ids)
        return self

    def get_subject_ids(self, sample_mask: Tensor) -> Tensor:
        """Return the `(N,)` groups, on the mask's device. By default each sample has its own."""
        groups = torch.arange(sample_mask.shape[-1]) if self.groups is None else self.groups
        return groups.to(sample_mask.device)

    def soften(self, soft: bool = True) -> Self:
        """Switch between the soft and the hard form. No refit is needed."""
        self.soft = soft
        for child in self.get_sub_estimators():
            child.soften(soft)
        return self

    @contextmanager
    def use_soft_selection(self) -> Iterator[None]:
        """Use the soft form inside the context."""
        previous = {each: each.soft for each in self.modules() if isinstance(each, Estimator)}
        self.soften()
        try:
            yield
        finally:
            for estimator, soft in previous.items():
                estimator.soft = soft

    def compute_loss(self, codes: Tensor, targets: Tensor, *, ages: bool) -> Tensor:
        """Return the `(B,)` fine-tuning loss of `(B, K)` codes, for `(B,)` ages or gender signs."""
        return compute_supervised_loss(self(codes), targets, ages=ages)

    def compute_distillation_loss(
        self,
        codes: Tensor,
        teacher_estimates: Tensor,
        teacher_distributions: Tensor | None = None,
        *,
        ages: bool,
    ) -> Tensor:
        """Return the `(B,)` loss of `(B, K)` codes against a teacher, on `compute_loss`'s scale.

        Args:
            codes: The student's codes.
            teacher_estimates: `(B,)` ages or gender scores.
            teacher_distributions: The teacher's `compute_distribution`, for a student that has one.
            ages: Whether the estimates are ages.
        """
        if ages:
            return self.compute_loss(codes, teacher_estimates, ages=True)
        targets = (_LOGITS_PER_GENDER_SCORE * teacher_estimates).sigmoid()
        logits: Tensor = _LOGITS_PER_GENDER_SCORE * self(codes)
        return softplus(logits) - targets * logits

    def compute_distribution(self, codes: Tensor) -> Tensor:
        """Return `(..., B, C)` probabilities of the ages 0, 1, ... By default `C` is 0."""
        return codes[..., :0]

    def compute_map_position(self, codes: Tensor) -> Tensor:
        """Return each code's `(..., B, 2)` column and row on a SOM's map; otherwise NaN."""
        return torch.full_like(torch.stack([codes[..., 0], codes[..., 0]], dim=-1), float("nan"))

    def compute_details(self, codes: Tensor) -> dict[str, Tensor]:
        """Return additional `(..., B)` result columns by name."""
        return {}


def compute_supervised_loss(estimates: Tensor, targets: Tensor, *, ages: bool) -> Tensor:
    """Return the elementwise L1 loss of ages, or the logistic loss of gender scores."""
    if ages:
        return (estimates - targets).abs() / _YEARS_PER_LOSS_UNIT
    return softplus(-_LOGITS_PER_GENDER_SCORE * estimates * targets)


def clamp_age(ages: Tensor, max_age: float = MAX_AGE) -> Tensor:
    """Clamp `ages` to `[0, max_age]`."""
    return ages.clamp(0.0, max_age)  # The ONNX exporter fails on an int beside a float.


def apply_affine(terms: Tensor, weights: Tensor, offset: Tensor) -> Tensor:
    """Map `(..., B, F)` terms to `(..., B)` by `(..., F, 1)` weights and a `(..., 1, 1)` offset."""
    return (terms @ weights + offset).squeeze(-1)


def compute_selection_weights(scores: Tensor, soft: bool) -> Tensor:
    """Return the one-hot argmax of `scores` over the last axis or, if `soft`, their softmax."""
    if soft:
        return scores.softmax(dim=-1)
    return torch.zeros_like(scores).scatter_(-1, scores.argmax(dim=-1, keepdim=True), 1.0)


def broadcast_hyperparameter(value: BatchedHyperparameter, reference_tensor: Tensor) -> Tensor:
    """Return `value` as a `(..., 1)` float64 tensor on the device of `reference_tensor`."""
    return torch.as_tensor(value, dtype=torch.float64, device=reference_tensor.device).unsqueeze(-1)
