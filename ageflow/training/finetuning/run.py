"""Fine-tuning a model, from its closed-form start to its calibration."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ageflow.config.schema import Config
from ageflow.data.augmentation import DEGRADATION_LEVELS, ViewSampler
from ageflow.data.faces import Face, FaceCollection, encode_labels
from ageflow.data.fingerprints import compute_file_digests, compute_fingerprints, merge_fingerprints
from ageflow.data.summary import describe_sources, summarize_dataset
from ageflow.errors import AgeflowError, add_error_context
from ageflow.geometry.landmark_checks import check_scheme
from ageflow.locate.cascade import find_mirror_permutation
from ageflow.model.face_model import FaceModel
from ageflow.model.storage import get_stored_state, load_model
from ageflow.training.features import compute_mean_view
from ageflow.training.finetuning.batch_norm import adapt_batch_norms
from ageflow.training.finetuning.calibration import validate_and_calibrate
from ageflow.training.finetuning.crops import (
    compute_crop_geometry,
    extract_crops,
    get_sole_view_feature,
)
from ageflow.training.finetuning.fit import compute_validation_error, run_finetuning
from ageflow.training.finetuning.loader import CropDataset, FineTuningDataModule
from ageflow.training.finetuning.module import FineTuningModule
from ageflow.training.finetuning.precision import select_autocast_dtype
from ageflow.training.finetuning.splits import FineTuningSplit, sample_start_indices, split_faces
from ageflow.training.finetuning.targets import create_training_targets, create_validation_targets
from ageflow.training.predefined import select_splits
from ageflow.training.trainer_devices import resolve_device
from ageflow.utils.cache import compute_digest

_MODEL_SECTIONS = (
    *("texture", "features", "appearance", "estimator", "hierarchy", "gender", "selection"),
    "seed",
)
# These change how a run is carried out or stored, and not what it learns.
_EXECUTION_SETTINGS = {"rank", "embed", "devices", "workers", "folder", "patience", "teacher"}
# Compressing the backbone may raise the validation error by this fraction.
_STORAGE_TOLERANCE = 0.01

type ClosedFormFit = Callable[[FaceCollection, Config], FaceModel]


def train_finetuned_model(
    data: FaceCollection, config: Config, fit_start: ClosedFormFit
) -> FaceModel:
    """Fine-tune and calibrate the model that `config` describes.

    Args:
        data: The training and validation faces, with landmarks.
        config: The run's config, with a `tuning` section.
        fit_start: Fits the closed-form start.

    Returns:
        The model on the CPU, with the fingerprints of `data` and of the teacher's data.
    """
    options = config.tuning
    assert options is not None
    device = resolve_device(config.trainer)
    dtype = select_autocast_dtype(options.precision, config.trainer.precision, device)
    teacher = _load_teacher(config, data.faces[0])
    split = split_faces(data.faces, options)
    start_indices = sample_start_indices(split.training, options)
    start_faces = [replace(split.training[i], weight=1.0, split=None) for i in start_indices]
    model = _fit_start(fit_start, data, start_faces, config)
    run_name = _compute_run_name(data.faces, split, model, teacher, config)
    if teacher is not None:
        _set_autocast(teacher.to(device), dtype)
    data_module = create_data_module(split, model, config, teacher)
    fingerprints = [compute_fingerprints(data.faces)]
    if teacher is not None:
        fingerprints += teacher.cpu().get_fingerprints().values()
    _set_autocast(model, dtype)
    data_module.move_to(device)
    has_new_statistics = adapt_batch_norms(
        model.to(device), data_module, split.training, start_indices
    )
    module = FineTuningModule(model.cpu(), options)
    if not module.trainable.hyperparameters:
        raise AgeflowError(
            f"tuning.rates={options.rates} selects no trainable parameters; set a rate above 0 "
            "for a component that the model has"
        )
    with ExitStack() as stack:
        root = Path(options.folder or stack.enter_context(tempfile.TemporaryDirectory()))
        kept_index = run_finetuning(
            module, data_module, root.expanduser() / run_name, config.trainer
        )
    module.trainable.freeze_tensors()

    model.trained_on = merge_fingerprints(*fingerprints)
    model.metadata["people"] = split.subject_count
    model.metadata["tuning"] = {
        "held_out_photos": len(split.validation),
        "held_out_errors": module.errors,
        "epochs_kept": kept_index,
    }
    # A backbone that did not change keeps its stored form, which the heads were fitted on.
    is_backbone_tuned = has_new_statistics or bool(kept_index and options.rates["backbone"])
    for name, feature in model.get_named_features().items():
        if is_backbone_tuned and feature.get_network() is not None:
            feature.record_training(model.trained_on, partial(compute_mean_view, split.training))
            _record_sources(model, name, data, teacher)
    if is_backbone_tuned or options.embed:
        _store_networks(module, data_module, module.errors[kept_index], device)
    _set_autocast(model, None)
    data_module.move_to(device)
    validate_and_calibrate(model.to(device).eval(), data_module, split.validation, config)
    return model.cpu().eval()


def create_data_module(
    split: FineTuningSplit, model: FaceModel, config: Config, teacher: FaceModel | None = None
) -> FineTuningDataModule:
    """Crop the faces of `split` for `model`, and compute their targets."""
    options = config.tuning
    assert options is not None
    landmarks = torch.stack([face.landmarks for face in split.training + split.validation])
    geometry = compute_crop_geometry(model, landmarks.float(), options.jitter * options.augment)
    extract = partial(
        extract_crops,
        geometry=geometry,
        device=resolve_device(config.trainer),
        keep_on_device=config.trainer.devices in (None, 1),
        batch_size=config.trainer.batch_size,
    )
    crops, teacher_outputs = extract(split.training, teacher=teacher)
    training = CropDataset(
        crops,
        create_training_targets(split.training, model, teacher_outputs, options.teacher_weight),
        np.array([face.weight for face in split.training], dtype=np.float64),
    )
    validation = CropDataset(
        extract(split.validation)[0], create_validation_targets(split.validation, model)
    )
    with_landmarks = get_sole_view_feature(model) is None
    permutation = find_mirror_permutation(geometry.anchor) if with_landmarks else None
    sampler = ViewSampler(
        geometry.view_size,
        geometry.view_extent,
        geometry.get_face_box(),
        level=DEGRADATION_LEVELS[options.degradation],
        jitter=options.jitter,
        mirror=permutation is not None or not with_landmarks,
    )
    return FineTuningDataModule(
        training, validation, sampler, options, permutation, with_landmarks=with_landmarks
    )


def _fit_start(
    fit: ClosedFormFit, data: FaceCollection, faces: list[Face], config: Config
) -> FaceModel:
    """Fit on `faces` without calibration. The metadata counts all of `data`."""
    subset = replace(data, faces=faces)
    model = fit(subset, replace(config, calibration=replace(config.calibration, enabled=False)))
    summary, subset_notes = summarize_dataset(data, []), summarize_dataset(subset, [])["notes"]
    fit_notes = [note for note in model.metadata["notes"] if note not in subset_notes]
    model.metadata |= {"left_out": summary["left_out"], "notes": summary["notes"] + fit_notes}
    return model


def _load_teacher(config: Config, face: Face) -> FaceModel | None:
    if not (config.tuning and config.tuning.teacher):
        return None
    with add_error_context("tuning.teacher"):
        teacher = load_model(config.tuning.teacher, allow_import=config.allow_import)
        check_scheme(face.landmarks, teacher.front_end.reference, "the teacher")
    return teacher


def _set_autocast(model: FaceModel, dtype: torch.dtype | None) -> None:
    for feature in model.get_feature_extractors():
        feature.autocast_dtype = dtype


def _record_sources(
    model: FaceModel, feature_name: str, data: FaceCollection, teacher: FaceModel | None
) -> None:
    sources = model.metadata["trained_on"].setdefault(feature_name, [])
    sources += describe_sources(select_splits(data, "train"))
    if teacher is not None:
        for source in teacher.metadata["trained_on"]["heads"]:
            sources.append({**source, "data": f"{source['data']}, through a teacher"})


def _store_networks(
    module: FineTuningModule,
    data: FineTuningDataModule,
    expected_error: float,
    device: torch.device,
) -> None:
    """Convert the networks to the smallest stored form that keeps the validation error."""
    model, options = module.model, module.config
    networks = {
        feature: copy.deepcopy(network.state_dict())
        for feature in model.get_feature_extractors()
        if (network := feature.get_network()) is not None
    }
    if not networks:
        return
    forms = [(options.rank, options.rank is None), (None, True), (None, False)]
    for rank, quantize in dict.fromkeys(forms):
        for feature, state in networks.items():
            if (network := feature.get_network()) is not None:
                network.load_state_dict(state)
            feature.store_network(rank=rank, quantize=quantize, embed=options.embed)
        error = compute_validation_error(module, data, device)
        model.metadata["tuning"]["stored_error"] = error
        if options.embed or error <= (1 + _STORAGE_TOLERANCE) * expected_error:
            break
    if (rank, quantize) != forms[0]:
        model.metadata["notes"].append(
            f"The backbone is stored at full rank in {4 if quantize else 16} bits, because "
            f"tuning.rank={options.rank or 'null'} raised the validation error."
        )


def _compute_run_name(
    faces: Sequence[Face],
    split: FineTuningSplit,
    model: FaceModel,
    teacher: FaceModel | None,
    config: Config,
) -> str:
    """Hash all that determines a run, so that only the same run resumes a checkpoint."""
    sections = asdict(config)
    return compute_digest(
        compute_file_digests(faces),
        torch.stack([face.landmarks for face in faces]),
        encode_labels(faces),
        [(face.age_range, face.weight, face.dataset) for face in faces],
        [face.name for face in split.validation],
        {name: sections[name] for name in _MODEL_SECTIONS},
        {key: value for key, value in sections["tuning"].items() if key not in _EXECUTION_SETTINGS},
        config.trainer.get_gradient_options(),
        [(each.settings, each.get_fingerprints()) for each in model.get_feature_extractors()],
        None if teacher is None else get_stored_state(teacher),
    )[:12]
