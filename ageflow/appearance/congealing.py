"""Joint alignment of images by optical flow, so that their wrinkles reinforce each other."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from ageflow.appearance.filters import blur_images, resize_images

# For each iteration, the frame's downsampling factor and the scale of the aligned detail in pixels.
_SCHEDULE = [(2, 4), (2, 4), (2, 3), (2, 3), (2, 2), (2, 2), (2, 1.5), (1, 2), (1, 1.5), (1, 1.5)]
_WINDOW_SIGMA, _FLOW_SIGMA, _DAMPING, _STEP_SIZE = 4, 1.5, 0.03, 1.5
_CHUNK_SIZE = 8


def congeal_images(images: Tensor, weights: Tensor) -> Tensor:
    """Warp `(N, 1, S, S)` `images` towards their mean by damped Lucas-Kanade steps.

    Args:
        weights: `(N, 1, S, S)` pixel weights in that mean.

    Returns:
        The `(1, 1, S, S)` weighted mean of the warped images.
    """
    flows = list(images.new_zeros(len(images), 2, 2, 2).split(_CHUNK_SIZE))
    for factor, sigma in _SCHEDULE:
        size = images.shape[-1] // factor
        details = []
        for chunk, flow in zip(images.split(_CHUNK_SIZE), flows, strict=True):
            small = chunk if factor == 1 else resize_images(chunk, size)
            details.append(_normalize_detail(_apply_flow(small, flow), sigma))
        mean = (torch.cat(details) * weights[..., ::factor, ::factor]).mean(dim=0, keepdim=True)
        template = _normalize_detail(mean, sigma)
        dy, dx = torch.gradient(template, dim=(2, 3))
        xx, xy, yy = (blur_images(each, _WINDOW_SIGMA) for each in (dx * dx, dx * dy, dy * dy))
        xx, yy = xx + _DAMPING, yy + _DAMPING
        for index, detail in enumerate(details):
            x, y = (blur_images((template - detail) * each, _WINDOW_SIGMA) for each in (dx, dy))
            step = torch.cat([yy * x - xy * y, xx * y - xy * x], dim=1) / (xx * yy - xy * xy)
            flow = _resize_flow(flows[index], size) + _STEP_SIZE * step * 2 / size
            flows[index] = blur_images(flow, _FLOW_SIGMA)
        # A zero mean flow keeps the result in the original frame.
        drift = torch.cat(flows).mean(dim=0)
        flows = [flow - drift for flow in flows]
    warped = _apply_flow(images, torch.cat(flows), "bicubic")
    return (warped * weights).sum(dim=0, keepdim=True) / weights.sum(dim=0).clamp(min=1e-3)


def _normalize_detail(images: Tensor, sigma: float) -> Tensor:
    detail = images - blur_images(images, sigma)
    return detail / (blur_images(detail.square(), 1.5 * sigma) + 1e-4).sqrt()


def _resize_flow(flow: Tensor, size: int) -> Tensor:
    return flow if flow.shape[-1] == size else resize_images(flow, size)


def _apply_flow(images: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    identity = affine_grid(torch.eye(2, 3)[None].to(images), [1, *images.shape[1:]], False)
    grid = identity + _resize_flow(flow, images.shape[-1]).permute(0, 2, 3, 1)
    return grid_sample(images, grid, mode, "border", align_corners=False)
