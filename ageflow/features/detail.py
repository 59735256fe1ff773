"""Gradient histograms, for the wrinkles and folds that a subspace averages away."""

from typing import Self, override

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, max_pool2d

from ageflow.appearance.front_end import FrontEnd
from ageflow.config.validation import validate_boolean, validate_integer
from ageflow.features.base import FEATURES, Feature
from ageflow.geometry.edges import compute_edge_strengths
from ageflow.linalg.batched import create_placeholder_buffer


@FEATURES.register("detail")
class Detail(Feature):
    """Histograms of edge orientations in a grid over the warped face, at two scales.

    Args:
        cells: The number of cells on each side of the grid.
        mirror: Average with the mirror image's histograms, which reduces the effect of pose and
            lighting.
    """

    is_cacheable = True

    def __init__(self, *, cells: int = 16, mirror: bool = False) -> None:
        super().__init__()
        self.cells = validate_integer("cells", cells, minimum=4, maximum=32)
        self.mirror = validate_boolean("mirror", mirror)
        self.settings = {"name": "detail", "cells": cells, "mirror": mirror}
        # (size, size) each pixel's index in a texture; -1 outside the mesh
        self.picks = create_placeholder_buffer()

    @override
    def fit(self, front_end: FrontEnd) -> Self:
        self.picks = front_end.get_frame_indices().where(front_end.warp.inside, -1)
        return self

    @override
    def forward(self, images: Tensor, landmarks: Tensor, textures: Tensor) -> Tensor:
        frames = textures[:, self.picks.clamp(min=0)].unsqueeze(1)
        outside = (self.picks < 0).to(textures)[None, None]
        features = self._compute_pyramid(frames, outside)
        if self.mirror:
            features = (features + self._compute_pyramid(frames.flip(3), outside.flip(3))) / 2
        return features

    def _compute_pyramid(self, frames: Tensor, outside: Tensor) -> Tensor:
        return torch.cat([self._compute_histograms(frames, outside, side) for side in [10, 5]], 1)

    def _compute_histograms(self, frames: Tensor, outside: Tensor, cell_side: int) -> Tensor:
        side = self.cells * cell_side + 2
        # The boundary of the mesh is not an edge of the face.
        interior = max_pool2d(adaptive_avg_pool2d(outside, side), 3, 1) == 0
        edges = compute_edge_strengths(adaptive_avg_pool2d(frames, side)) * interior
        histograms = avg_pool2d(edges, cell_side)
        # Smoothing over neighboring cells tolerates small misalignments.
        histograms = histograms + avg_pool2d(histograms, 3, 1, 1)
        totals = histograms.sum(dim=1, keepdim=True)
        floor = 0.5 * totals.mean(dim=(2, 3), keepdim=True) + 1e-4
        return (histograms / (totals + floor) + 1e-6).sqrt().flatten(1)
