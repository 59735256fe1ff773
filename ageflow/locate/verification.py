"""Verification of given landmarks against the pixels of their photo, in any landmark scheme."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from ageflow.data.photos import Photo, get_full_size, open_image
from ageflow.errors import AgeflowError
from ageflow.geometry.landmark_checks import check_landmarks_in_bounds
from ageflow.locate.verifier import crop_verification_patch, load_verifier

# The `Face.landmark_source` of landmarks that have passed a landmarker's own face check.
FOUND_BY_LANDMARKER = "found landmarks"

# Thresholds on the verifier's log-odds. In between, landmarks are a mismatch only if a rescaled
# copy of them scores clearly higher, so that a hard face raises no false alarm.
_REJECTED_BELOW, _ACCEPTED_ABOVE, _MARGIN = -4.0, 2.0, 4.0
# The scale factors to search: from 1/3 to 24 in steps of 4%, except those near 1.
_SCALES = [1.04**step for step in range(-28, 82) if abs(step) > 2]
# A better fit within this factor indicates imprecise landmarks, not a resized photo.
_MAX_IMPRECISE_SCALE = 1.15
_SEARCH_SIDE = 256
# A search for a rejected face only improves its message, so each call runs at most this many.
_MAX_OPTIONAL_SEARCHES = 4


def verify_landmarks(image: Image.Image, landmarks: Tensor) -> None:
    """Raise `AgeflowError` unless the `(L, 2)` CPU `landmarks` lie on a face in `image`."""
    check_landmarks_in_bounds(landmarks, *image.size)
    patches = crop_verification_patch(image, landmarks)[None]
    if mismatches := find_landmark_mismatches(patches, [image], [landmarks]):
        raise AgeflowError(mismatches[0])


@torch.no_grad()
def find_landmark_mismatches(
    patches: Tensor, photos: Sequence[Photo], landmarks: Sequence[Tensor]
) -> dict[int, str]:
    """Find the faces whose landmarks do not lie on a face. It runs on the CPU.

    Args:
        patches: `(B, 2, S, S)` results of `crop_verification_patch`.
        photos: The photo of each patch. Only a suspect's photo is read.
        landmarks: The `(L, 2)` landmarks of each patch, in the full-size photo.

    Returns:
        An error message for each mismatch, by index.
    """
    mismatches: dict[int, str] = {}
    scores = _score_patches(patches)
    for index in (scores < _ACCEPTED_ABOVE).nonzero()[:, 0].tolist():
        min_score = max(float(scores[index]), 0) + _MARGIN
        # A sideways photo is no mismatch if its landmarks are sideways too.
        rotated = torch.stack([patches[index].rot90(turns, [1, 2]) for turns in (1, 2, 3)])
        if _score_patches(rotated).max() > min_score:
            continue
        is_rejected = bool(scores[index] < _REJECTED_BELOW)
        is_searched = not is_rejected or len(mismatches) < _MAX_OPTIONAL_SEARCHES
        scale = _search_scale(photos[index], landmarks[index], min_score) if is_searched else None
        if scale and (is_rejected or max(scale, 1 / scale) > _MAX_IMPRECISE_SCALE):
            mismatches[index] = (
                f"does not match its landmarks: they fit the face when scaled by {scale:.2f}. "
                "Were they annotated on a resized copy?"
            )
        elif is_rejected:
            mismatches[index] = (
                "does not match its landmarks: they are not on a face. Were they annotated on "
                "another photo, or on a resized, cropped or rotated copy?"
            )
    return mismatches


def _score_patches(patches: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        scores: Tensor = load_verifier()(patches)
    return scores


def _search_scale(photo: Photo, landmarks: Tensor, min_score: float) -> float | None:
    """Return the best factor to scale `landmarks` by, if it scores above `min_score`."""
    try:
        with open_image(photo, min_side=_SEARCH_SIDE) as image:
            reduction = max(min(image.size) // _SEARCH_SIDE, 1)
            size, small = torch.tensor(get_full_size(image)), image.reduce(reduction).convert("L")
            zoom = image.width / reduction / size[0]
    except AgeflowError, OSError:  # The file has changed since its patch was cropped.
        return None
    scales = torch.tensor(_SCALES)
    candidates = scales.view(-1, 1, 1) * (landmarks + 0.5)
    is_inside = (candidates <= size).all(dim=2).float().mean(dim=1) >= 0.5
    patches = [crop_verification_patch(small, each * zoom - 0.5) for each in candidates[is_inside]]
    if not patches:
        return None
    score, best = _score_patches(torch.stack(patches)).max(dim=0)
    return float(scales[is_inside][best]) if score > min_score else None
