"""Label-free extraction of a shape and a texture from an image and its landmarks."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ageflow.config.validation import validate_boolean, validate_integer
from ageflow.geometry.mesh import triangulate_shape
from ageflow.geometry.procrustes import (
    align_shapes,
    compute_mean_shape,
    estimate_similarity_transform,
)
from ageflow.geometry.warp import PiecewiseAffineWarp
from ageflow.linalg.batched import create_empty_buffer, create_placeholder_buffer
from ageflow.linalg.fitted_module import FittedModule


class ShapeTexture(NamedTuple):
    """A batch of faces as the appearance model reads them."""

    shapes: Tensor  # (B, 2L): aligned landmarks as x0, y0, x1, y1, ...
    textures: Tensor  # (B, P) gray or (B, 3P) color pixels in the mesh, of mean 0 and variance 1


class FrontEnd(FittedModule):
    """Aligns landmarks to the mean shape, and warps images onto its mesh.

    Args:
        size: The side of the mesh's square frame, in pixels.
        colour: Keep three color channels instead of converting to grayscale.
    """

    __jit_ignored_attributes__ = ("settings",)

    def __init__(self, *, size: int = 340, colour: bool = False) -> None:
        super().__init__()
        self.colour = validate_boolean("colour", colour)
        self.settings = {
            "size": validate_integer("size", size, minimum=8, maximum=1024),
            "colour": colour,
        }
        self.reference = create_placeholder_buffer()  # (L, 2)
        self.triangles = create_placeholder_buffer()  # (T, 3)
        self.shifts = create_empty_buffer(2)  # (L, 2) learned offsets in reference units
        self.warp = PiecewiseAffineWarp()

    @torch.no_grad()
    def fit(self, landmarks: Tensor) -> Self:
        """Fit the mean shape and its mesh on `(N, L, 2)` landmarks."""
        self.reference = compute_mean_shape(landmarks.double())
        mesh = triangulate_shape(self.reference, self.settings["size"])
        self.triangles = mesh.triangles
        self.warp.fit(mesh)
        return self.to(landmarks)

    def forward(self, images: Tensor, landmarks: Tensor) -> ShapeTexture:
        """Process `(B, 3, H, W)` or `(B, 1, H, W)` images in [0, 1] and `(B, L, 2)` landmarks."""
        return ShapeTexture(
            self.extract_shapes(landmarks), self.extract_textures(images, landmarks)
        )

    def shift_landmarks(self, landmarks: Tensor) -> Tensor:
        """Add the offsets learned by fine-tuning, if any, to `(B, L, 2)` landmarks."""
        if self.shifts.numel() == 0:
            return landmarks
        return landmarks + self.shifts @ estimate_similarity_transform(self.reference, landmarks)[0]

    def get_frame_indices(self) -> Tensor:
        """Return `(size, size)` indices into a texture; for color, into its green channel."""
        indices = (self.warp.inside.flatten().cumsum(0) - 1).clamp(min=0).view_as(self.warp.inside)
        return indices + self.colour * len(self.warp.places)

    def extract_shapes(self, landmarks: Tensor) -> Tensor:
        """Align `(B, L, 2)` landmarks to the mean shape, and flatten them to `(B, 2L)`."""
        return align_shapes(landmarks, self.reference).flatten(1)

    def extract_textures(self, images: Tensor, landmarks: Tensor) -> Tensor:
        """Warp the inputs of `forward` to standardized `(B, texture_size)` textures."""
        pixels = self.warp(images, landmarks)
        if self.colour:
            pixels = pixels.expand(-1, 3, -1)
        elif pixels.shape[1] == 3:
            # kornia's conversion copies its weights to the device on each call.
            pixels = 0.299 * pixels[:, 0] + 0.587 * pixels[:, 1] + 0.114 * pixels[:, 2]
        # All channels share one offset and scale, which keeps the hue.
        pixels = pixels.flatten(1)
        # The epsilon, far below one gray level's variance, keeps a flat patch finite.
        return nn.functional.layer_norm(pixels, [pixels.shape[1]], eps=1e-8)

    @property
    def texture_size(self) -> int:
        """The length of a texture vector."""
        return len(self.warp.places) * (3 if self.colour else 1)
