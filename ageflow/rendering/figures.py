"""Figures of an appearance model: its modes of variation, and its reconstruction of a face."""

import torch
from PIL import Image, ImageDraw

from ageflow.config.validation import validate_integer
from ageflow.data.photos import Photo
from ageflow.features.cropping import convert_to_tensor
from ageflow.geometry.mesh import fit_to_frame
from ageflow.geometry.procrustes import align_shapes, estimate_similarity_transform
from ageflow.model.face_model import FaceModel
from ageflow.rendering.images import tile_images
from ageflow.rendering.located_face import LocatedFace, find_sitter
from ageflow.rendering.renderer import AppearanceRenderer

_DEVIATIONS = (-3, -1.5, 0, 1.5, 3)
_MODE_TILE_SIZE, _TILE_SIZE = 256, 512
# Textures are standardized, so drawing one needs a mean and a standard deviation.
_TEXTURE_MEAN, _TEXTURE_STD = 0.58, 0.17


@torch.no_grad()
def modes(model: FaceModel, count: int = 5) -> Image.Image:
    """Draw a row for each of the first `count` parameters, from -3 to +3 standard deviations."""
    renderer, size = AppearanceRenderer(model), _MODE_TILE_SIZE
    axes = renderer.population.deviations.diag()[: validate_integer("count", count, maximum=100)]
    steps, reference = torch.tensor(_DEVIATIONS)[:, None], renderer.front_end.reference
    rotation_scale, translation = estimate_similarity_transform(
        reference, fit_to_frame(reference, 3 * size // 4) + size / 8
    )
    rows = [
        [
            renderer.draw_texture(
                _TEXTURE_MEAN + _TEXTURE_STD * texture, shape @ rotation_scale + translation, size
            )
            for shape, texture in zip(*renderer.decode_faces(steps * axis), strict=True)
        ]
        for axis in axes
    ]
    captions = [f"{step:+g} sd" if step else "mean" for step in _DEVIATIONS]
    return tile_images(rows, captions, [f"{index + 1}" for index in range(len(rows))])


@torch.no_grad()
def reconstruction(model: FaceModel, photo: Photo | LocatedFace) -> Image.Image:
    """Draw the face in `photo`, its mesh, its shape-free patch, and its decoded code."""
    renderer, size = AppearanceRenderer(model), _TILE_SIZE
    face = find_sitter(model, photo).rotate_upright(model.front_end.reference)
    front_end, crop = renderer.front_end, face.crop_square(size)
    inputs = convert_to_tensor(face.photo, color=True), face.landmarks[None]
    features, pixels = front_end(*inputs), front_end.warp(*inputs)
    (shape,), (texture,) = renderer.decode_faces(renderer.appearance(features))
    mean, std = pixels.mean(), (pixels if front_end.colour else pixels.mean(dim=1)).std()

    mesh_crop = face.crop_square(2 * size)
    draw_context = ImageDraw.Draw(mesh_crop.photo)
    for corners in mesh_crop.landmarks[front_end.triangles]:
        draw_context.polygon(corners.flatten().tolist(), outline="#ffd400", width=1)
    patch = mean + std * renderer.unflatten_faces(features)[1][0]
    patch_shape = fit_to_frame(front_end.reference, 2 * size // 3) + size / 6
    tiles = [
        crop.photo,
        mesh_crop.photo.reduce(2),
        renderer.draw_texture(patch, patch_shape, size),
        renderer.draw_texture(mean + std * texture, align_shapes(shape, crop.landmarks), size),
    ]
    caption = f"decoded from {len(renderer.population.deviations)} numbers"
    return tile_images([tiles], ["photo", "mesh", "shape-free patch", caption])
