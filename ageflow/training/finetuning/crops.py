"""The faces of a fine-tuning run, decoded once into one tensor of aligned crops."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ageflow.data.augmentation import FaceBox
from ageflow.data.batches import ImageBatch, map_face_batches
from ageflow.data.faces import Face
from ageflow.errors import AgeflowError
from ageflow.features.base import Feature
from ageflow.features.views import compute_view_corners, sample_aligned_crops
from ageflow.geometry.procrustes import (
    align_shapes,
    estimate_similarity_transform,
    invert_similarity_transform,
)
from ageflow.model.face_model import FaceModel
from ageflow.training.finetuning.targets import TeacherOutputs, compute_teacher_outputs
from ageflow.utils.device import CPU

# A crop has this many pixels for each of a view's. Resampling it then blurs about as much as
# sampling the photo does.
_CROP_RESOLUTION = 1.5
_MAX_OVERSAMPLED_SIZE = 336
# Bilinear sampling does not alias noticeably up to this stride.
_MAX_STRIDE = 1.3
# The crops stay on a GPU if they take at most this fraction of its free memory.
_GPU_MEMORY_FRACTION = 0.6


class CropGeometry(NamedTuple):
    """A square around the aligned face, whose coordinates run from -1 to 1."""

    anchor: Tensor  # (L, 2) the mean shape, on the CPU
    size: int  # The side of a crop in pixels.
    view_size: int  # The side of the model's input, which is sampled at the center of the crop.
    view_extent: float  # Its side as a fraction of the crop's.
    channel_count: int = 3  # 1 if the model reads only gray textures.

    def get_face_box(self) -> FaceBox:
        low, high = self.anchor.aminmax(dim=0)
        return FaceBox(*((low + high) / 2).tolist(), *((high - low) / 2).tolist())


class Crops(NamedTuple):
    pixels: Tensor  # (N, C, S, S) uint8
    landmarks: Tensor  # (N, L, 2) in the crops' pixels


def get_sole_view_feature(model: FaceModel) -> Feature | None:
    """Return the feature whose view is the model's only input, if there is one."""
    features = model.get_feature_extractors()
    if model.uses_textures or len(features) != 1 or features[0].get_view() is None:
        return None
    return features[0]


def compute_crop_geometry(model: FaceModel, landmarks: Tensor, jitter: float) -> CropGeometry:
    """Fit a crop around what `model` reads for `(N, L, 2)` `landmarks`, under `jitter`."""
    margin = 1 + min(3.5 * jitter, 0.25)
    if (feature := get_sole_view_feature(model)) and (view := feature.get_view()):
        size = math.ceil(margin * _oversample_size(view.size))
        return CropGeometry(view.anchor.cpu() / margin, size, view.size, 1 / margin)
    reference = model.front_end.reference.cpu()
    center = torch.stack(reference.aminmax(dim=0)).mean(dim=0)
    outlines = model.compute_outline(align_shapes(landmarks, reference))
    radius = 1.05 * margin * float((outlines - center).abs().max())
    anchor = (reference - center) / radius
    size = math.ceil(_compute_face_resolution(model) / _compute_extent(anchor))
    is_gray = not (model.front_end.colour or model.features)
    return CropGeometry(anchor, size, size, 1, 1 if is_gray else 3)


def _oversample_size(size: int) -> float:
    return max(min(_CROP_RESOLUTION * size, _MAX_OVERSAMPLED_SIZE), size)


def _compute_extent(anchor: Tensor) -> float:
    """Return the longer side of `anchor` as a fraction of the side of its square."""
    return float((anchor.amax(dim=0) - anchor.amin(dim=0)).max()) / 2


def _compute_face_resolution(model: FaceModel) -> float:
    """Return the number of pixels across a face that `model` can resolve."""
    views = [view for each in model.get_feature_extractors() if (view := each.get_view())]
    sizes = [_oversample_size(view.size) * _compute_extent(view.anchor) for view in views]
    if model.uses_textures or not views:
        sizes.append(_oversample_size(model.front_end.settings["size"]))
    return max(sizes)


def select_storage_device(byte_count: int, device: torch.device) -> torch.device:
    """Return `device` if `byte_count` bytes of crops leave it enough memory, else the CPU."""
    if device.type != "cuda":
        return device
    return (
        device if byte_count <= _GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0] else CPU
    )


def extract_crops(
    faces: Sequence[Face],
    geometry: CropGeometry,
    device: torch.device,
    *,
    keep_on_device: bool = True,
    teacher: FaceModel | None = None,
    batch_size: int | None = None,
) -> tuple[Crops, TeacherOutputs | None]:
    """Decode each face once, for its crop and for the teacher's estimates.

    Args:
        faces: Faces with landmarks in the scheme of `geometry`.
        geometry: The crop.
        device: The device that computes the crops.
        keep_on_device: Whether they stay there if they fit. Otherwise they are on the CPU.
        teacher: A model on `device`, in the same landmark scheme.
        batch_size: See `map_face_batches`.
    """
    size, anchor = geometry.size, geometry.anchor.to(device)
    shape = len(faces), geometry.channel_count, size, size
    byte_count = math.prod(shape)
    storage = select_storage_device(byte_count, device) if keep_on_device else CPU
    if storage == CPU and byte_count > (available := psutil.virtual_memory().available):
        raise AgeflowError(
            f"the crops of {len(faces)} faces need {byte_count / 1e9:.1f} GB, and "
            f"{available / 1e9:.1f} GB are free: lower texture.size or the backbone's size"
        )
    pixels = torch.empty(shape, dtype=torch.uint8, device=storage)
    landmarks = torch.stack([face.landmarks for face in faces]).float()
    outlines = compute_view_corners(geometry.anchor, landmarks)
    face_size = max_face_size = size * _compute_extent(geometry.anchor)
    if teacher is not None:
        outlines = torch.cat([outlines, teacher.compute_outline(landmarks)], dim=1)
        max_face_size = max(face_size, _compute_face_resolution(teacher))
    oversampling = round(max_face_size / face_size + 0.3)

    def crop_batch(batch: ImageBatch) -> TeacherOutputs | None:
        images = batch.get_images(color=geometry.channel_count == 3)
        samples = sample_aligned_crops(images, batch.landmarks, anchor, size * oversampling)
        crops = avg_pool2d(samples, oversampling) if oversampling > 1 else samples
        pixels[batch.indices[0] : batch.indices[-1] + 1] = crops.mul_(255).round_().byte()
        return (
            None
            if teacher is None
            else compute_teacher_outputs(teacher, batch.get_images(), batch.landmarks)
        )

    batches = map_face_batches(
        crop_batch,
        faces,
        device=device,
        description="Cropping faces",
        outlines=outlines,
        max_face_size=_MAX_STRIDE * max_face_size,
        batch_size=batch_size,
    )
    outputs = [output for _, output in batches if output is not None]
    crops = Crops(pixels, (_map_into_crops(landmarks, geometry.anchor) + 1) * size / 2 - 0.5)
    if not outputs:
        return crops, None
    return crops, TeacherOutputs(*(torch.cat(parts).cpu() for parts in zip(*outputs, strict=True)))


def _map_into_crops(landmarks: Tensor, anchor: Tensor) -> Tensor:
    rotation_scale, translation = estimate_similarity_transform(anchor, landmarks)
    return (landmarks - translation) @ invert_similarity_transform(rotation_scale)
