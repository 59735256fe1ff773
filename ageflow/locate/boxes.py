"""Landmark fitting from bounding boxes, as an exportable module."""

import torch
from torch import Tensor, nn

from ageflow.geometry.procrustes import align_to_targets, estimate_similarity_transform
from ageflow.locate.crops import compute_crop_transform, crop_tensors, map_from_crop, map_into_crop
from ageflow.locate.landmarker import Landmarker

# The detector's typical box, and its five keypoints in it.
_BOX_SIZE = (1.0, 1.3)
_BOX_KEYPOINTS = ((0.27, 0.51), (0.73, 0.51), (0.5, 0.79), (0.29, 0.98), (0.71, 0.98))
# In radians. A box does not give the face's roll.
_ROLL_ANGLES = (-0.35, 0.0, 0.35)
# The softmax temperature over the likeness of the fits.
_TEMPERATURE = 0.02


class BoxLandmarker(nn.Module):
    """Runs `landmarker` from several initial shapes in each box, and again from the best fit.

    The best fit is a softmax blend, so that rounding cannot make two runtimes select differently.
    """

    def __init__(self, landmarker: Landmarker) -> None:
        super().__init__()
        self.landmarker, self.temperature = landmarker, _TEMPERATURE
        self.starts = nn.Buffer(compute_unit_box_shapes(landmarker.mean, landmarker.keypoints))

    def forward(self, images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(B, L, 2)` landmarks and their `(B,)` face check scores.

        Args:
            images: `(B, 3, H, W)` RGB or `(B, 1, H, W)` grayscale, in [0, 1].
            boxes: `(B, 4)` left, top, right and bottom, where 0 is the outer edge of the image.
        """
        mean = self.landmarker.mean
        if images.shape[1] == 3:
            images = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
        shapes, likeness = self._fit_shapes(images, scale_shapes_to_boxes(self.starts, boxes, mean))
        weights = (likeness / self.temperature).softmax(dim=1)
        blended = (weights[:, :, None, None] * shapes).sum(dim=1, keepdim=True)
        shapes, likeness = self._fit_shapes(images, align_to_targets(mean, blended))
        return shapes.squeeze(1), likeness.squeeze(1)

    def _fit_shapes(self, images: Tensor, initial_shapes: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.landmarker.mean
        corner, scale = compute_crop_transform(initial_shapes.mean(dim=1), mean, images.dtype)
        crops = crop_tensors(images, corner, scale)
        corner, scale = corner.unsqueeze(1), scale.unsqueeze(1)
        shapes = self.landmarker(crops, map_into_crop(initial_shapes, corner, scale))
        return map_from_crop(shapes, corner, scale), self.landmarker.compute_likeness(crops, shapes)


def rotate_shape(shape: Tensor, angles: Tensor) -> Tensor:
    """Rotate an `(L, 2)` shape about the origin by each of `(n,)` angles, giving `(n, L, 2)`."""
    rotations = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], dim=1)
    return shape @ rotations.view(-1, 2, 2)


def compute_unit_box_shapes(mean: Tensor, keypoints: Tensor) -> Tensor:
    """Return `(n, L, 2)` initial shapes in the unit box, at each roll angle.

    The box either encloses `mean` tightly or, if its `keypoints` are known, is the detector's.
    """
    rotated = rotate_shape(mean, mean.new_tensor(_ROLL_ANGLES))
    low, high = mean.aminmax(dim=0)
    shapes = [(rotated - low) / (high - low)]
    if len(keypoints):
        box_keypoints = mean.new_tensor(_BOX_KEYPOINTS)
        rotation_scale, translation = estimate_similarity_transform(keypoints, box_keypoints)
        shapes.append((rotated @ rotation_scale + translation) / mean.new_tensor(_BOX_SIZE))
    return torch.cat(shapes)


def scale_shapes_to_boxes(unit_shapes: Tensor, boxes: Tensor, mean: Tensor) -> Tensor:
    """Return `(B, n, L, 2)` copies of `mean` that fit `(n, L, 2)` unit shapes in `(B, 4)` boxes."""
    low, high = boxes.view(-1, 2, 1, 1, 2).unbind(1)
    return align_to_targets(mean, low - 0.5 + unit_shapes * (high - low).clamp(min=1))
