"""Geometric validation of landmarks against a landmark scheme and the image bounds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ageflow.errors import AgeflowError
from ageflow.geometry.procrustes import compute_procrustes_distance

# Procrustes distances from FG-NET's mean: its own faces reach 0.33, iBUG's 68 points start at 0.64.
_MAX_SHAPE_DISTANCE = 0.5


def check_scheme(landmarks: Tensor, reference: Tensor, reference_name: str) -> None:
    """Raise `AgeflowError` if `(L, 2)` landmarks differ from `reference` in count or order."""
    if mismatches := find_scheme_mismatches([landmarks], reference, reference_name):
        raise AgeflowError(mismatches[0])


def find_scheme_mismatches(
    shapes: Sequence[Tensor], reference: Tensor, reference_name: str
) -> dict[int, str]:
    """Find the shapes that are not in the landmark scheme of `reference`.

    Args:
        shapes: Landmarks, each `(n, 2)`.
        reference: The `(L, 2)` mean shape of the scheme.
        reference_name: The origin of `reference`, for messages.

    Returns:
        An error message for each mismatch, by index into `shapes`.
    """
    mismatches = {
        index: f"has {len(shape)} points, against {len(reference)} in {reference_name}"
        for index, shape in enumerate(shapes)
        if len(shape) != len(reference)
    }
    comparable = [reference if index in mismatches else shape for index, shape in enumerate(shapes)]
    distances = compute_procrustes_distance(torch.stack(comparable), reference)
    for index in (distances > _MAX_SHAPE_DISTANCE).nonzero()[:, 0].tolist():
        if compute_procrustes_distance(shapes[index].flip(-1), reference) <= _MAX_SHAPE_DISTANCE:
            cause = "they are a mirror image, as when written (y, x) instead of (x, y)"
        else:
            cause = "they are in another scheme or order, or inaccurate"
        mismatches[index] = f"its points do not fit the mean shape of {reference_name}: {cause}"
    return dict(sorted(mismatches.items()))


def check_landmarks_in_bounds(landmarks: Tensor, width: int, height: int) -> None:
    """Raise `AgeflowError` if more than half of `(L, 2)` CPU landmarks lie outside the image.

    Fewer are allowed, since the image border can truncate a face.
    """
    points = landmarks.numpy()
    outside_count = int(((points < -1) | (points > (width, height))).any(axis=1).sum())
    if outside_count > len(points) / 2:
        raise AgeflowError(
            f"does not match its landmarks: {outside_count} of {len(points)} lie outside its "
            f"{width} x {height} pixels. Were they annotated on a resized copy?"
        )
