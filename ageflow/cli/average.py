"""`ageflow render average`."""

import argparse
import re

from ageflow.cli.parsers.common import get_overrides, get_path_settings
from ageflow.config.paths import with_paths
from ageflow.data.faces import Face
from ageflow.data.groups import group_by_column
from ageflow.errors import (
    AgeflowError,
    ErrorCollector,
    add_error_context,
    escape_control_characters,
)
from ageflow.rendering.average import compute_average_face
from ageflow.rendering.images import check_output_path, has_image_suffix
from ageflow.rendering.stimuli import Stimulus, StimulusDirectory, save_with_landmarks
from ageflow.training.config import make_config
from ageflow.training.loading import load_data
from ageflow.utils.device import select_device


def run(options: argparse.Namespace) -> int:
    """Write each group's average with its landmarks, and return the exit code."""
    out, device, directory = options.out, select_device(options.device), None
    if has_image_suffix(out):
        check_output_path(out)
    else:
        directory = StimulusDirectory(out, options.format)
        out = out / "average.png"
    groups = _group_faces(_load_faces(options), options.by)
    paths = [out.with_stem(f"{out.stem}-{word}") for word in _sanitize_names(list(groups))]
    paths = paths if options.by else [out]
    for path in paths:
        check_output_path(path)
    for path, (group, faces) in zip(paths, groups.items(), strict=True):
        face = compute_average_face(faces, device, options.batch_size)
        if directory:
            stimulus = Stimulus(
                path.stem, face, {"command": "average", "group": group, "face_count": len(faces)}
            )
            with ErrorCollector() as errors:
                errors.messages += filter(None, directory.write_stimuli([stimulus]))
        else:
            save_with_landmarks(face, path, path.with_suffix(""), options.format)
        print(escape_control_characters(f"Picture: {path} (faces: {len(faces)})"))
    return 0


def _load_faces(options: argparse.Namespace) -> list[Face]:
    config = with_paths(make_config(*get_overrides(options)), get_path_settings(options))
    data = load_data(options.data, config)
    data.faces += data.unlabeled
    if data.unannotated:
        # Lightning takes seconds to import, and annotated photos do not need it.
        from ageflow.training.landmark_annotation import LandmarkAnnotator

        if landmarker := (annotator := LandmarkAnnotator(config)).resolve_landmarker(data):
            data = annotator.annotate_dataset(data, landmarker)
    for reason, count in (+data.left_out).items():
        if reason != "no labels" or count > len(data.unlabeled):
            print(f"Photos left out, {reason}: {count}.")
    return data.faces


def _group_faces(faces: list[Face], column: str | None) -> dict[str, list[Face]]:
    if not column:
        return {"": faces}
    with add_error_context("--by"):
        groups = group_by_column(faces, column)
    if ungrouped := groups.pop("", None):
        print(escape_control_characters(f"Photos left out, no {column}: {len(ungrouped)}."))
    if not groups:
        raise AgeflowError(f"--by: no photo has a value for {column!r}")
    return {name: [faces[index] for index in indices] for name, indices in groups.items()}


def _sanitize_names(names: list[str]) -> list[str]:
    """Return file name parts that are valid and distinct on any file system."""
    words = [re.sub(r"[^\w-]+", "_", name)[:40] for name in names]
    if len({word.casefold() for word in words}) < len(words):
        words = [f"{index + 1}-{word}" for index, word in enumerate(words)]
    return words
