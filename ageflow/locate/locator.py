"""From photos to the boxes and landmarks of their faces, in any of the four orientations."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ageflow.data.batches import BatchRunner, Coordinates
from ageflow.data.photos import Photo
from ageflow.errors import AgeflowError
from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.detector import Detector
from ageflow.locate.face_check import CONFIDENT_LIKENESS, MIN_LIKENESS
from ageflow.locate.landmark_fitting import (
    MIN_ROTATED_LIKENESS,
    LandmarkFits,
    LandmarkFitter,
)
from ageflow.locate.landmarker import Landmarker
from ageflow.locate.pyramid import DEFAULT_MIN_FACE_SIZE, MIN_DETECTABLE_WIDTH, TILE_SIDE, Pyramid
from ageflow.utils.threads import prefetch_results

# About 93% of upright photos have an upright face of this likeness, and rotated ones almost never.
_UPRIGHT_LIKENESS = 0.8 * CONFIDENT_LIKENESS
_ROTATION_MARGIN = 0.05
_MAX_ROLL = math.radians(50)


class FaceLocation(NamedTuple):
    """One face, in the full-resolution pixels of its photo."""

    box: list[float]  # Left, top, right, bottom. It can extend past the photo.
    landmarks: Tensor | None = None  # (L, 2) on the CPU; None if the face is too small.
    likeness: float = 0.0  # The face check score.
    is_accepted: bool = False  # It passes the face check, and lies mostly inside the photo.


class SearchInput(NamedTuple):
    """A photo that is ready for `FaceLocator.locate_faces`."""

    image: DecodedImage
    pyramid: Pyramid | None  # None if the detector is not used.
    boxes: Coordinates | None  # (F, 4) from the caller.


class _Attempt(NamedTuple):
    """The faces in one orientation of a photo, with the scores of the best upright one."""

    pyramid: Pyramid
    faces: list[FaceLocation]
    likeness: float = 0.0
    score: float = 0.0

    def compute_evidence(self) -> float:
        return self.likeness + self.score / 2


class FaceLocator:
    """Detects faces, fits their landmarks and checks them.

    Args:
        landmarker: On the device of `runner`.
        detector: The detection settings.
        runner: Runs the batches.
    """

    def __init__(self, landmarker: Landmarker, detector: Detector, runner: BatchRunner) -> None:
        self.detector, self.runner = detector, runner
        self.min_face_width = int(landmarker.min_face_width)
        self.fitter = LandmarkFitter(landmarker, runner)

    def load_input(
        self, photo: Photo, boxes: Coordinates | None = None, *, full_size: bool = False
    ) -> SearchInput:
        """Decode and resize `photo`, in a worker thread.

        `(F, 4)` boxes replace the detector. `full_size` rules out decoding at a reduced size.
        """
        if boxes is not None or self.detector.one_face:
            return SearchInput(DecodedImage(photo), None, boxes)
        min_face_size = self.detector.min_face_size or DEFAULT_MIN_FACE_SIZE
        image = DecodedImage(
            photo, 1 if full_size else max(min_face_size // MIN_DETECTABLE_WIDTH, 1)
        )
        return SearchInput(image, Pyramid.from_image(image, min_face_size), None)

    def locate_faces(self, inputs: Sequence[SearchInput]) -> list[list[FaceLocation]]:
        """Return each photo's faces: in the order of its given boxes, or else largest first."""
        detected = iter(self._detect_oriented([each.pyramid for each in inputs if each.pyramid]))
        boxed = iter(self._fit_boxes([each for each in inputs if each.boxes is not None]))
        whole_images = [e.image for e in inputs if e.pyramid is None and e.boxes is None]
        whole = iter(self._search_images(whole_images))
        return [
            next(detected if each.pyramid else whole if each.boxes is None else boxed)
            for each in inputs
        ]

    def _detect_oriented(self, pyramids: list[Pyramid]) -> list[list[FaceLocation]]:
        """Detect upright. If that is inconclusive, try the other orientations at coarse levels."""
        attempts = self._detect_and_fit(pyramids)
        uncertain = [i for i, each in enumerate(attempts) if each.likeness < _UPRIGHT_LIKENESS]
        rotated = self._detect_and_fit(
            [pyramids[i].rotate_levels(turns, TILE_SIDE) for i in uncertain for turns in (1, 2, 3)]
        )
        incomplete = {}
        for position, index in enumerate(uncertain):
            best = max(rotated[3 * position : 3 * position + 3], key=_Attempt.compute_evidence)
            margin = best.compute_evidence() - attempts[index].compute_evidence()
            if best.likeness >= MIN_ROTATED_LIKENESS and margin > _ROTATION_MARGIN:
                attempts[index] = best
                if len(best.pyramid.levels) < len(pyramids[index].levels):
                    incomplete[index] = pyramids[index].rotate_levels(best.pyramid.quarter_turns)
        completed = self._detect_and_fit(list(incomplete.values()))
        for index, attempt in zip(incomplete, completed, strict=True):
            attempts[index] = attempt
        return [attempt.faces for attempt in attempts]

    def _detect_and_fit(self, pyramids: list[Pyramid]) -> list[_Attempt]:
        if not pyramids:
            return []
        detections = self.detector.detect_faces(pyramids, self.runner)
        counts, rows = list(map(len, detections)), np.concatenate(detections, dtype=np.float32)
        owners = np.repeat(np.arange(len(pyramids)), counts)
        turns = np.take([pyramid.quarter_turns for pyramid in pyramids], owners)
        widths = np.where(turns % 2, rows[:, 3] - rows[:, 1], rows[:, 2] - rows[:, 0])
        indices = np.flatnonzero(widths >= self.min_face_width)
        images = [pyramids[owner].source for owner in owners[indices]]
        _ensure_resolution(images, widths[indices].tolist())
        fits = self.fitter.fit_detections(images, torch.from_numpy(rows[indices]))
        groups = _group_locations(rows[:, :4], counts, indices, images, fits)
        attempts = [_Attempt(*pair) for pair in zip(pyramids, groups, strict=True)]
        # The detector also finds some sideways faces, which are evidence of another orientation.
        poses = estimate_similarity_transform(self.fitter.mean, fits.landmarks)[0].numpy()
        rolls = np.arctan2(poses[:, 0, 1], poses[:, 0, 0]) - turns[indices] * math.pi / 2
        likeness = np.where(np.cos(rolls) > math.cos(_MAX_ROLL), fits.likeness.numpy(), 0)
        for index, value in zip(indices.tolist(), likeness.tolist(), strict=True):
            if value > (attempt := attempts[owners[index]]).likeness:
                score = float(rows[index, 14])
                attempts[owners[index]] = attempt._replace(likeness=value, score=score)
        return attempts

    def _fit_boxes(self, inputs: list[SearchInput]) -> list[list[FaceLocation]]:
        if not inputs:
            return []
        boxes = [each.boxes for each in inputs if each.boxes is not None]
        counts, rows = list(map(len, boxes)), np.concatenate(boxes, dtype=np.float32)
        owners = [e.image for e, count in zip(inputs, counts, strict=True) for _ in range(count)]
        indices = np.flatnonzero((rows[:, 2:] - rows[:, :2]).min(axis=1) >= self.min_face_width)
        images = [owners[index] for index in indices]
        fits = self.fitter.search_boxes(images, torch.from_numpy(rows[indices]), tight=True)
        return _group_locations(rows, counts, indices, images, fits)

    def _search_images(self, images: list[DecodedImage]) -> list[list[FaceLocation]]:
        if not images:
            return []
        boxes = np.array([[0, 0, *image.size] for image in images], np.float32)
        indices = np.flatnonzero(boxes[:, 2] >= self.min_face_width)
        searched = [images[index] for index in indices]
        fits = self.fitter.search_boxes(searched, torch.from_numpy(boxes[indices]))
        boxes[indices] = compute_bounding_boxes(fits.landmarks).numpy()
        return _group_locations(boxes, [1] * len(images), indices, searched, fits)


def compute_bounding_boxes(landmarks: Tensor) -> Tensor:
    """Return the `(..., 4)` boxes that enclose the pixels of `(..., L, 2)` landmarks."""
    return torch.cat([landmarks.amin(dim=-2), landmarks.amax(dim=-2) + 1], dim=-1).nan_to_num()


def _ensure_resolution(images: list[DecodedImage], face_widths: list[float]) -> None:
    """Decode reduced images again where their smallest face needs more pixels."""
    min_widths: dict[DecodedImage, float] = {}
    for image, width in zip(images, face_widths, strict=True):
        if image.reduction > 1:
            min_widths[image] = min(width, min_widths.get(image, width))

    def decode_again(image: DecodedImage) -> None:
        # If the file has vanished since, its reduced pixels still serve.
        with suppress(AgeflowError, OSError):
            image.ensure_resolution(min_widths[image])

    for _ in prefetch_results(decode_again, min_widths, 64):
        pass


def _group_locations(
    boxes: Coordinates,
    counts: list[int],
    fitted_indices: np.ndarray,
    images: list[DecodedImage],
    fits: LandmarkFits,
) -> list[list[FaceLocation]]:
    """Split all `boxes` into lists of `counts`. `images` and `fits` match `fitted_indices`."""
    locations = [FaceLocation(box) for box in boxes.tolist()]
    sizes = torch.tensor([image.size for image in images]).view(-1, 1, 2)
    is_inside = ((fits.landmarks >= -1) & (fits.landmarks <= sizes)).all(dim=2).float().mean(dim=1)
    is_accepted = (fits.likeness >= MIN_LIKENESS) & (is_inside >= 0.5)
    columns = fits.landmarks.unbind(), fits.likeness.tolist(), is_accepted.tolist()
    for index, landmarks, likeness, accepted in zip(fitted_indices.tolist(), *columns, strict=True):
        locations[index] = FaceLocation(locations[index].box, landmarks, likeness, accepted)
    ends = np.cumsum(counts).tolist()
    return [locations[end - count : end] for count, end in zip(counts, ends, strict=True)]
