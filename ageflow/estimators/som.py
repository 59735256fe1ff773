"""The self-organizing map, with its units labeled by age range."""

from typing import Self, override

import torch
from torch import Tensor

from ageflow.config.validation import (
    validate_boolean,
    validate_integer,
    validate_non_negative,
    validate_positive,
)
from ageflow.estimators.base import Estimator, compute_selection_weights
from ageflow.estimators.kohonen import (
    compute_neighborhood,
    compute_similarities,
    find_best_matching_units,
    refine_units,
    sum_over_neighborhoods,
    train_maps,
)
from ageflow.estimators.registry import ESTIMATORS
from ageflow.linalg.batched import (
    center_masked,
    compute_masked_mean,
    compute_masked_range,
    create_placeholder_buffer,
    fit_in_groups,
)
from ageflow.utils.curves import is_recording_curves, record_curve

_LABELING_SIGMA = 1.0
_UNLABELED = -1.0


@ESTIMATORS["age"].register("som")
class SOM(Estimator):
    """Estimates the midpoint of the best matching unit's age range.

    The map trains without labels. Each unit then takes the median range of the samples near it,
    and LVQ refines the units. Without targets, only `compute_map_position` gives numbers.

    Args:
        grid_size: The side of the square map, in units.
        age_ranges: The number of equal ranges that the training ages are divided into.
        learning_rate: The initial rate, which decays to half.
        epochs: The number of unsupervised batch updates.
        lvq_epochs: The number of LVQ updates.
        temperature: The squared distance over which LVQ and the soft form blend units, as a
            fraction of the codes' total variance.
        soft: Blend the units by a softmax of their distances.
    """

    needs_labels = False
    trainable_weights = ("units",)

    def __init__(
        self,
        *,
        grid_size: int = 20,
        age_ranges: int = 12,
        learning_rate: float = 0.5,
        epochs: int = 100,
        lvq_epochs: int = 50,
        temperature: float = 0.25,
        soft: bool = False,
    ) -> None:
        super().__init__()
        self.grid_size = validate_integer("grid_size", grid_size, minimum=2, maximum=100)
        self.age_ranges = validate_integer("age_ranges", age_ranges, maximum=126)
        self.learning_rate = validate_positive("learning_rate", learning_rate)
        validate_non_negative("learning_rate", learning_rate, maximum=1)
        self.epochs = validate_integer("epochs", epochs, maximum=1_000_000)
        self.lvq_epochs = validate_integer("lvq_epochs", lvq_epochs, minimum=0, maximum=1_000_000)
        self.temperature = validate_positive("temperature", temperature)
        self.soft = validate_boolean("soft", soft)
        self.mean = create_placeholder_buffer()  # (..., 1, K)
        self.scale = create_placeholder_buffer()  # (..., 1, 1)
        self.units = create_placeholder_buffer()  # (..., U, K) in the space of normalized codes
        self.unit_ranges = create_placeholder_buffer()  # (..., U, 2) first and last year
        self.unit_places = create_placeholder_buffer()  # (U, 2) column and row

    @override
    def fit(
        self, codes: Tensor, targets: Tensor | None = None, sample_mask: Tensor | None = None
    ) -> Self:
        """Fit as `Estimator.fit` does. Without `targets` the map stays unlabeled."""
        if targets is None:
            targets = codes.new_full(codes.shape[:-1], torch.nan)
        return super().fit(codes, targets, sample_mask)

    @override
    def _fit(self, codes: Tensor, targets: Tensor, sample_mask: Tensor) -> None:
        centered = center_masked(sample_mask, codes)
        self.mean = compute_masked_mean(sample_mask, codes)
        scale = compute_masked_mean(sample_mask, centered.square()).sum(-1, keepdim=True).sqrt()
        self.scale = scale.where(scale > 0, 1)
        labeled = not targets.isnan().any()
        years = targets.nan_to_num().floor()
        extra_columns = torch.stack([torch.ones_like(years), years], dim=-1)
        table = torch.cat([centered / self.scale, extra_columns], dim=-1)

        batch_shape, unit_count = sample_mask.shape[:-1], self.grid_size**2
        ranges = compute_age_ranges(*compute_masked_range(sample_mask, years), self.age_ranges)
        ranges = ranges.float().view(-1, self.age_ranges, 2)
        units = ranges.new_empty(len(ranges), unit_count, codes.shape[-1])
        unit_ranges = ranges.new_full((len(ranges), unit_count, 2), _UNLABELED)
        # The groups may run in other threads, which do not see this context's recorder.
        record_loss = is_recording_curves()
        map_losses = ranges.new_empty(len(ranges), self.epochs * record_loss)
        lvq_losses = ranges.new_empty(len(ranges), self.lvq_epochs * record_loss * labeled)

        def fit_group(group: Tensor, _: Tensor, group_table: Tensor) -> None:
            samples, ages = group_table[..., :-1].contiguous(), group_table[..., -1:]
            units[group], map_losses[group] = train_maps(
                samples, self.grid_size, self.epochs, self.learning_rate, record_loss=record_loss
            )
            if labeled:
                unit_ranges[group] = self._label_units(units[group], samples, ages, ranges[group])
                costs = compute_range_error(ages, *unit_ranges[group].mT.split(1, dim=1))
                units[group], lvq_losses[group] = refine_units(
                    units[group],
                    samples,
                    costs,
                    self.temperature,
                    self.lvq_epochs,
                    record_loss=record_loss,
                )

        widths = torch.full(batch_shape, unit_count, device=codes.device)
        fit_in_groups(fit_group, sample_mask, table, widths)
        record_curve("som/quantization_error", map_losses)
        record_curve("som/lvq_loss", lvq_losses)
        self.units = units.view(*batch_shape, unit_count, -1)
        self.unit_ranges = unit_ranges.view(*batch_shape, unit_count, 2)
        steps = torch.arange(self.grid_size).to(codes)
        self.unit_places = torch.cartesian_prod(steps, steps).flip(1)

    def _label_units(self, units: Tensor, samples: Tensor, years: Tensor, ranges: Tensor) -> Tensor:
        """Return the units' `(M, U, 2)` ranges, for `(M, n, 1)` years and `(M, R, 2)` ranges."""
        cumulative_counts = sum_over_neighborhoods(
            (years <= ranges[..., 1:].mT) * samples[..., -1:],
            find_best_matching_units(samples, units),
            compute_neighborhood(self.grid_size, units.new_tensor(_LABELING_SIGMA)),
        )
        median = (cumulative_counts < cumulative_counts[..., -1:] / 2).sum(dim=-1, keepdim=True)
        return ranges.gather(1, median.expand(-1, -1, 2))

    def _compute_assignments(self, codes: Tensor) -> Tensor:
        similarities = compute_similarities((codes - self.mean) / self.scale, self.units)
        return compute_selection_weights(similarities / self.temperature, self.soft)

    def _predict_ranges(self, codes: Tensor) -> Tensor:
        ranges = self._compute_assignments(codes) @ self.unit_ranges
        return ranges.masked_fill(ranges < 0, float("nan"))

    def forward(self, codes: Tensor) -> Tensor:
        return self._predict_ranges(codes).mean(dim=-1)

    @override
    def compute_map_position(self, codes: Tensor) -> Tensor:
        return self._compute_assignments(codes) @ self.unit_places

    @override
    def compute_details(self, codes: Tensor) -> dict[str, Tensor]:
        low, high = self._predict_ranges(codes).unbind(dim=-1)
        x, y = self.compute_map_position(codes).unbind(dim=-1)
        return {"range_low": low, "range_high": high, "map_x": x, "map_y": y}


def compute_age_ranges(min_age: Tensor, max_age: Tensor, count: int) -> Tensor:
    """Divide `(..., 1)` limits into equal ranges, of which the last takes the remainder.

    Returns:
        `(..., count, 2)` first and last years.
    """
    width = ((max_age - min_age + 1) / count).round().clamp(min=1)
    first = min_age + width * torch.arange(count).to(width)
    last = torch.cat([first[..., 1:] - 1, max_age], dim=-1)
    return torch.stack([first, last], dim=-1).minimum(max_age.unsqueeze(-1))


def compute_range_error(ages: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Return Lanitis's SOM error: the completed years between `ages` and `[first, last]`."""
    return torch.maximum(first - ages.floor(), ages.floor() - last).clamp(min=0)
