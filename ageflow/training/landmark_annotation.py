"""Annotating a data set with the landmarker that the config names."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ageflow.config.schema import Config
from ageflow.data.batches import BatchRunner
from ageflow.data.faces import Face, FaceCollection
from ageflow.data.fingerprints import (
    compute_file_digests,
    compute_fingerprints,
    find_overlap,
    merge_fingerprints,
)
from ageflow.data.splits import get_subject_names
from ageflow.data.summary import describe_sources
from ageflow.errors import AgeflowError, ErrorCollector
from ageflow.geometry.landmark_checks import find_scheme_mismatches
from ageflow.inference.face_results import AMBIGUOUS_FACE, OK, FaceResult
from ageflow.inference.labeled_faces import describe_dominant_faces, is_dominant, map_labeled_faces
from ageflow.locate.cascade import MAX_EXAMPLES, fit_face_check
from ageflow.locate.crops import crop_around_shape
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.detector import Detector
from ageflow.locate.landmarker import Landmarker
from ageflow.locate.locator import FaceLocator
from ageflow.locate.scheme import TransferredLandmarker, create_landmarker
from ageflow.locate.scheme_fitting import (
    MAX_TRANSFER_FACES,
    MAX_TRANSFER_LANDMARKS,
    transfer_landmarker,
)
from ageflow.locate.verification import FOUND_BY_LANDMARKER
from ageflow.model.storage import load_model
from ageflow.training.landmarker import LandmarkerFitting, subsample_evenly
from ageflow.training.trainer import run_fit
from ageflow.training.trainer_devices import resolve_device
from ageflow.utils.cache import Cache, Tensors
from ageflow.utils.device import CPU
from ageflow.validation.images import SKIP_HINT, find_scheme_errors

# With fewer new photos, or with a classifier, a landmarker keeps its face check.
_MIN_FACES_TO_REFIT_CHECK = 300
_COMPONENTS = ("landmarker", "face check")


class LandmarkAnnotator:
    """Trains or loads the landmarker of `config`, and annotates faces with it.

    Attributes:
        trains: Whether the landmarker is trained on the data.
        model: The model file that it is loaded from instead.
        history: What the landmarker and its face check were trained on.
    """

    def __init__(self, config: Config) -> None:
        self.seed, self.trainer_config = config.seed, config.trainer
        self.trains, self.model = config.landmarker.train, config.landmarker.model
        self.allows_transfer = config.landmarker.transfer
        self.allow_import = config.allow_import
        self.detector = Detector(**asdict(config.detector))
        self.cache = Cache(**asdict(config.cache))
        self.history: dict[str, list[Any]] = {}

    def resolve_landmarker(self, data: FaceCollection) -> Landmarker | None:
        """Return the configured landmarker, trained on `data` if need be; None if there is none."""
        if self.model:
            source = load_model(self.model, networks=False, allow_import=self.allow_import)
            if source.landmarker is None:
                raise AgeflowError(
                    f"{self.model}: has no landmarker: train it with landmarker=train"
                )
            self.history = {name: source.metadata["trained_on"][name] for name in _COMPONENTS}
            return source.landmarker
        if not self.trains:
            return None
        annotated = replace(data, faces=data.faces + data.unlabeled)
        self.history = {name: describe_sources(annotated) for name in _COMPONENTS}
        landmarker = self._train_landmarker(annotated.faces)
        landmarker.set_lines(data.lines)
        return landmarker

    def annotate_dataset(self, data: FaceCollection, landmarker: Landmarker) -> FaceCollection:
        """Return `data` with all faces in the scheme of `landmarker`.

        Landmarks that are already in that scheme are kept. With enough photos to annotate, the face
        check of `landmarker` is refitted on them.
        """
        given = [face.landmarks for face in data.faces]
        mismatches = find_scheme_mismatches(given, landmarker.mean, "") if given else {}
        if not (pending := [data.faces[index] for index in mismatches] + data.unannotated):
            return data
        key = [
            "annotations",
            compute_file_digests(pending),
            [face.box for face in pending],
            torch.cat([face.landmarks for face in pending]),
            landmarker.state_dict(),
            self.detector.one_face,
        ]
        cached = self._get_or_compute(key, lambda: self._find_landmarks(pending, landmarker))
        shapes, is_ambiguous, dominance = map(cached.pop, ("points", "ambiguous", "dominant"))
        previous_check = landmarker.check.state_dict()
        if not all(tensor.equal(previous_check[name].cpu()) for name, tensor in cached.items()):
            self.history["face check"] = describe_sources(replace(data, faces=pending))
            landmarker.check.load_state_dict(cached)
        faces = [face for index, face in enumerate(data.faces) if index not in mismatches]
        undetected, is_missing = [], shapes.isnan().any(dim=(1, 2))
        for face, points, missing in zip(pending, shapes, is_missing.tolist(), strict=True):
            if missing:
                undetected.append(face)
            else:
                faces.append(replace(face, landmarks=points, landmark_source=FOUND_BY_LANDMARKER))
        ambiguous_count, notes = int(is_ambiguous.sum()), list(data.notes)
        if not faces:
            raise AgeflowError(
                f"no usable face was found in any of the {len(pending)} photos"
                + f" ({AMBIGUOUS_FACE}: {ambiguous_count})" * bool(ambiguous_count)
            )
        if dominant_count := int((dominance & ~is_missing).sum()):
            notes.append(describe_dominant_faces(dominant_count))
        reasons = {
            "no usable face": len(undetected) - ambiguous_count,
            AMBIGUOUS_FACE: ambiguous_count,
        }
        return replace(
            data,
            faces=faces,
            notes=notes,
            unannotated=[],
            undetected=undetected,
            found=len(pending) - len(undetected),
            left_out=data.left_out + Counter(reasons),
        )

    def _train_landmarker(self, faces: Sequence[Face]) -> Landmarker:
        if not faces:
            raise AgeflowError("landmarker=train needs annotated photos, and there are none")
        with ErrorCollector(SKIP_HINT) as errors:
            errors.messages += find_scheme_errors(faces).values()

        is_small = (
            len(faces) <= MAX_TRANSFER_FACES and len(faces[0].landmarks) <= MAX_TRANSFER_LANDMARKS
        )
        shipped = (
            load_model("shipped", networks=False) if self.allows_transfer and is_small else None
        )
        source = None if shipped is None else shipped.landmarker

        def fit_landmarker() -> Tensors:
            batch_size = self.trainer_config.batch_size
            fitting = LandmarkerFitting(faces, self.detector, self.seed, batch_size)
            if (
                source is not None
                and (transferred := self._transfer_scheme(source, faces)) is not None
            ):
                return transferred.state_dict()
            run_fit(fitting, self.trainer_config)
            fitting.landmarker.trained_on = merge_fingerprints(compute_fingerprints(faces))
            return fitting.landmarker.state_dict()

        key = [
            "landmarker",
            compute_file_digests(faces),
            torch.stack([face.landmarks for face in faces]),
            get_subject_names(faces),
            self.seed,
            self.detector.one_face,
            None if source is None else source.state_dict(),
        ]
        state = self._get_or_compute(key, fit_landmarker)
        landmarker = create_landmarker(state)
        landmarker.load_state_dict(state)
        if shipped is not None and isinstance(landmarker, TransferredLandmarker):
            inherited = shipped.metadata["trained_on"]
            self.history["landmarker"] = inherited["landmarker"] + self.history["landmarker"]
            self.history["face check"] = inherited["face check"]
        return landmarker

    def _transfer_scheme(self, source: Landmarker, faces: Sequence[Face]) -> Landmarker | None:
        # On its own training photos the source fits better than it will on new ones.
        if find_overlap(faces, source.trained_on).any():
            return None
        runner = BatchRunner(resolve_device(self.trainer_config), self.trainer_config.batch_size)
        source = copy.deepcopy(source).to(runner.device)
        if (landmarker := transfer_landmarker(source, faces, runner, self.seed)) is not None:
            landmarker.trained_on = merge_fingerprints(
                source.trained_on, compute_fingerprints(faces)
            )
        return landmarker

    def _find_landmarks(self, faces: Sequence[Face], landmarker: Landmarker) -> Tensors:
        """Return the state of the face check and, by face, the landmarks (NaN if unusable)."""
        runner = BatchRunner(resolve_device(self.trainer_config), self.trainer_config.batch_size)
        mean, landmarker = landmarker.mean.cpu(), copy.deepcopy(landmarker).to(runner.device)
        locator = FaceLocator(landmarker, self.detector, runner)

        def crop_faces(found: list[tuple[DecodedImage, FaceResult]]) -> list[Tensor]:
            return [
                torch.from_numpy(crop_around_shape(image.image, face.landmarks, mean).pixels)
                for image, face in found
                if face.landmarks is not None
            ]

        if len(faces) >= _MIN_FACES_TO_REFIT_CHECK and not landmarker.check.has_classifier():
            sample = subsample_evenly(faces, MAX_EXAMPLES)
            crops = list(map_labeled_faces(crop_faces, sample, locator))
            if len(crops) >= _MIN_FACES_TO_REFIT_CHECK:
                fit_face_check(landmarker, torch.stack(crops).unsqueeze(1))
        points = torch.full((len(faces), *mean.shape), torch.nan)
        is_ambiguous, dominance = [], []
        results = map_labeled_faces(lambda found: [face for _, face in found], faces, locator)
        for face, result, row in zip(faces, results, points.numpy(), strict=True):
            if result.status == OK and result.landmarks is not None:
                row[:] = result.landmarks.numpy()
            is_ambiguous.append(result.status == AMBIGUOUS_FACE)
            dominance.append(is_dominant(face, result))
        points[list(find_scheme_mismatches(points.unbind(), mean, ""))] = torch.nan
        return {
            "points": points,
            "ambiguous": torch.tensor(is_ambiguous),
            "dominant": torch.tensor(dominance),
            **landmarker.cpu().check.state_dict(),
        }

    def _get_or_compute(self, key: list[object], compute: Callable[[], Tensors]) -> Tensors:
        cached = self.cache.get_or_compute(key, compute, CPU)
        return {name: tensor.cpu() for name, tensor in cached.items()}
