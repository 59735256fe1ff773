"""The encoder, which concatenates the appearance code and other features for an estimator."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ageflow.appearance.front_end import ShapeTexture
from ageflow.appearance.model import AppearanceModel
from ageflow.config.validation import validate_integer, validate_positive
from ageflow.linalg.batched import (
    compute_masked_mean,
    create_placeholder_buffer,
    resolve_sample_mask,
)
from ageflow.linalg.fitted_module import FittedModule
from ageflow.subspaces.base import Subspace


class Block(FittedModule):
    """Reduces and scales one feature vector of a code.

    Args:
        subspace: The class that reduces the dimension.
        components: The output dimension, or None to keep the input dimension.
        weight: The total variance of the output on the training samples.
    """

    def __init__(
        self, subspace: type[Subspace], *, components: int | None = None, weight: float = 1.0
    ) -> None:
        super().__init__()
        self.subspace = None
        if components is not None:
            self.subspace = subspace(validate_integer("components", components, maximum=1000))
        self.weight = validate_positive("weight", weight, below=1e6)
        self.scale = create_placeholder_buffer()  # (..., 1, 1)

    @torch.no_grad()
    def fit(self, vectors: Tensor, targets: Tensor | None, sample_mask: Tensor | None) -> Self:
        """Fit on `(..., N, D)` vectors, `(N,)` targets and a `(..., N)` training mask."""
        sample_mask = resolve_sample_mask(sample_mask, vectors)
        if self.subspace is not None:
            vectors = self.subspace.fit(vectors, targets, sample_mask)(vectors)
        vectors = vectors - vectors.mean(dim=-2, keepdim=True)
        mean_square = compute_masked_mean(sample_mask, vectors.square().sum(dim=-1, keepdim=True))
        variance = mean_square - compute_masked_mean(sample_mask, vectors).square().sum(
            dim=-1, keepdim=True
        )
        self.scale = (self.weight / variance).sqrt().where(variance > 1e-12, 0)
        return self

    def forward(self, vectors: Tensor) -> Tensor:
        """Map `(..., B, D)` vectors to `(..., B, K)`."""
        if self.subspace is not None:
            vectors = self.subspace(vectors)
        return vectors * self.scale


class Encoder(nn.Module):
    """Concatenates the appearance code and the other features.

    Args:
        appearance: The appearance model, if any.
        blocks: One block per other feature.
    """

    def __init__(self, appearance: AppearanceModel | None, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.appearance, self.blocks = appearance, nn.ModuleList(blocks)
        self.own_block = Block(Subspace) if appearance and blocks else None  # type: ignore[type-abstract]
        self.supervised = any(
            part.supervised for part in self.modules() if isinstance(part, Subspace)
        )

    def fit_blocks(
        self,
        code: Tensor | None,
        features: list[Tensor],
        targets: Tensor | None,
        sample_mask: Tensor | None,
    ) -> Tensor:
        """Fit the blocks, but not the appearance model.

        Args:
            code: The `(..., N, A)` appearance codes, if there is an appearance model.
            features: One `(N, F)` tensor per block.
            targets: `(N,)` labels, for supervised subspaces.
            sample_mask: The `(..., N)` mask of training samples, or None for all.

        Returns:
            The `(..., N, K)` concatenated codes.
        """
        if self.own_block is not None and code is not None:
            code = self.own_block.fit(code, targets, sample_mask)(code)
        parts = [] if code is None else [code]
        for block, feature in zip(self.blocks, features, strict=True):
            assert isinstance(block, Block)
            parts.append(block.fit(vectors := feature.double(), targets, sample_mask)(vectors))
        return torch.cat(parts, dim=-1)

    def forward(self, faces: ShapeTexture, features: list[Tensor]) -> Tensor:
        """Encode `B` faces and one `(B, F)` tensor per block as `(B, K)` codes."""
        parts: list[Tensor] = []
        if self.appearance is not None:
            code = self.appearance(faces)
            if self.own_block is not None:
                code = self.own_block(code)
            parts.append(code)
        for index, block in enumerate(self.blocks):
            parts.append(block(features[index]))
        return torch.cat(parts, dim=-1)
