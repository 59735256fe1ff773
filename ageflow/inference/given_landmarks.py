"""Reading the landmarks that the caller gives for a photo, or that lie in a file beside it."""

import threading
from os import PathLike
from pathlib import Path

from torch import Tensor

from ageflow.data.landmarks import validate_landmarks
from ageflow.data.readers.landmark_finder import LandmarkFinder
from ageflow.errors import AgeflowError, add_error_context
from ageflow.geometry.landmark_checks import check_scheme
from ageflow.inference.requests import ImageRequest

# Without it, every worker would list a large directory before the first listing is cached.
_LISTING_LOCK = threading.Lock()


def read_given_landmarks(
    request: ImageRequest, finder: LandmarkFinder, reference: Tensor, *, has_landmarker: bool
) -> list[Tensor]:
    """Return the `(L, 2)` landmarks of each face, largest first; none if there is no usable file.

    Args:
        request: The photo. Its own landmarks take precedence over files that `finder` finds.
        finder: Finds landmark files. The first that fits the scheme is used.
        reference: The `(L, 2)` mean shape of the model's scheme, on the CPU.
        has_landmarker: Ignore a file in another scheme, unless the caller named it.
    """
    photo, given = request.photo, request.landmarks
    if given is not None and not isinstance(given, str | PathLike):
        with add_error_context("landmarks"):
            check_scheme(points := validate_landmarks(given), reference, "the model")
        return [points]
    files = [Path(given)] if given else []
    if not given and isinstance(photo, Path):
        with _LISTING_LOCK:
            files = finder.find_files(photo)
    is_optional = has_landmarker and not (given or finder.file or finder.directory)
    errors = []
    for file in files:
        # An XML file beside a photo usually belongs to another program.
        ignore_error = is_optional and file.suffix.lower() == ".xml"
        try:
            records = finder.find_records(file, photo)
            shapes = [record.resolve_landmarks(photo) for record in records]
            ignore_error = is_optional
            for record, points in zip(records, shapes, strict=True):
                with add_error_context(record.source):
                    check_scheme(points, reference, "the model")
            if shapes:
                return sorted(shapes, key=lambda points: -float(points.std(dim=0).prod()))
        except AgeflowError as error:
            errors += [] if ignore_error else [error]
    if errors:
        raise errors[0]
    return []
