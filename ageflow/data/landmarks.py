"""Reading, validating and writing landmarks in every supported format."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ageflow.data.formats import dlib_xml, ljson, pts, tem, tps, utkface_list
from ageflow.data.formats.record import LandmarkRecord, Polylines
from ageflow.data.orientation import (
    convert_to_stored,
    convert_to_upright,
    get_stored_size,
)
from ageflow.data.photos import Photo, read_image_size, read_orientation
from ageflow.data.readers.paths import get_relative_name
from ageflow.data.text import decode_text_file
from ageflow.errors import AgeflowError, add_error_context
from ageflow.utils.files import write_atomically

type Landmarks = str | PathLike[str] | ArrayLike | Tensor

MAX_LANDMARKS = 10_000
_MAX_COORDINATE = 1e6

WRITABLE_FORMATS = {".pts": pts, ".tem": tem, ".ljson": ljson, ".tps": tps, ".xml": dlib_xml}
READABLE_FORMATS = WRITABLE_FORMATS | {".txt": utkface_list}
MULTI_IMAGE_FORMATS = {".tps", ".xml", ".txt"}


def read_landmark_records(path: Path) -> list[LandmarkRecord]:
    """Read every record of the landmark file at `path`. Its suffix selects the format."""
    with add_error_context(path):
        if (suffix := path.suffix.lower()) not in READABLE_FORMATS:
            raise AgeflowError(
                f"is not a landmark file: the suffix must be one of {', '.join(READABLE_FORMATS)}"
            )
        text = decode_text_file(path, limit_mb=500 if suffix in MULTI_IMAGE_FORMATS else 10)
        if not text.strip():
            raise AgeflowError("is empty")
        records: list[LandmarkRecord] = READABLE_FORMATS[suffix].parse_records(text)
        return records


def resolve_landmarks(record: LandmarkRecord, image: Photo) -> Tensor:
    """Return the validated `(L, 2)` landmarks of `record` in the pixels of the upright `image`."""
    if record.error:
        raise AgeflowError(record.error)
    points = np.reshape(record.points, (-1, 2))
    if record.y_up or record.size or record.ignores_exif:
        with add_error_context("its image"):
            size = read_image_size(image)
            orientation = read_orientation(image) if record.ignores_exif else 1
        stored_size = get_stored_size(size, orientation)
        if record.size not in {None, size, stored_size}:
            raise AgeflowError(
                "does not match its image: it was annotated at {} x {} pixels, and the "
                "image has {} x {}".format(*record.size or (), *stored_size)
            )
        # A file that states the upright size comes from a tool that applied the orientation.
        if record.size in {None, stored_size}:
            points = convert_to_upright(points, size, orientation)
        if record.y_up:
            points[:, 1] = size[1] - points[:, 1]
    return _validate_points(points)


def validate_landmarks(array: ArrayLike | Tensor) -> Tensor:
    """Validate an `(L, 2)` `array` of `(x, y)`, and return it as a float32 tensor."""
    with add_error_context("landmarks"):
        try:
            values = array.numpy(force=True) if isinstance(array, Tensor) else array
            points = np.asarray(values, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise AgeflowError("are not an array of numbers") from error
        return _validate_points(points)


def read_template_lines(path: Path) -> Polylines:
    """Read the polylines of the `.tem` file at `path`, as lists of 0-based point indices."""
    return next((record.lines for record in read_landmark_records(path)), [])


def write_landmarks(
    path: str | PathLike[str],
    faces: Sequence[tuple[Path | None, Tensor]],
    lines: Sequence[Sequence[int]] = (),
) -> None:
    """Write a landmark file.

    Args:
        path: The output file. Its suffix selects the format.
        faces: Pairs of an image path and `(L, 2)` landmarks. `.tps` and `.xml` hold any number,
            and need the image paths. The other formats hold one face.
        lines: The template's polylines as point indices, for `.tem` and `.ljson`.
    """
    path, polylines = Path(path), [list(map(int, line)) for line in lines]
    with add_error_context(path):
        if (suffix := path.suffix.lower()) not in WRITABLE_FORMATS:
            raise AgeflowError(f"the suffix must be one of {', '.join(WRITABLE_FORMATS)}")
        records = []
        for image_path, landmarks in faces:
            points = validate_landmarks(landmarks).numpy()
            if any(not 0 <= index < len(points) for line in polylines for index in line):
                raise AgeflowError(f"lines must hold point indices from 0 to {len(points) - 1}")
            if image_path and suffix in MULTI_IMAGE_FORMATS:
                records.append(_build_image_record(points, Path(image_path), path))
            else:
                records.append(LandmarkRecord(points.tolist(), lines=polylines))
        text = WRITABLE_FORMATS[suffix].format_records(records)
    write_atomically(path, text)


def _build_image_record(points: NDArray[Any], image_path: Path, path: Path) -> LandmarkRecord:
    """Build the record of `image_path` for the multi-image file at `path`."""
    with add_error_context(image_path):
        size = read_image_size(image_path)
        orientation = read_orientation(image_path) if path.suffix.lower() == ".xml" else 1
    name = get_relative_name(image_path.parent.resolve() / image_path.name, path.parent.resolve())
    points = convert_to_stored(points, size, orientation)
    return LandmarkRecord(points.tolist(), name, size=get_stored_size(size, orientation))


def _validate_points(points: NDArray[Any]) -> Tensor:
    if points.ndim != 2 or points.shape[1] != 2:
        raise AgeflowError(f"the shape is {points.shape}, not (L, 2)")
    if not 3 <= len(points) <= MAX_LANDMARKS:
        raise AgeflowError(f"has {len(points)} points, and a face needs 3 to {MAX_LANDMARKS}")
    if not (is_valid := np.abs(points) < _MAX_COORDINATE).all():
        index = int(is_valid.all(axis=1).argmin())
        raise AgeflowError(f"point {index + 1} is not a position: {points[index].tolist()}")
    if (extent := np.ptp(points, axis=0).max()) == 0:
        raise AgeflowError("all its points are equal")
    if extent <= 2:
        raise AgeflowError(f"its points span only {extent:.2g} px: they must be in pixels")
    return torch.from_numpy(points.astype(np.float32))
