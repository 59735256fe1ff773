"""Face detection in one image of any size, in operations that every export format supports."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from ageflow.exporting.dynamic_sizes import get_image_size, to_size
from ageflow.locate import pyramid
from ageflow.locate.suppression import CONFIDENT_SCORE, MIN_SCORE, merge_candidates
from ageflow.locate.yunet import CandidateDetector

# A graph has a fixed number of levels. These match `Pyramid` up to 16,000 pixels a side.
_LEVEL_COUNT = 4
# Suppression compares every pair of candidates. A face has about 20.
_MAX_CANDIDATES = 2048


class ImageDetector(nn.Module):
    """Searches the levels of `Pyramid`, as `Detector` does, but without tiles or rotations.

    A level that `Detector` would skip shrinks to the network's smallest input, and is masked.

    Args:
        network: The detector's network.
        min_face_size: The width in pixels of the smallest face to search for.
    """

    def __init__(self, network: CandidateDetector, min_face_size: int) -> None:
        super().__init__()
        self.network = network
        # TorchScript reads attributes, but no global constants.
        self.finest_scale = min(pyramid.MIN_DETECTABLE_WIDTH / min_face_size, 1.0)
        self.coarsest_side, self.level_ratio = pyramid.COARSEST_SIDE, pyramid.LEVEL_RATIO
        self.final_side, self.padded_side = pyramid.FINAL_LEVEL_SIDE, pyramid.PADDED_LEVEL_SIDE
        self.min_score, self.confident_score = MIN_SCORE, CONFIDENT_SCORE
        self.level_count, self.max_candidates = _LEVEL_COUNT, _MAX_CANDIDATES

    def forward(self, image: Tensor) -> Tensor:
        """Detect in a `(1, 3, H, W)` uint8 image.

        Returns:
            `(N, 15)` rows of `CandidateDetector`, N >= 1. A row without a face has a score of 0.
        """
        size = get_image_size(image)
        ratio = (size.amax(0) * self.finest_scale / self.coarsest_side).clamp(min=1.0)
        step_count = (ratio.log() / torch.full_like(ratio, self.level_ratio).log() - 1e-5).ceil()
        step_count = step_count.clamp(max=self.level_count - 1)
        level, is_complete = image, torch.zeros_like(ratio, dtype=torch.bool)
        candidates: list[Tensor] = []
        for index in range(self.level_count):
            step = step_count - index
            is_active = (step >= 0) & ~is_complete
            side = self.coarsest_side * ratio ** (step.clamp(min=0) / step_count.clamp(min=1))
            level_size = (size * (side / size.amax(0)) * is_active).round().clamp(min=1)
            level = _resize_image(level, level_size)
            rows = self._detect_faces(level, level_size, size / level_size, 0) * is_active
            is_final = level_size.amin(0) <= self.final_side
            is_complete = is_complete | (is_final & (rows[:, 14].amax(0) >= self.confident_score))
            candidates.append(rows)
        faces = self._merge_detections(torch.cat(candidates), size)

        is_active = faces[:, 14].amax(0) == 0
        scale, margin = size.amax(0) / self.padded_side, self.padded_side // 2
        level_size = (size / scale * is_active).round().clamp(min=1)
        # An inactive level reads a single pixel instead of the whole image.
        source_size = (size * is_active).clamp(min=1)
        source = image.narrow(3, 0, to_size(source_size[0])).narrow(2, 0, to_size(source_size[1]))
        level = pad(_resize_image(source, level_size), [margin] * 4, mode="replicate")
        rows = (
            self._detect_faces(level, level_size + 2 * margin, scale.expand(2), margin) * is_active
        )
        return torch.cat([faces, self._merge_detections(rows, size)])

    def _detect_faces(self, level: Tensor, size: Tensor, scale: Tensor, margin: int) -> Tensor:
        """Return the `(P, 15)` candidates of a `level` of `size`, in image coordinates."""
        blocks = (size / 32).ceil().clamp(min=2)
        width, height = 32 * to_size(blocks[0], 2), 32 * to_size(blocks[1], 2)
        padded = pad(level, [0, width - level.shape[3], 0, height - level.shape[2]])
        rows: Tensor = self.network(padded)[0]
        return torch.cat([(rows[:, :14] - margin) * scale.repeat(7), rows[:, 14:]], dim=1)

    def _merge_detections(self, candidates: Tensor, size: Tensor) -> Tensor:
        is_candidate = candidates[:, 14] > self.min_score
        count = to_size(is_candidate.sum().clamp(1, self.max_candidates), 1, self.max_candidates)
        # Sorting only the rows above the threshold, and one row of padding, is much faster.
        rows = pad(candidates.index_select(0, is_candidate.nonzero()[:, 0]), [0, 0, 0, 1])
        rows = rows.index_select(0, rows[:, 14].argsort(descending=True).narrow(0, 0, count))
        return merge_candidates(rows[None], size.amin(0)[None], self.max_candidates)[0][0]


def _resize_image(image: Tensor, size: Tensor) -> Tensor:
    height, width = to_size(size[1]), to_size(size[0])
    # Converting here frees the float copy of a large image before the network runs.
    resized: Tensor = interpolate(image.float(), [height, width], mode="bilinear", antialias=True)
    return resized
