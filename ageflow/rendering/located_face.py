"""The face to render: its image, landmarks and estimates."""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ageflow.data.faces import Face
from ageflow.data.landmarks import Landmarks, read_template_lines
from ageflow.data.photos import Photo, open_image, read_photo
from ageflow.errors import AgeflowError, ErrorCollector, add_error_context
from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.inference.face_results import NO_FACE, OK
from ageflow.inference.prediction import GivenLandmarks, ImageResult, iterate_predictions
from ageflow.locate.detector import Detector
from ageflow.locate.verification import FOUND_BY_LANDMARKER, verify_landmarks
from ageflow.model.face_model import FaceModel
from ageflow.utils.threads import map_in_threads

# In face sizes (the longer side of the landmarks' bounding box).
_CROP_SPAN = 1.5


class LocatedFace(NamedTuple):
    """An sRGB image, the `(L, 2)` landmarks of one face in it, and the model's estimates."""

    photo: Image.Image
    landmarks: Tensor
    age: float = math.nan
    p_male: float = 0.5
    lines: Sequence[Sequence[int]] = ()  # The template's polylines, as landmark indices.

    def compute_size(self) -> float:
        """Return the longer side of the landmarks' bounding box, in pixels."""
        return float((self.landmarks.amax(dim=0) - self.landmarks.amin(dim=0)).max())

    def resize_photo(self, size: tuple[int, int]) -> LocatedFace:
        """Return the face in an image of `size`, a width and a height."""
        scale = torch.tensor(size) / torch.tensor(self.photo.size)
        image = self.photo.resize(size, reducing_gap=2)
        return self._replace(photo=image, landmarks=(self.landmarks + 0.5) * scale - 0.5)

    def downscale_photo(self, max_size: int) -> LocatedFace:
        """Return the face in an image whose sides have at most `max_size` pixels."""
        if (scale := max_size / max(self.photo.size)) >= 1:
            return self
        width, height = (max(round(length * scale), 1) for length in self.photo.size)
        return self.resize_photo((width, height))

    def rotate_upright(self, reference: Tensor) -> LocatedFace:
        """Rotate the image by quarter turns, to the orientation of the `(L, 2)` `reference`."""
        rotation_scale, _ = estimate_similarity_transform(reference.cpu().float(), self.landmarks)
        cosine, sine = rotation_scale[0].tolist()
        image, landmarks = self.photo, self.landmarks
        for _ in range(round(math.atan2(sine, cosine) / (math.pi / 2)) % 4):
            landmarks = torch.stack([landmarks[:, 1], image.width - 1 - landmarks[:, 0]], dim=1)
            image = image.transpose(Image.Transpose.ROTATE_90)
        return self._replace(photo=image, landmarks=landmarks)

    def crop_square(self, size: int) -> LocatedFace:
        """Return the face centered in a square image of `size` pixels, padded with white."""
        low, high = (self.landmarks + 0.5).aminmax(dim=0)
        crop_size = round(_CROP_SPAN * self.compute_size())
        origin = ((low + high - crop_size) / 2).round()
        left, top = origin.int().tolist()
        square = Image.new("RGB", (crop_size, crop_size), "white")
        square.paste(self.photo, (-left, -top))
        landmarks = (self.landmarks + 0.5 - origin) * size / crop_size - 0.5
        return self._replace(photo=square.resize((size, size)), landmarks=landmarks)


def find_sitter(
    model: FaceModel,
    photo: Photo | LocatedFace,
    landmarks: Landmarks | None = None,
    *,
    face: int = 0,
    detector: Detector | None = None,
) -> LocatedFace:
    """Locate one face in `photo` as `predict` does.

    Args:
        landmarks: `(L, 2)` points or a landmark file. By default they are looked up or detected.
        face: The face's index in `predict`'s rows; 0 is the largest.
        detector: Replaces the default detector.
    """
    if isinstance(photo, LocatedFace):
        return photo
    if isinstance(photo, str | PathLike) and Path(photo).is_dir():
        raise AgeflowError(f"{photo}: is a directory, but one image is required")
    given: GivenLandmarks = landmarks if isinstance(landmarks, str | PathLike) else [landmarks]
    detector = detector or model.detector
    [result] = iterate_predictions(model, [photo], given, detector=detector, keep_images=True)
    return select_face(model, result, face)


def select_face(model: FaceModel, result: ImageResult, index: int) -> LocatedFace:
    """Return face `index` of the `result` of `model`, or raise the reason for none."""
    with add_error_context(result.request.name):
        if result.error or not (faces := result.face_results):
            raise AgeflowError(result.error or NO_FACE)
        if not 0 <= index < len(faces):
            raise AgeflowError(f"face must be from 0 to {len(faces) - 1}, got {index}")
        if (face := faces[index]).status != OK or face.landmarks is None:
            raise AgeflowError(face.status)
    assert result.image is not None
    p_male = 0.5 if math.isnan(face.p_male) else face.p_male
    lines = model.landmarker.get_lines() if model.landmarker else []
    return LocatedFace(
        _copy_pixels(result.image), face.landmarks.float().clone(), face.age, p_male, lines
    )


def open_face(face: Face) -> LocatedFace:
    """Decode the image of an annotated `face`, in any landmark scheme."""
    with add_error_context(face.source):
        image = _copy_pixels(read_photo(face.photo))
        verify_face(face, image)
    return LocatedFace(image, face.landmarks, lines=read_lines(face))


def verify_face(face: Face, image: Image.Image) -> None:
    """Raise `AgeflowError` if `face` has given landmarks that do not lie on a face in `image`."""
    if face.landmark_source != FOUND_BY_LANDMARKER:
        verify_landmarks(image, face.landmarks)


def verify_faces(faces: Sequence[Face]) -> None:
    """Raise an error that lists the `faces` that are unreadable or fail `verify_face`."""

    def find_error(face: Face) -> str | None:
        try:
            with add_error_context(face.source), open_image(face.photo) as image:
                verify_face(face, image)
        except AgeflowError as error:
            return str(error)
        return None

    with ErrorCollector() as errors:
        errors.messages += filter(None, map_in_threads(find_error, faces, "Verifying landmarks"))


def read_lines(face: Face) -> Sequence[Sequence[int]]:
    """Return the template's lines if the landmarks of `face` came from a `.tem` file."""
    path = Path(face.landmark_source or "")
    return read_template_lines(path) if path.suffix.lower() == ".tem" else ()


def _copy_pixels(image: Image.Image) -> Image.Image:
    """Return an RGB copy of the decoded sRGB `image`, without metadata such as GPS tags."""
    (copy := image.convert("RGB")).info = {}
    return copy
