"""Training one model on a data set."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger

from ageflow.config.paths import without_paths
from ageflow.config.schema import Config
from ageflow.data.faces import Face, FaceCollection, to_face_collection
from ageflow.data.fingerprints import compute_fingerprints, merge_fingerprints
from ageflow.data.summary import describe_sources, summarize_dataset
from ageflow.errors import AgeflowError
from ageflow.metrics.summary import summarize_validation
from ageflow.model.face_model import FaceModel
from ageflow.training.closed_form import ClosedFormFitting
from ageflow.training.data_module import FaceDataModule
from ageflow.training.finetuning.run import train_finetuned_model
from ageflow.training.landmark_annotation import LandmarkAnnotator
from ageflow.training.loggers import track_run
from ageflow.training.plan import check_settings, make_plan
from ageflow.training.predefined import select_splits, select_training_data
from ageflow.training.trainer import run_fit


def train(
    faces: FaceCollection | Sequence[Face],
    config: Config,
    *,
    logger: Logger | Sequence[Logger] | None = None,
    callbacks: Sequence[Callback] = (),
) -> FaceModel:
    """Fit the model that `config` describes on `faces`, and return it on the CPU.

    Under `protocol=predefined` the test photos are left out, and the validation photos only select
    settings, stop fine-tuning and calibrate. Their scores are in `metadata["validation"]`.

    Args:
        faces: The data set.
        config: From `make_config`.
        logger: Lightning loggers, in addition to the configured ones.
        callbacks: Lightning callbacks, in addition to the configured ones.
    """
    with track_run(config, logger, callbacks) as run:
        model = _train_model(to_face_collection(faces), config)
        run.log_results(model.metadata)
    return model


def _train_model(data: FaceCollection, config: Config) -> FaceModel:
    check_settings(config)
    if config.trained.model:
        raise AgeflowError("train makes a new model: to start from trained.model, use adapt")
    data = select_training_data(data, config.protocol, "train")
    annotator = LandmarkAnnotator(config)
    if landmarker := annotator.resolve_landmarker(select_splits(data, "train")):
        data = annotator.annotate_dataset(data, landmarker)
    if config.tuning:
        model = train_finetuned_model(data, config, _fit_closed_form)
    else:
        model = _fit_closed_form(data, config)
    model.landmarker = landmarker
    model.trained_on = merge_fingerprints(model.trained_on, compute_fingerprints(data.faces))
    ages = [face.age for face in data.faces if face.age is not None]
    model.metadata |= {
        "ageflow_version": version("ageflow"),
        "photos": len(data.faces),
        "landmarks": len(model.front_end.reference),
        "age_range": [min(ages), max(ages)] if ages else None,
        # Models are shared, and paths would disclose their owner's file system.
        "config": asdict(without_paths(config)),
    }
    sources = {
        part: describe_sources(select_splits(data, "train")) for part in ("appearance", "heads")
    }
    if config.calibration.enabled:
        sources["calibration"] = describe_sources(select_splits(data, "val")) or sources["heads"][:]
    model.metadata["trained_on"] |= sources | annotator.history
    return model


def _fit_closed_form(data: FaceCollection, config: Config) -> FaceModel:
    plan = make_plan(config, data)
    data_module = FaceDataModule(data, config)
    fitting = ClosedFormFitting(data_module, plan)
    run_fit(fitting, config.trainer, data_module)
    model, summary = fitting.model, summarize_dataset(data, data_module.duplicates)
    model.metadata = {
        "left_out": summary["left_out"],
        "notes": [*summary["notes"], *plan.notes, *fitting.calibration_notes.values()],
        "people": len(set(data_module.subjects)),
        "trained_on": data_module.feature_sources,
    }
    if faces := select_splits(data, "val").faces:
        mask = data_module.validation_mask.cpu()
        columns = {name: values[0, mask] for name, values in fitting.columns.items()}
        model.metadata["validation"] = dict(summarize_validation(faces, columns))
    return model.cpu().eval()
