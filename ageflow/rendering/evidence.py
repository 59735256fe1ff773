"""Gradient attributions of an age estimate to pixels and landmarks."""

import copy
import math

import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from ageflow.data.photos import Photo
from ageflow.errors import AgeflowError
from ageflow.features.cropping import convert_to_tensor
from ageflow.model.face_model import FaceModel
from ageflow.rendering.images import convert_to_image, tile_images
from ageflow.rendering.located_face import LocatedFace, find_sitter

_TILE_SIZE, _INTEGRATION_STEPS = 512, 8
# In tile pixels.
_BASELINE_SIGMA, _HEAT_MAP_SIGMA, _MAX_ARROW_LENGTH = 16, 4, 30
_OLDER_COLOR, _YOUNGER_COLOR = (0.85, 0.1, 0.1), (0.1, 0.35, 0.9)


def evidence(model: FaceModel, photo: Photo | LocatedFace) -> Image.Image:
    """Draw the face in `photo`, its pixel attributions, and its landmark gradients."""
    face = find_sitter(model, photo).rotate_upright(model.front_end.reference)
    if math.isnan(face.age):
        raise AgeflowError("the model has no age estimator, so there is no estimate to explain")
    attributions, gradients = compute_attributions(model, crop := face.crop_square(_TILE_SIZE))
    background = 0.35 + 0.65 * convert_to_tensor(crop.photo, color=False)[0]
    tiles = [
        crop.photo,
        _draw_heat_map(background, attributions),
        _draw_arrows(background, crop.landmarks, gradients),
    ]
    captions = [f"estimate: {face.age:.1f} years", "detail: red older, blue younger"]
    return tile_images([tiles], [*captions, "moves that read as older"])


def compute_attributions(model: FaceModel, face: LocatedFace) -> tuple[Tensor, Tensor]:
    """Integrate the age's gradients from a blurred copy of `face.photo` to the original.

    Returns:
        `(H, W)` attributions in years, which sum to the difference between the two estimates,
        and `(L, 2)` gradients at the landmarks, in years per pixel.
    """
    model, reference = copy.deepcopy(model).soften(), model.front_end.reference
    endpoints = face.photo, face.photo.filter(ImageFilter.GaussianBlur(_BASELINE_SIGMA))
    original, baseline = (convert_to_tensor(each, color=True).to(reference) for each in endpoints)
    midpoints = (torch.arange(_INTEGRATION_STEPS) + 0.5) / _INTEGRATION_STEPS
    fractions = torch.cat([midpoints, torch.ones(1)]).to(reference)
    with torch.enable_grad():
        images = baseline.lerp(original, fractions.view(-1, 1, 1, 1)).requires_grad_()
        landmarks = face.landmarks.to(reference).repeat(len(fractions), 1, 1).requires_grad_()
        image_gradients, landmark_gradients = torch.autograd.grad(
            model(images, landmarks).age.sum(), [images, landmarks]
        )
    attributions = (image_gradients[:-1].mean(dim=0) * (original - baseline)[0]).sum(dim=0)
    return attributions.cpu(), landmark_gradients[-1].cpu()


def _draw_heat_map(background: Tensor, attributions: Tensor) -> Image.Image:
    indices = torch.arange(_TILE_SIZE)
    kernel = (-((indices - indices[:, None]) / _HEAT_MAP_SIGMA).square() / 2).exp()
    smoothed = kernel @ attributions @ kernel
    opacity = (smoothed.abs() / smoothed.abs().quantile(0.997).clamp(min=1e-12)).clamp(max=1)
    older, younger = torch.tensor([_OLDER_COLOR, _YOUNGER_COLOR])[..., None, None]
    return convert_to_image(background.lerp(older.where(smoothed > 0, younger), 0.85 * opacity))


def _draw_arrows(background: Tensor, landmarks: Tensor, gradients: Tensor) -> Image.Image:
    # Drawing at twice the size and reducing anti-aliases the lines.
    image = convert_to_image(background).resize((2 * _TILE_SIZE, 2 * _TILE_SIZE))
    draw_context = ImageDraw.Draw(image)
    arrows = gradients * 2 * _MAX_ARROW_LENGTH / gradients.norm(dim=1).max().clamp(min=1e-12)
    for point, arrow in zip((2 * landmarks).tolist(), arrows.tolist(), strict=True):
        tail, vector = complex(*point), complex(*arrow)
        tip, head = tail + vector, vector * min(12 / max(abs(vector), 1e-6), 0.5)
        path = [tail, tip, tip - head * (1 + 0.5j), tip - head * (1 - 0.5j), tip]
        draw_context.line([(z.real, z.imag) for z in path], "#d91a1a", 3)
        draw_context.circle(point, 3, "black")
    return image.reduce(2)
