"""The region of an image that a model reads, and the conversion of images to tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ageflow.appearance.front_end import FrontEnd
from ageflow.features.base import Feature


def compute_visible_outline(
    landmarks: Tensor, front_end: FrontEnd, features: Sequence[Feature]
) -> Tensor:
    """Bound the pixels that `front_end` and `features` read for `(..., L, 2)` landmarks.

    Returns:
        `(..., n, 2)` points, on the device of `landmarks`.
    """
    if not features and not len(front_end.shifts):
        return landmarks
    batch = landmarks.reshape(-1, *landmarks.shape[-2:]).to(front_end.reference)
    shifted = front_end.shift_landmarks(batch)
    points = torch.cat([shifted, *(feature.compute_corners(shifted) for feature in features)], 1)
    return points.reshape(*landmarks.shape[:-2], -1, 2).detach().to(landmarks)


def convert_to_tensor(image: Image.Image, *, color: bool) -> Tensor:
    """Convert `image` to `(1, C, H, W)` in [0, 1]. `C` is 3 for an RGB image with `color`."""
    # Mode F has the gray weights of the front end and, unlike mode L, does not round.
    pixels = np.atleast_3d(np.asarray(image if color else image.convert("F")))
    return torch.from_numpy(np.divide(pixels, 255, dtype=np.float32)).permute(2, 0, 1)[None]
