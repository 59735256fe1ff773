"""What inference requires of a model. `ageflow.model` imports this package, not the reverse."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from ageflow.appearance.front_end import FrontEnd
from ageflow.estimators.base import Estimator
from ageflow.estimators.calibration import Calibration
from ageflow.locate.landmarker import Landmarker


class InferenceModel(Protocol):
    """See `FaceModel`."""

    front_end: FrontEnd
    features: nn.ModuleDict
    age: Estimator | None
    calibration: Calibration
    landmarker: Landmarker | None

    def compute_outline(self, landmarks: Tensor) -> Tensor: ...

    def encode_faces(self, images: Tensor, landmarks: Tensor) -> list[Tensor]: ...

    def compute_age_distribution(self, codes: list[Tensor]) -> Tensor: ...

    def estimate_from_codes(self, codes: list[Tensor]) -> Sequence[Tensor]: ...
