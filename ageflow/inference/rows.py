"""The rows that `predict` returns: one for each face."""

import math
from itertools import zip_longest
from typing import NotRequired, TypedDict

from ageflow.config.limits import MAX_AGE
from ageflow.config.validation import validate_non_negative
from ageflow.data.faces import Gender, decode_gender
from ageflow.errors import AgeflowError
from ageflow.estimators.som import SOM
from ageflow.inference.face_results import NO_FACE, FaceResult
from ageflow.inference.model_protocol import InferenceModel
from ageflow.inference.prediction import ImageResult


class Prediction(TypedDict):
    """One face, or one photo that has none. A missing value is None."""

    image: str
    face: int | None
    status: str
    age: float | None
    gender: Gender | None
    age_low: float | None
    age_high: float | None
    p_male: float | None
    left: int | None
    top: int | None
    right: int | None
    bottom: int | None
    landmarks: str | None  # "given" or "found"
    p_at_least: NotRequired[float | None]
    map_x: NotRequired[float | None]
    map_y: NotRequired[float | None]
    time: NotRequired[float | None]  # In seconds, in a video.
    track: NotRequired[int | None]


class RowLayout:
    """The `columns` of `model`'s rows. `threshold`, in years, adds `p_at_least`."""

    def __init__(self, model: InferenceModel, threshold: float | None = None) -> None:
        self.has_threshold, self.has_map = threshold is not None, isinstance(model.age, SOM)
        if threshold is not None:
            validate_non_negative("threshold", threshold, maximum=MAX_AGE)
            if not len(model.calibration.errors):
                raise AgeflowError(
                    "a threshold needs a model with calibrated ages: see `ageflow adapt`"
                )
        self.columns = list(self.create_row("", None, FaceResult(NO_FACE, [])))

    def create_rows(self, result: ImageResult) -> list[Prediction]:
        """Return a row for each face of `result`, or one row that says why it has none."""
        name = result.request.name
        rows = [self.create_row(name, i, face) for i, face in enumerate(result.face_results)]
        rows = rows or [self.create_row(name, None, FaceResult(result.error or NO_FACE, []))]
        if result.request.time is not None or "time" in self.columns:
            for row, track in zip_longest(rows, result.tracks):
                row["time"], row["track"] = result.request.time, track
        return rows

    def create_row(self, image: str, face_index: int | None, face: FaceResult) -> Prediction:
        """Return the row of `face` in the photo named `image`."""
        left, top, right, bottom = face.box or (None, None, None, None)
        row = Prediction(
            image=image,
            face=face_index,
            status=face.status,
            age=_round_value(face.age),
            gender=decode_gender(face.gender_score),
            age_low=_round_value(face.age_low),
            age_high=_round_value(face.age_high),
            p_male=_round_value(face.p_male),
            left=left,
            top=top,
            right=right,
            bottom=bottom,
            landmarks=face.source,
        )
        if self.has_threshold:
            row["p_at_least"] = _round_value(face.p_at_least)
        if self.has_map:
            row["map_x"], row["map_y"] = _round_value(face.map_x), _round_value(face.map_y)
        return row


def _round_value(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 3)
