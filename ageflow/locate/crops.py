"""Square grayscale crops at the scale that the landmarker works at."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ageflow.data.batches import Pixels, Sample, pad_by_replication
from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.locate.landmarker import FACE_SIDE

CROP_SIDE = 2 * FACE_SIDE


def map_into_crop(points: Tensor, corner: Tensor, scale: Tensor) -> Tensor:
    """Map `(..., 2)` points from the image to the crop at `corner` with `scale`."""
    return (points + 0.5 - corner) / scale - 0.5


def map_from_crop(points: Tensor, corner: Tensor, scale: Tensor) -> Tensor:
    """Invert `map_into_crop`."""
    return (points + 0.5) * scale + corner - 0.5


def compute_crop_transform(
    shapes: Tensor, mean: Tensor, dtype: torch.dtype, side: int = CROP_SIDE
) -> tuple[Tensor, Tensor]:
    """Compute the crops in which `(..., L, 2)` shapes are centered and have the size of `mean`.

    Returns:
        The `(..., 1, 2)` top left corners, and the `(..., 1, 1)` image pixels per crop pixel.
    """
    rotation_scale, centers = estimate_similarity_transform(mean, shapes)
    scale = torch.linalg.vector_norm(rotation_scale[..., :1, :], dim=-1, keepdim=True)
    scale = scale.to(dtype).clamp(min=1e-2)
    return centers.to(dtype) + 0.5 - scale * (side / 2), scale


def crop_around_shape(image: Image.Image, shape: Tensor, mean: Tensor) -> Sample:
    """Return the crop in which the `(L, 2)` shape has the size of `mean`, and the shape in it."""
    corner, scale = compute_crop_transform(shape, mean, torch.float64)
    pixels = crop_image(image, float(corner[0, 0]), float(corner[0, 1]), float(scale))
    return Sample(pixels, map_into_crop(shape, corner.float(), scale.float()).numpy())


def crop_image(image: Image.Image, left: float, top: float, scale: float) -> Pixels:
    """Return the `(CROP_SIDE, CROP_SIDE)` grayscale crop, padded by edge replication."""
    first_x, last_x, box_left, box_right = _clip_span(left, scale, image.width)
    first_y, last_y, box_top, box_bottom = _clip_span(top, scale, image.height)
    crop = np.zeros((CROP_SIDE, CROP_SIDE), np.uint8)
    if first_x < last_x and first_y < last_y:
        size, box = (last_x - first_x, last_y - first_y), (box_left, box_top, box_right, box_bottom)
        resized = image.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=2)
        pad_by_replication(np.asarray(resized.convert("L")), crop, first_x, first_y)
    return crop


def _clip_span(start: float, scale: float, length: int) -> tuple[int, int, float, float]:
    """Return the range of crop pixels that lie inside the image, and its image coordinates."""
    if not math.isfinite(start + scale):
        return 0, 0, 0, 0
    first = max(math.ceil(-start / scale), 0)
    last = min(math.floor((length - start) / scale), CROP_SIDE)
    return first, last, max(start + scale * first, 0), min(start + scale * last, length)


def crop_tensors(images: Tensor, corner: Tensor, scale: Tensor, side: int = CROP_SIDE) -> Tensor:
    """The exportable form of `crop_image`: `(B, 1, H, W)` images to `(B, 1, side, side)` crops."""
    steps = torch.arange(side, dtype=images.dtype, device=images.device)
    coordinates = map_from_crop(steps.unsqueeze(1), corner, scale)
    x_weights = _compute_bilinear_weights(coordinates[..., :1], scale, images.shape[3])
    y_weights = _compute_bilinear_weights(coordinates[..., 1:], scale, images.shape[2])
    return (y_weights @ images.squeeze(1) @ x_weights.transpose(1, 2)).unsqueeze(1)


def _compute_bilinear_weights(coordinates: Tensor, scale: Tensor, length: int) -> Tensor:
    """`(B, S, length)` for `(B, S, 1)` coordinates. As in Pillow, the filter widens to shrink."""
    pixels = torch.arange(length, dtype=coordinates.dtype, device=coordinates.device)
    distances = (coordinates.clamp(min=0).clamp(max=length - 1) - pixels).abs()
    weights = (scale.clamp(min=1) - distances).clamp(min=0)
    return weights / weights.sum(dim=-1, keepdim=True)
