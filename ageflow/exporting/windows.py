"""Square windows around several faces of one image, without a copy of the image for each."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from ageflow.exporting.dynamic_sizes import get_image_size, to_size


def build_mipmap(pixels: Tensor, image: Tensor, level_count: int = 6) -> Tensor:
    """Concatenate the pixels of an image and of its repeated halvings, as `(N, 3)` uint8.

    The halvings are of a copy that is padded to a multiple of the coarsest level's scale.

    Args:
        pixels: The `(H, W, 3)` uint8 image.
        image: The same as `(1, 3, H, W)` floats.
        level_count: The number of levels, with the image itself.
    """
    levels = [pixels.flatten(0, 1)]
    multiple = 1 << (level_count - 1)
    blocks = (get_image_size(image) / multiple).ceil()
    width, height = multiple * to_size(blocks[0]), multiple * to_size(blocks[1])
    image = pad(image, [0, width - image.shape[3], 0, height - image.shape[2]], mode="replicate")
    for _ in range(level_count - 1):
        image = avg_pool2d(image, 2)
        levels.append((image[0].flatten(1).t() + 0.5).to(torch.uint8))
    return torch.cat(levels)


def extract_windows(
    mipmap: Tensor,
    size: Tensor,
    outlines: Tensor,
    min_scales: Tensor,
    max_pixels: int = 8_000_000,
    level_count: int = 6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Copy a window around each outline from the finest level that fits. Edge pixels repeat.

    Args:
        mipmap: The result of `build_mipmap`.
        size: The image's `(2,)` width and height.
        outlines: `(F, n, 2)` points that each window must contain.
        min_scales: `(F,)` the minimum number of image pixels per window pixel.
        max_pixels: The limit for all windows together, which bounds the memory.
        level_count: As in `build_mipmap`.

    Returns:
        `(F, 3, S, S)` windows in [0, 1], their `(F, 1, 2)` corners in the image, and their
        `(F, 1, 1)` scales, which are powers of 2.
    """
    low, high = outlines.amin(dim=1), outlines.amax(dim=1)
    extents = (high - low).amax(dim=1)
    max_side = (max_pixels / torch.ones_like(extents).sum()).sqrt()
    levels = torch.maximum(min_scales, extents / max_side).log2().ceil().clamp(0, level_count - 1)
    scales = (2.0**levels).round().unsqueeze(1)
    side = to_size(((extents / scales[:, 0]).amax(0).ceil() + 6).clamp(max=4096), 2, 4096)
    corners = (low / scales).floor() - 2

    all_scales = (2.0 ** torch.arange(level_count, dtype=size.dtype, device=size.device)).round()
    padded_size = (size / all_scales[-1]).ceil() * all_scales[-1]
    all_sizes = torch.cat([size[None], padded_size / all_scales[1:, None]]).long()
    pixel_counts = all_sizes[:, 0] * all_sizes[:, 1]
    offsets = (pixel_counts * (all_scales < scales).long()).sum(dim=1, keepdim=True)
    level_sizes = all_sizes.index_select(0, levels.long())
    coordinates = (corners.long().unsqueeze(2) + torch.arange(side, device=size.device)).clamp(
        min=0
    )
    xs, ys = torch.minimum(coordinates, level_sizes.unsqueeze(2) - 1).unbind(1)
    indices = (ys * level_sizes[:, :1] + offsets).unsqueeze(2) + xs.unsqueeze(1)
    pixels = mipmap.index_select(0, indices.flatten()).view(outlines.shape[0], side, side, 3)
    windows = pixels.permute(0, 3, 1, 2).to(size.dtype) / 255
    return windows, (corners * scales).unsqueeze(1), scales.unsqueeze(1)
