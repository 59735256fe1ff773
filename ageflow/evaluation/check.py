"""Validation and summary of a data set, for `ageflow check`."""

from collections import Counter
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from ageflow.config.data import DataConfig
from ageflow.data.faces import Face
from ageflow.data.splits import get_subject_names
from ageflow.geometry.mesh import Mesh, triangulate_shape
from ageflow.geometry.procrustes import align_shapes, compute_mean_shape
from ageflow.subspaces.pca import PCA
from ageflow.training.loading import NO_LANDMARKS, DataPaths, read_dataset, validate_images
from ageflow.utils.device import CPU
from ageflow.validation.duplicates import find_copies, list_duplicate_groups

_MESH_SIZE = 100
_POSE_COMPONENTS = 8


class CheckReport(TypedDict):
    """The content of `check.json`."""

    kind: str
    photos: int
    people: int | None
    landmarks: int | None
    genders: dict[str, int]
    with_age: int
    ages: dict[str, float] | None
    by_decade: dict[str, int]
    left_out: dict[str, int]
    duplicates: list[list[str]]
    notes: list[str]
    problems: list[str]
    problems_of_unused_photos: list[str]


@dataclass(frozen=True)
class DatasetCheck:
    """The report, and the inputs of the contact sheet."""

    report: CheckReport
    ranking: list[tuple[Face, str]]  # Faces with captions, worst fit first.
    mesh: Mesh | None


def check_dataset(
    path: DataPaths, config: DataConfig, device: torch.device = CPU, batch_size: int | None = None
) -> DatasetCheck:
    """Read the data set at `path`, collect all its problems, and rank its faces by fit."""
    data = read_dataset(path, config)
    duplicate_indices, similarities = validate_images(data, device, batch_size)
    if data.unannotated:
        sources = path if isinstance(path, list | tuple) else [path]
        data.problems.append(f"{', '.join(map(str, sources))}: {NO_LANDMARKS}")
    ranking = [(face, "has a problem") for face in data.invalid]
    faces, mesh = data.faces or data.unannotated, None
    if data.faces:
        landmarks = torch.stack([face.landmarks for face in faces])
        mesh = triangulate_shape(reference := compute_mean_shape(landmarks), _MESH_SIZE)
        outlier_scores = _compute_outlier_scores(
            align_shapes(landmarks, reference).flatten(1), similarities
        )
        scores, order = outlier_scores.sort(descending=True, stable=True)
        ranking += [
            (faces[index], f"misfit {score:.1f}")
            for index, score in zip(order.tolist(), scores.tolist(), strict=True)
        ]

    ages = sorted(face.age for face in faces if face.age is not None)
    decades = Counter(int(age // 10) for age in ages)
    report: CheckReport = {
        "kind": data.kind,
        "photos": len(faces),
        "people": len(set(get_subject_names(faces)))
        if any(face.subject for face in faces)
        else None,
        "landmarks": len(faces[0].landmarks) if data.faces else None,
        "genders": dict(Counter(face.gender or "unknown" for face in faces)),
        "with_age": len(ages),
        "ages": {"youngest": ages[0], "median": ages[len(ages) // 2], "oldest": ages[-1]}
        if ages
        else None,
        "by_decade": {
            f"{10 * decade}-{10 * decade + 9}": decades[decade]
            for decade in range(max(decades, default=-1) + 1)
        },
        "left_out": dict(+data.left_out),
        "duplicates": list_duplicate_groups(faces, duplicate_indices or find_copies(faces)),
        "notes": data.notes,
        "problems": list(dict.fromkeys(data.problems)),
        "problems_of_unused_photos": data.remarks,
    }
    return DatasetCheck(report, ranking, mesh)


def _compute_outlier_scores(shapes: Tensor, similarities: Tensor) -> Tensor:
    """Compute `(N,)` robust z-scores of the worse of shape residual and texture dissimilarity."""
    # The leading components model pose and expression, which are not annotation errors.
    reconstruction = shapes.median(dim=0).values
    if components := min(len(shapes) // 20, _POSE_COMPONENTS):
        # Outliers are excluded, or a component would model their errors.
        distances = (shapes - reconstruction).abs().amax(dim=1)
        poses = PCA(components).fit(shapes, None, distances <= distances.quantile(0.9))
        reconstruction = poses.decode(poses(shapes))
    max_residuals = (shapes - reconstruction).unflatten(1, (-1, 2)).norm(dim=2).amax(dim=1)
    errors = torch.stack([max_residuals, -similarities])
    excess = errors - errors.median(dim=1, keepdim=True).values
    deviation = 1.4826 * excess.abs().median(dim=1, keepdim=True).values
    return (excess / deviation.clamp(min=1e-6)).amax(dim=0)
