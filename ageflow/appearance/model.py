"""The appearance model: with PCA it is Lanitis's AAM, and with PLS it is Bukar's sAM."""

from functools import partial
from typing import Self

import torch
from torch import Tensor

from ageflow.appearance.front_end import ShapeTexture
from ageflow.config.validation import validate_boolean, validate_integer
from ageflow.errors import AgeflowError
from ageflow.linalg.batched import (
    MatrixLike,
    compute_masked_mean,
    count_distinct_samples,
    create_placeholder_buffer,
    resolve_sample_mask,
)
from ageflow.linalg.fitted_module import FittedModule
from ageflow.subspaces.base import Subspace
from ageflow.subspaces.pca import PCA
from ageflow.subspaces.pls import PLS

type TrainingFaces = tuple[Tensor, MatrixLike]  # A `ShapeTexture` whose textures may be quantized


class TooManyComponentsError(AgeflowError):
    """`components` exceeds the sum of `shape_components` and `texture_components`."""


class AppearanceModel(FittedModule):
    """A shape subspace, a texture subspace, and a combined subspace of their scores.

    Args:
        subspace: The class of all three subspaces.
        shape_components: The dimension of the shape subspace.
        texture_components: The dimension of the texture subspace.
        components: The dimension `K` of the combined subspace, whose scores are the code.
        balance: Scale the shape scores to the total variance of the texture scores.
    """

    def __init__(
        self,
        subspace: type[Subspace],
        *,
        shape_components: int,
        texture_components: int,
        components: int,
        balance: bool = True,
    ) -> None:
        super().__init__()
        self.shape = subspace(validate_integer("shape_components", shape_components, maximum=1000))
        self.texture = subspace(
            validate_integer("texture_components", texture_components, maximum=1000)
        )
        if validate_integer("components", components) > shape_components + texture_components:
            raise TooManyComponentsError(
                f"components can be at most {shape_components + texture_components}, the sum of "
                f"shape_components and texture_components, got {components}"
            )
        self.combined = subspace(components)
        self.supervised = self.combined.supervised
        self.balance = validate_boolean("balance", balance)
        self.shape_weight = create_placeholder_buffer()  # (..., 1, 1)

    def fit(
        self, faces: TrainingFaces, targets: Tensor | None = None, sample_mask: Tensor | None = None
    ) -> Self:
        """Fit all three subspaces.

        Args:
            faces: `(N, 2L)` shapes and `(N, P)` textures.
            targets: `(N,)` labels, for supervised subspaces.
            sample_mask: The `(..., N)` mask of each problem's training samples, or None for all.
        """
        self.fit_combined(self.fit_parts(faces, targets, sample_mask), targets, sample_mask)
        return self

    @torch.no_grad()
    def fit_parts(
        self, faces: TrainingFaces, targets: Tensor | None, sample_mask: Tensor | None
    ) -> ShapeTexture:
        """Fit the shape and texture subspaces as `fit` does, and return their float64 scores."""
        shapes, textures = faces[0].double(), faces[1]
        self.shape.fit(shapes, targets, sample_mask)
        self.texture.fit(textures, targets, sample_mask)
        return ShapeTexture(self.shape(shapes), self.texture(textures).double())

    @torch.no_grad()
    def fit_combined(
        self, scores: ShapeTexture, targets: Tensor | None, sample_mask: Tensor | None
    ) -> Tensor:
        """Fit the combined subspace, and return `(..., N, K)` codes.

        `scores` may come from `fit_parts` of a larger model, since components are nested.
        """
        shapes = scores.shapes[..., : self.shape.components]
        textures = scores.textures[..., : self.texture.components]
        sample_mask = resolve_sample_mask(sample_mask, shapes)
        self._check_sample_count(torch.cat([shapes[..., :2], textures[..., :2]], -1), sample_mask)
        shape_variance, texture_variance = (
            compute_masked_mean(sample_mask, part.square()).sum(dim=-1, keepdim=True)
            for part in (shapes, textures)
        )
        weighted = (shape_variance > 0) & (texture_variance > 0) & self.balance
        self.shape_weight = (texture_variance / shape_variance).sqrt().where(weighted, 1)
        concatenated = self._concatenate_scores(shapes, textures)
        codes: Tensor = self.combined.fit(concatenated, targets, sample_mask)(concatenated)
        return codes

    def _check_sample_count(self, leading_scores: Tensor, sample_mask: Tensor) -> None:
        counts = count_distinct_samples(sample_mask, leading_scores)
        if self.supervised:  # A constant target gives every sample the same scores.
            counts = counts.where(counts > 1, sample_mask.sum(dim=-1))
        if (count := int(counts.min())) <= self.combined.components:
            raise AgeflowError(
                f"{count} distinct training photos support at most {max(count - 1, 0)} components, "
                f"got {self.combined.components}: add photos, or lower appearance.components"
            )

    def _concatenate_scores(self, shape_scores: Tensor, texture_scores: Tensor) -> Tensor:
        return torch.cat([shape_scores * self.shape_weight, texture_scores], dim=-1)

    def forward(self, faces: ShapeTexture) -> Tensor:
        """Encode `B` faces as `(..., B, K)` codes."""
        shape_scores = self.shape(faces.shapes.to(self.shape.weights.dtype))
        codes: Tensor = self.combined(
            self._concatenate_scores(shape_scores, self.texture(faces.textures))
        )
        return codes

    def decode(self, codes: Tensor) -> ShapeTexture:
        """Reconstruct shapes and textures from `(..., B, K)` codes."""
        sizes = [self.shape.components, self.texture.components]
        shape_scores, texture_scores = self.combined.decode(codes).split(sizes, dim=-1)
        return ShapeTexture(
            self.shape.decode(shape_scores / self.shape_weight),
            self.texture.decode(texture_scores.to(self.texture.weights.dtype)),
        )


APPEARANCES = {"aam": partial(AppearanceModel, PCA), "sam": partial(AppearanceModel, PLS)}
