"""Finding the face that a photo's labels belong to, for training and for scoring alike."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ageflow.data.batches import BatchRunner
from ageflow.data.faces import Face
from ageflow.errors import add_error_context
from ageflow.inference.face_results import (
    AMBIGUOUS_FACE,
    NO_FACE,
    FaceResult,
    add_estimates,
    convert_location,
    get_landmarker,
)
from ageflow.inference.model_protocol import InferenceModel
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.detector import Detector
from ageflow.locate.locator import FaceLocator, SearchInput

# A face dominates if its visible area is this many times that of any other.
_DOMINANT_AREA_RATIO = 2.0
# A photo is a crop around a face whose center is this near to its own, as a fraction of each side,
# and whose box spans this fraction of its longer side.
_MAX_CENTER_OFFSET, _MIN_CROP_SPAN = 0.12, 0.4
# A detection matches a label's box from this intersection, as a fraction of the smaller of the two.
_MIN_BOX_OVERLAP = 0.5


def predict_labeled_faces(
    model: InferenceModel,
    faces: Sequence[Face],
    detector: Detector,
    *,
    batch_size: int | None = None,
) -> list[FaceResult]:
    """Find and estimate the labeled face in each photo of `faces`, on the device of `model`."""
    runner = BatchRunner(model.front_end.reference.device, batch_size)
    locator = FaceLocator(get_landmarker(model), detector, runner)
    return list(
        map_labeled_faces(lambda found: add_estimates(model, runner, found), faces, locator)
    )


def map_labeled_faces[R](
    function: Callable[[list[tuple[DecodedImage, FaceResult]]], Sequence[R]],
    faces: Sequence[Face],
    locator: FaceLocator,
) -> Iterator[R]:
    """Find the labeled face in each photo, and yield the outputs of `function` in order.

    Args:
        function: Maps a batch of decoded photos, each with its labeled face, to an output for each.
        faces: An unreadable photo among them raises `AgeflowError`.
        locator: Finds the faces. If it detects none in a `Face.box`, it searches that box.
    """

    def load_photo(face: Face) -> tuple[Face, SearchInput]:
        is_boxed = face.box is not None and locator.detector.one_face
        with add_error_context(face.source):
            return face, locator.load_input(face.photo, np.array([face.box]) if is_boxed else None)

    def process_chunk(chunk: list[tuple[Face, SearchInput]]) -> Sequence[R]:
        results, undetected = [], {}
        all_locations = locator.locate_faces([search_input for _, search_input in chunk])
        for (face, search_input), locations in zip(chunk, all_locations, strict=True):
            image = search_input.image
            candidates = [convert_location(location, image.size) for location in locations]
            results.append((image, select_labeled_face(face, candidates, image.size)))
            if face.box is not None and results[-1][1].status == NO_FACE:
                undetected[len(results) - 1] = SearchInput(image, None, np.array([face.box]))
        searched = locator.locate_faces(list(undetected.values()))
        for index, (location,) in zip(undetected, searched, strict=True):
            image = results[index][0]
            results[index] = image, convert_location(location, image.size)
        return function(results)

    return locator.runner.map_chunks(process_chunk, faces, load_photo, "Finding faces")


def is_dominant(face: Face, result: FaceResult) -> bool:
    """Return whether `result` was selected for `face` among several faces by size or position."""
    is_unspecified = face.box is None and not len(face.landmarks)
    return is_unspecified and result.face_count > 1 and result.status != AMBIGUOUS_FACE


def describe_dominant_faces(count: int) -> str:
    """Return the note for a run in which `is_dominant` holds for `count` photos."""
    return f"Photos with several faces and no box, whose labels went to the dominant face: {count}."


def select_labeled_face(
    face: Face, candidates: Sequence[FaceResult], size: tuple[int, int]
) -> FaceResult:
    """Select among the `candidates` of a photo of `size` the one that `face` describes.

    That is the one in `face.box`, else the one at `face.landmarks`, else the dominant one.
    """
    if not candidates:
        return FaceResult(NO_FACE, [], face_count=0)
    if len(candidates) == 1 and face.box is None and not len(face.landmarks):
        return candidates[0]
    boxes = np.array([candidate.box for candidate in candidates], float)
    low, high = boxes[:, :2], boxes[:, 2:]
    areas = (high - low).prod(axis=1)
    if face.box is not None:
        box = np.array(face.box)
        overlaps = (np.minimum(high, box[2:]) - np.maximum(low, box[:2])).clip(0).prod(axis=1)
        box_area = (box[2:] - box[:2]).prod()
        is_match = overlaps > _MIN_BOX_OVERLAP * np.minimum(areas, box_area)
        # A loose box can hold several faces, and is centered on its own.
        distances = np.linalg.norm(boxes - box, axis=1)
    elif len(face.landmarks):
        center = face.landmarks.numpy().mean(axis=0)
        is_match = ((low <= center) & (center <= high)).all(axis=1)
        distances = np.linalg.norm((low + high) / 2 - center, axis=1)
    else:
        is_centered = (abs((low + high) / 2 / size - 0.5) <= _MAX_CENTER_OFFSET).all(axis=1)
        is_match = is_centered & ((high - low).max(axis=1) >= _MIN_CROP_SPAN * max(size))
        is_match &= _DOMINANT_AREA_RATIO * areas > areas.max()
        if is_match.sum() != 1:
            is_match = _DOMINANT_AREA_RATIO * areas > areas.max()
        if is_match.sum() != 1:
            return FaceResult(AMBIGUOUS_FACE, [], face_count=len(candidates))
        distances = -areas
    if not is_match.any():
        return FaceResult(NO_FACE, [], face_count=len(candidates))
    index = int(np.where(is_match, distances, np.inf).argmin())
    return candidates[index]._replace(face_count=len(candidates))
