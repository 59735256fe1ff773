"""Sampling upright square views of faces, and matching a view across landmark schemes."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, normalize

from ageflow.features.base import MeanViewFunction
from ageflow.geometry.procrustes import estimate_similarity_transform

MEAN_VIEW_SIZE = 32
# The search for an anchor covers this many times the width of the initial view.
_SEARCH_SCALE = 2
# Landmarks end at the brows, so the view is raised by this fraction of their extent.
_VERTICAL_OFFSET = 0.08


def sample_aligned_crops(images: Tensor, landmarks: Tensor, anchor: Tensor, side: int) -> Tensor:
    """Sample the squares in which each face's landmarks are aligned to `anchor`.

    Args:
        images: `(B, C, H, W)`. Their border is repeated outward.
        landmarks: `(B, L, 2)` in pixels.
        anchor: `(L, 2)` in the coordinates of the square, which run from -1 to 1.
        side: The number of bilinear samples on each side.

    Returns:
        `(B, C, side, side)` crops.
    """
    rotation_scale, translation = estimate_similarity_transform(anchor, landmarks)
    ones = torch.ones_like(translation[..., 0])
    scale = torch.stack([2 * ones / images.shape[3], 2 * ones / images.shape[2]], dim=-1)
    steps = torch.arange(side, dtype=landmarks.dtype, device=landmarks.device)
    coordinates = ((steps + 0.5) * (2 / side) - 1).unsqueeze(1)
    columns, rows = (coordinates * (rotation_scale * scale).unsqueeze(2)).unbind(1)
    grid = columns.unsqueeze(1) + (rows + (translation + 0.5) * scale - 1).unsqueeze(2)
    return grid_sample(images, grid, padding_mode="border", align_corners=False)


def sample_smoothed_views(images: Tensor, landmarks: Tensor, anchor: Tensor, size: int) -> Tensor:
    """Like `sample_aligned_crops`, with anti-aliasing and 3 channels: `(B, 3, size, size)`."""
    # Averaging down from about 336 samples a side keeps large faces from aliasing.
    oversampling = max(int(round(336 / size)), 1)  # noqa: RUF046  (TorchScript rounds to a float)
    samples = sample_aligned_crops(images, landmarks, anchor, size * oversampling)
    return avg_pool2d(samples, oversampling).expand(-1, 3, -1, -1)


def compute_anchor(reference: Tensor, span: float) -> Tensor:
    """Center the `(L, 2)` mean shape in a view whose side is `span` times its longer side."""
    low, high = reference.aminmax(dim=0)
    shape = (reference - (low + high) / 2) / (high - low).max()
    return (shape + torch.tensor([0, _VERTICAL_OFFSET])) * 2 / span


def compute_view_corners(anchor: Tensor, landmarks: Tensor) -> Tensor:
    """Return the `(B, 4, 2)` corners, in pixels, of the squares of `sample_aligned_crops`."""
    rotation_scale, center = estimate_similarity_transform(anchor, landmarks)
    right, down = rotation_scale.unbind(-2)
    return center + torch.stack([-right - down, right - down, right + down, down - right], dim=-2)


def match_anchor(initial: Tensor, compute_mean_view: MeanViewFunction, target: Tensor) -> Tensor:
    """Search scales and vertical offsets of the `(L, 2)` anchor `initial`.

    Returns:
        The anchor under which the mean view correlates best with the `(1, 1, S, S)` `target`.
    """
    side = 3 * _SEARCH_SCALE * MEAN_VIEW_SIZE // 2
    wide_view = compute_mean_view(initial / _SEARCH_SCALE, side)
    landmarks = ((initial / _SEARCH_SCALE + 1) * side / 2 - 0.5)[None]
    anchors: list[Tensor] = [
        scale * initial + torch.tensor([0, offset])
        for scale in 1.025 ** torch.arange(-12, 29)
        for offset in torch.linspace(-0.5, 0.5, 41)
    ]
    views = [sample_aligned_crops(wide_view, landmarks, each, MEAN_VIEW_SIZE) for each in anchors]
    correlations = _extract_detail(torch.cat(views)) @ _extract_detail(target)[0]
    return anchors[int(correlations.argmax())]


def _extract_detail(views: Tensor) -> Tensor:
    detail = views - avg_pool2d(views, 5, 1, 2, count_include_pad=False)
    # The border is background, which differs between data sets.
    return normalize(detail[..., 5:-3, 6:-6].flatten(1), dim=1)
