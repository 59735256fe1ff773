"""The result for one face, and batched estimation of faces in decoded photos."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ageflow.data.batches import BatchRunner, ImageBatch, Sample
from ageflow.errors import AgeflowError
from ageflow.inference.model_protocol import InferenceModel
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.landmarker import Landmarker
from ageflow.locate.locator import FaceLocation
from ageflow.utils.threads import prefetch_results

OK = "ok"
NO_FACE = "no face"
REJECTED_FACE = "no face that the model can judge"
TOO_SMALL = "face too small"
AMBIGUOUS_FACE = "several faces and no box"


class FaceResult(NamedTuple):
    """One face. An estimate is NaN unless `status` is `OK` and the model gives it."""

    status: str
    box: list[int]  # Left, top, right, bottom, clipped to the photo. Empty if there is no face.
    source: str | None = None  # Of the landmarks: "given" or "found".
    landmarks: Tensor | None = None  # (L, 2) on the CPU
    likeness: float = math.nan  # The face check score of found landmarks.
    face_count: int = 1  # The number of faces in the photo, for a labeled face.
    age: float = math.nan
    gender_score: float = math.nan
    age_low: float = math.nan
    age_high: float = math.nan
    p_male: float = math.nan
    map_x: float = math.nan
    map_y: float = math.nan
    p_at_least: float = math.nan


_ESTIMATE_NAMES = FaceResult._fields[FaceResult._fields.index("age") :]


def get_landmarker(model: InferenceModel) -> Landmarker:
    """Return the landmarker of `model`, or raise `AgeflowError` if it has none."""
    if model.landmarker is None:
        raise AgeflowError("the model has no landmarker: train it with landmarker=train")
    return model.landmarker


def clip_box(box: Sequence[float], size: tuple[int, int]) -> list[int]:
    """Round `box`, and clip it to an image of `size`."""
    return [min(max(round(edge), 0), limit) for edge, limit in zip(box, size * 2, strict=True)]


def convert_location(location: FaceLocation, size: tuple[int, int]) -> FaceResult:
    """Return the result, without estimates, of a face that was found in an image of `size`."""
    box = clip_box(location.box, size)
    if location.landmarks is None:
        return FaceResult(TOO_SMALL, box)
    status = OK if location.is_accepted else REJECTED_FACE
    return FaceResult(status, box, "found", location.landmarks, location.likeness)


def add_estimates(
    model: InferenceModel,
    runner: BatchRunner,
    faces: Sequence[tuple[DecodedImage, FaceResult]],
    threshold: float | None = None,
) -> list[FaceResult]:
    """Return the results of `faces`, with estimates where the status is `OK`.

    `threshold` is the age in years that `p_at_least` refers to.
    """
    results = [result for _, result in faces]
    shapes = {
        index: result.landmarks
        for index, result in enumerate(results)
        if result.status == OK and result.landmarks is not None
    }
    if not shapes:
        return results
    indices, landmarks = list(shapes), torch.stack(list(shapes.values()))
    points, outlines = landmarks.numpy(), model.compute_outline(landmarks).numpy()
    # Without other features or a color texture, one channel saves two thirds of the warp.
    color = model.front_end.colour or len(model.features) > 0

    def load_sample(position: int) -> tuple[int, Sample]:
        image = faces[indices[position]][0]
        return indices[position], image.crop_region(points[position], outlines[position])

    def estimate_batch(batch: ImageBatch) -> Tensor:
        codes = model.encode_faces(batch.get_images(color=color), batch.landmarks)
        columns = list(model.estimate_from_codes(codes))
        if threshold is not None:
            distributions = model.compute_age_distribution(codes)
            calibration = model.calibration
            columns += [
                calibration.compute_probability_at_least(columns[0], threshold, distributions)
            ]
        return torch.column_stack(columns)

    samples = prefetch_results(load_sample, range(len(indices)), 2 * runner.batch_size)
    table = torch.cat([output for _, output in runner.map_samples(estimate_batch, samples)])
    for index, row in zip(indices, table.tolist(), strict=True):
        results[index] = results[index]._replace(**dict(zip(_ESTIMATE_NAMES, row, strict=False)))
    return results
