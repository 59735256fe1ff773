"""A cascade of linear regressors that moves an initial shape onto a face's landmarks."""

import math
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, grid_sample, normalize

from ageflow.geometry.edges import compute_edge_strengths
from ageflow.geometry.procrustes import estimate_similarity_transform, invert_similarity_transform
from ageflow.linalg.batched import create_empty_buffer, create_placeholder_buffer
from ageflow.linalg.fitted_module import FittedModule
from ageflow.locate.face_check import FaceCheck

# The longer side of a face, in pixels of the frame that features are computed in.
FACE_SIDE = 120
# The sampling step of each stage, in those pixels: coarse to fine.
STEPS = (4.0, 3.0, 2.0, 1.5, 1.0)
# In a narrower face, the eyes are a few pixels wide and wrinkles are not resolved.
DEFAULT_MIN_FACE_WIDTH = 32

_PATTERN_STAGE = 3
# A descriptor is a square of 3 by 3 cells, each 4 samples wide, with 8 edge directions.
_CELL_COUNT, _CELL_WIDTH, _DIRECTION_COUNT = 3, 4, 8


class Landmarker(FittedModule):
    """Each stage aligns the face by its current shape, computes edge descriptors around some
    landmarks, and moves all landmarks by a linear function of those descriptors.

    It takes grayscale images in [0, 1] in which a face spans about `FACE_SIDE` pixels.

    Attributes:
        mean: `(L, 2)` the mean shape, centered on 0, in frame pixels.
        described: `(A,)` the indices of the landmarks that have a descriptor.
        weights: `(stages, F, 2L)` regression weights.
        offsets: `(stages, 2L)` regression intercepts.
        check: The face check.
        keypoints: `(5, 2)` the detector's keypoints on `mean`, or `(0, 2)` if they are unknown.
        trained_on: The fingerprints of the training images.
        lines: The polylines of the scheme's template: landmark indices, each line ended by -1.
        min_face_width: A scalar, in image pixels. A narrower face gets no landmarks and no age.
    """

    optional_buffers = ("lines", "min_face_width")

    def __init__(self) -> None:
        super().__init__()
        self.mean = create_placeholder_buffer()
        self.described = create_placeholder_buffer()
        self.weights = create_placeholder_buffer()
        self.offsets = create_placeholder_buffer()
        self.check = FaceCheck()
        self.keypoints = create_placeholder_buffer()
        self.trained_on = create_placeholder_buffer()
        self.lines = create_empty_buffer(dtype=torch.long)
        self.min_face_width = nn.Buffer(torch.tensor(DEFAULT_MIN_FACE_WIDTH))
        # TorchScript reads attributes, but no global constants.
        self.steps, self.pattern_stage = list(STEPS), _PATTERN_STAGE
        margin = _CELL_WIDTH * (_CELL_COUNT + 1) / 2
        self.frame_sides = [2 * math.ceil(FACE_SIDE / 2 / step + margin) for step in STEPS]
        offsets = (torch.arange(_CELL_COUNT) - (_CELL_COUNT - 1) / 2) * _CELL_WIDTH
        self.cell_offsets = nn.Buffer(torch.cartesian_prod(offsets, offsets), persistent=False)
        tent = 1 - (torch.arange(-_CELL_WIDTH, _CELL_WIDTH) + 0.5).abs() / _CELL_WIDTH
        self.cell_kernel = nn.Buffer(tent.repeat(_DIRECTION_COUNT, 1, 1, 1), persistent=False)

    def forward(self, images: Tensor, initial_shapes: Tensor) -> Tensor:
        """Refine `(B, n, L, 2)` initial shapes, `n` on each of `(B, 1, H, W)` images."""
        shapes = initial_shapes
        for stage in range(self.weights.shape[0]):
            features, rotation_scale = self.compute_features(images, shapes, stage)
            updates = features @ self.weights[stage] + self.offsets[stage]
            shapes = shapes + updates.unflatten(-1, (-1, 2)) @ rotation_scale
        return shapes

    def compute_patterns(self, images: Tensor, shapes: Tensor) -> Tensor:
        """Return the face check's inputs: `(B, n, F)` centered descriptors of unit norm."""
        features = self.compute_features(images, shapes, self.pattern_stage)[0]
        descriptors = features.unflatten(-1, (self.described.shape[0], -1))
        centered = descriptors - descriptors.mean(dim=-1, keepdim=True)
        return normalize(centered.flatten(2), dim=-1, eps=0.1)

    def compute_likeness(self, images: Tensor, shapes: Tensor) -> Tensor:
        """Return the `(B, n)` face check scores of `(B, n, L, 2)` shapes on the images."""
        likeness: Tensor = self.check(self.compute_patterns(images, shapes).flatten(0, 1))
        return likeness.nan_to_num(-1.0).view(shapes.shape[:2])

    def get_pupil_indices(self) -> Tensor:
        """Return the indices of the landmarks nearest to the eye keypoints; empty if unknown."""
        return torch.cdist(self.keypoints[:2], self.mean).argmin(dim=1)

    def get_lines(self) -> list[list[int]]:
        """Return the polylines of the scheme's template, as lists of landmark indices."""
        groups = groupby(self.lines.tolist(), key=lambda index: index >= 0)
        return [list(indices) for is_line, indices in groups if is_line]

    def set_lines(self, lines: Sequence[Sequence[int]]) -> None:
        """Store the polylines that `get_lines` returns."""
        self.lines = self.lines.new_tensor([index for line in lines for index in (*line, -1)])

    def compute_features(self, images: Tensor, shapes: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        """Return `(B, n, F)` features, and the `(B, n, 2, 2)` transforms from frame to image."""
        step, side = self.steps[stage], self.frame_sides[stage]
        rotation_scale, centers = estimate_similarity_transform(self.mean, shapes)
        frames = _sample_frames(images, rotation_scale, centers, step, side + 2)
        cells = compute_edge_strengths(frames)
        # A separable tent filter sums the edges of each cell, at every second sample.
        groups, padding = self.cell_kernel.shape[0], self.cell_kernel.shape[3] // 2 - 1
        cells = conv2d(cells, self.cell_kernel.mT, None, [2, 1], [padding, 0], [1, 1], groups)
        cells = conv2d(cells, self.cell_kernel, None, [1, 2], [0, padding], [1, 1], groups)
        points = shapes.index_select(2, self.described) - centers
        points = points @ invert_similarity_transform(rotation_scale * step)
        grid = (points.flatten(0, 1).unsqueeze(2) + self.cell_offsets) / (side / 2)
        descriptors = grid_sample(cells, grid, align_corners=False).transpose(1, 2).flatten(2)
        # The square root, and a floor relative to the whole face, balance edges and flat skin.
        totals = descriptors.sum(dim=-1, keepdim=True)
        floor = 0.2 * totals.mean(dim=1, keepdim=True) + 1e-4
        features = (descriptors / (totals + floor) + 1e-8).sqrt()
        return features.reshape(shapes.shape[0], shapes.shape[1], -1), rotation_scale


def align_mean_to_keypoints(mean: Tensor, mean_keypoints: Tensor, keypoints: Tensor) -> Tensor:
    """Move the `(L, 2)` mean shape so that its `(5, 2)` keypoints fit each of `(B, 5, 2)`."""
    rotation_scale, translation = estimate_similarity_transform(mean_keypoints, keypoints)
    return mean @ rotation_scale + translation


def _sample_frames(
    images: Tensor, rotation_scale: Tensor, centers: Tensor, step: float, side: int
) -> Tensor:
    """Sample `(B * n, 1, side, side)` aligned frames, `step` frame pixels apart."""
    factor = int(step)
    if factor > 1:  # Average pooling keeps a coarse stage from aliasing.
        images = _sum_pool(_sum_pool(images, factor, 2), factor, 3) / factor**2
    axes = torch.cat([rotation_scale, centers + 0.5], dim=2) * (2 / factor)
    axes = torch.stack([axes[..., 0] / images.shape[3], axes[..., 1] / images.shape[2]], dim=-1)
    x_axis, y_axis, origin = axes.flatten(0, 1).unsqueeze(2).unbind(1)
    line = (torch.arange(side, dtype=axes.dtype, device=axes.device) - (side - 1) / 2) * step
    # Whole rows as operands: broadcasting over a last axis of size 2 is ten times slower.
    center_row = (line[:, None] * x_axis + origin - 1).flatten(1).unsqueeze(1)
    grid = torch.addcmul(center_row, line[:, None], y_axis.repeat(1, 1, side))
    grid = grid.view(images.shape[0], -1, side, 2)
    frames = grid_sample(images, grid, padding_mode="border", align_corners=False)
    return frames.view(-1, 1, side, side)


def _sum_pool(images: Tensor, factor: int, dim: int) -> Tensor:
    """Sum runs of `factor` pixels along `dim`. `avg_pool2d` is much slower on one channel."""
    count = images.shape[dim] // factor
    runs = images.narrow(dim, 0, count * factor).unflatten(dim, [count, factor]).unbind(dim + 1)
    total: Tensor = runs[0]
    for run in runs[1:]:
        total = total + run
    return total
