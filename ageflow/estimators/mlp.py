"""The multilayer perceptron, trained by backpropagation with momentum."""

from typing import override

import torch
from torch import Tensor

from ageflow.config.validation import validate_integer, validate_non_negative, validate_positive
from ageflow.errors import AgeflowError
from ageflow.estimators.backpropagation import initialize_weights, train_networks
from ageflow.estimators.base import (
    BatchedHyperparameter,
    Estimator,
    apply_affine,
    broadcast_hyperparameter,
    clamp_age,
)
from ageflow.estimators.registry import ESTIMATORS
from ageflow.linalg.batched import (
    compute_masked_range,
    create_placeholder_buffer,
    fit_in_groups,
    standardize_masked,
)
from ageflow.utils.curves import is_recording_curves, record_curve


@ESTIMATORS["age"].register("mlp")
class MLP(Estimator):
    """One layer of tanh units and a linear output, on standardized codes and ages in [0, 1].

    Args:
        hidden_units: The width of the hidden layer.
        learning_rate: The step size.
        momentum: Classical momentum.
        weight_decay: The loss is `(sum(error^2) + weight_decay * sum(w^2)) / 2N`.
        epochs: The number of full-batch steps.
        seed: For the initial weights.
    """

    trainable_weights = ("hidden_weights", "weights")
    trainable_biases = ("hidden_offsets", "offset")

    def __init__(
        self,
        *,
        hidden_units: int = 15,
        learning_rate: float = 0.2,
        momentum: float = 0.7,
        weight_decay: float = 1.0,
        epochs: int = 500,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.hidden_units: BatchedHyperparameter = validate_integer("hidden_units", hidden_units)
        self.learning_rate: BatchedHyperparameter
        self.learning_rate = validate_positive("learning_rate", learning_rate)
        self.momentum: BatchedHyperparameter
        self.momentum = validate_non_negative("momentum", momentum, maximum=0.999)
        self.weight_decay: BatchedHyperparameter
        self.weight_decay = validate_non_negative("weight_decay", weight_decay, maximum=1e6)
        self.epochs = validate_integer("epochs", epochs, minimum=0, maximum=1_000_000)
        self.seed: BatchedHyperparameter = validate_integer("seed", seed, minimum=0, maximum=2**32)
        self.hidden_weights = create_placeholder_buffer()  # (..., K, H)
        self.hidden_offsets = create_placeholder_buffer()  # (..., 1, H)
        self.weights = create_placeholder_buffer()  # (..., H, 1)
        self.offset = create_placeholder_buffer()  # (..., 1, 1)

    @override
    def get_batchable_settings(self) -> set[str]:
        return {"hidden_units", "learning_rate", "momentum", "weight_decay", "seed"}

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        standardized, mean, deviation = standardize_masked(sample_mask, codes)
        min_age, max_age = compute_masked_range(sample_mask, targets)
        age_span = (max_age - min_age).clamp(min=1)
        targets = ((targets - min_age) / age_span).unsqueeze(-1)
        samples = torch.cat([standardized, torch.ones_like(targets), targets], dim=-1)

        values = self.hidden_units, self.seed, self.learning_rate, self.momentum, self.weight_decay
        columns = [broadcast_hyperparameter(value, codes) for value in values]
        settings = torch.cat(torch.broadcast_tensors(age_span, *columns)[1:], dim=-1)
        batch_shape, settings = settings.shape[:-1], settings.view(-1, len(values))
        unit_counts = settings[:, 0].long()
        # Networks with fewer units than the widest are padded with zeros.
        hidden = codes.new_zeros(len(settings), int(unit_counts.max()), codes.shape[-1] + 1)
        output = codes.new_zeros(len(settings), 1 + hidden.shape[1])
        # The groups may run in other threads, which do not see this context's recorder.
        record_loss = is_recording_curves()
        losses = codes.new_empty(len(settings), self.epochs * record_loss, dtype=torch.float32)

        def fit_group(group: Tensor, mask: Tensor, group_samples: Tensor) -> None:
            width = int(unit_counts[group[0]])
            weights = initialize_weights(settings[group, 1], width, codes.shape[-1])
            first, second, curves = train_networks(
                *weights,
                group_samples,
                mask,
                settings[group, 2:],
                self.epochs,
                record_loss=record_loss,
            )
            hidden[group, :width], output[group, : 1 + width] = first.double(), second.double()
            losses[group] = curves.where(mask[:, :1], torch.nan)

        fit_in_groups(fit_group, sample_mask, samples, unit_counts.view(batch_shape))
        record_curve("mlp/loss", losses)
        # Among batched settings, one that diverges gives NaN, and loses the selection.
        if not any(isinstance(value, Tensor) for value in values[2:]) and output.isnan().any():
            raise AgeflowError(
                f"the MLP diverged at learning_rate={self.learning_rate:g} and "
                f"momentum={self.momentum:g}: lower estimator.learning_rate"
            )

        hidden = hidden.view(*batch_shape, *hidden.shape[1:]).mT
        self.hidden_weights = hidden[..., :-1, :] / deviation.mT
        self.hidden_offsets = hidden[..., -1:, :] - mean @ self.hidden_weights
        output = (output.view(*batch_shape, -1) * age_span).unsqueeze(-1)
        self.weights, self.offset = output[..., 1:, :], output[..., :1, :] + min_age[..., None]

    def forward(self, codes: Tensor) -> Tensor:
        activations = torch.tanh(codes @ self.hidden_weights + self.hidden_offsets)
        return clamp_age(apply_affine(activations, self.weights, self.offset))
