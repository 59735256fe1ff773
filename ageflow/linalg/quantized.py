"""A matrix quantized to one byte per element, which supports products with float tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ageflow.linalg.batched import get_working_set_size
from ageflow.linalg.disk_matrix import DiskMatrix

_STEP_COUNT = 254
# With fewer rows in a tile, a product is bound by reading the other factor.
_MIN_TILE_ROWS = 256


@dataclass(frozen=True)
class QuantizedMatrix:
    """An `(N, D)` float32 matrix that is dequantized one tile at a time.

    Each row's range is divided into 255 levels, so a texture is rounded about as finely as its
    8-bit image. `factor @ matrix` and `factor @ matrix.mT` take one pass each.

    Attributes:
        levels: `(N, D)` int8.
        grids: `(N, 2)` each row's step between levels, and the value of its level 0.
    """

    levels: Tensor | DiskMatrix
    grids: Tensor
    transposed: bool = False

    @classmethod
    def zeros(
        cls, row_count: int, column_count: int, device: torch.device, *, on_disk: bool = False
    ) -> Self:
        """Create a matrix of zeros, on `device` or in a temporary file."""
        grids = torch.zeros(row_count, 2, device=device)
        if on_disk:
            return cls(DiskMatrix(row_count, column_count, device), grids)
        return cls(grids.new_zeros(row_count, column_count, dtype=torch.int8), grids)

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape[::-1] if self.transposed else self.levels.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.grids.dtype

    @property
    def device(self) -> torch.device:
        return self.grids.device

    @property
    def mT(self) -> Self:  # noqa: N802  (torch's name)
        return replace(self, transposed=not self.transposed)

    def transpose(self, *axes: int) -> Self:
        """Return `mT`, for modules that cannot use that attribute because they are exported."""
        return self.mT

    def __setitem__(self, rows: int | slice, values: Tensor) -> None:
        """Quantize a `(D,)` row or `(B, D)` consecutive rows. Threads may set disjoint rows."""
        minimum, maximum = values.amin(dim=-1, keepdim=True), values.amax(dim=-1, keepdim=True)
        step, midpoint = (maximum - minimum) / _STEP_COUNT, (maximum + minimum) / 2
        self.levels[rows] = (values - midpoint).div_(step.clamp(min=1e-30)).round_().to(torch.int8)
        self.grids[rows] = torch.cat([step, midpoint], dim=-1)

    def split(self, row_count: int) -> Iterator[Tensor]:
        """Yield the dequantized rows, `row_count` at a time."""
        for rows in _iterate_slices(len(self.grids), row_count):
            steps, midpoints = self.grids[rows].split(1, dim=1)
            yield self.levels[rows].to(self.dtype).mul_(steps).add_(midpoints)

    def __rmatmul__(self, factor: Tensor) -> Tensor:
        # All problems of a batch share the pass, as the rows of one factor.
        flat, (steps, midpoints) = factor.reshape(-1, factor.shape[-1]), self.grids.unbind(dim=1)
        product = flat.new_zeros(len(flat), self.shape[1])
        if self.transposed:
            for rows, columns, tile in self._iterate_tiles():
                product[:, rows].addmm_(flat[:, columns], tile.T)
            product.mul_(steps).addcmul_(flat.sum(dim=1, keepdim=True), midpoints)
        else:
            scaled = flat * steps
            for rows, columns, tile in self._iterate_tiles():
                product[:, columns].addmm_(scaled[:, rows], tile)
            product += flat @ midpoints[:, None]
        return product.view(*factor.shape[:-1], self.shape[1])

    def _iterate_tiles(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield the levels as floats, in a buffer that the next tile overwrites."""
        (row_count, column_count), tile_size = self.levels.shape, get_working_set_size(self.grids)
        tile_height = max(tile_size // column_count, _MIN_TILE_ROWS)
        buffer = self.grids.new_empty(min(tile_size, row_count * column_count))
        for rows in _iterate_slices(row_count, tile_height):
            levels = self.levels[rows]
            for columns in _iterate_slices(column_count, tile_size // tile_height):
                tile = levels[:, columns]
                yield rows, columns, buffer[: tile.numel()].view(tile.shape).copy_(tile)


def _iterate_slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
