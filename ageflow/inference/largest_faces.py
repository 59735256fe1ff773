"""Estimates for a tensor of images without landmarks, differentiable in the pixels."""

import torch
from torch import Tensor

from ageflow.data.batches import BatchRunner
from ageflow.inference.face_results import get_landmarker
from ageflow.inference.model_protocol import InferenceModel
from ageflow.locate.detector import Detector
from ageflow.locate.locator import FaceLocator, SearchInput
from ageflow.utils.device import copy_to_device


def estimate_largest_faces(
    model: InferenceModel, images: Tensor, detector: Detector
) -> list[Tensor]:
    """Return the model's outputs for the largest accepted face in each of `(B, C, H, W)` images.

    The landmarks are found as in `predict`, and are constants to the gradient. An image with no
    accepted face, or with a non-finite value, has NaN outputs and a zero gradient.
    """
    runner = BatchRunner(model.front_end.reference.device)
    locator = FaceLocator(get_landmarker(model), detector, runner)
    is_finite = images.detach().sum(dim=(1, 2, 3), dtype=torch.float32).isfinite()
    images = images.where(is_finite.view(-1, 1, 1, 1), 0)
    # Generators often give [-1, 1], and a clamped copy of that still shows a face.
    is_out_of_range = ((images.detach() < -0.5) | (images.detach() > 2)).flatten(1).any(dim=1)
    if 2 * int(is_out_of_range.sum()) > len(images):
        low, high = map(float, images.detach().aminmax())
        raise ValueError(f"images must be floats in [0, 1], got values from {low:g} to {high:g}")
    pixels = (images.detach().float().clamp(0, 1) * 255).round().to(torch.uint8)

    def find_landmarks(chunk: list[SearchInput]) -> list[Tensor | None]:
        return [
            next((face.landmarks for face in faces if face.is_accepted), None)
            for faces in locator.locate_faces(chunk)
        ]

    arrays = list(pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy())
    shapes = list(runner.map_chunks(find_landmarks, arrays, locator.load_input, None))
    # Any valid shape keeps the rows without a face finite, and so their masked gradients zero.
    landmarks = torch.stack([locator.fitter.mean if shape is None else shape for shape in shapes])
    is_found = torch.tensor([shape is not None for shape in shapes])
    landmarks, is_found = (copy_to_device(each, images.device) for each in (landmarks, is_found))
    outputs = model.estimate_from_codes(model.encode_faces(images, landmarks))
    return [each.where(is_found.view(-1, *[1] * (each.ndim - 1)), torch.nan) for each in outputs]
