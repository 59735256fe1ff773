"""Texture extraction for a data set, and validation of its images and landmarks."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ageflow.appearance.front_end import FrontEnd
from ageflow.data.batches import BatchRunner, ImageBatch, Sample, crop_region
from ageflow.data.faces import Face
from ageflow.data.fingerprints import MIN_DECODED_SIDE, compute_file_digests, compute_fingerprint
from ageflow.data.perceptual_hash import WORD_COUNT, Hashes, group_similar_hashes
from ageflow.data.photos import get_full_size, open_image
from ageflow.errors import AgeflowError, ErrorCollector, add_error_context
from ageflow.geometry.landmark_checks import check_landmarks_in_bounds, find_scheme_mismatches
from ageflow.geometry.procrustes import align_shapes, compute_mean_shape
from ageflow.linalg.gram import exceeds_exact_solver_limit
from ageflow.linalg.quantized import QuantizedMatrix
from ageflow.locate.verification import FOUND_BY_LANDMARKER, find_landmark_mismatches
from ageflow.locate.verifier import crop_verification_patch
from ageflow.utils.device import copy_to_device
from ageflow.utils.threads import map_in_threads
from ageflow.validation.duplicates import (
    find_connected_components,
    find_copies,
    find_near_duplicates,
    merge_subjects_by_duplicates,
)
from ageflow.validation.thumbnails import THUMBNAIL_SIZE, TextureDownsampler

type ErrorsByIndex = dict[int, str]

SKIP_HINT = "To go on without such rows, set data.skip_bad_rows=true."

# Larger batches of full-size textures leave a CPU's cache, and take half as long again.
_CPU_BATCH_SIZE = 2


class _LoadedFace(NamedTuple):
    face_index: int
    sample: Sample | None = None
    patch: Tensor | None = None
    error: str | None = None


class TextureExtractionResult(NamedTuple):
    """The textures of `N` faces, and the results of validating them."""

    textures: Tensor | QuantizedMatrix  # (N, P), undefined for a face with an error
    first_copies: Tensor  # (N,) the lowest index among each face's duplicates
    correlations: Tensor  # (N,) with the mean texture of the other faces
    errors: ErrorsByIndex


def compute_median_shape(faces: Sequence[Face]) -> Tensor:
    """Compute the `(L, 2)` median shape. Unlike the mean, it stays in the majority's scheme."""
    count = Counter(len(face.landmarks) for face in faces).most_common(1)[0][0]
    shapes = torch.stack([face.landmarks for face in faces if len(face.landmarks) == count])
    return align_shapes(shapes, compute_mean_shape(shapes)).median(dim=0).values


def find_scheme_errors(faces: Sequence[Face]) -> ErrorsByIndex:
    """Find the faces whose landmarks differ from the majority's in count or order."""
    shapes, errors = [face.landmarks for face in faces], {}
    mismatches = find_scheme_mismatches(shapes, compute_median_shape(faces), "the other faces")
    for index, cause in mismatches.items():
        face = faces[index]
        errors[index] = ": ".join(
            filter(None, [face.origin, face.landmark_source or face.name, cause])
        )
    return errors


def find_image_errors(faces: Sequence[Face]) -> ErrorsByIndex:
    """Find the faces whose photos are unreadable, or do not contain their landmarks, if any."""

    def get_error(face: Face) -> str | None:
        try:
            with (
                add_error_context(face.source),
                open_image(face.photo, min_side=MIN_DECODED_SIDE) as image,
            ):
                check_landmarks_in_bounds(face.landmarks, *get_full_size(image))
                compute_fingerprint(face.photo, image)  # Cached, which saves a later decode.
        except AgeflowError as error:
            return str(error)
        return None

    messages = map_in_threads(get_error, faces, "Checking photos")
    return {index: message for index, message in enumerate(messages) if message}


def extract_textures(
    faces: Sequence[Face],
    front_end: FrontEnd,
    *,
    on_disk: bool = False,
    batch_size: int | None = None,
) -> TextureExtractionResult:
    """Decode each photo once, to warp it, verify its landmarks and find its duplicates.

    Args:
        faces: Faces with landmarks in the scheme of `front_end`.
        front_end: The fitted front end. The results are on its device.
        on_disk: Store the textures of a large set, which are quantized, in a temporary file.
        batch_size: The number of faces per batch, or None for the device's default.
    """
    device, downsampler = front_end.reference.device, TextureDownsampler(front_end)
    textures = _allocate_textures(len(faces), front_end, on_disk=on_disk)
    # Small results kept between large temporaries would fragment the heap by a gigabyte.
    thumbnails = front_end.reference.new_zeros(len(faces), *downsampler.shape)
    hashes = np.zeros((len(faces), WORD_COUNT), np.int64)
    runner = BatchRunner(device, batch_size)

    def load_face(index: int) -> _LoadedFace:
        try:
            sample, hashes[index], patch = _load_face(faces[index])
        except AgeflowError as error:
            return _LoadedFace(index, error=str(error))
        return _LoadedFace(index, sample, patch)

    def warp_batch(batch: ImageBatch) -> Tensor:
        return front_end.extract_textures(batch.get_images(color=front_end.colour), batch.landmarks)

    def process_chunk(chunk: list[_LoadedFace]) -> list[tuple[int, str]]:
        samples = [(each.face_index, each.sample) for each in chunk if each.sample is not None]
        for indices, batch_textures in runner.map_samples(warp_batch, samples, _CPU_BATCH_SIZE):
            batch_thumbnails = downsampler(batch_textures)
            for source, target in _split_consecutive(indices):
                textures[target] = batch_textures[source]
                thumbnails[target] = batch_thumbnails[source]
        errors = [(each.face_index, each.error) for each in chunk if each.error]
        patches = {each.face_index: each.patch for each in chunk if each.patch is not None}
        return errors + _verify_faces(faces, patches)

    errors = sorted(runner.map_chunks(process_chunk, range(len(faces)), load_face, "Warping faces"))
    # The hash finds mirrored copies, and the textures find cropped ones.
    roots = find_connected_components(
        group_similar_hashes(hashes).tolist(), find_near_duplicates(thumbnails).tolist()
    )
    return TextureExtractionResult(
        textures,
        copy_to_device(torch.tensor(roots), device),
        downsampler.compute_correlations(thumbnails),
        dict(errors),
    )


def _load_face(face: Face) -> tuple[Sample, Hashes, Tensor | None]:
    """Return the crop, the fingerprint and, for given landmarks, the verification patch."""
    with add_error_context(face.source), open_image(face.photo) as image:
        check_landmarks_in_bounds(face.landmarks, *image.size)
        # The hash converts a small image as a whole, so the verification patch shares that.
        source = image.convert("L") if min(image.size) < 2 * MIN_DECODED_SIDE else image
        is_given, points = face.landmark_source != FOUND_BY_LANDMARKER, face.landmarks.numpy()
        patch = crop_verification_patch(source, face.landmarks) if is_given else None
        return crop_region(image, points, points), compute_fingerprint(face.photo, source), patch


def _verify_faces(faces: Sequence[Face], patches: dict[int, Tensor]) -> list[tuple[int, str]]:
    """Return the index and message of each mismatch among `patches`, which are by face index."""
    if not (indices := list(patches)):
        return []
    mismatches = find_landmark_mismatches(
        torch.stack(list(patches.values())),
        [faces[index].photo for index in indices],
        [faces[index].landmarks for index in indices],
    )
    return [
        (indices[position], f"{faces[indices[position]].source}: {message}")
        for position, message in mismatches.items()
    ]


def _split_consecutive(indices: list[int]) -> list[tuple[slice, slice]]:
    """Return a slice of positions and one of values for each run of consecutive `indices`."""
    starts = [0, *(np.flatnonzero(np.diff(indices) > 1) + 1).tolist()]
    return [
        (slice(start, stop), slice(indices[start], indices[stop - 1] + 1))
        for start, stop in zip(starts, [*starts[1:], len(indices)], strict=True)
    ]


def _allocate_textures(
    count: int, front_end: FrontEnd, *, on_disk: bool
) -> Tensor | QuantizedMatrix:
    reference, shape = front_end.reference, (count, front_end.texture_size)
    if exceeds_exact_solver_limit(count):
        return QuantizedMatrix.zeros(*shape, reference.device, on_disk=on_disk)
    if reference.is_cpu:
        # NumPy requests huge pages, which fill five times as fast.
        return torch.from_numpy(np.zeros(shape, np.float32))
    return reference.new_zeros(shape)


def group_subjects_and_duplicates(faces: Sequence[Face]) -> tuple[list[str], list[list[str]]]:
    """Validate `faces`, with or without landmarks, and call `merge_subjects_by_duplicates`.

    One `AgeflowError` lists all unreadable photos and all landmarks that are not on a face.
    """
    first_copies = list(range(len(faces)))
    if indices := [index for index, face in enumerate(faces) if len(face.landmarks)]:
        annotated = [faces[index] for index in indices]
        landmarks = torch.stack([face.landmarks for face in annotated])
        result = extract_textures(annotated, FrontEnd(size=THUMBNAIL_SIZE).fit(landmarks))
        with ErrorCollector(SKIP_HINT) as errors:
            errors.messages += result.errors.values()
        for index, first in zip(indices, result.first_copies.tolist(), strict=True):
            first_copies[index] = indices[first]
    if len(indices) < len(faces):
        first_copies = find_connected_components(first_copies, find_copies(faces))
    return merge_subjects_by_duplicates(faces, compute_file_digests(faces), first_copies)
