"""Comparing an exported model with its source model."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from ageflow.data.synthetic import synthetic_faces
from ageflow.errors import AgeflowError
from ageflow.exporting.interface import Runner
from ageflow.features.cropping import convert_to_tensor
from ageflow.model.face_model import Estimate

_TOLERANCE, _PIXEL_TOLERANCE = 0.01, 0.1
# Face count, height and width: first for the capture, and then for the comparisons.
_BATCH_SIZES = ((2, 60, 70), (1, 97, 131), (7, 240, 180))
_PHOTO_SIZES = ((2, 200, 370), (0, 50, 41), (1, 171, 180), (3, 301, 750))


def create_example_inputs(
    mean_shape: Tensor, batch_size: int, height: int, width: int, *, boxes: bool
) -> dict[str, Tensor]:
    """Return `(batch_size, 3, height, width)` synthetic faces, with boxes or landmarks.

    The landmarks are `mean_shape` with noise, scaled to each box. Noise images would not do: a
    landmarker does not converge on them, and amplifies rounding errors.
    """
    images, extents = [], []
    for face in synthetic_faces(people=batch_size, photos_per_person=1):
        assert isinstance(face.photo, Image.Image)
        scale = min(width / face.photo.width, height / face.photo.height)
        image = face.photo.resize([round(scale * side) for side in face.photo.size])
        images.append(convert_to_tensor(image.crop((0, 0, width, height)), color=True))
        extents.append(scale * torch.stack(face.landmarks.aminmax(dim=0)))
    batch, corners = torch.cat(images).contiguous(), torch.stack(extents)
    if boxes:
        return {"images": batch, "boxes": corners.flatten(1)}
    low, high = mean_shape.aminmax(dim=0)
    noise = torch.randn(batch_size, *mean_shape.shape, generator=torch.Generator().manual_seed(0))
    fractions = (mean_shape - low) / (high - low) + 0.005 * noise
    return {"images": batch, "landmarks": corners[:, :1].lerp(corners[:, 1:], fractions)}


def create_test_inputs(mean_shape: Tensor, *, boxes: bool, photos: bool) -> list[dict[str, Tensor]]:
    """Return the inputs for the capture, and then those for `verify_export`."""
    if photos:
        return [{"image": _create_group_image(*sizes)} for sizes in _PHOTO_SIZES]
    return [create_example_inputs(mean_shape, *sizes, boxes=boxes) for sizes in _BATCH_SIZES]


def _create_group_image(face_count: int, height: int, width: int) -> Tensor:
    """Return an `(H, W, 3)` uint8 image with synthetic faces of decreasing size."""
    canvas, left = Image.new("RGB", (width, height), "gray"), 0
    for index, face in enumerate(synthetic_faces(people=3, photos_per_person=1)[:face_count]):
        assert isinstance(face.photo, Image.Image)
        image = ImageOps.scale(face.photo, height / face.photo.height / (1 + index / 3))
        canvas.paste(image, (left, 0))
        left += image.width
    return torch.from_numpy(np.array(canvas))


@torch.no_grad()
def verify_export(
    exported: Runner, model: nn.Module, test_inputs: Sequence[dict[str, Tensor]]
) -> float:
    """Return the largest difference between `exported` and `model`; raise above the tolerance."""
    max_difference = 0.0
    for inputs in map(dict.values, test_inputs):
        expected = model(*inputs)
        for name, reference, actual in zip(
            expected._fields, expected, exported(*inputs), strict=True
        ):
            if (difference := _compute_difference(reference, actual)) > (
                _PIXEL_TOLERANCE if name in {"landmarks", "box"} else _TOLERANCE
            ):
                raise AgeflowError(
                    f"not written, because its {name} would differ from the model's by "
                    f"{difference:.3g}: try another format"
                )
            if name in Estimate._fields:
                max_difference = max(max_difference, difference)
    return max_difference


def _compute_difference(expected: Tensor, actual: Tensor) -> float:
    if actual.shape != expected.shape or not actual.isnan().equal(expected.isnan()):
        return torch.inf
    return max((actual - expected).nan_to_num().abs().flatten().tolist(), default=0.0)
