"""Classifying the image under a fitted shape as a human face or not."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from ageflow.linalg.batched import create_empty_buffer
from ageflow.linalg.fitted_module import FittedModule
from ageflow.subspaces.pca import PCA

# The median face scores 0.35. A face is accepted from `MIN_LIKENESS`.
MIN_LIKENESS = 0.07
CONFIDENT_LIKENESS = 0.25

_COMPONENT_COUNT = 10


class FaceCheck(FittedModule):
    """Scores the edge descriptors around fitted landmarks.

    The score compares the residuals of two PCA models, of faces and of non-faces; the face residual
    alone is as large for a bearded face as for a dog. It ranks fits well, but is low for profiles
    and high for some drawings. An optional classifier, with `H` hidden units, therefore decides on
    which side of `MIN_LIKENESS` the score lies. `scripts/build_face_check.py` trains it.
    """

    optional_buffers = ("hidden_weights", "hidden_offsets", "output_weights", "output_offset")

    def __init__(self) -> None:
        super().__init__()
        self.faces, self.others = PCA(_COMPONENT_COUNT), PCA(_COMPONENT_COUNT)
        self.hidden_weights = create_empty_buffer()  # (H, F)
        self.hidden_offsets = create_empty_buffer()  # (H,)
        self.output_weights = create_empty_buffer()  # (1, H)
        self.output_offset = create_empty_buffer()  # (1,)
        # TorchScript reads attributes, but no global constant.
        self.min_likeness = MIN_LIKENESS

    def has_classifier(self) -> bool:
        """Return whether the optional classifier is present."""
        return self.hidden_weights.numel() > 0

    def fit(self, faces: Tensor, others: Tensor) -> Self:
        """Fit the PCA models on `(N, F)` descriptors of `faces` and `(M, F)` ones of non-faces."""
        self.faces.fit(faces)
        self.others.fit(others)
        return self

    def forward(self, patterns: Tensor) -> Tensor:
        """Score `(B, F)` descriptors. The `(B,)` likeness is higher for a face."""
        face_residuals = patterns - self.faces.decode(self.faces(patterns))
        other_residuals = patterns - self.others.decode(self.others(patterns))
        likeness: Tensor = (other_residuals.square() - face_residuals.square()).sum(dim=-1)
        if not self.has_classifier():
            return likeness
        hidden = linear(patterns, self.hidden_weights, self.hidden_offsets).relu()
        logits = linear(hidden, self.output_weights, self.output_offset).squeeze(-1)
        # Low scores are compressed to just above the threshold, which keeps their order.
        floor = self.min_likeness + 0.03 * (10 * likeness).sigmoid()
        return torch.minimum(torch.maximum(likeness, floor), self.min_likeness + 0.1 * logits)
