"""Fitting a `TransferredLandmarker` on a few annotated faces."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from ageflow.data.batches import BatchRunner
from ageflow.data.faces import Face
from ageflow.errors import add_error_context
from ageflow.geometry.landmark_checks import check_landmarks_in_bounds
from ageflow.geometry.procrustes import (
    align_shapes,
    estimate_similarity_transform,
    invert_similarity_transform,
)
from ageflow.geometry.spline import interpolate_thin_plate
from ageflow.locate.cascade import find_mirror_permutation
from ageflow.locate.crops import CROP_SIDE, compute_crop_transform, crop_image, map_into_crop
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.face_check import CONFIDENT_LIKENESS, MIN_LIKENESS
from ageflow.locate.landmark_fitting import LandmarkFitter
from ageflow.locate.landmarker import FACE_SIDE, Landmarker
from ageflow.locate.scheme import REFINEMENT_STEPS, TransferredLandmarker, attach_scheme
from ageflow.utils.threads import prefetch_results

# With more faces, a cascade trained from scratch has enough data.
MAX_TRANSFER_FACES = 300
# The shape prior is quadratic in this.
MAX_TRANSFER_LANDMARKS = 500

_VIEW_COUNT = 500
_SPLINE_SMOOTHING = 0.01
# Relative to the descriptors' mean variance times their number of rows.
_PENALTY = 0.5
# The width of the shape prior's Gaussian kernel, in frame pixels.
_PRIOR_WIDTH = 6.0
# Few faces, since a search that finds no face is slow.
_PROBE_COUNT = 4
_CHUNK_SIZE = 8


@torch.no_grad()
def transfer_landmarker(
    source: Landmarker, faces: Sequence[Face], runner: BatchRunner, seed: int
) -> TransferredLandmarker | None:
    """Learn the landmark scheme of `faces` on top of `source`, which is on `runner`'s device.

    Returns:
        The landmarker, or None if `source` does not recognize the faces, as with drawings.
    """
    probes = faces[:: math.ceil(len(faces) / _PROBE_COUNT)]
    if _crop_faces(source, probes, runner)[-1].max() < CONFIDENT_LIKENESS:
        return None
    chunks = [
        _crop_faces(source, faces[start : start + _CHUNK_SIZE], runner)
        for start in range(0, len(faces), _CHUNK_SIZE)
    ]
    crops, shapes, targets, likeness = map(torch.cat, zip(*chunks, strict=True))
    if likeness.median() < CONFIDENT_LIKENESS:
        return None
    is_face, generator = likeness >= MIN_LIKENESS, torch.Generator().manual_seed(seed)
    images, shapes, targets = _create_views(
        source, crops[is_face], shapes[is_face], targets[is_face], generator
    )
    landmarker = _fit_mapping(source, shapes, targets).to(runner.device)
    _fit_refinement(landmarker, images, landmarker.mapping @ shapes, targets, generator)
    return landmarker


def _crop_faces(
    source: Landmarker, faces: Sequence[Face], runner: BatchRunner
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return uint8 crops, the source's shapes and the target shapes in them, and the likeness."""

    def decode_face(face: Face) -> DecodedImage:
        with add_error_context(face.source):
            image = DecodedImage(face.photo)
            check_landmarks_in_bounds(face.landmarks, *image.size)
            return image

    images = list(prefetch_results(decode_face, faces, _CHUNK_SIZE))
    targets, fitter = (
        torch.stack([face.landmarks for face in faces]),
        LandmarkFitter(source, runner),
    )
    # Unlike the bounding box, the spread of the landmarks varies little between schemes.
    centers, radii = targets.mean(dim=1), 2.5 * targets.var(dim=1).mean(dim=1, keepdim=True).sqrt()
    shapes, likeness = fitter.search_boxes(images, torch.cat([centers - radii, centers + radii], 1))
    corners, scales = compute_crop_transform(shapes, fitter.mean, torch.float32)
    transforms = torch.cat([corners, scales], dim=2)[:, 0].tolist()
    crops = [
        torch.from_numpy(crop_image(image.image, *transform))[None]
        for image, transform in zip(images, transforms, strict=True)
    ]
    shapes, targets = (map_into_crop(each, corners, scales) for each in (shapes, targets))
    return torch.stack(crops), shapes, targets, likeness


def _create_views(
    source: Landmarker,
    crops: Tensor,
    source_shapes: Tensor,
    targets: Tensor,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return augmented crops, the source's fits on them, and their targets, on its device."""
    device, center = source.mean.device, (CROP_SIDE - 1) / 2
    rotation_scale, _ = estimate_similarity_transform(source.mean.cpu(), source_shapes)
    upright = (targets - center) @ invert_similarity_transform(rotation_scale)
    if (permutation := find_mirror_permutation(upright.mean(dim=0))) is not None:
        flip = torch.tensor([-1.0, 1])
        crops = torch.cat([crops, crops.flip(3)])
        targets = torch.cat([targets, (targets[:, permutation] - center) * flip + center])
        rotation_scale = torch.cat([rotation_scale, rotation_scale.mT])
    initial_shapes = source.mean.cpu() @ rotation_scale
    views = []
    view_indices = torch.arange(math.ceil(_VIEW_COUNT / len(crops)) * len(crops)) % len(crops)
    for indices in view_indices.split(_CHUNK_SIZE):
        # Stretch and shear stand in for other head shapes and poses.
        affine = torch.eye(2) + 0.04 * torch.randn(len(indices), 2, 2, generator=generator)
        theta = torch.nn.functional.pad(affine.inverse().mT, (0, 1))
        grid = affine_grid(theta, list(crops[indices].shape), align_corners=False)
        images = grid_sample(crops[indices] / 255, grid, padding_mode="border", align_corners=False)
        images = _apply_photometric_augmentation(images, generator).to(device)
        jitter = 3 * torch.randn(len(indices), 1, 2, generator=generator)
        starts = (initial_shapes[indices] + jitter + center).unsqueeze(1).to(device)
        view_targets = ((targets[indices] - center) @ affine + center).to(device)
        views.append((images, source(images, starts)[:, 0], view_targets))
    images, shapes, view_targets = map(torch.cat, zip(*views, strict=True))
    return images, shapes, view_targets


def _apply_photometric_augmentation(images: Tensor, generator: torch.Generator) -> Tensor:
    gamma, slope_x, slope_y, blur, noise = torch.randn(5, len(images), 1, 1, 1, generator=generator)
    ramp = torch.linspace(-1, 1, CROP_SIDE)
    blurred = avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = images.lerp(blurred, blur.clamp(0, 1)).clamp(min=0) ** (0.35 * gamma).exp()
    images = images * (0.3 * (slope_x * ramp + slope_y * ramp[:, None])).exp()
    return torch.clamp(
        images + 0.008 * noise * torch.randn(images.shape, generator=generator), 0, 1
    )


def _fit_mapping(source: Landmarker, shapes: Tensor, targets: Tensor) -> TransferredLandmarker:
    """Return a landmarker without refinement stages, from splines between the two mean shapes."""
    rotation_scale, translation = estimate_similarity_transform(shapes, source.mean)
    source_mean = align_shapes(shapes, source.mean).mean(dim=0).cpu()
    mean = (targets @ rotation_scale + translation).mean(dim=0).cpu()

    def compute_weights(points: Tensor, queries: Tensor) -> Tensor:
        points, queries = points.double() / FACE_SIDE, queries.double() / FACE_SIDE
        identity = torch.eye(len(points), dtype=torch.float64)
        return interpolate_thin_plate(points, identity, queries, _SPLINE_SMOOTHING).float()

    state = {
        "mean": mean,
        "mapping": compute_weights(source_mean, mean).contiguous(),
        "inverse_mapping": compute_weights(mean, source_mean).contiguous(),
        "described": torch.arange(len(mean)),
        "trained_on": source.trained_on,
    }
    unfitted = dict.fromkeys(["weights", "offsets", "shape_prior"], torch.empty(0))
    return attach_scheme(source, state | unfitted)


def _fit_refinement(
    landmarker: TransferredLandmarker,
    images: Tensor,
    shapes: Tensor,
    targets: Tensor,
    generator: torch.Generator,
) -> None:
    """Fit each stage by one ridge regression per landmark, on `(N, L, 2)` shapes and targets."""
    mean, stages = landmarker.mean, []
    kernel = (-0.5 * (torch.cdist(mean, mean) / _PRIOR_WIDTH).square()).exp()
    kernel = kernel / kernel.sum(dim=1, keepdim=True)
    for stage in range(len(REFINEMENT_STEPS)):
        # Each view gets another's errors. Otherwise a descriptor that merely identifies one of the
        # few faces would predict that face's error.
        permutation = torch.randperm(len(shapes), generator=generator).to(shapes.device)
        shapes = targets + (shapes - targets)[permutation]
        outputs = [
            landmarker.compute_features(image_chunk, shape_chunk.unsqueeze(1), stage)
            for image_chunk, shape_chunk in zip(
                images.split(_CHUNK_SIZE), shapes.split(_CHUNK_SIZE), strict=True
            )
        ]
        features, rotation_scale = (torch.cat(parts)[:, 0] for parts in zip(*outputs, strict=True))
        residuals = (targets - shapes) @ invert_similarity_transform(rotation_scale)
        descriptors = features.unflatten(1, (len(mean), -1)).transpose(0, 1)  # (L, N, D)
        centered = descriptors - (descriptor_means := descriptors.mean(dim=1, keepdim=True))
        gram = centered.mT @ centered
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += _PENALTY * diagonal.mean(dim=1, keepdim=True) + 1e-6
        weights = torch.linalg.solve(gram, centered.mT @ residuals.transpose(0, 1))
        offsets = residuals.mean(dim=0) - (descriptor_means @ weights)[:, 0]
        updates = kernel @ ((descriptors @ weights).transpose(0, 1) + offsets)
        shapes = shapes + updates @ rotation_scale
        stages.append((weights, offsets, kernel))
    landmarker.weights, landmarker.offsets, landmarker.shape_prior = map(
        torch.stack, zip(*stages, strict=True)
    )
