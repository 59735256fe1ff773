"""Loading and validating a data set for training or evaluation."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from ageflow.appearance.front_end import FrontEnd
from ageflow.config.data import DataConfig
from ageflow.config.schema import Config
from ageflow.config.validation import call_with_config
from ageflow.data.faces import Face, FaceCollection
from ageflow.data.readers.dataset import read_source
from ageflow.data.readers.sources import merge_sources
from ageflow.data.synthetic import synthetic_faces
from ageflow.errors import AgeflowError, ErrorCollector
from ageflow.utils.device import CPU
from ageflow.validation.images import (
    SKIP_HINT,
    ErrorsByIndex,
    extract_textures,
    find_image_errors,
    find_scheme_errors,
)
from ageflow.validation.thumbnails import THUMBNAIL_SIZE

type DataPaths = str | PathLike[str] | Sequence[str | PathLike[str]] | None

NO_LANDMARKS = (
    "no photo has landmarks: put a .pts, .tem or .ljson file beside each, or name a file or "
    "directory of them with --landmarks. To predict them, name a model with --landmarker"
)


def load_data(path: DataPaths, config: Config) -> FaceCollection:
    """Load a labeled data set.

    Args:
        path: A directory, a manifest or a multi-image landmark file, or a list of them. None
            gives synthetic faces.
        config: The run's configuration.

    Raises:
        AgeflowError: With every invalid row, unless `data.skip_bad_rows` is set.
    """
    has_landmarker = bool(config.landmarker.model or config.trained.model)
    can_annotate = has_landmarker or config.landmarker.train
    data = read_dataset(path, config.data, can_annotate=can_annotate, has_landmarker=has_landmarker)
    description = ", ".join(map(str, _list_paths(path))) or "the data"
    data.name = config.data.name
    if data.unannotated and not can_annotate:
        raise AgeflowError(f"{data.unannotated[0].dataset or description}: {NO_LANDMARKS}")
    # Otherwise the images are validated while they are warped, and decoded only once.
    if data.problems or config.data.skip_bad_rows or can_annotate:
        validate_images(data)
    if data.problems and not config.data.skip_bad_rows:
        with ErrorCollector(SKIP_HINT) as collector:
            collector.messages += dict.fromkeys(data.problems)
    # Distillation also trains on unlabeled faces.
    has_teacher = bool(config.tuning and config.tuning.teacher)
    if not has_teacher and any(map(_has_labels, all_faces := data.faces + data.unannotated)):
        data.left_out["no labels"] = sum(not _has_labels(face) for face in all_faces)
        data.unlabeled = [face for face in data.faces if not _has_labels(face)]
        data.faces = list(filter(_has_labels, data.faces))
        data.unannotated = list(filter(_has_labels, data.unannotated))
    if not data.faces and not data.unannotated:
        reasons = ", ".join(f"{reason}: {count}" for reason, count in (+data.left_out).items())
        raise AgeflowError(f"{description}: no photo is left ({reasons})")
    return data


def _has_labels(face: Face) -> bool:
    return (face.age, face.age_range, face.gender) != (None, None, None)


def read_dataset(
    path: DataPaths, config: DataConfig, *, can_annotate: bool = False, has_landmarker: bool = False
) -> FaceCollection:
    """Read each source in `path` as `read_source` does, and check the landmark scheme."""
    paths = _list_paths(path)
    if config.weights is not None and len(config.weights) != (len(paths) or 1):
        raise AgeflowError(
            f"data.weights needs one weight per --data source: got {len(config.weights)} "
            f"for {len(paths)}"
        )
    if not paths:
        faces = call_with_config("data.synthetic", synthetic_faces, config.synthetic)
        note = "These are synthetic faces: they show that the code runs, not how accurate it is."
        return FaceCollection(
            [f for f in faces if config.includes_age(f.age)], "synthetic faces", [note]
        )
    sources = [
        read_source(each, config, can_annotate=can_annotate, has_landmarker=has_landmarker)
        for each in paths
    ]
    weights = config.weights or [1.0] * len(paths)
    data = merge_sources(paths, sources, weights) if len(paths) > 1 else sources[0]
    if data.faces:
        data.faces = _exclude_faces(find_scheme_errors(data.faces), data.faces, data)
    return data


def _list_paths(path: DataPaths) -> list[Path]:
    return list(map(Path, [path] if isinstance(path, str | PathLike) else path or []))


def validate_images(
    data: FaceCollection, device: torch.device = CPU, batch_size: int | None = None
) -> tuple[list[int], Tensor]:
    """Decode the images of `data`, and move the faces that have an error to `data.invalid`.

    The faces are warped on `device`, in batches of `batch_size`.

    Returns:
        For each remaining face, its near-duplicate group and its correlation with the mean texture.
    """
    data.problems += find_image_errors(data.invalid).values()
    data.unannotated = _exclude_faces(find_image_errors(data.unannotated), data.unannotated, data)
    if not data.faces:
        return [], torch.empty(0)
    front_end = FrontEnd(size=THUMBNAIL_SIZE).fit(
        torch.stack([face.landmarks for face in data.faces])
    )
    _, duplicate_groups, correlations, errors = extract_textures(
        data.faces, front_end.to(device), batch_size=batch_size
    )
    kept = [index for index in range(len(data.faces)) if index not in errors]
    data.faces = _exclude_faces(errors, data.faces, data)
    return duplicate_groups.cpu()[kept].tolist(), correlations.cpu()[kept]


def _exclude_faces(errors: ErrorsByIndex, faces: list[Face], data: FaceCollection) -> list[Face]:
    """Record `errors` in `data`, and return the `faces` that have none."""
    data.problems += errors.values()
    data.left_out["bad rows"] += len(errors)
    data.invalid += [faces[index] for index in errors if len(faces[index].landmarks)]
    return [face for index, face in enumerate(faces) if index not in errors]
