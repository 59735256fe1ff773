"""Gaussian blur and Laplacian pyramids of `(B, C, H, W)` images."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate


def blur_images(images: Tensor, sigma: float) -> Tensor:
    """Blur `(..., H, W)` `images` by `sigma` pixels. The cost does not depend on `sigma`."""
    height, width = images.shape[-2:]
    rows, columns = (_create_blur_matrix(n, sigma, images.device) for n in (height, width))
    return rows @ images @ columns.T


def _create_blur_matrix(length: int, sigma: float, device: torch.device) -> Tensor:
    distances = torch.arange(1 - length, length, device=device).abs() / sigma
    # Truncation avoids denormal numbers, which make the product many times slower.
    kernel = (-distances.clamp(max=5).square() / 2).exp() * (distances < 4)
    matrix = kernel.unfold(0, length, 1).flip(0)
    return matrix / matrix.sum(dim=1, keepdim=True)


def blur_masked(images: Tensor, mask: Tensor, sigma: float) -> Tensor:
    """Blur `images` with pixel weights `mask`, which also fills in the masked pixels."""
    return blur_images(images * mask, sigma) / blur_images(mask, sigma).clamp(min=1e-4)


def resize_images(images: Tensor, size: int | torch.Size | list[int]) -> Tensor:
    """Resize `images` to `size`: anti-aliased if that is smaller, and bicubic otherwise."""
    is_smaller = (size if isinstance(size, int) else size[-1]) < images.shape[-1]
    mode = "bilinear" if is_smaller else "bicubic"
    resized: Tensor = interpolate(images, size, mode=mode, antialias=is_smaller)
    return resized


def resize_to_photo(images: Tensor, size: torch.Size) -> Tensor:
    """Resize `images` to a photo's `size`. Anti-aliasing selects a faster bicubic kernel."""
    resized: Tensor = interpolate(images, size, mode="bicubic", antialias=True)
    return resized


def apply_guided_filter(mask: Tensor, guide: Tensor, sigma: float, regularization: float) -> Tensor:
    """Return the local linear function of the `(1, 3, H, W)` `guide` that best fits `mask`.

    The result follows the guide's edges, and is blurred by `sigma` pixels where it has none. Unlike
    kornia's, this filter has a Gaussian window, which leaves no square artifacts.
    """
    size = [math.ceil(length / 4) for length in guide.shape[2:]]
    colors, target = resize_images(guide, size)[0], resize_images(mask, size)[0]
    mean, target_mean = blur_images(colors, sigma / 4), blur_images(target, sigma / 4)
    covariance = blur_images(colors[:, None] * colors, sigma / 4) - mean[:, None] * mean
    cross = blur_images(colors * target, sigma / 4) - mean * target_mean
    system = covariance.permute(2, 3, 0, 1) + regularization * torch.eye(3, device=guide.device)
    slopes = torch.linalg.solve(system, cross.permute(1, 2, 0)).permute(2, 0, 1)
    model = torch.cat([slopes, target_mean - (slopes * mean).sum(dim=0)])
    model = resize_images(blur_images(model, sigma / 4)[None], guide.shape[2:])
    return (model[:, :3] * guide).sum(dim=1, keepdim=True) + model[:, 3:]


def build_pyramid(images: Tensor, band_count: int) -> list[Tensor]:
    """Split `images` into `band_count` octave bands, finest first. The low-pass part is dropped."""
    bands = []
    for _ in range(band_count):
        low_pass = resize_images(images, [math.ceil(length / 2) for length in images.shape[2:]])
        bands.append(images - resize_images(low_pass, images.shape[2:]))
        images = low_pass
    return bands


def collapse_pyramid(bands: list[Tensor]) -> Tensor:
    """Sum `bands` at the size of the first."""
    images = bands[-1]
    for band in bands[-2::-1]:
        images = band + resize_images(images, band.shape[2:])
    return images


def apply_smoothstep(values: Tensor, start: float, end: float) -> Tensor:
    """Map `values` smoothly to 0 at `start` and 1 at `end`, which may be the smaller."""
    fractions = ((values - start) / (end - start)).clamp(0, 1)
    return fractions.square() * (3 - 2 * fractions)
