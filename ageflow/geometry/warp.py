"""The piecewise-affine warp of faces onto a reference mesh."""

from typing import Self

import torch
from kornia.geometry.transform import remap
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]

from ageflow.geometry.mesh import Mesh, triangulate_shape
from ageflow.linalg.batched import create_placeholder_buffer
from ageflow.linalg.fitted_module import FittedModule

# A face up to this size is sampled without a filter, as stored models expect: FG-NET's photos
# reach 772 pixels.
MAX_UNFILTERED_EXTENT = 780
# A larger face is filtered to the frame's resolution, but to no less than this. A coarser frame
# then sees a large photo as it sees a small, unfiltered copy.
_MIN_FILTERED_EXTENT = 340
_RUN_LENGTH = 64


class PiecewiseAffineWarp(FittedModule):
    """Samples images at the points that correspond to the `P` pixels inside a mesh.

    Sampling is bilinear, and a point outside the image takes the nearest border pixel's value.
    A face larger than `MAX_UNFILTERED_EXTENT` pixels is anti-aliased by a box filter.

    Pixels are stored in `R` runs of equal length that each lie in one triangle. A sampling map
    then needs one gather per run, not per pixel, which is several times as fast.
    """

    def __init__(self) -> None:
        super().__init__()
        # TorchScript reads attributes, but no global constant.
        self.max_unfiltered_extent = MAX_UNFILTERED_EXTENT
        self.min_filtered_extent = _MIN_FILTERED_EXTENT
        self.inside = create_placeholder_buffer()  # (size, size) mask of the P pixels
        self.run_corners = create_placeholder_buffer()  # (R, 3) landmark indices
        self.run_weights = create_placeholder_buffer()  # (3, R, run length), zero in the padding
        self.places = create_placeholder_buffer()  # (P,) indices into the flattened runs

    def fit(self, reference: Tensor | Mesh, size: int = 340) -> Self:
        """Precompute the sampling tables.

        Args:
            reference: The `(L, 2)` shape to warp onto, in any units, or its mesh.
            size: The side of the frame that a shape is scaled to fill, in pixels.
        """
        mesh = reference if isinstance(reference, Mesh) else triangulate_shape(reference, size)
        pixel_counts = mesh.pixel_triangles.bincount(minlength=len(mesh.triangles))
        run_counts = (pixel_counts + _RUN_LENGTH - 1) // _RUN_LENGTH
        padding = run_counts * _RUN_LENGTH - pixel_counts
        rank = mesh.pixel_triangles.argsort(stable=True).argsort()
        self.places = rank + (padding.cumsum(0) - padding)[mesh.pixel_triangles]
        self.run_corners = mesh.triangles.repeat_interleave(run_counts, dim=0)
        weights = mesh.pixel_weights.new_zeros(3, len(self.run_corners) * _RUN_LENGTH)
        weights[:, self.places] = mesh.pixel_weights.T
        self.run_weights = weights.unflatten(1, (-1, _RUN_LENGTH))
        self.inside = mesh.inside
        return self if isinstance(reference, Mesh) else self.to(reference.device)

    def forward(self, images: Tensor, landmarks: Tensor) -> Tensor:
        """Warp `(B, C, H, W)` images with `(B, L, 2)` landmarks to `(B, C, P)` pixels."""
        landmarks = landmarks.to(images.dtype)
        # Normalizing commutes with interpolation, and there are far fewer landmarks than pixels.
        x = (landmarks[..., 0] + 0.5) / images.shape[3]
        y = (landmarks[..., 1] + 0.5) / images.shape[2]
        points = (2 * torch.stack([x, y], dim=-1) - 1).unsqueeze(1)
        # This test spares small images a device synchronization.
        if _may_be_larger(images, self.max_unfiltered_extent):
            widths = self._compute_filter_widths(images, landmarks)
            points = points + _compute_tap_offsets(widths).unsqueeze(2)
        corners = points[:, :, self.run_corners].unsqueeze(5).unbind(3)
        weights = self.run_weights.to(images.dtype).unsqueeze(2).unbind(0)
        maps = (
            (corners[0] * weights[0])
            .addcmul_(corners[1], weights[1])
            .addcmul_(corners[2], weights[2])
        )
        # kornia interleaves the two maps, which torch does three times as fast from such views.
        map_x, map_y = maps.flatten(1, 2).unbind(2)
        runs: Tensor = remap(
            images,
            map_x,
            map_y,
            padding_mode="border",
            align_corners=False,
            normalized_coordinates=True,
        )
        runs = runs.unflatten(2, [points.shape[1], self.run_corners.shape[0]]).flatten(3)
        runs = (
            runs.mean(dim=2)
            if _may_be_larger(images, self.max_unfiltered_extent)
            else runs[:, :, 0]
        )
        return runs.gather(2, self.places.expand(runs.shape[0], runs.shape[1], -1))

    def _compute_filter_widths(self, images: Tensor, landmarks: Tensor) -> Tensor:
        """Return `(B, 2)` normalized widths, which rise continuously from 0 with size."""
        x, y = landmarks.detach().clamp(min=0).unbind(2)
        visible = torch.stack([x.clamp(max=images.shape[3]), y.clamp(max=images.shape[2])], dim=2)
        extents = (visible.amax(dim=1) - visible.amin(dim=1)).amax(dim=1)
        ramp = (10 * (extents / self.max_unfiltered_extent - 1)).clamp(0, 1)
        widths = 2 * ramp * extents / max(self.inside.shape[0], self.min_filtered_extent)
        return torch.stack([widths / images.shape[3], widths / images.shape[2]], dim=1)

    def to_frame(self, pixels: Tensor) -> Tensor:
        """Scatter `(..., P)` pixels into `(..., size, size)` images, zero outside the mesh."""
        frame = pixels.new_zeros(*pixels.shape[:-1], *self.inside.shape)
        return frame.masked_scatter(self.inside, pixels)


def _may_be_larger(images: Tensor, extent: int) -> bool:
    # TorchScript omits the code under exactly this condition.
    if not is_scripting():  # noqa: SIM102
        if torch.compiler.is_exporting():
            return True
    return max(images.shape[2], images.shape[3]) > extent


def _compute_tap_offsets(widths: Tensor) -> Tensor:
    """Spread 4 x 4 taps over `(B, 2)` filter widths, or 1 tap if all are 0: `(B, taps, 2)`.

    The tap count depends on the data. Unlike a branch, that exports to every format.
    """
    taps = torch.arange(16, device=widths.device)
    taps = taps[(taps == 0) | (widths.sum() > 0)]
    if not is_scripting():
        torch._check(taps.shape[0] > 0)
    return (torch.stack([taps % 4, taps // 4], dim=1) - 1.5) / 4 * widths.unsqueeze(1)
