"""Random views of aligned face crops, as batched tensor operations on their device.

The random parameters of a whole epoch are drawn on the host and copied once, so a batch needs no
transfer and no synchronization. Each degradation runs only on the rows that drew it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from ageflow.data.augmentation_ops import RGB_TO_YCBCR, Blur, JpegCompression, Noise, draw_occluders

type Array = NDArray[np.floating]


@dataclass(frozen=True)
class DegradationLevel:
    """The probability of each degradation, and the limits of its strength."""

    jpeg: float
    jpeg_scales: tuple[float, ...]
    min_jpeg_quality: float
    noise: float
    max_noise: float
    blur: float = 0
    dim_light: float = 0
    occlusion: float = 0
    tight_crop: float = 0
    double_jitter: float = 0


DEGRADATION_LEVELS = {
    "mild": DegradationLevel(
        jpeg=0.3, jpeg_scales=(0.3, 0.45, 0.6), min_jpeg_quality=45, noise=0.15, max_noise=0.025
    ),
    "strong": DegradationLevel(
        jpeg=0.3,
        jpeg_scales=(0.6, 0.8, 1, 1.25, 1.5, 1.75),
        min_jpeg_quality=12,
        noise=0.15,
        max_noise=0.08,
        blur=0.18,
        dim_light=0.12,
        occlusion=0.15,
        tight_crop=0.22,
        double_jitter=0.15,
    ),
}


class FaceBox(NamedTuple):
    """The bounding box of the mean shape in a crop, whose coordinates run from -1 to 1."""

    center_x: float
    center_y: float
    half_width: float
    half_height: float


class ViewParameters(NamedTuple):
    """The random parameters of one batch."""

    transforms: Tensor  # (B, 2, 3) from a view's (x, y, 1) to crop coordinates
    bounds: Tensor  # (B, 2, 2) the lowest and the highest (x, y) that are read
    colors: Tensor  # (B, 3, 4) from 8-bit (r, g, b, 1) to the output
    mirrored: Tensor  # (B,)
    # By degradation, the (n,) rows that drew it and then its (n, ...) arguments.
    degradations: dict[str, list[Tensor]]


class ViewSampler(nn.Module):
    """Samples a square view at the center of each crop, with or without augmentation.

    Args:
        size: The side of a view in pixels.
        extent: The side of a view as a fraction of the side of a crop.
        face_box: The position of the face in a crop.
        level: The degradations.
        jitter: The deviation of the random shift, scale and rotation, relative to the face's size.
        mirror: Whether half of the augmented views are mirrored.
    """

    def __init__(
        self,
        size: int,
        extent: float,
        face_box: FaceBox,
        *,
        level: DegradationLevel,
        jitter: float,
        mirror: bool,
    ) -> None:
        super().__init__()
        self.size, self.extent, self.face_box = size, extent, face_box
        self.level, self.jitter, self.mirror = level, jitter, mirror
        line = ((torch.arange(size) + 0.5) * 2 / size - 1) * extent
        x, y = torch.meshgrid(line, line, indexing="xy")
        self.grid = nn.Buffer(torch.stack([x, y, torch.ones_like(x)]))
        self.blur = Blur(size, size * face_box.half_width / extent)
        self.noise, self.jpeg = Noise(size), JpegCompression(size, level.jpeg_scales)

    def forward(self, crops: Tensor, parameters: ViewParameters | None = None) -> Tensor:
        """Map `(B, 1 or 3, S, S)` uint8 `crops` to `(B, 1 or 3, size, size)` views in [0, 1]."""
        sample = partial(grid_sample, crops.float(), padding_mode="border", align_corners=False)
        if parameters is None:
            return sample(self.grid[:2].permute(1, 2, 0).expand(len(crops), -1, -1, -1)).div_(255)
        # Separate planes of x and y vectorize better than interleaved coordinates.
        grid = (parameters.transforms @ self.grid.flatten(1)).unflatten(2, (self.size, -1))
        # Clamping repeats the border, which is what a model sees outside a tightly cropped photo.
        views: Tensor = sample(
            grid.clamp(*parameters.bounds[..., None, None].unbind(1)).permute(0, 2, 3, 1)
        )
        mixing, offsets = parameters.colors.split([3, 1], dim=2)
        if crops.shape[1] == 1:
            mixing, offsets = mixing[:, 1:2].sum(dim=2, keepdim=True), offsets[:, 1:2]
        if occlusion := parameters.degradations.get("occlusion"):
            rows, *arguments = occlusion
            views[rows] = draw_occluders(views[rows], grid[rows], *arguments)
        views = offsets.baddbmm(mixing, views.flatten(2)).view_as(views).clamp_(0, 1)
        for name, degrade in self.named_children():
            if degradation := parameters.degradations.get(name):
                rows, *arguments = degradation
                views[rows] = degrade(views[rows], *arguments).clamp_(0, 1)
        return views

    def draw_parameters(
        self, rng: np.random.Generator, positions: NDArray[np.integer], sample_count: int
    ) -> Iterator[ViewParameters]:
        """Draw for `sample_count` samples, and yield the batches of those at `positions`.

        Args:
            rng: The source of randomness.
            positions: `(batch_count, B)`. A sample's parameters do not depend on its batch.
            sample_count: The number of samples in the epoch, on all devices.
        """
        level, count, batch_size = self.level, sample_count, positions.shape[1]
        flat_positions = positions.ravel()

        def copy_rows(values: NDArray[np.generic]) -> Tensor:
            tensor = torch.from_numpy(values)
            return (tensor.float() if tensor.is_floating_point() else tensor).to(self.grid.device)

        mirrored = rng.random(count) < 0.5 * self.mirror
        transforms, bounds = self._draw_transforms(rng, mirrored), self._draw_bounds(rng, count)
        dense = [
            copy_rows(values[flat_positions]).split(batch_size)
            for values in (transforms, bounds, self._draw_colors(rng, count), mirrored)
        ]
        arguments: dict[str, list[NDArray[np.generic]]] = {
            "occlusion": [*self._draw_occluders(rng, count)],
            "blur": [rng.integers(len(self.blur.filters), size=count)],
            "noise": [
                rng.integers(len(self.noise.patterns), size=count),
                rng.uniform(-1, 1, count) * level.max_noise,
            ],
            "jpeg": [
                rng.integers(len(level.jpeg_scales), size=count),
                np.exp(rng.uniform(np.log(level.min_jpeg_quality), np.log(95), count)),
            ],
        }
        sparse: list[dict[str, list[Tensor]]] = [{} for _ in positions]
        for name, arrays in arguments.items():
            selected = np.flatnonzero((rng.random(count) < getattr(level, name))[flat_positions])
            tensors = [copy_rows(selected % batch_size)]
            tensors += [copy_rows(values[flat_positions[selected]]) for values in arrays]
            edges = np.searchsorted(selected, batch_size * np.arange(len(positions) + 1)).tolist()
            for batch, (start, stop) in zip(sparse, pairwise(edges), strict=True):
                if start < stop:
                    batch[name] = [tensor[start:stop] for tensor in tensors]
        return (ViewParameters(*fields) for fields in zip(*dense, sparse, strict=True))

    def _draw_transforms(self, rng: np.random.Generator, mirrored: NDArray[np.bool]) -> Array:
        count = len(mirrored)
        deviations = self.jitter * (1 + (rng.random(count) < self.level.double_jitter))
        scale, rotation, x, y = rng.normal(size=(4, count)).clip(-2.5, 2.5) * deviations
        cosine, sine, sign = np.exp(scale), 1.5 * rotation, 1 - 2 * mirrored
        shift = 1.2 * self.face_box.half_width
        rows = [[sign * cosine, sign * sine], [-sine, cosine], [shift * x, shift * y]]
        return np.array(rows).T

    def _draw_bounds(self, rng: np.random.Generator, count: int) -> Array:
        # In half sides of the face box: from a detector's box to the crops of common data sets.
        bounds = rng.uniform(
            [[-1.3, -1.9], [0.88, 0.92]], [[-0.88, -1.15], [1.3, 1.3]], (count, 2, 2)
        )
        bounds[rng.random(count) >= self.level.tight_crop] *= 100
        return np.asarray(bounds * self.face_box[2:] + self.face_box[:2])

    def _draw_colors(self, rng: np.random.Generator, count: int) -> Array:
        shape = (count, 1, 1)
        saturation = rng.uniform(0.65, 1.25, shape) * (rng.random(shape) > 0.12)
        faded = rng.random(shape) < 0.15
        contrast = np.exp(rng.normal(0, 0.13, shape)) * np.where(
            faded, rng.uniform(0.65, 1, shape), 1
        )
        tint = rng.normal(size=(count, 3, 1)) * np.where(faded, 0.09, 0.025)
        gains = np.exp(rng.normal(0, 0.12, shape) + tint)
        gains *= np.where(
            rng.random(shape) < self.level.dim_light, rng.uniform(0.22, 0.65, shape), 1
        )
        mixing = contrast * (saturation * np.eye(3) + (1 - saturation) * RGB_TO_YCBCR[0])
        offsets = np.broadcast_to(120 * (1 - contrast), (count, 3, 1))
        return np.asarray(gains * np.concatenate([mixing, offsets], axis=2) / 255)

    def _draw_occluders(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        # The ranges of the shapes in `draw_occluders`. The face box spans the brows to the chin.
        mask = [(-0.05, 0.05), (0.25, 0.45), (0.85, 1.1), (0.58, 0.8), (2.5, 5), (0, 0), (0, 0.6)]
        glasses = [
            (-0.03, 0.03),
            (-0.7, -0.58),
            (0.36, 0.48),
            (0.2, 0.34),
            (2, 5),
            (0.38, 0.46),
            (0, 0.25),
        ]
        band = [(-0.05, 0.05), (-1.5, -0.6), (0.9, 1.3), (0.15, 0.4), (4, 10), (0, 0), (0, 0)]
        patch = [(-0.8, 0.8), (-1, 0.9), (0.2, 0.6), (0.2, 0.6), (2, 10), (0, 0), (0, 0)]
        kinds = rng.choice(4, count, p=[0.35, 0.3, 0.12, 0.23])
        low, high = np.array([mask, glasses, band, patch])[kinds].transpose(2, 0, 1)
        center_x, center_y, width, height = self.face_box
        shapes = rng.uniform(low, high) * np.array([width, height, width, height, 1, width, 1])
        shapes[:, :2] += [center_x, center_y]
        is_glasses = (kinds == 1)[:, None]
        gray = rng.uniform(0, np.where(is_glasses, 50, 255))
        color = gray + rng.normal(size=(count, 3)) * rng.uniform(0, np.where(is_glasses, 12, 70))
        opacity = np.where(is_glasses, rng.uniform(0.75, 1.25, (count, 1)).clip(max=1), 1)
        return shapes, np.hstack([color.clip(0, 255), rng.normal(0, 12, (count, 1)), opacity])
