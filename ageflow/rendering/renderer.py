"""Decoding an appearance model's codes to images."""

import copy

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from ageflow.appearance.front_end import ShapeTexture
from ageflow.errors import AgeflowError
from ageflow.geometry.landmark_checks import find_scheme_mismatches
from ageflow.geometry.mesh import fit_to_frame
from ageflow.model.face_model import FaceModel
from ageflow.model.storage import SHIPPED_APPEARANCE, load_model
from ageflow.rendering.images import convert_to_image

_SUPERSAMPLING = 2


class AppearanceRenderer:
    """CPU copies of the front end, appearance model and trajectory of `model`.

    A model without an appearance model uses the shipped one, if their landmark schemes match.
    """

    def __init__(self, model: FaceModel) -> None:
        if model.population is None:
            reference, model = model.front_end.reference.cpu(), load_model(SHIPPED_APPEARANCE)
            if find_scheme_mismatches([reference], model.front_end.reference, ""):
                raise AgeflowError("the model cannot draw: train it with appearance=sam or aam")
        appearance = model.get_encoder(model.recipes[0]).appearance
        assert appearance is not None
        assert model.population is not None
        self.front_end = copy.deepcopy(model.front_end).cpu().float()
        self.appearance = copy.deepcopy(appearance).cpu().float()
        self.population = copy.deepcopy(model.population).cpu().float()
        self.vertices = fit_to_frame(self.front_end.reference, self.front_end.settings["size"])

    def unflatten_faces(self, faces: ShapeTexture) -> tuple[Tensor, Tensor]:
        """Return `(B, L, 2)` shapes and `(B, C, size, size)` textures, zero outside the mesh."""
        channels = faces.textures.unflatten(1, (3 if self.front_end.colour else 1, -1))
        return faces.shapes.unflatten(1, (-1, 2)), self.front_end.warp.to_frame(channels)

    def decode_faces(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Decode `(B, K)` `codes` to shapes and textures, as `unflatten_faces` returns them."""
        return self.unflatten_faces(self.appearance.decode(codes))

    def draw_texture(self, texture: Tensor, shape: Tensor, size: int) -> Image.Image:
        """Warp a `(C, S, S)` `texture` in [0, 1] onto an `(L, 2)` `shape`, on a white square."""
        triangles, canvas_size = self.front_end.triangles, size * _SUPERSAMPLING
        corners = ((shape + 0.5) * _SUPERSAMPLING - 0.5)[triangles]
        homogeneous_corners = pad(corners, (0, 1), value=1)
        draw_context = ImageDraw.Draw(canvas := Image.new("I", (canvas_size, canvas_size), -1))
        # Large triangles are drawn last, to cover the thin ones that an extreme shape flips.
        for index in torch.linalg.det(homogeneous_corners).abs().argsort().tolist():
            draw_context.polygon(corners[index].round().flatten().tolist(), index)
        triangle_indices = torch.from_numpy(np.array(canvas)).long()
        transforms = torch.linalg.pinv(homogeneous_corners, rtol=1e-6) @ self.vertices[triangles]
        axis = torch.arange(canvas_size).float()
        pixels = pad(torch.cartesian_prod(axis, axis).flip(1), (0, 1), value=1)
        coordinates = (pixels[:, :, None] * transforms[triangle_indices.flatten()]).sum(dim=1)
        mask = self.front_end.warp.inside[None]
        grid = (coordinates.view(1, canvas_size, canvas_size, 2) + 0.5) * 2 / mask.shape[-1] - 1
        samples = grid_sample(torch.cat([texture * mask, mask])[None], grid, align_corners=False)[0]
        # Dividing by the coverage keeps the zeros outside the mesh from darkening its boundary.
        colors, coverage = samples[:-1], samples[-1:]
        is_covered = (triangle_indices >= 0) & (coverage > 0.01)
        return convert_to_image((colors / coverage).where(is_covered, 1)).reduce(_SUPERSAMPLING)
