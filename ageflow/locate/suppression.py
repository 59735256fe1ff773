"""Batched non-maximum suppression with box voting, in exportable tensor operations."""

import torch
from torch import Tensor

# Hair and collars score up to 0.85, so a lower score counts only for a face that is at least
# `LARGE_FACE_RATIO` of the image's shorter side wide.
MIN_SCORE, CONFIDENT_SCORE, LARGE_FACE_RATIO = 0.7, 0.86, 0.4
MAX_LEADERS = 256


def merge_candidates(
    candidates: Tensor,
    shorter_sides: Tensor,
    max_leaders: int = MAX_LEADERS,
    confident_score: float = CONFIDENT_SCORE,
    large_face_ratio: float = LARGE_FACE_RATIO,
) -> tuple[Tensor, Tensor]:
    """Merge the candidates of each face, as greedy suppression in score order does.

    A candidate suppresses those of lower score where half of the smaller box lies in the larger.
    Its face is the mean of those among them with an intersection over union of 0.5 or more.

    Args:
        candidates: `(B, N, 15)` rows of `CandidateDetector`, in descending order of score. Padding
            rows are zero.
        shorter_sides: `(B,)` the shorter side of each image.
        max_leaders: Only the first `K = min(N, max_leaders)` candidates can start a face, which
            bounds the memory by `B * K * N`.
        confident_score: The score from which a face of any size is accepted.
        large_face_ratio: The width, relative to the shorter side, from which any score is.

    Returns:
        `(B, K, 15)` faces with their best score, which is 0 for rows that hold no face; and a
        `(B, N)` mask of the candidates that remain for another call, empty if `N <= K`.
    """
    leaders = candidates[:, :max_leaders]
    low = torch.maximum(leaders[:, :, None, :2], candidates[:, None, :, :2])
    high = torch.minimum(leaders[:, :, None, 2:4], candidates[:, None, :, 2:4])
    sides = (high - low).clamp(min=0)
    intersections = sides[..., 0] * sides[..., 1]
    widths = candidates[..., 2] - candidates[..., 0]
    areas = (widths * (candidates[..., 3] - candidates[..., 1])).unsqueeze(1)
    leader_areas = areas[:, 0, :max_leaders, None]
    ranks = torch.arange(candidates.shape[1], device=candidates.device)
    is_valid = candidates[..., 14] > 0
    overlaps = (2 * intersections >= torch.minimum(leader_areas, areas)) & is_valid.unsqueeze(1)
    suppresses = (overlaps & (ranks[:max_leaders, None] < ranks))[..., :max_leaders].to(areas.dtype)
    # Each iteration settles one more link in a chain of boxes that suppress one another.
    is_kept = is_valid[:, :max_leaders]
    for _ in range(8):
        suppressor_counts = (is_kept.to(areas.dtype).unsqueeze(1) @ suppresses).squeeze(1)
        is_kept = is_valid[:, :max_leaders] & (suppressor_counts == 0)
    claims = overlaps & is_kept.unsqueeze(2)
    claim_counts = claims.to(areas.dtype).cumsum(dim=1)
    votes = claims & (claim_counts == 1) & (3 * intersections >= leader_areas + areas)
    weights = votes.to(areas.dtype)
    points = weights @ candidates[..., :14] / weights.sum(dim=2, keepdim=True).clamp(min=1)
    is_large = widths[:, :max_leaders] >= large_face_ratio * shorter_sides.unsqueeze(1)
    is_face = is_kept & (is_large | (leaders[..., 14] >= confident_score))
    scores = (leaders[..., 14] * is_face.to(areas.dtype)).unsqueeze(2)
    is_remaining = is_valid & (claim_counts.sum(dim=1) == 0) & (ranks >= max_leaders)
    return torch.cat([points, scores], dim=2), is_remaining
