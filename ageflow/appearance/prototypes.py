"""Prototypes: the mean shape, color and texture energy of a group of faces."""

from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from ageflow.appearance.filters import blur_images, build_pyramid, resize_images
from ageflow.linalg.batched import create_placeholder_buffer
from ageflow.linalg.fitted_module import FittedModule
from ageflow.utils.files import write_atomically

MAGNITUDE_SIZE = 40
# Deeper wrinkles look drawn on.
_MAX_WRINKLE_LEVEL = 1.1


class Prototype(NamedTuple):
    """A group's appearance in the frame of `ageflow.appearance.frame`."""

    shape: Tensor  # (L, 2) in face coordinates
    colors: Tensor  # (1, 3, S, S) mean log intensities
    magnitudes: Tensor  # (1, K, 40, 40) log of the mean magnitude in each of the K frequency bands


def compute_band_magnitudes(log_frames: Tensor) -> Tensor:
    """Return the `(B, K, 40, 40)` local luminance magnitudes of `(B, C, S, S)` `log_frames`."""
    band_count = (log_frames.shape[-1] // MAGNITUDE_SIZE).bit_length()
    bands = build_pyramid(log_frames.mean(dim=1, keepdim=True), band_count)
    pooled = [torch.nn.functional.adaptive_avg_pool2d(b.abs(), MAGNITUDE_SIZE) for b in bands]
    return torch.cat(pooled, dim=1)


def convert_to_log_magnitudes(magnitudes: Tensor) -> Tensor:
    """Smooth mean `magnitudes`, and take their logarithm above a noise floor."""
    return (blur_images(magnitudes, 0.8) + 1e-3).log()


class AgePrototypes(FittedModule):
    """Prototypes as a differentiable function of age and gender.

    The prototypes are symmetric, so the left half of each image is stored.

    Attributes:
        reference: `(L, 2)` mean shape that defines the frame.
        ages: `(G,)` ascending ages of the stored prototypes.
        shapes: `(2, G, L, 2)` for women and men, as are the next attributes.
        colors: `(2, G, 3, S / 2, S / 4)` log intensities relative to the cheeks.
        magnitudes: `(2, G, K, 40, 20)` log magnitudes.
        wrinkles: `(2, 1, S, S)` detail of old faces in log luminance, which averaging cancels.
        wrinkle_levels: `(2, G)` multiples of `wrinkles` that match each age's texture energy.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reference, self.ages = create_placeholder_buffer(), create_placeholder_buffer()
        self.shapes, self.colors = create_placeholder_buffer(), create_placeholder_buffer()
        self.magnitudes, self.wrinkles = create_placeholder_buffer(), create_placeholder_buffer()
        self.wrinkle_levels = create_placeholder_buffer()

    def forward(self, age: Tensor | float, p_male: Tensor | float = 0.5) -> Prototype:
        """Return the prototype at the scalar `age`, mixing the genders by `p_male`."""
        weights = self._compute_weights(age, p_male)
        shape, colors, magnitudes = (
            torch.tensordot(weights, values)
            for values in (self.shapes, self.colors, self.magnitudes)
        )
        colors, magnitudes = (
            torch.cat([x, x.flip(-1)], dim=-1)[None] for x in (colors, magnitudes)
        )
        return Prototype(shape, resize_images(colors, self.wrinkles.shape[-1]), magnitudes)

    def compute_wrinkles(
        self, source_age: Tensor | float, target_age: Tensor | float, p_male: Tensor | float
    ) -> Tensor:
        """Return the `(1, 1, S, S)` wrinkles that a face gains between the two ages."""
        change = self._compute_weights(target_age, p_male) - self._compute_weights(
            source_age, p_male
        )
        levels = (change * self.wrinkle_levels).sum(dim=1).clamp(min=0)
        # Two independent patterns partly cancel, so their mixture is rescaled.
        levels = levels * levels.sum().clamp(max=_MAX_WRINKLE_LEVEL) / levels.norm().clamp(min=1e-6)
        wrinkles: Tensor = torch.tensordot(levels, self.wrinkles, dims=1)[None]
        return wrinkles

    def save_file(self, path: Path) -> None:
        """Write the buffers to the safetensors file `path`, in half precision."""
        tensors = {name: tensor.half().contiguous() for name, tensor in self.state_dict().items()}
        write_atomically(path, safetensors.torch.save(tensors))

    @classmethod
    def load_file(cls, path: Path) -> Self:
        """Read a file that `save_file` wrote."""
        (prototypes := cls()).load_state_dict(safetensors.torch.load_file(path), assign=True)
        return prototypes.float()

    def _compute_weights(self, age: Tensor | float, p_male: Tensor | float) -> Tensor:
        """Return `(2, G)` weights that are piecewise linear in sqrt(age + 1), and extrapolate."""
        age, p_male = (torch.as_tensor(value).to(self.ages) for value in (age, p_male))
        knots, position = (self.ages + 1).sqrt(), (age + 1).sqrt()
        index = (knots[1:-1] <= position).sum()
        basis = torch.eye(len(knots), device=knots.device)
        fraction = (position - knots[index]) / (knots[index + 1] - knots[index])
        return torch.stack([1 - p_male, p_male]).outer(
            basis[index].lerp(basis[index + 1], fraction)
        )
