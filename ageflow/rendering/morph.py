"""A continuum between two faces."""

from collections.abc import Sequence
from typing import override

import torch
from PIL import Image
from torch import Tensor

from ageflow.appearance.filters import apply_smoothstep
from ageflow.appearance.frame import create_grid, sample_images, upsample_grid
from ageflow.data.photos import Photo
from ageflow.errors import AgeflowError
from ageflow.geometry.landmark_checks import check_scheme
from ageflow.geometry.procrustes import align_shapes, estimate_similarity_transform
from ageflow.model.face_model import FaceModel
from ageflow.rendering.canvas import warp_face
from ageflow.rendering.continuum import Continuum, Step, StepRenderer, StimulusSettings
from ageflow.rendering.images import convert_to_image, convert_to_pixels
from ageflow.rendering.located_face import LocatedFace, find_sitter

# In face sizes. Two photos whose landmarks are closer than this are framed alike.
_MAX_FRAMING_OFFSET = 0.25
_FEATHER_FRACTION = 0.06


class Morph(Continuum):
    """From a face at 0 to the `target` face at 100, at each of `percents`, computed on `device`."""

    def __init__(
        self, target: LocatedFace, percents: Sequence[float], device: torch.device
    ) -> None:
        super().__init__([(percent,) for percent in percents])
        for percent in percents:
            if not 0 <= percent <= 100:
                raise AgeflowError(f"a morph's percentage must be from 0 to 100, got {percent:g}")
        self._target, self._device = target, device

    @override
    def create_renderer(self, face: LocatedFace) -> StepRenderer:
        check_scheme(face.landmarks, self._target.landmarks, "the other face")
        start, start_shape = (
            convert_to_pixels(face.photo, self._device),
            face.landmarks.to(self._device),
        )
        end, end_shape = self._frame_target(face, start)

        def render_step(step: Step) -> LocatedFace:
            shape = start_shape.lerp(end_shape, fraction := step[0] / 100)
            pixels = warp_face(start, start_shape, shape).lerp(
                warp_face(end, end_shape, shape), fraction
            )
            return face._replace(photo=convert_to_image(pixels[0]), landmarks=shape.cpu())

        return render_step

    @override
    def describe_step(self, face: LocatedFace, step: Step) -> StimulusSettings:
        return {"percent": step[0]}

    def _frame_target(self, face: LocatedFace, background: Tensor) -> tuple[Tensor, Tensor]:
        """Return the target's pixels and landmarks in the image of `face`."""
        target, size = self._target, face.photo.size
        resized = target.resize_photo(size)
        offset = (resized.landmarks - face.landmarks).norm(dim=1).mean()
        has_same_aspect = abs(target.photo.width * size[1] / target.photo.height - size[0]) <= 1
        if has_same_aspect and offset < _MAX_FRAMING_OFFSET * face.compute_size():
            return convert_to_pixels(resized.photo, self._device), resized.landmarks.to(
                self._device
            )
        target = target.downscale_photo(
            round(max(target.photo.size) * face.compute_size() / target.compute_size())
        )
        rotation_scale, translation = estimate_similarity_transform(
            shape := align_shapes(target.landmarks, face.landmarks), target.landmarks
        )
        corners = create_grid(torch.zeros(2), torch.tensor(size) - 1.0, 2)
        grid = (corners @ rotation_scale + translation)[None].to(self._device)
        pixels = sample_images(
            convert_to_pixels(target.photo, self._device), grid, background.shape[2:]
        )
        # Where the target's photo ends, the first photo continues it.
        dense = upsample_grid(grid, background.shape[2:])
        margins = dense.minimum(dense.new_tensor(target.photo.size) - 1 - dense).amin(dim=-1)
        coverage = apply_smoothstep(margins, 0, _FEATHER_FRACTION * target.compute_size())
        shape = shape.to(self._device)
        background = warp_face(background, face.landmarks.to(shape), shape)
        return background.lerp(pixels, coverage), shape


def morph(
    model: FaceModel, photo: Photo | LocatedFace, target: Photo | LocatedFace, percent: float = 50
) -> Image.Image:
    """Return the blend of two faces that is `percent` of the way from `photo` to `target`."""
    continuum = Morph(find_sitter(model, target), [percent], model.front_end.reference.device)
    return continuum.render_image(find_sitter(model, photo))
