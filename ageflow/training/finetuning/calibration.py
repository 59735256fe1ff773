"""Scoring and calibrating a fine-tuned model on its validation faces."""

from collections.abc import Sequence

import torch

from ageflow.config.schema import Config
from ageflow.data.batches import map_face_batches
from ageflow.data.faces import Face, encode_labels
from ageflow.estimators.calibration import Calibration
from ageflow.metrics.summary import summarize_validation
from ageflow.model.face_model import FaceModel
from ageflow.training.calibration import encode_sources, fit_calibration
from ageflow.training.finetuning.loader import BatchLoader, FineTuningDataModule, encode_batch


@torch.no_grad()
def validate_and_calibrate(
    model: FaceModel, data: FineTuningDataModule, faces: Sequence[Face], config: Config
) -> None:
    """Score `model` on the validation `faces`, and calibrate it on them.

    Calibration counts each source equally. Under strong degradation it has each face twice: as its
    photo, and as an augmented view.
    """
    batches = map_face_batches(
        lambda batch: model.encode_faces(batch.get_images(), batch.landmarks),
        faces,
        device=data.device,
        description="Calibrating",
        outlines=model.compute_outline(torch.stack([face.landmarks for face in faces])),
        batch_size=config.trainer.batch_size,
    )
    parts = [codes for _, codes in batches]
    if faces[0].split == "val":
        estimate = model.estimate_from_codes([torch.cat(each) for each in zip(*parts, strict=True)])
        columns = {"age": estimate.age.cpu(), "gender_score": estimate.gender_score.cpu()}
        model.metadata["validation"] = dict(summarize_validation(faces, columns))
    if not config.calibration.enabled:
        return
    if data.config.degradation == "strong":
        parts += [
            encode_batch(model, each) for each in BatchLoader(data, data.validation, augment=True)
        ]
        faces = [*faces, *faces]
    codes = [torch.cat(each)[: len(faces)] for each in zip(*parts, strict=True)]
    estimate = model.estimate_from_codes(codes)
    labels, sources = encode_labels(faces), encode_sources(faces)
    calibration = Calibration(coverage=config.calibration.coverage)
    distributions = model.compute_age_distribution(codes).cpu()
    estimates = {"age": estimate.age.cpu(), "gender": estimate.gender_score.cpu()}
    for label in (spec.label for spec in model.recipes):
        arguments = estimates[label], labels[label], sources, distributions
        if note := fit_calibration(calibration, label, *arguments):
            model.metadata["notes"].append(note)
    model.calibration = calibration.to(model.front_end.reference)
