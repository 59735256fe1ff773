"""Learning prototypes from annotated faces."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ageflow.appearance import regions
from ageflow.appearance.congealing import congeal_images
from ageflow.appearance.filters import (
    apply_smoothstep,
    blur_images,
    build_pyramid,
    collapse_pyramid,
)
from ageflow.appearance.frame import (
    FRAME_RADIUS,
    GRID_SIZE,
    convert_to_log,
    create_frame_grid,
    map_points,
    normalize_shape,
    sample_images,
    upsample_grid,
)
from ageflow.appearance.prototypes import (
    MAGNITUDE_SIZE,
    AgePrototypes,
    Prototype,
    compute_band_magnitudes,
    convert_to_log_magnitudes,
)
from ageflow.data.batches import ImageBatch, map_face_batches
from ageflow.data.faces import Face, encode_labels
from ageflow.geometry.procrustes import align_shapes, compute_mean_shape
from ageflow.utils.device import CPU

_AGE_FRAME_SIZE, _GROUP_FRAME_SIZE = 320, 640
_KNOT_AGES = (1.5, 5, 9, 16, 27, 45, 63, 80)
# In sqrt(age + 1). Appearance changes fastest in childhood.
_BANDWIDTHS = (0.25, 0.3, 0.3, 0.35, 0.5, 0.55, 0.5, 0.45)
_UNKNOWN_GENDER_WEIGHT = 0.3
# In face sizes. Faces above these limits are turned aside or have an open mouth.
_MAX_ASYMMETRY, _MAX_MOUTH_OPENING = 0.032, 0.055
_UPPER_LIP, _LOWER_LIP = 64, 61
_MIN_WRINKLE_AGE, _MAX_WRINKLE_GAIN = 60, 5
_PRIOR_WEIGHT = 0.04


def fit_group_prototype(
    faces: Sequence[Face], reference: Tensor, batch_size: int | None = None
) -> Prototype:
    """Average `faces` in the frame of the `(L, 2)` `reference`, on its device."""
    color_sum = magnitude_sum = reference.new_zeros(())
    for _, frames, _ in _iterate_frames(faces, reference, _GROUP_FRAME_SIZE, batch_size):
        color_sum = color_sum + frames.sum(dim=0, keepdim=True)
        magnitude_sum = magnitude_sum + compute_band_magnitudes(frames).sum(dim=0, keepdim=True)
    shapes = align_shapes(torch.stack([face.landmarks for face in faces]).to(reference), reference)
    magnitudes = convert_to_log_magnitudes(magnitude_sum / len(faces))
    return Prototype(shapes.mean(dim=0), color_sum / len(faces), magnitudes)


def fit_age_prototypes(
    faces: Sequence[Face], strata: Sequence[str]
) -> tuple[AgePrototypes, Tensor]:
    """Fit prototypes to `faces` with ages and FG-NET's 68 landmarks.

    Turned heads, open mouths, glasses and monochrome images are excluded, because their frequency
    depends on age. Outside the inner face only skin is averaged.

    Args:
        strata: Each face's source or population. Every age gets the same mixture of them.

    Returns:
        The prototypes, and the `(2, G, N)` weight of each face in each of them.
    """
    landmarks = torch.stack([face.landmarks for face in faces])
    mean_shape = normalize_shape(compute_mean_shape(landmarks))
    reference = (mean_shape + _mirror_shapes(mean_shape, mean_shape)) / 2
    shapes = align_shapes(landmarks, reference)
    symmetric_shapes = (shapes + _mirror_shapes(shapes, reference)) / 2
    asymmetries = (shapes - symmetric_shapes).square().sum(dim=-1).mean(dim=-1).sqrt()
    openings = (shapes[:, _LOWER_LIP] - shapes[:, _UPPER_LIP]).norm(dim=1)
    is_usable = (asymmetries < _MAX_ASYMMETRY) & (openings < _MAX_MOUTH_OPENING)
    ages, genders = (labels.float() for labels in encode_labels(faces).values())
    weights = _compute_sample_weights(ages, genders, strata, is_usable)

    size, usable_indices = _AGE_FRAME_SIZE, is_usable.nonzero()[:, 0]
    points = create_frame_grid(size, CPU)
    # The shadow that outlines the jaw is not skin-colored, but belongs to the face.
    jaw_mask = regions.compute_ellipse_distance(points, (0, 0), (0.48, 0.58)) < 1
    inner_mask = regions.compute_feature_mask(points).maximum(jaw_mask * (points[..., 1] > 0))
    colors, magnitudes = _WeightedMean(), _WeightedMean()
    old_faces: list[tuple[Tensor, Tensor, Tensor]] = []
    usable_faces = [faces[index] for index in usable_indices]
    for batch_indices, frames, is_valid in _iterate_frames(usable_faces, reference, size, None):
        indices = usable_indices[batch_indices]
        frames = frames - (skin_colors := regions.compute_skin_color(frames, points))
        is_clear = _is_unoccluded_color_face(frames, skin_colors)
        weights[..., indices] *= is_clear
        mask = (
            regions.compute_skin_likelihood(frames, regions.compute_neck_mask(points)).maximum(
                inner_mask
            )
            * is_valid
        )
        mask = apply_smoothstep(blur_images(mask, 3), 0.6, 1)
        colors.add_images(adaptive_avg_pool2d(frames, size // 2), mask, weights[..., indices])
        magnitudes.add_images(compute_band_magnitudes(frames), mask, weights[..., indices])
        is_old = is_clear & (ages[indices] >= _MIN_WRINKLE_AGE)
        old_faces.append((frames[is_old].mean(dim=1, keepdim=True), mask[is_old], indices[is_old]))

    weights /= weights.sum(dim=-1, keepdim=True)
    prototypes = AgePrototypes()
    prototypes.reference, prototypes.ages = reference, (weights @ ages).mean(dim=0)
    prototypes.shapes = torch.tensordot(weights, symmetric_shapes, dims=1)
    prototypes.colors = colors.compute_symmetric()[..., : size // 4]
    log_magnitudes = convert_to_log_magnitudes(magnitudes.compute_symmetric())
    prototypes.magnitudes = log_magnitudes[..., : MAGNITUDE_SIZE // 2]
    luminances, masks, indices = map(torch.cat, zip(*old_faces, strict=True))
    prototypes.wrinkles = torch.cat(
        [
            _fit_wrinkles(luminances[m], masks[m])
            for m in (genders[indices] < 0, genders[indices] > 0)
        ]
    )
    prototypes.wrinkle_levels = _compute_wrinkle_levels(log_magnitudes)
    return prototypes, weights


class _WeightedMean:
    """Running `(2, G, C, S, S)` means of images, with a weight for each image and each pixel."""

    def __init__(self) -> None:
        self.total = self.weight = torch.zeros(())

    def add_images(self, images: Tensor, mask: Tensor, sample_weights: Tensor) -> None:
        mask = adaptive_avg_pool2d(mask, images.shape[-1])
        self.total = self.total + torch.tensordot(sample_weights, images * mask, dims=1)
        self.weight = self.weight + torch.tensordot(sample_weights, mask, dims=1)

    def compute_symmetric(self) -> Tensor:
        total, weight = self.total + self.total.flip(-1), self.weight + self.weight.flip(-1)
        # Where few images show skin, each mean shrinks to that of all ages and genders.
        prior = total.mean(dim=(0, 1)) / (weight.mean(dim=(0, 1)) + _PRIOR_WEIGHT / 4)
        return (total + _PRIOR_WEIGHT * prior) / (weight + _PRIOR_WEIGHT)


def _iterate_frames(
    faces: Sequence[Face], reference: Tensor, size: int, batch_size: int | None
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Yield indices, `(B, 3, S, S)` log frames, and masks of the pixels inside their images."""
    points = create_frame_grid(size, reference.device, GRID_SIZE)

    def warp_batch(batch: ImageBatch) -> tuple[Tensor, Tensor]:
        grid = map_points(points, reference, batch.landmarks)
        frames = sample_images(batch.get_images(), grid, size).expand(-1, 3, -1, -1)
        limits, dense = grid.new_tensor(batch.sizes)[:, None, None] - 1, upsample_grid(grid, size)
        return convert_to_log(frames), ((dense > 0) & (dense < limits)).all(dim=-1)[:, None]

    landmarks = torch.stack([face.landmarks for face in faces])
    outlines = map_points(create_frame_grid(size, CPU, 8), reference.cpu(), landmarks).flatten(1, 2)
    for indices, (frames, is_valid) in map_face_batches(
        warp_batch,
        faces,
        device=reference.device,
        description="Averaging faces",
        outlines=outlines,
        max_face_size=1.25 * size / (2 * FRAME_RADIUS),
        batch_size=batch_size,
    ):
        yield indices, frames, is_valid


def _mirror_shapes(shapes: Tensor, reference: Tensor) -> Tensor:
    """Mirror `(..., L, 2)` `shapes`, and swap the landmarks that mirror in `reference`."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and only fitting needs it.

    signs = torch.tensor([-1, 1])
    _, permutation = linear_sum_assignment(torch.cdist(reference, reference * signs).square())
    return shapes[..., permutation, :] * signs


def _compute_sample_weights(
    ages: Tensor, genders: Tensor, strata: Sequence[str], is_usable: Tensor
) -> Tensor:
    """Return `(2, G, N)` kernel weights, post-stratified to the overall mixture of `strata`."""
    knots, bandwidths = torch.tensor([_KNOT_AGES, _BANDWIDTHS])[..., None]
    distances = ((ages + 1).sqrt() - (knots + 1).sqrt()).abs() / bandwidths
    by_gender = torch.stack([genders < 0, genders > 0]) + _UNKNOWN_GENDER_WEIGHT * genders.isnan()
    weights = (-distances.square() / 2).exp() * (distances < 3) * by_gender[:, None] * is_usable
    weights /= weights.sum(dim=-1, keepdim=True)
    membership = torch.tensor([[each == name for name in set(strata)] for each in strata]).float()
    shares = weights @ membership
    corrections = (shares.mean(dim=(0, 1)) / shares.clamp(min=1e-6)).clamp(max=2)
    mirrored: Tensor = weights * (corrections @ membership.T)
    return mirrored


def _is_unoccluded_color_face(frames: Tensor, skin_colors: Tensor) -> Tensor:
    """Return a `(B,)` mask of the faces with red skin and no glasses across the nose bridge."""
    x, y = create_frame_grid(frames.shape[-1], frames.device)[0, :, 0].expand(2, -1)
    bridge = frames[:, :, (y > -0.4) & (y < -0.19)][..., x.abs() < 0.04].mean(dim=(1, 3))
    has_glasses = (bridge[:, 2:] - bridge[:, :-2]).abs().amax(dim=1) > 0.15
    return ~has_glasses & (skin_colors[:, 0] - skin_colors[:, 2] > 0.1).flatten()


def _fit_wrinkles(luminances: Tensor, masks: Tensor) -> Tensor:
    """Return the `(1, 1, S, S)` detail that the plain mean of `luminances` lacks.

    As in Tiddeman's prototypes, each band of the aligned mean is scaled to the mean magnitude
    that the faces have at that position.
    """
    plain_mean = (luminances * masks).sum(dim=0, keepdim=True) / masks.sum(dim=0).clamp(min=1e-3)
    pyramids = (
        build_pyramid(x, 3) for x in (luminances, congeal_images(luminances, masks), plain_mean)
    )
    details = []
    for bands, aligned, plain in zip(*pyramids, strict=True):
        weights = adaptive_avg_pool2d(masks, bands.shape[-1])
        magnitude = (bands.abs() * weights).sum(dim=0) / weights.sum(dim=0).clamp(min=1e-3)
        gain = blur_images(magnitude, 3) / blur_images(aligned.abs(), 3).clamp(min=1e-6)
        details.append(aligned * gain.clamp(max=_MAX_WRINKLE_GAIN) - plain)
    # Where few faces show skin, the mean would reveal them.
    return collapse_pyramid(details) * apply_smoothstep(blur_images(masks.sum(dim=0), 3), 8, 16)


def _compute_wrinkle_levels(log_magnitudes: Tensor) -> Tensor:
    """Return `(2, G)` levels that rise with skin texture energy, from 0 to 1 in old age."""
    points = create_frame_grid(MAGNITUDE_SIZE, CPU)
    mask = regions.compute_ellipse_distance(points, (0.25, 0), (0.12, 0.22)) < 1
    energies = log_magnitudes[:, :, 1:3][..., mask].exp().mean(dim=(2, 3))
    # Wrinkles never decrease with age; the noise of children's snapshots does.
    energies = energies.flip(1).cummin(dim=1).values.flip(1)
    energies = energies - energies[:, :1]
    return energies / energies[:, -2:].mean(dim=1, keepdim=True)
