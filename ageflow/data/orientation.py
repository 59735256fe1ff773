"""Converting points between an image's stored pixels and its upright pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Size = tuple[int, int]

# By EXIF orientation, the steps from stored to upright: transpose, then flip x, then flip y.
_STEPS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def get_stored_size(upright_size: Size, orientation: int) -> Size:
    """Return the stored width and height of an image with the EXIF `orientation`."""
    return upright_size[::-1] if _STEPS[orientation][0] else upright_size


def convert_to_upright(points: NDArray[Any], upright_size: Size, orientation: int) -> NDArray[Any]:
    """Map `(L, 2)` `points` from the stored to the upright pixels of an image."""
    transpose, *flips = _STEPS[orientation]
    points = points[:, ::-1] if transpose else points
    return np.where(flips, np.subtract(upright_size, 1) - points, points)


def convert_to_stored(points: NDArray[Any], upright_size: Size, orientation: int) -> NDArray[Any]:
    """Invert `convert_to_upright`."""
    transpose, *flips = _STEPS[orientation]
    points = np.where(flips, np.subtract(upright_size, 1) - points, points)
    return points[:, ::-1] if transpose else points
