"""Batched landmark fitting in decoded images, from detector keypoints or by searching boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ageflow.data.batches import BatchRunner, ImageBatch, Sample
from ageflow.geometry.procrustes import align_to_targets
from ageflow.locate.boxes import compute_unit_box_shapes, rotate_shape, scale_shapes_to_boxes
from ageflow.locate.crops import compute_crop_transform, crop_image, map_from_crop, map_into_crop
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.face_check import CONFIDENT_LIKENESS
from ageflow.locate.landmarker import FACE_SIDE, Landmarker, align_mean_to_keypoints
from ageflow.utils.threads import prefetch_results

# Three more orientations must not let more non-faces pass, so a rotated face needs this likeness.
MIN_ROTATED_LIKENESS = 0.65 * CONFIDENT_LIKENESS
# The number of shapes whose edge maps fit in a CPU's cache.
CPU_SHAPE_COUNT = 16

# The face sizes that a search tries, relative to the box, and the offsets, relative to the face.
_SIZES = (0.8, 0.55, 1.15, 0.38)
_OFFSETS = 0.2 * torch.tensor([[0, 1], [0, -1], [-1, 0], [1, 0], [-1, 1], [1, 1], [0, 2], [0, -2]])


class LandmarkFits(NamedTuple):
    """The results for F faces, on the CPU."""

    landmarks: Tensor  # (F, L, 2) in the images
    likeness: Tensor  # (F,) face check scores


class LandmarkFitter:
    """Runs `landmarker`, which is on the device of `runner`, on crops that worker threads cut.

    Its methods take one image per face, and CPU tensors.
    """

    def __init__(self, landmarker: Landmarker, runner: BatchRunner) -> None:
        self.landmarker, self.runner = landmarker, runner
        self.mean, self.keypoints = (
            landmarker.mean.float().cpu(),
            landmarker.keypoints.float().cpu(),
        )

    def fit_detections(self, images: Sequence[DecodedImage], detections: Tensor) -> LandmarkFits:
        """Fit from `(F, 15)` detector rows: from their keypoints, or else their boxes."""
        if not len(self.keypoints):
            return self.search_boxes(images, detections[:, :4])
        keypoints = detections[:, 4:14].view(-1, 5, 2) - 0.5
        shapes = align_mean_to_keypoints(self.mean, self.keypoints, keypoints)
        return self.fit_shapes(images, shapes.unsqueeze(1), shapes)

    def search_boxes(
        self, images: Sequence[DecodedImage], boxes: Tensor, *, tight: bool = False
    ) -> LandmarkFits:
        """Search `(F, 4)` boxes at several sizes, offsets and quarter turns, until a fit is good.

        With `tight`, the first attempt assumes that the boxes come from a face detector.
        """
        sides = (boxes[:, 2:] - boxes[:, :2]).amin(dim=1).view(-1, 1, 1, 1, 1)
        centers = ((boxes[:, :2] + boxes[:, 2:]) / 2).view(-1, 1, 1, 1, 2)
        sizes, unit_shape = torch.tensor(_SIZES).view(-1, 1, 1, 1), self.mean / FACE_SIDE
        # Each pass has (F, crops, shapes per crop, L, 2) initial shapes, the shapes that set the
        # crops, and a minimum likeness.
        centered = unit_shape * sizes * sides + centers
        shifted = (unit_shape + _OFFSETS[:, None]) * sizes * sides + centers
        rotated = (
            rotate_shape(unit_shape, torch.arange(1, 4) * math.pi / 2) * sizes * sides + centers
        )
        passes = [
            (centered[:, :1], centered[:, :1, 0], -math.inf),
            (centered[:, 1:], centered[:, 1:, 0], -math.inf),
            (shifted, shifted.mean(dim=2), -math.inf),
            (rotated, centered[:, :, 0], MIN_ROTATED_LIKENESS),
        ]
        if tight:
            unit_shapes = compute_unit_box_shapes(self.mean, self.keypoints)
            boxed = scale_shapes_to_boxes(unit_shapes, boxes, self.mean).unsqueeze(1)
            passes.insert(0, (boxed, boxed.mean(dim=2), -math.inf))
        best_shapes, best_likeness = centered[:, 0, 0].clone(), torch.full([len(boxes)], -math.inf)
        for shapes, crop_shapes, min_likeness in passes:
            indices, crop_count = (
                (best_likeness <= CONFIDENT_LIKENESS).nonzero()[:, 0],
                shapes.shape[1],
            )
            repeated = [images[index] for index in indices.tolist() for _ in range(crop_count)]
            fits = self.fit_shapes(
                repeated, shapes[indices].flatten(0, 1), crop_shapes[indices].flatten(0, 1)
            )
            for crop in range(crop_count):
                likeness, current = fits.likeness[crop::crop_count], best_likeness[indices]
                is_better = (likeness > current.clamp(min=min_likeness)) & (
                    current <= CONFIDENT_LIKENESS
                )
                best_shapes[indices[is_better]] = fits.landmarks[crop::crop_count][is_better]
                best_likeness[indices[is_better]] = likeness[is_better]
        aligned = align_to_targets(self.mean, best_shapes)
        return self.fit_shapes(images, aligned.unsqueeze(1), aligned)

    def fit_shapes(
        self, images: Sequence[DecodedImage], initial_shapes: Tensor, crop_shapes: Tensor
    ) -> LandmarkFits:
        """Return the best fit from `(F, n, L, 2)` shapes, in crops around `(F, L, 2)` shapes."""
        if not images:
            return LandmarkFits(crop_shapes, torch.empty(0))
        corners, scales = compute_crop_transform(crop_shapes, self.mean, torch.float64)
        geometry = torch.cat([corners, scales], dim=2)[:, 0].tolist()
        corners, scales = corners.float(), scales.float()
        shapes = map_into_crop(initial_shapes, corners.unsqueeze(1), scales.unsqueeze(1)).numpy()

        def load_sample(index: int) -> tuple[int, Sample]:
            left, top, scale = (value / images[index].reduction for value in geometry[index])
            return index, Sample(crop_image(images[index].image, left, top, scale), shapes[index])

        samples = prefetch_results(load_sample, range(len(images)), 2 * self.runner.batch_size)
        cpu_batch_size = max(CPU_SHAPE_COUNT // initial_shapes.shape[1], 1)
        batches = self.runner.map_samples(self._fit_batch, samples, cpu_batch_size)
        table = torch.cat([output for _, output in batches]).float().cpu()
        landmarks = map_from_crop(table[:, 1:].unflatten(1, (-1, 2)), corners, scales)
        return LandmarkFits(landmarks, table[:, 0])

    def _fit_batch(self, batch: ImageBatch) -> Tensor:
        dtype = self.landmarker.mean.dtype
        crops = batch.get_images().to(dtype)
        shapes = self.landmarker(crops, batch.landmarks.to(dtype))
        likeness, best = self.landmarker.compute_likeness(crops, shapes).max(dim=1, keepdim=True)
        best_shapes = shapes.flatten(2).take_along_dim(best.unsqueeze(2), dim=1).squeeze(1)
        return torch.cat([likeness, best_shapes], dim=1)
