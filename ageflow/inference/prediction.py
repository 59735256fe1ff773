"""From photos to the estimates of their faces, in batches. A bad photo affects no other."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ageflow.config.validation import validate_positive
from ageflow.data.batches import BatchRunner
from ageflow.data.landmarks import Landmarks
from ageflow.data.readers.landmark_finder import LandmarkFinder
from ageflow.errors import AgeflowError, add_error_context
from ageflow.geometry.landmark_checks import check_landmarks_in_bounds
from ageflow.inference.face_results import (
    OK,
    FaceResult,
    add_estimates,
    clip_box,
    convert_location,
    get_landmarker,
)
from ageflow.inference.given_landmarks import read_given_landmarks
from ageflow.inference.model_protocol import InferenceModel
from ageflow.inference.requests import (
    GivenBoxes,
    ImageRequest,
    Photos,
    expand_requests,
    validate_boxes,
)
from ageflow.inference.videos import expand_videos
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.detector import Detector
from ageflow.locate.locator import FaceLocator, SearchInput, compute_bounding_boxes
from ageflow.locate.verification import find_landmark_mismatches
from ageflow.locate.verifier import crop_verification_patch
from ageflow.video.tracking import Tracker

type GivenLandmarks = Iterable[Landmarks | None] | str | PathLike[str] | None


class ImageResult(NamedTuple):
    """The faces of one photo, or the `error` that it failed with."""

    request: ImageRequest
    face_results: list[FaceResult]
    error: str | None = None
    image: Image.Image | None = None  # Upright and at full resolution, with `keep_images`.
    tracks: Sequence[int] = ()  # Of each face, in a video frame.


class _LoadedPhoto(NamedTuple):
    result: ImageResult  # With the faces whose landmarks are given.
    image: DecodedImage | None = None
    search_input: SearchInput | None = None
    patches: Sequence[Tensor] = ()  # To verify the given landmarks.


def iterate_predictions(
    model: InferenceModel,
    photos: Photos,
    landmarks: GivenLandmarks = None,
    *,
    boxes: GivenBoxes = None,
    detector: Detector | None = None,
    find: bool = False,
    threshold: float | None = None,
    batch_size: int | None = None,
    estimate: bool = True,
    keep_images: bool = False,
    skipped: Counter[str] | None = None,
    fps: float | None = None,
) -> Iterator[ImageResult]:
    """Yield the result of each photo, in order, as soon as its batch is complete.

    Args:
        model: Runs on its own device.
        photos: See `FaceModel.predict`, also for the arguments up to `batch_size`.
        estimate: False gives only boxes and landmarks.
        keep_images: Include the decoded image in each result.
        skipped: Receives the count of media files in directories that are not photos, by suffix.
        fps: Read video files too, and yield a result for this many frames a second.
    """
    if isinstance(landmarks, str | PathLike):
        finder, landmarks = LandmarkFinder(Path(landmarks)), None
    else:
        finder = LandmarkFinder()
    runner = BatchRunner(model.front_end.reference.device, batch_size)
    reference = model.front_end.reference.float().cpu()
    landmarker = get_landmarker(model) if find or boxes is not None else model.landmarker
    locator = landmarker and FaceLocator(landmarker, detector or Detector(), runner)

    def load_photo(request: ImageRequest) -> _LoadedPhoto:
        if request.error:
            raise AgeflowError(request.error)
        shapes: list[Tensor] = []
        may_have_landmarks = request.boxes is None or request.landmarks is not None
        if not find and may_have_landmarks and request.time is None:
            shapes = read_given_landmarks(request, finder, reference, has_landmarker=bool(locator))
        if locator and not shapes:
            given_boxes = None if request.boxes is None else validate_boxes(request.boxes)
            search_input = locator.load_input(request.photo, given_boxes, full_size=keep_images)
            return _LoadedPhoto(ImageResult(request, []), search_input.image, search_input)
        image = DecodedImage(request.photo)
        if not shapes:
            raise AgeflowError(
                "has no landmarks, and the model was trained without landmarker=train"
            )
        results = [_convert_given_landmarks(image, shape) for shape in shapes]
        patches = [crop_verification_patch(image.image, shape) for shape in shapes]
        return _LoadedPhoto(ImageResult(request, results), image, None, patches)

    def try_load_photo(request: ImageRequest) -> _LoadedPhoto:
        try:
            with add_error_context(request.name):
                return load_photo(request)
        except AgeflowError as error:
            message = str(error).removeprefix(f"{request.name}: ")
            return _LoadedPhoto(ImageResult(request, [], message))

    def process_chunk(chunk: list[_LoadedPhoto]) -> list[ImageResult]:
        chunk = _reject_mismatches(chunk)
        inputs = [each.search_input for each in chunk if each.search_input]
        locations = iter(locator.locate_faces(inputs) if locator else [])
        for result, image, search_input, _ in chunk:
            if image and search_input:
                result.face_results.extend(convert_location(e, image.size) for e in next(locations))
        if estimate:
            faces = [(e.image, face) for e in chunk if e.image for face in e.result.face_results]
            estimated = iter(add_estimates(model, runner, faces, threshold))
            for result, *_ in chunk:
                result.face_results[:] = islice(estimated, len(result.face_results))
        return [
            result._replace(image=image.image) if image and keep_images else result
            for result, image, *_ in chunk
        ]

    requests = expand_requests(photos, landmarks, boxes, skipped, include_videos=fps is not None)
    if fps is not None:
        requests = expand_videos(requests, validate_positive("fps", fps))
    results = runner.map_chunks(process_chunk, requests, try_load_photo, "Reading faces")
    return results if fps is None else _assign_tracks(results, fps)


def _assign_tracks(results: Iterable[ImageResult], fps: float) -> Iterator[ImageResult]:
    tracker = Tracker(fps)
    for result in results:
        if (time := result.request.time) is not None:
            tracker = Tracker(fps) if time == 0 else tracker
            boxes = [face.box for face in result.face_results]
            result = result._replace(tracks=tracker.assign_tracks(time, boxes))
        yield result


def _reject_mismatches(chunk: list[_LoadedPhoto]) -> list[_LoadedPhoto]:
    """Replace each photo whose given landmarks do not lie on a face with its error."""
    faces = [
        (index, patch, each.image.image, face.landmarks)
        for index, each in enumerate(chunk)
        if each.image
        for patch, face in zip(each.patches, each.result.face_results, strict=True)
    ]
    if not faces:
        return chunk
    indices, patches, images, shapes = zip(*faces, strict=True)
    mismatches = find_landmark_mismatches(torch.stack(patches), images, shapes)
    errors = {indices[position]: message for position, message in mismatches.items()}
    return [
        _LoadedPhoto(ImageResult(each.result.request, [], errors[index]))
        if index in errors
        else each
        for index, each in enumerate(chunk)
    ]


def _convert_given_landmarks(image: DecodedImage, landmarks: Tensor) -> FaceResult:
    check_landmarks_in_bounds(landmarks, *image.size)
    box = clip_box(compute_bounding_boxes(landmarks).tolist(), image.size)
    return FaceResult(OK, box, "given", landmarks)
