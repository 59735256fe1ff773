"""Training a landmarker on annotated faces, under Lightning."""

from collections.abc import Sequence
from typing import override

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from ageflow.data.batches import BatchRunner, Sample, map_batches
from ageflow.data.faces import Face
from ageflow.data.photos import open_image
from ageflow.data.splits import encode_subject_ids, get_subject_names
from ageflow.errors import AgeflowError, add_error_context
from ageflow.geometry.landmark_checks import check_landmarks_in_bounds
from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.locate.cascade import MAX_EXAMPLES, Cascade, fit_face_check, initialize_landmarker
from ageflow.locate.crops import crop_around_shape
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.detector import Detector
from ageflow.locate.landmarker import STEPS
from ageflow.locate.pyramid import Pyramid

_MIN_SUBJECTS = 6
_MAX_FACES = 8000
_MAX_DETECTED_FACES = 100


def subsample_evenly[T](items: Sequence[T], maximum: int) -> list[T]:
    """Return at most `maximum` of `items`, evenly spaced."""
    count = min(len(items), maximum)
    return [items[step * len(items) // count] for step in range(count)]


class LandmarkerFitting(LightningModule):
    """Fits `landmarker`. Each training step fits one stage of the cascade, in closed form.

    Args:
        faces: Annotated faces in one landmark scheme.
        detector: Its keypoints on these faces are stored, to initialize the cascade.
        seed: Seeds the perturbed shapes.
        batch_size: For decoding and detection; see `BatchRunner`.
    """

    def __init__(
        self, faces: Sequence[Face], detector: Detector, seed: int, batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.faces, self.detector = subsample_evenly(faces, _MAX_FACES), detector
        self.seed, self.batch_size = seed, batch_size
        self.subject_ids = encode_subject_ids(get_subject_names(self.faces))
        if (count := len(self.subject_ids.unique())) < _MIN_SUBJECTS:
            raise AgeflowError(
                f"a landmarker needs annotated photos of at least {_MIN_SUBJECTS} people, "
                f"got {count}"
            )
        self.landmarker = initialize_landmarker(torch.stack([f.landmarks for f in self.faces]))

    @override
    def on_fit_start(self) -> None:
        mean = self.landmarker.mean.cpu()
        self.landmarker.keypoints = self._estimate_keypoints(mean).to(self.device)

        def load_sample(face: Face) -> Sample:
            with add_error_context(face.source), open_image(face.photo) as image:
                check_landmarks_in_bounds(face.landmarks, *image.size)
                return crop_around_shape(image, face.landmarks, mean)

        batches = map_batches(
            lambda batch: (batch.pixels, batch.landmarks),
            self.faces,
            load_sample,
            device=self.device,
            description="Reading faces",
            batch_size=self.batch_size,
        )
        crops, targets = map(torch.cat, zip(*(output for _, output in batches), strict=True))
        self.check_crops = crops[subsample_evenly(range(len(crops)), MAX_EXAMPLES)]
        self.cascade = Cascade(self.landmarker, crops, targets, self.subject_ids, self.seed)

    @override
    def train_dataloader(self) -> DataLoader[int]:
        return DataLoader(range(len(STEPS)), batch_size=None)  # type: ignore[arg-type]

    @override
    def training_step(self, stage: int) -> None:
        self.cascade.fit_stage()
        if stage == len(STEPS) - 1:
            fit_face_check(self.landmarker, self.check_crops)

    @override
    def configure_optimizers(self) -> None:
        return None

    def _estimate_keypoints(self, mean: Tensor) -> Tensor:
        """Return the detector's `(5, 2)` keypoints on `mean`; none if it misses half the faces."""
        if self.detector.one_face:
            return torch.empty(0, 2)
        runner = BatchRunner(self.device, self.batch_size)
        faces, keypoints = subsample_evenly(self.faces, _MAX_DETECTED_FACES), []

        def load_pyramid(face: Face) -> tuple[DecodedImage, Pyramid]:
            with add_error_context(face.source):
                image = DecodedImage(face.photo)
            return image, Pyramid.from_image(image, max(float(face.landmarks[:, 0].std()), 1))

        all_detections = runner.map_chunks(
            lambda chunk: self.detector.detect_faces([pyramid for _, pyramid in chunk], runner),
            faces,
            load_pyramid,
            "Finding faces",
        )
        for face, detections in zip(faces, all_detections, strict=True):
            rows, center = torch.from_numpy(detections), face.landmarks.mean(dim=0)
            matches = rows[((rows[:, :2] <= center) & (center <= rows[:, 2:4])).all(dim=1)]
            if len(matches):
                rotation_scale, translation = estimate_similarity_transform(face.landmarks, mean)
                keypoints.append((matches[0, 4:14].view(5, 2) - 0.5) @ rotation_scale + translation)
        if len(keypoints) <= len(faces) / 2:
            return torch.empty(0, 2)
        return torch.stack(keypoints).median(dim=0).values
