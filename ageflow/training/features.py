"""Building and fitting the feature extractors that the `features` section names."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ageflow.appearance.front_end import FrontEnd
from ageflow.config.validation import Settings
from ageflow.data.batches import ImageBatch, map_face_batches
from ageflow.data.faces import Face
from ageflow.data.summary import SourceDescription
from ageflow.errors import AgeflowError, add_error_context
from ageflow.features.base import Feature
from ageflow.features.custom import build_feature
from ageflow.features.views import MEAN_VIEW_SIZE, compute_view_corners, sample_aligned_crops
from ageflow.model.storage import load_model
from ageflow.plugins import AllowImport
from ageflow.utils.device import CPU

# These arguments go to a feature's `Block` in the encoder, not to the feature.
BLOCK_SETTINGS = ("components", "weight")

_MEAN_VIEW_FACE_COUNT = 100


def make_features(
    sections: Mapping[str, Settings], allow_import: AllowImport = False
) -> tuple[dict[str, Feature], dict[str, list[SourceDescription]]]:
    """Build the feature of each of `sections`, or take it from the `model` that the section names.

    Returns:
        The features, and the training sources of those that are pretrained, both by name.
    """
    features: dict[str, Feature] = {}
    sources = {}
    for name, section in sections.items():
        arguments = {key: value for key, value in section.items() if key not in BLOCK_SETTINGS}
        if model_name := arguments.pop("model", None):
            features[name], sources[name] = _load_tuned_feature(
                model_name, arguments.get("size"), allow_import
            )
        else:
            features[name] = build_feature(f"features.{name}", arguments)
            if description := features[name].describe_pretraining():
                sources[name] = [{"data": description}]
    return features, sources


def _load_tuned_feature(
    model_name: str, size: int | None, allow_import: AllowImport
) -> tuple[Feature, list[SourceDescription]]:
    model = load_model(model_name, allow_import=allow_import)
    with add_error_context(model_name):
        for name, feature in model.get_named_features().items():
            if len(feature.get_fingerprints()):
                resized = feature if size is None else feature.with_view_size(size)
                return resized, model.metadata["trained_on"][name]
        raise AgeflowError("has no fine-tuned backbone")


def fit_feature(feature: Feature, front_end: FrontEnd, faces: Sequence[Face]) -> None:
    """Adapt `feature` to the fitted `front_end` and to the training `faces`, without labels."""
    feature.fit_to_faces(front_end, partial(compute_mean_view, faces))


def compute_mean_view(faces: Sequence[Face], anchor: Tensor, side: int = MEAN_VIEW_SIZE) -> Tensor:
    """Average some `faces`, aligned to the `(L, 2)` `anchor`, to gray `(1, 1, side, side)`."""
    indices = torch.linspace(0, len(faces) - 1, min(len(faces), _MEAN_VIEW_FACE_COUNT))
    sample = [faces[index] for index in indices.round().long().tolist()]

    def sum_views(batch: ImageBatch) -> Tensor:
        views = sample_aligned_crops(
            batch.get_images(color=False), batch.landmarks, anchor, 3 * side
        )
        return avg_pool2d(views, 3).sum(dim=0, keepdim=True)

    outlines = compute_view_corners(anchor, torch.stack([face.landmarks for face in sample]))
    sums = map_face_batches(
        sum_views, sample, device=CPU, description="Averaging faces", outlines=outlines
    )
    return torch.stack([total for _, total in sums]).sum(dim=0) / len(sample)
