"""The spread of an appearance model's training faces, and their mean as a function of age."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from ageflow.appearance.front_end import ShapeTexture
from ageflow.appearance.model import TrainingFaces
from ageflow.config.limits import MAX_AGE
from ageflow.data.faces import Label
from ageflow.linalg.batched import create_empty_buffer, create_placeholder_buffer
from ageflow.linalg.fitted_module import FittedModule

# The regression kernel's bandwidth, in sqrt(age + 1). It widens to include this many faces.
_MIN_BANDWIDTH, _MIN_NEIGHBOR_COUNT = 0.6, 40
# The trajectory extends past the training ages by this fraction of their range.
_EXTRAPOLATION_FRACTION = 1 / 3
_OTHER_GENDER_WEIGHT = 0.1
_RANK = 12


class AgeTrajectory(FittedModule):
    """A local linear regression of shape and texture on age, for each gender.

    It stores shapes and textures, because codes of a few components lose wrinkles.

    Attributes:
        deviations: `(K,)` standard deviations of the training codes.
        ages: `(G,)` consecutive integer ages; empty if the training ages did not vary.
        paths: `(2, G, R)` coefficients for the female and the male trajectory.
        shapes: `(R, 2L)` centered shape basis.
        textures: `(R, P)` centered texture basis.
    """

    def __init__(self) -> None:
        super().__init__()
        self.deviations = create_placeholder_buffer()
        self.ages, self.paths = create_empty_buffer(), create_empty_buffer()
        self.shapes, self.textures = create_empty_buffer(), create_empty_buffer()

    def fit(self, codes: Tensor, faces: TrainingFaces, labels: Mapping[Label, Tensor]) -> Self:
        """Fit to `(N, K)` `codes`, their `faces`, and `(N,)` `labels` that may hold NaN."""
        self.deviations = codes.std(dim=0)
        has_age = ~labels["age"].isnan()
        ages, genders = labels["age"][has_age], labels["gender"][has_age]
        if len(ages.unique()) < 2:
            return self
        min_age, max_age = float(ages.min()), float(ages.max())
        margin = _EXTRAPOLATION_FRACTION * (max_age - min_age)
        first, last = int(max(min_age - margin, 0)), int(min(max_age + margin + 1, MAX_AGE))
        self.ages = torch.arange(first, last + 1).to(ages)

        is_other_gender = torch.stack([genders > 0, genders < 0])
        sample_weights = torch.where(is_other_gender, _OTHER_GENDER_WEIGHT, 1.0).to(ages)
        weights = ages.new_zeros(2, len(self.ages), len(has_age))
        weights[..., has_age] = _compute_regression_weights(self.ages, ages, sample_weights)
        weights = (weights - weights.mean(dim=(0, 1))).flatten(0, 1)
        coefficients = torch.linalg.eigh(weights @ weights.T).eigenvectors[:, -_RANK:]
        self.paths = coefficients.unflatten(0, (2, -1))
        basis_weights = coefficients.T @ weights
        self.shapes, self.textures = (basis_weights.to(part.dtype) @ part for part in faces)
        return self

    def forward(self, ages: Tensor, p_male: float = 0.5) -> ShapeTexture:
        """Return the mean faces at `(B,)` `ages`, up to a constant. Ages are clamped."""
        path = self.paths[0].lerp(self.paths[1], p_male)
        positions = (ages.to(self.ages) - self.ages[0]).clamp(0, len(self.ages) - 1)
        indices = positions.long().clamp(max=len(self.ages) - 2)
        coefficients = path[indices].lerp(path[indices + 1], (positions - indices)[:, None])
        return ShapeTexture(*(coefficients.to(b) @ b for b in (self.shapes, self.textures)))


def _compute_regression_weights(query_ages: Tensor, ages: Tensor, sample_weights: Tensor) -> Tensor:
    """Return the `(2, G, N)` weight of each sample in a local linear fit at `query_ages`."""
    inputs, queries = (ages + 1).sqrt(), (query_ages[:, None] + 1).sqrt()
    distances = (queries.clamp(inputs.min(), inputs.max()) - inputs).abs()
    bandwidths = distances.kthvalue(min(_MIN_NEIGHBOR_COUNT, len(ages)), 1, keepdim=True).values
    log_kernel = -(distances / bandwidths.clamp(min=_MIN_BANDWIDTH)).square() / 2
    kernel = (sample_weights.log().unsqueeze(1) + log_kernel).softmax(dim=-1)
    mean = kernel @ inputs[:, None]
    variance = (kernel * (inputs - mean).square()).sum(dim=-1, keepdim=True).clamp(min=1e-2)
    return kernel * (1 + (queries - mean) * (inputs - mean) / variance)
