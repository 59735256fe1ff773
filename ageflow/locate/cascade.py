"""Training a landmarker's stages in sequence, by ridge regression."""

import math

import torch
from torch import Tensor

from ageflow.geometry.procrustes import (
    compute_mean_shape,
    compute_procrustes_distance,
    estimate_similarity_transform,
    invert_similarity_transform,
)
from ageflow.linalg.gram import compute_symmetric_product
from ageflow.locate.crops import CROP_SIDE
from ageflow.locate.landmark_fitting import CPU_SHAPE_COUNT
from ageflow.locate.landmarker import FACE_SIDE, Landmarker

# The number of faces that a face check is fitted on, at most.
MAX_EXAMPLES = 600

_MAX_DESCRIBED = 68
# The target number of initial shapes over all faces, and their maximum for one face.
_SAMPLES, _MAX_SHAPES_PER_FACE = 16_000, 60
# The standard deviations of the initial shapes: radians, log scale, and a fraction of `FACE_SIDE`.
_ROLL_STD, _LOG_SCALE_STD, _SHIFT_STD = 0.15, 0.1, 0.06
_FOLD_COUNT = 3
# Relative to the mean diagonal of the features' Gram matrix.
_PENALTIES = (0.1, 0.4, 1.6, 6.4)
# The Procrustes distance to its mirror image under which a scheme is symmetric.
_MAX_ASYMMETRY = 0.05
_ACCELERATOR_SHAPE_COUNT = 256


def initialize_landmarker(landmarks: Tensor) -> Landmarker:
    """Return a landmarker without stages, for the scheme of `(N, L, 2)` landmarks."""
    landmarker, mean = Landmarker(), compute_mean_shape(landmarks)
    low, high = mean.aminmax(dim=0)
    landmarker.mean = (mean - (low + high) / 2) * FACE_SIDE / (high - low).max()
    # Farthest point sampling spreads the descriptors over the face.
    selected, distances = [0], torch.cdist(mean, mean)
    while len(selected) < min(len(mean), _MAX_DESCRIBED):
        selected.append(int(distances[selected].amin(dim=0).argmax()))
    landmarker.described = torch.tensor(sorted(set(selected)))
    return landmarker


@torch.no_grad()
def fit_face_check(landmarker: Landmarker, crops: Tensor) -> None:
    """Fit `landmarker.check` on `(N, 1, S, S)` uint8 crops with a face in the center.

    The negatives are the same crops, upside down and sideways. They have a photo's edge statistics,
    and the landmarker is fitted to them as it would be to any non-face.
    """
    initial_shape, patterns = landmarker.mean + (CROP_SIDE - 1) / 2, []
    for batch in crops.to(initial_shape.device).split(_get_face_count(initial_shape, 4)):
        faces = batch.to(initial_shape) / 255
        images = torch.stack([faces, faces.flip(3), faces.flip(2), faces.mT], dim=1).flatten(0, 1)
        shapes = landmarker(images, initial_shape.expand(len(images), 1, -1, -1))
        patterns.append(landmarker.compute_patterns(images, shapes).view(len(batch), 4, -1))
    positives, negatives = torch.cat(patterns).nan_to_num().split(2, dim=1)
    landmarker.check.fit(positives.flatten(0, 1), negatives.flatten(0, 1))


def find_mirror_permutation(mean: Tensor) -> Tensor | None:
    """Return each landmark's mirror counterpart, or None if the `(L, 2)` shape is asymmetric."""
    from scipy.optimize import linear_sum_assignment

    mirrored = mean * mean.new_tensor([-1, 1])
    for _ in range(3):
        order = torch.from_numpy(linear_sum_assignment(torch.cdist(mean, mirrored).square())[1])
        rotation_scale, translation = estimate_similarity_transform(mirrored[order], mean)
        mirrored = mirrored @ rotation_scale + translation
    return order if compute_procrustes_distance(mirrored[order], mean) < _MAX_ASYMMETRY else None


class Cascade:
    """Trains the stages of `landmarker`, from many perturbed shapes on each face.

    A stage's residuals on held-out subjects are shuffled over the faces, and the next stage learns
    to remove them. So it trains on errors of the size that new faces will have.

    Args:
        landmarker: Receives the stages.
        crops: `(N, 1, S, S)` uint8 images.
        targets: `(N, L, 2)` annotated landmarks in the crops.
        subject_ids: `(N,)` on the CPU.
        seed: Seeds the perturbations.
    """

    def __init__(
        self, landmarker: Landmarker, crops: Tensor, targets: Tensor, subject_ids: Tensor, seed: int
    ) -> None:
        if (order := find_mirror_permutation(landmarker.mean.cpu())) is not None:
            x, y = targets[:, order].unbind(2)
            targets = torch.cat([targets, torch.stack([crops.shape[3] - 1 - x, y], dim=2)])
            crops, subject_ids = torch.cat([crops, crops.flip(3)]), subject_ids.repeat(2)
        self.landmarker, self.crops, self.targets = landmarker, crops, targets.unsqueeze(1)
        self.folds = [
            (subject_ids % _FOLD_COUNT == fold).nonzero()[:, 0].to(crops.device)
            for fold in range(_FOLD_COUNT)
        ]
        self.stages: list[tuple[Tensor, Tensor]] = []

        shape_count = min(math.ceil(_SAMPLES / len(targets)), _MAX_SHAPES_PER_FACE)
        self.generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(4, len(targets), shape_count, 1, generator=self.generator)
        roll, log_scale, x, y = noise.to(targets)
        perturbation = torch.polar((_LOG_SCALE_STD * log_scale).exp(), _ROLL_STD * roll)
        shapes = torch.view_as_complex(landmarker.mean) * perturbation
        shapes = torch.view_as_real(shapes + _SHIFT_STD * FACE_SIDE * torch.complex(x, y))
        self.poses, centers = estimate_similarity_transform(landmarker.mean, self.targets)
        self.shapes = shapes @ self.poses + centers

    @torch.no_grad()
    def fit_stage(self) -> None:
        """Append one stage to the landmarker."""
        stage, batch_size = len(self.stages), _get_face_count(self.crops, self.shapes.shape[1])
        features, updates = [], []
        for indices in self.folds:
            batches = [
                self.landmarker.compute_features(self.crops[each] / 255, self.shapes[each], stage)
                for each in indices.split(batch_size)
            ]
            fold_features, poses = map(torch.cat, zip(*batches, strict=True))
            errors = (self.targets - self.shapes)[indices] @ invert_similarity_transform(poses)
            features.append(fold_features.flatten(0, 1))
            updates.append(errors.flatten(2).flatten(0, 1))
        weights, offset, held_out_updates = _fit_cross_validated_ridge(features, updates)
        residuals = torch.cat(updates) - torch.cat(held_out_updates)
        residuals = residuals[torch.randperm(len(residuals), generator=self.generator)]
        self.shapes = self.targets - residuals.view_as(self.shapes) @ self.poses
        self.stages.append((weights, offset))
        self.landmarker.weights, self.landmarker.offsets = map(
            torch.stack, zip(*self.stages, strict=True)
        )


def _get_face_count(tensor: Tensor, shapes_per_face: int) -> int:
    """Return the number of faces in a batch on the device of `tensor`."""
    shape_count = CPU_SHAPE_COUNT if tensor.is_cpu else _ACCELERATOR_SHAPE_COUNT
    return max(shape_count // shapes_per_face, 1)


def _fit_cross_validated_ridge(
    features: list[Tensor], targets: list[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the weights and offset from all folds, and each fold's held-out predictions.

    The penalty is selected on the first fold. `features` are centered in place.
    """
    sample_count = sum(map(len, features))
    mean, target_mean = (
        torch.stack([fold.sum(dim=0) for fold in folds]).sum(dim=0) / sample_count
        for folds in (features, targets)
    )
    grams = [compute_symmetric_product(fold.sub_(mean).T) for fold in features]
    crosses = [x.T @ (y - target_mean) for x, y in zip(features, targets, strict=True)]
    gram, cross = torch.stack(grams).sum(dim=0), torch.stack(crosses).sum(dim=0)
    penalty_unit = float(gram.diagonal().mean()) + 1e-6

    def solve_weights(penalty: float, excluded_fold: int | None) -> Tensor:
        system = gram.clone() if excluded_fold is None else gram - grams[excluded_fold]
        system.diagonal().add_(penalty * penalty_unit)
        right_side = cross if excluded_fold is None else cross - crosses[excluded_fold]
        return torch.cholesky_solve(right_side, torch.linalg.cholesky(system.T))

    def predict_fold(penalty: float, fold: int) -> Tensor:
        return features[fold] @ solve_weights(penalty, fold) + target_mean

    def compute_error(penalty: float) -> float:
        residuals = predict_fold(penalty, 0) - targets[0]
        return float(residuals.unflatten(1, (-1, 2)).norm(dim=2).mean())

    penalty = min(_PENALTIES, key=compute_error)
    weights = solve_weights(penalty, None)
    predictions = [predict_fold(penalty, fold) for fold in range(len(grams))]
    return weights, target_mean - mean @ weights, predictions
