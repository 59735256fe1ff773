"""Batches of views for fine-tuning, produced on the training device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from numpy.typing import NDArray
from torch import Tensor

from ageflow.appearance.front_end import ShapeTexture
from ageflow.config.tuning import TuningConfig
from ageflow.data.augmentation import ViewParameters, ViewSampler
from ageflow.model.face_model import FaceModel
from ageflow.training.finetuning.crops import Crops, select_storage_device
from ageflow.training.finetuning.targets import Targets
from ageflow.utils.device import CPU, copy_to_device
from ageflow.utils.threads import prefetch_results


class Batch(NamedTuple):
    images: Tensor  # (B, C, S, S) in [0, 1]
    landmarks: Tensor | None  # (B, L, 2); None if the images are the views of a feature
    targets: Targets


def encode_batch(model: FaceModel, batch: Batch) -> list[Tensor]:
    """Return each encoder's `(B, K)` codes."""
    if batch.landmarks is not None:
        return model.encode_faces(batch.images, batch.landmarks)
    (feature,) = model.get_feature_extractors()
    # Convolutions are faster in this layout, and propagate it.
    features = feature.encode_views(batch.images.contiguous(memory_format=torch.channels_last))
    empty = ShapeTexture(features[:, :0], features[:, :0])
    return [encoder(empty, [features]) for encoder in model.encoders]


@dataclass
class CropDataset:
    """Crops and their targets.

    Attributes:
        weights: `(N,)` sampling weights, for training.
    """

    crops: Crops
    targets: Targets
    weights: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.crops.pixels)

    def move_to(self, device: torch.device) -> None:
        """Move all tensors to `device`, except pixels that do not fit there."""
        pixels = self.crops.pixels
        if pixels.device != device:
            pixels = pixels.to(select_storage_device(pixels.nbytes, device))
        self.crops = Crops(pixels, self.crops.landmarks.to(device))
        self.targets = self.targets.to(device)


def draw_epoch_indices(
    weights: NDArray[np.float64], count: int, rng: np.random.Generator
) -> NDArray[np.integer]:
    """Draw `count` indices in proportion to `(N,)` `weights`, in random order.

    Systematic sampling draws each index its expected number of times, rounded up or down.
    """
    order = rng.permutation(len(weights))
    cumulative = weights[order].cumsum()
    positions = (np.arange(count) + rng.random()) * cumulative[-1] / count
    return rng.permutation(order[np.searchsorted(cumulative[:-1], positions, side="right")])


class FineTuningDataModule(LightningDataModule):
    """Serves the training and the validation crops.

    An epoch's samples and their augmentation depend on the seed and the epoch alone, so a resumed
    run, or one on more devices, sees the same views.

    Args:
        training: The training crops, with sampling weights.
        validation: The validation crops.
        sampler: Samples views from crops.
        config: The batch size, the seed and whether to augment.
        mirror_permutation: `(L,)` each landmark's counterpart, if views are mirrored.
        with_landmarks: Whether the model needs landmarks in addition to the views.
    """

    def __init__(
        self,
        training: CropDataset,
        validation: CropDataset,
        sampler: ViewSampler,
        config: TuningConfig,
        mirror_permutation: Tensor | None,
        *,
        with_landmarks: bool,
    ) -> None:
        super().__init__()
        self.training, self.validation, self.sampler = training, validation, sampler
        self.config, self.mirror_permutation = config, mirror_permutation
        self.with_landmarks, self.device = with_landmarks, CPU

    def move_to(self, device: torch.device) -> None:
        """Produce the batches on `device` from now on."""
        self.device = device
        self.sampler.to(device)
        if self.mirror_permutation is not None:
            self.mirror_permutation = self.mirror_permutation.to(device)

    @override
    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.move_to(self.trainer.strategy.root_device)

    @override
    def train_dataloader(self) -> BatchLoader:
        assert self.trainer is not None
        return BatchLoader(self, self.training, self.trainer, augment=self.config.augment)

    @override
    def val_dataloader(self) -> BatchLoader:
        return BatchLoader(self, self.validation, self.trainer)

    @override
    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch

    def create_batch(
        self,
        dataset: CropDataset,
        pixels: Tensor,
        indices: Tensor,
        parameters: ViewParameters | None,
    ) -> Batch:
        """Sample views from the `(B, C, S, S)` `pixels` of the faces at `(B,)` `indices`."""
        landmarks = dataset.crops.landmarks[indices] if self.with_landmarks else None
        if not (landmarks is None or parameters is None or self.mirror_permutation is None):
            x, y = landmarks[:, self.mirror_permutation].unbind(2)
            mirrored = torch.stack([self.sampler.size - 1 - x, y], dim=2)
            landmarks = mirrored.where(parameters.mirrored[:, None, None], landmarks)
        return Batch(
            self.sampler(pixels, parameters), landmarks, dataset.targets.select_rows(indices)
        )


class BatchLoader:
    """Iterates over one device's batches of `dataset`. All have the same size.

    A data set with sampling weights is resampled in each epoch. Any other is read in order, and the
    samples that pad its last batch have weight 0.

    Args:
        data: The data module that owns `dataset`.
        dataset: The crops.
        trainer: Provides the epoch and the rank. None is epoch 0 on one device.
        augment: Whether to augment the views.
    """

    def __init__(
        self,
        data: FineTuningDataModule,
        dataset: CropDataset,
        trainer: Trainer | None = None,
        *,
        augment: bool = False,
    ) -> None:
        self.data, self.dataset, self.trainer, self.augment = data, dataset, trainer, augment
        self.rank, self.world_size = (
            (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        )
        self.batch_size = min(data.config.batch_size, math.ceil(len(dataset) / self.world_size))

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        data, dataset = self.data, self.dataset
        dataset.move_to(data.device)
        rng = np.random.default_rng(
            [data.config.seed, self.trainer.current_epoch if self.trainer else 0]
        )
        count = len(self) * self.batch_size * self.world_size
        positions = np.arange(self.rank, count, self.world_size).reshape(len(self), -1)
        host_indices: NDArray[np.integer]
        if dataset.weights is None:
            host_indices = positions.clip(max=len(dataset) - 1)
        else:
            host_indices = draw_epoch_indices(dataset.weights, count, rng)[positions]
        indices = torch.from_numpy(host_indices).to(data.device)
        parameters = (
            data.sampler.draw_parameters(rng, positions, count) if self.augment else iter(())
        )
        pixel_batches = self._gather_pixels(torch.from_numpy(host_indices), indices)
        for step, pixels in enumerate(pixel_batches):
            batch = data.create_batch(dataset, pixels, indices[step], next(parameters, None))
            if dataset.weights is None and (
                padding := int((positions[step] >= len(dataset)).sum())
            ):
                batch.targets.age_weights[-padding:].zero_()
                batch.targets.gender_weights[-padding:].zero_()
            yield batch

    def _gather_pixels(self, host_indices: Tensor, indices: Tensor) -> Iterator[Tensor]:
        pixels, device = self.dataset.crops.pixels, self.data.device
        if pixels.device == device:
            return (pixels.index_select(0, rows) for rows in indices)

        def gather_rows(rows: Tensor) -> Tensor:
            output = torch.empty(len(rows), *pixels.shape[1:], dtype=pixels.dtype, pin_memory=True)
            return torch.index_select(pixels, 0, rows, out=output)

        batches = prefetch_results(gather_rows, host_indices, self.data.config.workers + 1)
        return (copy_to_device(batch, device) for batch in batches)
