"""Fixed-size thumbnails of textures, for duplicate and outlier detection."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from ageflow.appearance.front_end import FrontEnd

THUMBNAIL_SIZE = 64
_WINDOW_SIZE = 7
_CHUNK_SIZE = 4096


class TextureDownsampler:
    """Samples the textures of `front_end` on a coarse grid; for color, the green channel."""

    shape = THUMBNAIL_SIZE // 2, THUMBNAIL_SIZE // 2

    def __init__(self, front_end: FrontEnd) -> None:
        inside = front_end.warp.inside
        steps = (
            torch.linspace(0, len(inside) - 1, THUMBNAIL_SIZE, device=inside.device).round().long()
        )
        self._indices = front_end.get_frame_indices()[steps][:, steps]
        self._inside = inside[steps][:, steps]
        self._cells = (avg_pool2d(self._inside[None].float(), 2) == 1).float()
        steps = torch.arange(THUMBNAIL_SIZE // 2, device=inside.device)
        self._window = ((steps - steps[:, None]).abs() <= _WINDOW_SIZE // 2).float()

    def __call__(self, textures: Tensor) -> Tensor:
        """Map `(B, P)` textures to `(B, 32, 32)` thumbnails, zero outside the mesh."""
        samples = textures.index_select(1, self._indices.flatten()).view(-1, *self._indices.shape)
        return avg_pool2d(samples.float(), 2) * self._cells

    def compute_correlations(self, thumbnails: Tensor) -> Tensor:
        """Correlate the local contrast of each of `N` thumbnails with the mean of the others."""
        chunks = [self._compute_patterns(chunk) for chunk in thumbnails.split(_CHUNK_SIZE)]
        total = torch.stack([chunk.sum(dim=0) for chunk in chunks]).sum(dim=0)
        return torch.cat([(chunk * normalize(total - chunk, dim=1)).sum(dim=1) for chunk in chunks])

    def _compute_patterns(self, thumbnails: Tensor) -> Tensor:
        """Map thumbnails to `(B, 1024)` unit vectors of local contrast, which removes lighting."""
        window, cells = self._window, self._cells
        counts = (window @ cells @ window).clamp(min=1)
        detail = (thumbnails - window @ thumbnails @ window / counts) * cells
        contrast = (window @ detail.square() @ window / counts).sqrt()
        mean_contrast = detail.square().mean(dim=(1, 2), keepdim=True).sqrt()
        return normalize((detail / (contrast + mean_contrast + 1e-3)).flatten(1), dim=1, eps=1.0)
