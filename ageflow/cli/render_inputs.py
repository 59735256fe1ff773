"""The faces that `ageflow render` reads: with their own landmarks, or with the model's."""

import argparse
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from ageflow.data.faces import Face
from ageflow.data.photos import list_images
from ageflow.data.readers.landmark_finder import LandmarkFinder
from ageflow.errors import AgeflowError, ErrorCollector, add_error_context
from ageflow.inference.prediction import ImageResult, iterate_predictions
from ageflow.locate.detector import Detector
from ageflow.model.face_model import FaceModel
from ageflow.model.storage import load_model
from ageflow.rendering.located_face import LocatedFace, open_face, select_face, verify_faces
from ageflow.utils.device import select_device


def list_faces(paths: Sequence[Path], excluded: Collection[Path] = ()) -> list[Face]:
    """List the images in `paths` as unannotated faces, named relative to their directory.

    Args:
        excluded: Resolved paths that are skipped inside a directory.
    """
    faces = []
    for path in paths:
        with add_error_context(path):
            if not path.is_dir():
                faces.append(Face(path.name, path, torch.empty(0)))
                continue
            if not (
                images := [each for each in list_images(path) if each.resolve() not in excluded]
            ):
                raise AgeflowError("is a directory with no photos")
        faces += [Face(each.relative_to(path).as_posix(), each, torch.empty(0)) for each in images]
    return faces


class FaceLocator:
    """Supplies landmarks as the command's `options` say. The model is loaded on first use."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self.device = options, select_device(options.device)
        self.uses_model = True

    @cached_property
    def model(self) -> FaceModel:
        """The model of `--model`, on the device."""
        return load_model(self._options.model, allow_import=self._options.allow_import).to(
            self.device
        )

    def read_landmarks(self, *groups: list[Face]) -> tuple[list[Face], ...]:
        """Annotate `groups` from their landmark files, if all their faces have one scheme.

        The model is then not used, so that any scheme works. Otherwise `groups` are returned.
        """
        finder = LandmarkFinder(self._options.landmarks)
        annotated = [[_read_landmarks(face, finder) for face in group] for group in groups]
        counts = {len(face.landmarks) for group in annotated for face in group}
        self.uses_model = len(counts) > 1 or 0 in counts or self._options.face != 0
        if self.uses_model and any(counts):
            print("Not every photo has a landmark file in one scheme: using the model's scheme.")
        return groups if self.uses_model else tuple(annotated)

    def annotate_group(self, faces: list[Face]) -> list[Face]:
        """Return `faces` with landmarks, or raise an error that lists those without a face."""
        if not self.uses_model:
            verify_faces(faces)
            return faces
        annotated = []
        with ErrorCollector() as errors:
            for face, result in zip(faces, self._predict(faces, estimate=False), strict=True):
                with errors.catch():
                    annotated.append(
                        replace(face, landmarks=select_face(self.model, result, 0).landmarks)
                    )
        return annotated

    def iterate_faces(self, faces: list[Face], index: int) -> Iterator[LocatedFace | AgeflowError]:
        """Yield face `index` in the image of each of `faces`, or the error that prevents it."""
        for item in self._predict(faces, estimate=True) if self.uses_model else faces:
            try:
                yield (
                    open_face(item)
                    if isinstance(item, Face)
                    else select_face(self.model, item, index)
                )
            except AgeflowError as error:
                yield error

    def locate_face(self, face: Face, index: int) -> LocatedFace:
        """Return face `index` in the image of `face`."""
        [result] = self.iterate_faces([face], index)
        if isinstance(result, AgeflowError):
            raise result
        return result

    def _predict(self, faces: list[Face], *, estimate: bool) -> Iterator[ImageResult]:
        options = self._options
        return iterate_predictions(
            self.model,
            [face.photo for face in faces],
            options.landmarks,
            detector=Detector(weights=options.detector_weights, one_face=options.one_face),
            estimate=estimate,
            batch_size=options.batch_size,
            keep_images=True,
        )


def _read_landmarks(face: Face, finder: LandmarkFinder) -> Face:
    """Return `face` with the first record of its landmark files; unchanged if it has none."""
    assert isinstance(face.photo, Path)
    for file in [] if len(face.landmarks) else finder.find_files(face.photo):
        # Beside a photo, XML is most often another program's sidecar.
        if file.suffix.lower() != ".xml" or finder.file:
            for entry in finder.find_records(file, face.photo):
                landmarks = entry.resolve_landmarks(face.photo)
                return replace(face, landmarks=landmarks, landmark_source=entry.source)
    return face
