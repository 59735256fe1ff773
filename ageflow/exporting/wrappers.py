"""The modules that are exported: for landmarks, for boxes or for whole photos."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ageflow.errors import AgeflowError
from ageflow.exporting.image_detection import ImageDetector
from ageflow.exporting.photo_model import PhotoModel
from ageflow.locate.boxes import BoxLandmarker
from ageflow.locate.detector import WIDTH_TOLERANCE, Detector
from ageflow.locate.face_check import MIN_LIKENESS
from ageflow.locate.pyramid import DEFAULT_MIN_FACE_SIZE
from ageflow.model.face_model import FaceModel, check_images
from ageflow.utils.device import CPU

_CONVENTIONS = {
    "image": "(H, W, 3) uint8 RGB, upright; B is the number of faces in it, largest first",
    "box": "(B, 4) left, top, right, bottom; the photo is 0, 0, W, H",
    "images": "(B, 3, H, W) float32 RGB in [0, 1], upright",
    "landmarks": "(B, L, 2) float32 (x, y) in 0-based pixel centers, in the order of mean_shape",
    "boxes": "(B, 4) float32 left, top, right, bottom of one face; the photo is 0, 0, W, H",
    "age": "(B,) years; NaN if the model did not learn age",
    "gender_score": "(B,) male at 0 and above, female below; NaN if the model did not learn gender",
    "age_low": "(B,) the interval's lower end; NaN if the model has none",
    "age_high": "(B,) the interval's upper end; NaN if the model has none",
    "p_male": "(B,) the probability of male; NaN if the model has none",
    "place": "(B, 2) column and row on the map; NaN unless the estimator is a SOM",
    "likeness": f"(B,) to a face; under {MIN_LIKENESS}, disregard the other outputs",
}


class BoxEstimate(NamedTuple):
    """An `Estimate`, with the predicted landmarks and the face check's score."""

    age: Tensor
    gender_score: Tensor
    age_low: Tensor
    age_high: Tensor
    p_male: Tensor
    place: Tensor
    landmarks: Tensor  # (B, L, 2)
    likeness: Tensor  # (B,)


class BoxModel(nn.Module):
    """Maps `(B, 3, H, W)` images and `(B, 4)` face boxes to a `BoxEstimate`."""

    def __init__(self, model: FaceModel, landmarker: BoxLandmarker) -> None:
        super().__init__()
        self.model, self.landmarker = model, landmarker

    def forward(self, images: Tensor, boxes: Tensor) -> BoxEstimate:
        check_images(images)
        if list(boxes.shape) != [images.shape[0], 4]:
            raise ValueError(
                f"boxes must be ({images.shape[0]}, 4) for these images, not {list(boxes.shape)}"
            )
        dtype = self.landmarker.starts.dtype
        landmarks, likeness = self.landmarker(images.to(dtype), boxes.to(dtype))
        age, score, low, high, p_male, place = self.model(images, landmarks)
        return BoxEstimate(age, score, low, high, p_male, place, landmarks, likeness)


def describe_conventions(names: list[str]) -> dict[str, str]:
    """Return the shape and meaning of each input or output in `names`."""
    return {name: _CONVENTIONS[name] for name in names}


def build_export_module(
    model: FaceModel, *, boxes: bool = False, photos: bool = False, detector: Detector | None = None
) -> nn.Module:
    """Return a float32 CPU copy of `model` without the state that inference does not use.

    The arguments are those of `ageflow.export`.
    """
    if boxes and photos:
        raise AgeflowError("boxes and photos are different inputs: choose one")
    if detector is not None and (detector.one_face or not photos):
        raise AgeflowError("detector applies only with photos=True, and without one_face")
    model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
    for buffer in model.buffers():
        # A view would be serialized with its whole storage.
        buffer.data = buffer.clone(memory_format=torch.contiguous_format)
    landmarker, model.landmarker, model.population = model.landmarker, None, None
    for feature in model.get_feature_extractors():
        feature.strip_for_export()
    for component in filter(None, (model, landmarker)):
        del component.trained_on
    if not (boxes or photos):
        return model
    if landmarker is None:
        raise AgeflowError(
            f"the model has no landmarker, so it cannot take {'boxes' if boxes else 'photos'}: "
            "train it with landmarker=train"
        )
    if boxes:
        return BoxModel(model, BoxLandmarker(landmarker)).eval()
    detector = detector or Detector()
    network = copy.deepcopy(detector.load_network(CPU))
    image_detector = ImageDetector(network, detector.min_face_size or DEFAULT_MIN_FACE_SIZE)
    min_face_width = max(
        int(landmarker.min_face_width), WIDTH_TOLERANCE * (detector.min_face_size or 0)
    )
    return PhotoModel(model, landmarker, image_detector, float(min_face_width)).eval()
