"""Running a trained model on faces that have landmarks, in batches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ageflow.data.batches import map_face_batches
from ageflow.data.faces import Face
from ageflow.errors import AgeflowError
from ageflow.geometry.landmark_checks import find_scheme_mismatches
from ageflow.model.face_model import FaceModel
from ageflow.utils.cache import Tensors


def map_codes(
    function: Callable[[list[Tensor]], Tensors],
    model: FaceModel,
    faces: Sequence[Face],
    batch_size: int | None,
) -> Tensors:
    """Apply `function` to the codes of each batch of `faces`, on the device of `model`.

    Args:
        function: Maps the result of `model.encode_faces` to named `(B, ...)` tensors.
        model: The model.
        faces: At least one face, with landmarks in the model's scheme.
        batch_size: The value of `trainer.batch_size`.

    Returns:
        The `(N, ...)` concatenated outputs, on the CPU.
    """
    batches = map_face_batches(
        lambda batch: function(model.encode_faces(batch.get_images(), batch.landmarks)),
        faces,
        device=model.front_end.reference.device,
        description="Estimating",
        outlines=model.compute_outline(torch.stack([face.landmarks for face in faces])),
        batch_size=batch_size,
    )
    outputs = [output for _, output in batches]
    return {name: torch.cat([output[name] for output in outputs]).cpu() for name in outputs[0]}


def find_foreign_landmarks(model: FaceModel, faces: Sequence[Face]) -> list[int]:
    """Return the indices of the `faces` that have no landmarks in the scheme of `model`.

    Raises:
        AgeflowError: There are some, and the model has no landmarker.
    """
    landmarks = [face.landmarks for face in faces]
    mismatches = find_scheme_mismatches(landmarks, model.front_end.reference.cpu(), "the model")
    if mismatches and model.landmarker is None:
        index, cause = next(iter(mismatches.items()))
        raise AgeflowError(
            f"{faces[index].source}: {cause}, and the model has no landmarker: give the photos "
            "landmarks in the model's scheme (--landmarks), or train the model with "
            "landmarker=train or --landmarker shipped, so that it finds its own"
        )
    return sorted(mismatches)
