"""The module that `export --photos` writes: from one image to a row for each face."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ageflow.data.batches import MAX_UNFILTERED_SIZE
from ageflow.exporting.dynamic_sizes import get_image_size, to_size
from ageflow.exporting.image_detection import ImageDetector
from ageflow.exporting.windows import build_mipmap, extract_windows
from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.locate.boxes import BoxLandmarker
from ageflow.locate.crops import (
    CROP_SIDE,
    compute_crop_transform,
    crop_tensors,
    map_from_crop,
    map_into_crop,
)
from ageflow.locate.face_check import MIN_LIKENESS
from ageflow.locate.landmarker import Landmarker, align_mean_to_keypoints
from ageflow.model.face_model import FaceModel


class PhotoEstimate(NamedTuple):
    """An `Estimate` for each of F faces, with its `(F, 4)` box and `(F, L, 2)` landmarks."""

    age: Tensor
    gender_score: Tensor
    age_low: Tensor
    age_high: Tensor
    p_male: Tensor
    place: Tensor
    box: Tensor
    landmarks: Tensor


class KeypointFitter(nn.Module):
    """Runs `landmarker` from the detector's five keypoints."""

    def __init__(self, landmarker: Landmarker) -> None:
        super().__init__()
        self.landmarker, self.radius = landmarker, CROP_SIDE / 2

    def forward(self, mipmap: Tensor, size: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(F, L, 2)` landmarks and `(F,)` face check scores for `(F, 15)` detections."""
        mean = self.landmarker.mean
        keypoints = faces[:, 4:14].unflatten(1, [5, 2]) - 0.5
        shapes = align_mean_to_keypoints(mean, self.landmarker.keypoints, keypoints)
        corners, scales = compute_crop_transform(shapes, mean, shapes.dtype)
        outlines = torch.cat([corners, corners + 2 * self.radius * scales], dim=1)
        windows, origins, zooms = extract_windows(mipmap, size, outlines, scales[:, 0, 0] / 2)
        gray = 0.299 * windows[:, :1] + 0.587 * windows[:, 1:2] + 0.114 * windows[:, 2:]
        crops = crop_tensors(gray, (corners - origins) / zooms, scales / zooms)
        shapes = self.landmarker(crops, map_into_crop(shapes, corners, scales).unsqueeze(1))
        likeness = self.landmarker.compute_likeness(crops, shapes)
        return map_from_crop(shapes[:, 0], corners, scales), likeness[:, 0]


class BoxFitter(nn.Module):
    """Runs a `landmarker` that was trained without the detector, from the detector's boxes."""

    def __init__(self, landmarker: Landmarker) -> None:
        super().__init__()
        self.landmarker, self.side = BoxLandmarker(landmarker), CROP_SIDE

    def forward(self, mipmap: Tensor, size: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(F, L, 2)` landmarks and `(F,)` face check scores for `(F, 15)` detections."""
        boxes = faces[:, :4].unflatten(1, [2, 2])
        extents = (boxes[:, 1:] - boxes[:, :1]).amax(dim=2, keepdim=True)
        centers = boxes.mean(dim=1, keepdim=True)
        outlines = torch.cat([centers - extents, centers + extents], dim=1)
        windows, origins, zooms = extract_windows(
            mipmap, size, outlines, extents[:, 0, 0] / self.side
        )
        shapes, likeness = self.landmarker(windows, ((boxes - origins) / zooms).flatten(1))
        return map_from_crop(shapes, origins, zooms), likeness


class PhotoModel(nn.Module):
    """Detects faces, fits and checks their landmarks, and runs `model` on those that pass.

    Args:
        model: The model, without its landmarker.
        landmarker: Its landmarker.
        detector: The face detector.
        min_face_width: Narrower detections are dropped.
    """

    def __init__(
        self,
        model: FaceModel,
        landmarker: Landmarker,
        detector: ImageDetector,
        min_face_width: float,
    ) -> None:
        super().__init__()
        self.model, self.detector, self.min_face_width = model, detector, min_face_width
        self.fitter = (KeypointFitter if len(landmarker.keypoints) else BoxFitter)(landmarker)
        self.min_likeness, self.max_face_size = MIN_LIKENESS, MAX_UNFILTERED_SIZE
        # The corners of the region that the model reads around its reference shape.
        reference = model.front_end.reference
        low, high = model.compute_outline(reference[None])[0].aminmax(dim=0)
        bounds = torch.stack([low.lerp(high, -0.03), low.lerp(high, 1.03)], dim=1)
        self.outline = nn.Buffer(torch.cartesian_prod(*bounds))
        self.reference = nn.Buffer(reference.clone())

    def forward(self, image: Tensor) -> PhotoEstimate:
        """Estimate for each face of an `(H, W, 3)` uint8 RGB `image`, largest first."""
        if image.dim() != 3 or image.shape[2] != 3 or image.is_floating_point():
            raise ValueError(f"image must be (H, W, 3) uint8, got the shape {list(image.shape)}")
        batch = image.permute(2, 0, 1).unsqueeze(0)
        size, faces = get_image_size(batch), self.detector(batch)
        mipmap = build_mipmap(image, batch.float())

        sides = faces[:, 2:4] - faces[:, :2]
        is_face = (faces[:, 14] > 0) & (sides[:, 0] >= self.min_face_width)
        order = (sides[:, 0] * sides[:, 1] * is_face).argsort(descending=True)
        # Some operators fail on an empty batch, so without a face one row is computed and dropped.
        order = order.narrow(0, 0, to_size(is_face.sum().clamp(min=1)))
        faces, is_face = faces.index_select(0, order), is_face.index_select(0, order)
        landmarks, likeness = self.fitter(mipmap, size, faces)
        is_inside = (landmarks >= -1) & (landmarks <= size)
        inside_fractions = (is_inside[:, :, 0] & is_inside[:, :, 1]).to(size.dtype).mean(dim=1)
        is_face = is_face & (likeness >= self.min_likeness) & (inside_fractions >= 0.5)

        shapes = torch.where(is_face[:, None, None], landmarks, self.reference)
        age, score, low, high, p_male, place = self._estimate_faces(mipmap, size, shapes)
        boxes = torch.minimum(faces[:, :4].clamp(min=0), size.repeat(2))
        rows = is_face.nonzero()[:, 0]
        return PhotoEstimate(
            age.index_select(0, rows),
            score.index_select(0, rows),
            low.index_select(0, rows),
            high.index_select(0, rows),
            p_male.index_select(0, rows),
            place.index_select(0, rows),
            boxes.index_select(0, rows),
            landmarks.index_select(0, rows),
        )

    def _estimate_faces(
        self, mipmap: Tensor, size: Tensor, landmarks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        rotation_scale, translation = estimate_similarity_transform(self.reference, landmarks)
        outlines = torch.cat([self.outline @ rotation_scale + translation, landmarks], dim=1)
        extents = (landmarks.amax(dim=1) - landmarks.amin(dim=1)).amax(dim=1)
        windows, origins, zooms = extract_windows(
            mipmap, size, outlines, extents / self.max_face_size
        )
        age, score, low, high, p_male, place = self.model(
            windows, map_into_crop(landmarks, origins, zooms)
        )
        return age, score, low, high, p_male, place
