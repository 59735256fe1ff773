"""The mean face of a group of images."""

import math
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from ageflow.data.batches import Sample, crop_region, map_batches
from ageflow.data.faces import Face
from ageflow.data.photos import open_image, read_image_size
from ageflow.errors import AgeflowError, ErrorCollector, add_error_context
from ageflow.geometry.mesh import triangulate_shape
from ageflow.geometry.procrustes import compute_mean_shape, estimate_similarity_transform
from ageflow.geometry.warp import PiecewiseAffineWarp
from ageflow.rendering.images import convert_to_image
from ageflow.rendering.located_face import LocatedFace, read_lines, verify_face
from ageflow.utils.device import CPU
from ageflow.validation.images import find_scheme_errors

# The margin around the landmarks, in face sizes (the longer side of their bounding box).
_MIN_MARGIN, _MAX_MARGIN = 0.02, 0.6
_MAX_OUTPUT_SIZE = 4096


def average(faces: Sequence[Face]) -> Image.Image:
    """Warp `faces` to their mean shape at their median resolution, and average the pixels."""
    return compute_average_face(faces).photo


def compute_average_face(
    faces: Sequence[Face], device: torch.device = CPU, batch_size: int | None = None
) -> LocatedFace:
    """Return the image of `average` with its landmarks, computed in batches on `device`."""
    if not faces:
        raise AgeflowError("an average needs at least one face")
    with ErrorCollector() as errors:
        errors.messages += find_scheme_errors(faces).values()
    shapes = torch.stack([face.landmarks for face in faces]).double()
    mean_shape = compute_mean_shape(shapes)
    rotations, translations = estimate_similarity_transform(mean_shape, shapes)
    border = _compute_border(
        mean_shape, (_read_corners(faces) - translations) @ rotations.inverse()
    )
    extent = (border.amax(dim=0) - border.amin(dim=0)).max()
    size = math.ceil(float(rotations[:, 0].norm(dim=1).median() * extent))
    mesh = triangulate_shape(torch.cat([mean_shape, border]), min(size, _MAX_OUTPUT_SIZE))
    warp = PiecewiseAffineWarp().fit(mesh).float().to(device)
    points = torch.cat([shapes, border @ rotations + translations], dim=1).numpy()

    def load_sample(index: int) -> Sample:
        with add_error_context(faces[index].source), open_image(faces[index].photo) as image:
            verify_face(faces[index], image)
            # Images that are much larger than the output are downsampled, to avoid aliasing.
            return crop_region(image, points[index], points[index], 2 * len(mesh.inside))

    total = torch.zeros(3, len(warp.places), device=device)
    for _, batch_sum in map_batches(
        lambda batch: warp(batch.get_images(), batch.landmarks).sum(dim=0),
        range(len(faces)),
        load_sample,
        device=device,
        description="Averaging faces",
        batch_size=batch_size,
    ):
        total += batch_sum
    (top, left), (bottom, right) = (x.tolist() for x in mesh.inside.nonzero().aminmax(dim=0))
    frame = warp.to_frame(total / len(faces))[:, top : bottom + 1, left : right + 1]
    landmarks = mesh.vertices[: len(mean_shape)].float() - torch.tensor([left, top])
    return LocatedFace(convert_to_image(frame), landmarks, lines=read_lines(faces[0]))


def _read_corners(faces: Sequence[Face]) -> Tensor:
    """Return the `(N, 4, 2)` corners of the faces' images."""
    sizes = []
    for face in faces:
        with add_error_context(face.source):
            sizes.append(read_image_size(face.photo))
    unit_square = torch.tensor([[0, 0], [1, 0], [1, 1], [0, 1]])
    return (torch.tensor(sizes).double()[:, None] - 1) * unit_square


def _compute_border(mean_shape: Tensor, corners: Tensor) -> Tensor:
    """Return 16 points on a rectangle around `mean_shape` that the median image covers."""
    low, high = mean_shape.aminmax(dim=0)
    face_size = (high - low).max()
    medians = corners.sort(dim=1).values.median(dim=0).values
    start = medians[1].clamp(low - _MAX_MARGIN * face_size, low - _MIN_MARGIN * face_size)
    end = medians[2].clamp(high + _MIN_MARGIN * face_size, high + _MAX_MARGIN * face_size)
    fractions = torch.cartesian_prod(*[torch.linspace(0, 1, 5).double()] * 2)
    return start.lerp(end, fractions[((fractions == 0) | (fractions == 1)).any(dim=1)])
