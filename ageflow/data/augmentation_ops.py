"""Batched image degradations. Images are `(B, C, S, S)` RGB or grayscale, in [0, 1]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

RGB_TO_YCBCR = (
    (0.299, 0.587, 0.114),
    (-0.168736, -0.331264, 0.5),
    (0.5, -0.418688, -0.081312),
)
# The quantization tables of the JPEG standard (ITU-T T.81, annex K), for quality 50.
_LUMA_TABLE = (
    (16, 11, 10, 16, 24, 40, 51, 61),
    (12, 12, 14, 19, 26, 58, 60, 55),
    (14, 13, 16, 24, 40, 57, 69, 56),
    (14, 17, 22, 29, 51, 87, 80, 62),
    (18, 22, 37, 56, 68, 109, 103, 77),
    (24, 35, 55, 64, 81, 104, 113, 92),
    (49, 64, 78, 87, 103, 121, 120, 101),
    (72, 92, 95, 98, 112, 100, 103, 99),
)
_CHROMA_CORNER = ((17, 18, 24, 47), (18, 21, 26, 66), (24, 26, 56, 99), (47, 66, 99, 99))
_NOISE_PATTERN_COUNT = 32


class JpegCompression(nn.Module):
    """Resizes each image, quantizes it as a 4:2:0 JPEG encoder does, and resizes it back.

    Args:
        size: The side of the images.
        scales: The available sides of the compressed image, as multiples of `size`.
    """

    def __init__(self, size: int, scales: Sequence[float]) -> None:
        super().__init__()
        sides = [16 * max(round(size * scale / 16), 1) for scale in scales]
        chroma_table = pad(torch.tensor(_CHROMA_CORNER), (0, 4, 0, 4), value=99)
        self.luma = _BlockQuantizer(size, sides, torch.tensor(_LUMA_TABLE))
        self.chroma = _BlockQuantizer(size, [side // 2 for side in sides], chroma_table)
        self.to_ycbcr = nn.Buffer(255 * torch.tensor(RGB_TO_YCBCR))
        self.to_rgb = nn.Buffer(self.to_ycbcr.inverse())

    def forward(self, images: Tensor, scale_indices: Tensor, qualities: Tensor) -> Tensor:
        """Compress at `(B,)` indices into `scales`, and `(B,)` qualities from 1 to 100."""
        factors = torch.where(qualities < 50, 50 / qualities, 2 - qualities / 50)
        if images.shape[1] == 1:
            gray: Tensor = self.luma(255 * images - 128, scale_indices, factors)
            return gray.add_(128).div_(255)
        channels = (self.to_ycbcr @ (images - 128 / 255).flatten(2)).view_as(images)
        luma = self.luma(channels[:, :1], scale_indices, factors)
        channels = torch.cat([luma, self.chroma(channels[:, 1:], scale_indices, factors)], dim=1)
        return (self.to_rgb @ channels.flatten(2)).view_as(images).add_(128 / 255)


class _BlockQuantizer(nn.Module):
    """Quantizes the 8 x 8 block DCT of `size`-pixel planes, resized to one of `sides`.

    Resizing and the DCT are both separable, so together they are one matrix on each side.
    """

    def __init__(self, size: int, sides: Sequence[int], table: Tensor) -> None:
        super().__init__()
        frequencies, positions = torch.arange(8.0)[:, None], torch.arange(8.0) + 0.5
        dct = (frequencies * positions * math.pi / 8).cos() / 2
        dct[0] /= math.sqrt(2)
        self.analysis = nn.Buffer(torch.zeros(len(sides), 1, max(sides), size))
        self.synthesis = nn.Buffer(torch.zeros(len(sides), 1, size, max(sides)))
        for index, side in enumerate(sides):
            blocks = torch.kron(torch.eye(side // 8), dct)
            self.analysis[index, 0, :side] = blocks @ compute_resize_matrix(size, side)
            self.synthesis[index, 0, :, :side] = compute_resize_matrix(side, size) @ blocks.T
        self.table = nn.Buffer(table.float().repeat(max(sides) // 8, max(sides) // 8))

    def forward(self, planes: Tensor, side_indices: Tensor, factors: Tensor) -> Tensor:
        analysis, synthesis = self.analysis[side_indices], self.synthesis[side_indices]
        steps = (self.table * factors.view(-1, 1, 1, 1)).round_().clamp_(1, 255)
        coefficients = (analysis @ planes @ analysis.mT).div_(steps).round_().mul_(steps)
        return synthesis @ coefficients @ synthesis.mT


class Blur(nn.Module):
    """Applies one of a bank of Gaussian and downsampling filters to each image.

    Args:
        size: The side of the images.
        face_size: The width of a face in pixels, which the filters are relative to.
    """

    def __init__(self, size: int, face_size: float) -> None:
        super().__init__()
        distances = (torch.arange(size)[:, None] - torch.arange(size)) / face_size
        filters = [
            (-(distances / deviation).square() / 2).softmax(dim=1)
            for deviation in (0.005, 0.0075, 0.01, 0.014, 0.02, 0.028)
        ]
        for reduced_face_size in (16, 20, 25, 32, 40, 50, 64):
            side = min(max(round(size * reduced_face_size / face_size), 2), size)
            upsample = compute_resize_matrix(side, size, "bilinear")
            filters.append(upsample @ compute_resize_matrix(size, side))
        self.filters = nn.Buffer(torch.stack(filters).unsqueeze(1))

    def forward(self, images: Tensor, filter_indices: Tensor) -> Tensor:
        """Filter with `(B,)` indices into `filters`."""
        filters = self.filters[filter_indices]
        return filters @ images @ filters.mT


class Noise(nn.Module):
    """Adds Gaussian noise from a fixed bank of `size`-pixel patterns, half of them gray.

    A bank makes an image's noise independent of its batch and of the device's generator.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        patterns = torch.randn(_NOISE_PATTERN_COUNT, 3, size, size, generator=generator)
        patterns[::2, 1:] = patterns[::2, :1]
        self.patterns = nn.Buffer(patterns)

    def forward(self, images: Tensor, pattern_indices: Tensor, deviations: Tensor) -> Tensor:
        """Add the patterns at `(B,)` indices, scaled by `(B,)` standard deviations."""
        patterns = self.patterns[pattern_indices, : images.shape[1]]
        return images.addcmul(patterns, deviations.view(-1, 1, 1, 1))


def draw_occluders(images: Tensor, coordinates: Tensor, shapes: Tensor, colors: Tensor) -> Tensor:
    """Blend a shaded superellipse, or a mirrored pair of them, into each image.

    Args:
        images: `(B, C, S, S)`.
        coordinates: `(B, 2, S, S)` each pixel's `(x, y)`.
        shapes: `(B, 7)` the center's x and y, the two radii, the exponent, the distance of a
            pair's centers from the center (0 for one shape), and the taper towards the bottom.
        colors: `(B, 5)` red, green, blue, the vertical shading and the opacity.
    """
    x, y = coordinates.unbind(1)
    center_x, center_y, width, height, exponent, gap, taper = shapes[..., None, None].unbind(1)
    vertical = (y - center_y) / height
    horizontal = ((x - center_x).abs() - gap) / width * (1 + taper * vertical.clamp(0, 1))
    radius = horizontal.abs().pow(exponent) + vertical.abs().pow(exponent)
    color, shading, opacity = colors[..., None, None].split([3, 1, 1], dim=1)
    alpha = (8 - 8 * radius).clamp_(0, 1).unsqueeze(1) * opacity
    return images.lerp(color[:, : images.shape[1]].addcmul(shading, vertical.unsqueeze(1)), alpha)


def compute_resize_matrix(size: int, new_size: int, mode: str = "bicubic") -> Tensor:
    """Return the `(new_size, size)` matrix that resizes one axis, with anti-aliasing."""
    identity = torch.eye(size)[None, None]
    return interpolate(identity, (new_size, size), mode=mode, antialias=True)[0, 0]
