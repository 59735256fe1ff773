"""The `detector` and `landmarker` sections."""

from dataclasses import dataclass

from ageflow.config.validation import validate_boolean
from ageflow.errors import AgeflowError


@dataclass
class DetectorConfig:
    """The arguments of `Detector`."""

    weights: str | None
    one_face: bool

    def __post_init__(self) -> None:
        validate_boolean("one_face", self.one_face)


@dataclass
class LandmarkerConfig:
    """Whether a landmarker is trained, or loaded from the model file `model`."""

    train: bool
    model: str | None
    transfer: bool = True  # The configs of earlier runs lack this.

    def __post_init__(self) -> None:
        validate_boolean("transfer", self.transfer)
        if validate_boolean("train", self.train) and self.model:
            raise AgeflowError("train=true and landmarker.model exclude each other")
