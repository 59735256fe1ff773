"""Crops of the faces with a run's largest and smallest errors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ageflow.config.data import DataConfig
from ageflow.config.validation import call_with_config
from ageflow.data.faces import Face
from ageflow.data.photos import read_photo
from ageflow.errors import AgeflowError, add_error_context
from ageflow.rendering.located_face import LocatedFace
from ageflow.reporting.runs import Run, parse_number
from ageflow.training.loading import read_dataset

_PORTRAIT_COUNT, _PORTRAIT_SIZE = 8, 200


def select_portraits(data_paths: list[Path], run: Run) -> dict[str, list[tuple[Image.Image, str]]]:
    """Read the crops of `run` from `data_paths`. Return `(image, caption)` pairs by heading."""
    options = call_with_config("data", DataConfig, run.config["data"])
    data = read_dataset(data_paths, replace(options, weights=None), can_annotate=True)
    faces = {face.name: face for face in data.faces + data.unannotated}
    true_ages, estimates, seeds = map(run.get_column, ("true_age", "age", "seed"))
    errors = np.fmin(np.abs(estimates - true_ages), run.compute_range_distances())
    errors[seeds != seeds[0]] = np.nan
    order = np.argsort(errors)[: np.isfinite(errors).sum()].tolist()

    def create_portrait(index: int) -> tuple[Image.Image, str]:
        if (name := run.rows[index]["image"]) not in faces:
            raise AgeflowError(f"--faces: has no image {name}; name each source of the run")
        ends = [run.rows[index].get(f"true_age{suffix}") for suffix in ("", "_low", "_high")]
        label = " to ".join(f"{parse_number(end):g}" for end in ends if end)
        caption = f"{name}: {label}, estimated {estimates[index]:.1f}"
        return _crop_portrait(faces[name]), caption

    sections = {"Largest errors": order[::-1], "Smallest errors": order}
    return {
        title: list(map(create_portrait, indices[:_PORTRAIT_COUNT]))
        for title, indices in sections.items()
        if indices
    }


def _crop_portrait(face: Face) -> Image.Image:
    with add_error_context(face.source):
        image = read_photo(face.photo).convert("RGB")
    if len(face.landmarks):
        return LocatedFace(image, face.landmarks).crop_square(_PORTRAIT_SIZE).photo
    return ImageOps.pad(image, (_PORTRAIT_SIZE, _PORTRAIT_SIZE), color="white")
