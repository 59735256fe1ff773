"""Running a protocol, from faces to metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from ageflow.config.schema import Config
from ageflow.data.faces import Face, FaceCollection, to_face_collection
from ageflow.data.fingerprints import check_train_test_overlap
from ageflow.evaluation.cross_validation import cross_validate
from ageflow.evaluation.grouped_metrics import compute_metrics, group_faces
from ageflow.evaluation.model_scoring import score_fold_models, score_saved_model
from ageflow.evaluation.predictions import FoldPredictions, PredictionRow
from ageflow.metrics.types import Metrics
from ageflow.model.storage import load_model
from ageflow.training.features import make_features
from ageflow.training.landmark_annotation import LandmarkAnnotator
from ageflow.training.loggers import track_run
from ageflow.training.plan import check_settings
from ageflow.training.predefined import (
    check_splits,
    index_duplicates,
    is_predefined,
    list_overlapping_groups,
    note_unused_splits,
    select_splits,
    separate_splits,
)

_LANDMARKER_PROTOCOL = {"name": "kfold", "folds": 4}


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`."""

    metrics: Metrics
    predictions: list[PredictionRow]  # A row for each tested photo, in each repeat.
    config: Config  # As it ran: a landmarker changes the protocol.


def evaluate(
    faces: FaceCollection | Sequence[Face],
    config: Config,
    *,
    logger: Logger | Sequence[Logger] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Evaluation:
    """Score `config` on `faces` by its protocol or, if `trained.model` is set, score that model.

    Everything that sees labels is fitted inside each training fold.

    Args:
        faces: The data set.
        config: From `make_config`.
        logger: Lightning loggers, in addition to the configured ones.
        callbacks: Lightning callbacks, in addition to the configured ones.
    """
    with track_run(config, logger, callbacks) as run:
        evaluation = _evaluate_data(to_face_collection(faces), config)
        run.log_results(evaluation.metrics, evaluation.config)
    return evaluation


def _evaluate_data(data: FaceCollection, config: Config) -> Evaluation:
    group_faces(data.faces + data.unannotated, config.report)  # Reports a bad column at once.
    if config.trained.model:
        if is_predefined(config.protocol):
            check_splits(data, "test")
            data = select_splits(data, "test")
        predictions = score_saved_model(data, config)
    elif is_predefined(config.protocol):
        predictions = _run_predefined_protocol(data, config)
    else:
        if config.landmarker.train or config.landmarker.model:
            note = "Landmarks were found, so the split is 4-fold by person."
            config = replace(config, protocol=dict(_LANDMARKER_PROTOCOL))
            data = replace(data, notes=[*data.notes, note])
        predictions = _run_protocol(note_unused_splits(data), config)
    return Evaluation(compute_metrics(predictions, config.report), predictions.to_rows(), config)


def _run_predefined_protocol(data: FaceCollection, config: Config) -> FoldPredictions:
    """Return the predictions of the test photos, with the validation metrics in their summary."""
    data, overlap = separate_splits(data, "train", "test")
    predictions = _run_protocol(data, config)
    if (validation := predictions.select_split("val")).faces:
        metrics = compute_metrics(replace(validation, run_summary={}), config.report)
        predictions.run_summary["validation"] = metrics
    # The run compares textures, which also show copies that were cropped differently.
    copy_ids = index_duplicates(predictions.faces, predictions.run_summary["duplicates"])
    overlap["copies"] += list_overlapping_groups(predictions.faces, copy_ids)
    predictions.run_summary["split_overlap"] = overlap
    return predictions.select_split("test")


def _run_protocol(data: FaceCollection, config: Config) -> FoldPredictions:
    check_settings(config)
    annotator, seeds = LandmarkAnnotator(config), range(config.seed, config.seed + config.repeats)
    if not config.calibration.in_evaluate:
        config = replace(config, calibration=replace(config.calibration, enabled=False))
    tested = select_splits(data, "test") if is_predefined(config.protocol) else data
    _check_pretraining_overlap(tested, config)
    if config.landmarker.model and (landmarker := annotator.resolve_landmarker(data)):
        check_train_test_overlap(
            tested.faces + tested.unannotated,
            {f"{config.landmarker.model}: its landmarker": landmarker.trained_on},
            "use landmarker=train, which trains one for each fold",
        )
        data = annotator.annotate_dataset(data, landmarker)
    score = score_fold_models if config.landmarker.train or config.tuning else cross_validate
    return score(data, config, seeds).append_unanswered(data.undetected)


def _check_pretraining_overlap(data: FaceCollection, config: Config) -> None:
    """Refuse a feature or a teacher from a model file that was trained on photos of `data`."""
    sections = {name: each for name, each in config.features.items() if each.get("model")}
    for name, feature in make_features(sections, config.allow_import)[0].items():
        check_train_test_overlap(
            data.faces + data.unannotated,
            {f"{sections[name]['model']}: its backbone": feature.get_fingerprints()},
            "use features=backbone",
        )
    if config.tuning and (path := config.tuning.teacher):
        teacher = load_model(path, networks=False, allow_import=config.allow_import)
        check_train_test_overlap(
            data.faces + data.unannotated,
            {f"{path}: its {part}": each for part, each in teacher.get_fingerprints().items()},
            "train the teacher without the test photos, as protocol=predefined does",
        )
