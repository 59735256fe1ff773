"""Scoring whole models from file to estimate: a saved one, or one that is trained in each fold."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from ageflow.config.schema import Config
from ageflow.data.faces import Face, FaceCollection
from ageflow.data.fingerprints import check_train_test_overlap
from ageflow.errors import AgeflowError
from ageflow.evaluation.predictions import FoldPredictions, summarize_run
from ageflow.evaluation.protocols import split_faces
from ageflow.inference.face_results import AMBIGUOUS_FACE, FaceResult
from ageflow.inference.labeled_faces import (
    describe_dominant_faces,
    is_dominant,
    predict_labeled_faces,
)
from ageflow.model.face_model import FaceModel
from ageflow.model.storage import load_model
from ageflow.training.landmark_annotation import LandmarkAnnotator
from ageflow.training.model_outputs import find_foreign_landmarks, map_codes
from ageflow.training.predefined import (
    find_leaking_faces,
    get_validation_mask,
    index_duplicates,
    is_predefined,
)
from ageflow.training.train import train
from ageflow.training.trainer_devices import resolve_device
from ageflow.utils.cache import Tensors
from ageflow.validation.images import group_subjects_and_duplicates

_OUTPUTS = ("age", "gender_score", "age_low", "age_high", "p_male")
# Each group of columns is dropped if the model gives none of it.
_OPTIONAL_COLUMNS = (("age_low", "age_high"), ("p_male",), ("age_with_marks", "landmark_error"))
_MAX_FOLDS = 100


def score_saved_model(data: FaceCollection, config: Config) -> FoldPredictions:
    """Run `trained.model` on `data`, which none of its parts in use may have been trained on."""
    name, faces = config.trained.model, data.faces + data.unannotated
    model = load_model(name, allow_import=config.allow_import)
    advice = "score it on other photos, or leave out --model to cross-validate its recipe"
    if not is_predefined(config.protocol) and any(face.split == "test" for face in faces):
        advice = "set protocol=predefined to score the test split alone"
    parts = {f"{name}: its {part}": each for part, each in model.get_fingerprints().items()}
    check_train_test_overlap(faces, parts, advice)
    foreign = find_foreign_landmarks(model, faces)
    if foreign and model.landmarker is not None:
        parts = {f"{name}: its landmarker": model.landmarker.trained_on}
        check_train_test_overlap([faces[index] for index in foreign], parts, advice)
    scorer = _Scorer(faces, config, [config.seed])
    scorer.estimate_given(model, 0, sorted(set(range(len(faces))) - set(foreign)))
    scorer.estimate_found(model, 0, foreign)
    return scorer.collect_predictions(data, torch.zeros(1, len(faces), dtype=torch.long))


def score_fold_models(
    data: FaceCollection, config: Config, seeds: Sequence[int]
) -> FoldPredictions:
    """Call `train` for each fold. A landmarker that it trains finds the test photos' landmarks."""
    faces = data.faces + data.unlabeled * config.landmarker.train + data.unannotated
    scorer = _Scorer(faces, config, seeds)
    test_folds = split_faces(faces, config.protocol, seeds, scorer.subjects)
    if (fold_count := int(test_folds.max()) + 1) > _MAX_FOLDS:
        raise AgeflowError(
            f"tuning takes at most {_MAX_FOLDS} folds, got {fold_count}: set protocol=kfold"
        )
    validation_mask = get_validation_mask(faces, config.protocol)
    usable_mask = torch.ones_like(validation_mask)
    if is_predefined(config.protocol):
        usable_mask[find_leaking_faces(faces, index_duplicates(faces, scorer.duplicates))] = False
    for repeat in range(len(seeds)):
        for test_mask in test_folds[repeat] == torch.arange(fold_count)[:, None]:
            train_faces = list(
                compress(faces, ((~test_mask | validation_mask) & usable_mask).tolist())
            )
            model = train(_collect_faces(train_faces), _offset_seeds(config, repeat))
            indices = test_mask.nonzero()[:, 0].tolist()
            scorer.estimate_given(model, repeat, [i for i in indices if len(faces[i].landmarks)])
            if config.landmarker.train:
                scorer.estimate_found(model, repeat, indices, compare=True)
    return scorer.collect_predictions(data, test_folds)


class _Scorer:
    """Collects the `(R, N)` outputs of models on `faces`, whose landmarks it verifies first."""

    def __init__(self, faces: list[Face], config: Config, seeds: Sequence[int]) -> None:
        self.faces, self.config, self.seeds = faces, config, seeds
        self.subjects, self.duplicates = group_subjects_and_duplicates(faces)
        missing = torch.full((len(seeds), len(faces)), torch.nan, dtype=torch.float64)
        self._columns: Tensors = defaultdict(missing.clone, {k: missing.clone() for k in _OUTPUTS})
        self._ambiguous, self._dominant = torch.zeros(2, *missing.shape, dtype=torch.bool)
        self._device = resolve_device(config.trainer)

    def estimate_given(self, model: FaceModel, repeat: int, indices: list[int]) -> None:
        """Estimate the faces at `indices` from their own landmarks."""
        if not indices:
            return
        outputs = map_codes(
            lambda codes: model.estimate_from_codes(codes)._asdict(),
            model.to(self._device),
            [self.faces[index] for index in indices],
            self.config.trainer.batch_size,
        )
        for name in _OUTPUTS:
            self._columns[name][repeat, indices] = outputs[name].double()

    def estimate_found(
        self, model: FaceModel, repeat: int, indices: list[int], *, compare: bool = False
    ) -> None:
        """Estimate the faces at `indices` from the landmarks that `model` finds.

        With `compare`, the landmarks' error and the age from `estimate_given` are recorded too.
        """
        if not indices:
            return
        faces, columns = [self.faces[index] for index in indices], self._columns
        results = predict_labeled_faces(
            model.to(self._device),
            faces,
            LandmarkAnnotator(self.config).detector,
            batch_size=self.config.trainer.batch_size,
        )
        pairs = list(zip(faces, results, strict=True))
        values = {name: [getattr(result, name) for result in results] for name in _OUTPUTS}
        if compare and model.landmarker is not None:
            pupils = model.landmarker.get_pupil_indices().cpu()
            values["age_with_marks"] = columns["age"][repeat, indices].tolist()
            values["landmark_error"] = [_compute_landmark_error(*pair, pupils) for pair in pairs]
        for name, column in values.items():
            columns[name][repeat, indices] = torch.tensor(column, dtype=torch.float64)
        self._ambiguous[repeat, indices] = torch.tensor(
            [r.status == AMBIGUOUS_FACE for r in results]
        )
        self._dominant[repeat, indices] = torch.tensor([is_dominant(*pair) for pair in pairs])

    def collect_predictions(self, data: FaceCollection, test_folds: Tensor) -> FoldPredictions:
        """Return the outputs, without the photos in which the labeled face is ambiguous."""
        ambiguous_count = int(self._ambiguous.any(dim=0).sum())
        if (test_folds := test_folds.where(~self._ambiguous, -1)).max() < 0:
            raise AgeflowError(
                f"each of the {ambiguous_count} photos shows several faces, and none dominates: "
                "add the columns x_min, y_min, x_max and y_max with each labeled face's box"
            )
        data = replace(data, left_out=data.left_out + Counter({AMBIGUOUS_FACE: ambiguous_count}))
        summary = summarize_run(data, self.duplicates, splits=not self.config.trained.model)
        if dominant_count := int(self._dominant.any(dim=0).sum()):
            summary["notes"].append(describe_dominant_faces(dominant_count))
        columns = dict(self._columns)
        for group in _OPTIONAL_COLUMNS:
            if all(self._columns[name].isnan().all() for name in group):
                columns = {name: values for name, values in columns.items() if name not in group}
        return FoldPredictions(self.faces, self.subjects, self.seeds, test_folds, columns, summary)


def _compute_landmark_error(face: Face, result: FaceResult, pupils: Tensor) -> float:
    """Return the found landmarks' mean error over the distance between the annotated `pupils`."""
    if result.landmarks is None or not len(face.landmarks) or not len(pupils):
        return torch.nan
    error = (result.landmarks - face.landmarks).norm(dim=1).mean()
    return float(error / face.landmarks[pupils].diff(dim=0).norm())


def _collect_faces(faces: list[Face]) -> FaceCollection:
    annotated = [face for face in faces if len(face.landmarks)]
    return FaceCollection(annotated, unannotated=[f for f in faces if not len(f.landmarks)])


def _offset_seeds(config: Config, offset: int) -> Config:
    config = copy.deepcopy(config)
    config.seed += offset
    if "seed" in config.estimator:
        config.estimator["seed"] += offset
    if config.tuning:
        config.tuning.seed += offset
    return config
