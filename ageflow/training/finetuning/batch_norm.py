"""Adapting a backbone's batch norms, and the heads on top of them, before fine-tuning."""

from collections.abc import Sequence

import numpy as np
import torch

from ageflow.data.faces import Face, encode_labels
from ageflow.data.splits import encode_subject_ids, get_subject_names
from ageflow.model.face_model import FaceModel
from ageflow.training.finetuning.crops import Crops
from ageflow.training.finetuning.loader import (
    BatchLoader,
    CropDataset,
    FineTuningDataModule,
    encode_batch,
)
from ageflow.training.finetuning.parameters import list_trained_batch_norms, unfreeze_networks


@torch.no_grad()
def adapt_batch_norms(
    model: FaceModel, data: FineTuningDataModule, faces: Sequence[Face], indices: list[int]
) -> bool:
    """Estimate the statistics of the batch norms that will be trained, and refit the heads.

    In training mode a batch norm switches from its pretraining statistics to those of faces. Heads
    that were fitted before the switch would start from meaningless codes.

    Args:
        model: The closed-form start, on the device of `data`.
        data: The crops.
        faces: The training faces.
        indices: Those of `faces` to fit on.

    Returns:
        Whether there are any such batch norms.
    """
    unfreeze_networks(model, data.config)
    if not (layers := list_trained_batch_norms(model, data.config)):
        return False
    data.training.move_to(data.device)
    crops, faces = data.training.crops, [faces[index] for index in indices]
    subset = CropDataset(
        Crops(crops.pixels[indices], crops.landmarks[indices]),
        data.training.targets.select_rows(torch.tensor(indices)),
        np.ones(len(indices)),
    )
    momenta = [layer.momentum for layer in layers]
    batches = BatchLoader(data, subset, augment=data.config.augment)
    for count, batch in enumerate(batches, start=1):
        for layer in layers:
            layer.train().momentum = 1 / count
        encode_batch(model, batch)
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.eval().momentum = momentum

    subset.weights = None
    parts = [encode_batch(model, batch) for batch in BatchLoader(data, subset)]
    codes = [torch.cat(each)[: len(faces)] for each in zip(*parts, strict=True)]
    subject_ids, labels = encode_subject_ids(get_subject_names(faces)), encode_labels(faces)
    for spec in model.recipes:
        targets = labels[spec.label].to(data.device)
        head = spec.build_estimator().set_groups(subject_ids)
        head.fit(codes[0 if spec.label == "age" else -1], targets, ~targets.isnan())
        setattr(model, spec.label, head.eval())
    return True
