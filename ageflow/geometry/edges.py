"""Oriented edge strengths, shared by the landmarker and the detail feature."""

import math

import torch
from torch import Tensor


def compute_edge_strengths(frames: Tensor, directions: int = 8) -> Tensor:
    """Bin the image gradient by orientation.

    Args:
        frames: `(B, 1, S + 2, S + 2)` grayscale images.
        directions: The number of orientation bins over 360 degrees.

    Returns:
        `(B, directions, S, S)` nonnegative strengths at the interior pixels.
    """
    angles = torch.arange(directions, dtype=frames.dtype, device=frames.device)
    angles = angles * (2 * math.pi / directions)
    dx = frames[..., 1:-1, 2:] - frames[..., 1:-1, :-2]
    dy = frames[..., 2:, 1:-1] - frames[..., :-2, 1:-1]
    # A gradient contributes to the bins within 60 degrees of its orientation.
    gradients = torch.stack([dx, dy, (dx * dx).addcmul_(dy, dy).add_(1e-12).sqrt_()])
    projection = torch.stack([angles.cos(), angles.sin(), torch.full_like(angles, -0.5)])
    edges = (gradients.flatten(1).t() @ projection).relu_()
    # Channels last: pooling and depthwise convolutions run several times as fast on it.
    return edges.view(-1, dx.shape[2], dx.shape[3], directions).permute(0, 3, 1, 2)
