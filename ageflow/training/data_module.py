"""The Lightning data module: from faces to shapes, textures, other features and folds."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple, override

import psutil
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from ageflow.appearance.front_end import FrontEnd
from ageflow.config.schema import Config
from ageflow.config.validation import call_with_config
from ageflow.data.batches import ImageBatch, map_face_batches
from ageflow.data.faces import (
    MAX_PHOTOS,
    Face,
    FaceCollection,
    Label,
    encode_labels,
    to_face_collection,
)
from ageflow.data.fingerprints import compute_file_digests
from ageflow.errors import AgeflowError, ErrorCollector
from ageflow.features.base import Feature
from ageflow.features.cropping import compute_visible_outline
from ageflow.linalg.disk_matrix import fits_in_memory
from ageflow.linalg.gram import compute_principal_coordinates, exceeds_exact_solver_limit
from ageflow.linalg.quantized import QuantizedMatrix
from ageflow.training.features import fit_feature, make_features
from ageflow.training.folds import Folds
from ageflow.training.predefined import find_leaking_faces, get_validation_mask, is_predefined
from ageflow.utils.cache import Cache, Tensors, compute_digest
from ageflow.validation.duplicates import merge_subjects_by_duplicates
from ageflow.validation.images import SKIP_HINT, extract_textures, find_scheme_errors


class WarpedFaces(NamedTuple):
    """A `ShapeTexture` of all `N` photos, whose textures may be quantized."""

    shapes: Tensor
    textures: Tensor | QuantizedMatrix


class FaceDataModule(LightningDataModule):
    """Fits the front end and passes every photo through it once, on the trainer's device.

    No label is used, so all folds share the result, and through the cache so do other jobs.

    Args:
        data: Faces with landmarks.
        config: The run's configuration.
        split: Maps each photo's subject to the `(R, N)` index of the fold that tests it in each
            repeat, or -1. With None the module is `standalone`: one fold trains on every photo
            but those for validation.
        count_folds_per_step: Gives the batch size, from the photo count and the size of `extras`.

    Attributes:
        labels: `(N,)` targets for each label.
        subjects: Each photo's subject. Subjects that share a photo are merged.
        duplicates: The names in each group of copies.
        features: The shapes and textures. Only a `standalone` module keeps the textures' pixels.
        extras: Each other feature, as `(N, F)`.
        test_folds: The result of `split`.
        validation_mask: `(N,)` the validation photos of `protocol=predefined`.
        sample_mask: `(N,)` the photos that fits may use, as `Face.weight` samples them.
    """

    def __init__(
        self,
        data: FaceCollection | Sequence[Face],
        config: Config,
        split: Callable[[Sequence[str]], Tensor] | None = None,
        count_folds_per_step: Callable[[int, int], int] = lambda *_: 1,
    ) -> None:
        super().__init__()
        self.faces = to_face_collection(data).faces
        if not 0 < len(self.faces) <= MAX_PHOTOS:
            raise AgeflowError(f"the data has {len(self.faces)} photos: it needs 1 to {MAX_PHOTOS}")
        self.split, self.standalone = split, split is None
        self._count_folds_per_step = count_folds_per_step
        self._protocol, self._batch_size = config.protocol, config.trainer.batch_size
        self.front_end = call_with_config("texture", FrontEnd, asdict(config.texture))
        self.feature_extractors, self.feature_sources = make_features(
            config.features, config.allow_import
        )
        self.cache = call_with_config("cache", Cache, asdict(config.cache))

    @override
    def setup(self, stage: str) -> None:
        self.device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        self.labels = {k: v.to(self.device) for k, v in encode_labels(self.faces).items()}
        with ErrorCollector() as errors:
            errors.messages += find_scheme_errors(self.faces).values()
        self._landmarks = torch.stack([face.landmarks for face in self.faces])
        self.front_end.fit(self._landmarks).to(self.device)
        self._check_memory()
        self._digests = compute_file_digests(self.faces)
        self._cache_key = compute_digest(self._digests, self._landmarks, self.front_end.settings)
        self.features, first_copies = self._load_features()
        self.subjects, self.duplicates = merge_subjects_by_duplicates(
            self.faces, self._digests, first_copies.tolist()
        )
        validation_mask = get_validation_mask(self.faces, self._protocol)
        self._validation_faces = list(compress(self.faces, validation_mask.tolist()))
        self.test_folds = (
            self.split(self.subjects) if self.split else validation_mask[None].long() - 1
        )
        self.validation_mask = validation_mask.to(self.device)
        weights = torch.tensor([face.weight for face in self.faces], dtype=torch.float64)
        if is_predefined(self._protocol):
            weights[self.test_folds[0] >= 0] = 0
            # The textures also show copies that were cropped differently.
            weights[find_leaking_faces(self.faces, first_copies.tolist())] = 0
        self.sample_mask = _sample_by_weight(weights).to(self.device)
        self.extras = [self._load_extra(feature) for feature in self.feature_extractors.values()]

    @override
    def train_dataloader(self) -> DataLoader[Folds]:
        fold_count = max(int(self.test_folds.max()) + 1, 1)

        def collate_folds(indices: list[int]) -> Folds:
            repeats, folds = torch.tensor(indices) // fold_count, torch.tensor(indices) % fold_count
            return Folds(self.test_folds[repeats] != folds[:, None], repeats)

        return DataLoader(
            range(len(self.test_folds) * fold_count),  # type: ignore[arg-type]
            self._count_folds_per_step(len(self.faces), sum(each.shape[1] for each in self.extras)),
            collate_fn=collate_folds,
        )

    def count_validation_photos(self, label: Label) -> int:
        """Return the number of validation photos that have `label`."""
        return sum(getattr(face, label) is not None for face in self._validation_faces)

    def get_or_compute(self, inputs: Sequence[object], compute: Callable[[], Tensors]) -> Tensors:
        """Cache the result of `compute`, which may depend on these faces and on `inputs`."""
        return self.cache.get_or_compute([self._cache_key, *inputs], compute, self.device)

    @cached_property
    def compact_features(self) -> WarpedFaces:
        """`features` for fitting many folds: the textures are at most `N` exact coordinates."""
        shapes, textures = self.features
        if not self.standalone or not isinstance(textures, Tensor):
            return self.features
        compact = self.get_or_compute(
            ["texture coordinates"], lambda: {"textures": compute_principal_coordinates(textures)}
        )
        return WarpedFaces(shapes, compact["textures"])

    def _check_memory(self) -> None:
        required = 4 * len(self.faces) * self.front_end.texture_size
        if self.device.type == "cuda":
            available = torch.cuda.mem_get_info(self.device)[1]
        else:
            available = psutil.virtual_memory().total
        if not exceeds_exact_solver_limit(len(self.faces)) and required > 0.8 * available:
            raise AgeflowError(
                f"the textures of {len(self.faces)} photos need {required / 1e9:.0f} GB, and there "
                f"are {available / 1e9:.0f} GB of memory: lower texture.size"
            )

    def _load_features(self) -> tuple[WarpedFaces, Tensor]:
        """Return the features, and the `(N,)` index of each photo's first near-duplicate."""
        quantized = exceeds_exact_solver_limit(len(self.faces))
        shapes = self.front_end.extract_shapes(self._landmarks.to(self.device, torch.float32))
        if quantized and not fits_in_memory(
            len(self.faces) * self.front_end.texture_size, self.device
        ):
            # The temporary file ends with this job, so the cache cannot share it.
            textures, first_copies = self._warp_faces(on_disk=True)
            return WarpedFaces(shapes, textures), first_copies
        # Cross-validation has no use for the pixels, which are too large to cache idly.
        compact = not (quantized or self.standalone)

        def compute() -> Tensors:
            textures, first_copies = self._warp_faces(on_disk=False)
            if isinstance(textures, Tensor):
                textures = compute_principal_coordinates(textures) if compact else textures
                return {"textures": textures, "copies": first_copies}
            assert isinstance(textures.levels, Tensor)
            return {"textures": textures.levels, "grids": textures.grids, "copies": first_copies}

        entry = self.get_or_compute(["features", compact], compute)
        textures = entry["textures"]
        if quantized:
            textures = QuantizedMatrix(entry["textures"], entry["grids"])
        return WarpedFaces(shapes, textures), entry["copies"]

    def _warp_faces(self, *, on_disk: bool) -> tuple[Tensor | QuantizedMatrix, Tensor]:
        textures, first_copies, _, image_errors = extract_textures(
            self.faces, self.front_end, on_disk=on_disk, batch_size=self._batch_size
        )
        with ErrorCollector(SKIP_HINT) as errors:
            errors.messages += image_errors.values()
            digests = compute_file_digests(self.faces)
            for face, before, after in zip(self.faces, self._digests, digests, strict=True):
                if before != after:
                    errors.add(f"{face.source}: changed while it was being read")
        return textures, first_copies

    def _load_extra(self, feature: Feature) -> Tensor:
        fit_feature(feature.cpu(), self.front_end, self.faces)
        feature.to(self.device).eval()
        if not feature.is_cacheable:
            return self._extract_feature(feature)["vectors"]
        inputs = [feature.settings, feature.get_stored_state()]
        return self.get_or_compute(inputs, partial(self._extract_feature, feature))["vectors"]

    def _extract_feature(self, feature: Feature) -> Tensors:
        def extract_batch(batch: ImageBatch) -> Tensor:
            images = batch.get_images()
            textures = batch.landmarks[:, :0, 0]
            if feature.uses_textures:
                textures = self.front_end.extract_textures(images, batch.landmarks)
            vectors: Tensor = feature(images, batch.landmarks, textures)
            return vectors

        batches = map_face_batches(
            extract_batch,
            self.faces,
            device=self.device,
            description="Extracting features",
            outlines=compute_visible_outline(self._landmarks, self.front_end, [feature]),
            batch_size=self._batch_size,
        )
        return {"vectors": torch.cat([vectors for _, vectors in batches])}


def _sample_by_weight(weights: Tensor) -> Tensor:
    """Return the mask of a fixed random sample, at each of `(N,)` `weights` over the largest."""
    order = torch.randperm(len(weights), generator=torch.Generator().manual_seed(0))
    order = order[weights[order].argsort(stable=True)]
    counts = ((weights[order] / weights.max()).cumsum(dim=0) + 0.5).floor()
    return (counts.diff(prepend=counts.new_zeros(1)) > 0)[order.argsort()]
