"""A landmarker for a new scheme, on top of one that was trained on many faces in another."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import override

import safetensors.torch
import torch
from torch import Tensor

from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.linalg.batched import create_placeholder_buffer
from ageflow.locate.landmarker import Landmarker

# The sampling step of each refinement stage, in frame pixels.
REFINEMENT_STEPS = (2.0, 1.5, 1.0)

# Half the side of the frame that descriptors are computed in. It has room for hair and neck.
_FRAME_RADIUS = 112
# These come from the source landmarker, so a scheme file omits them.
_SOURCE_PREFIXES = ("source.", "check.", "keypoints", "min_face_width")


class TransferredLandmarker(Landmarker):
    """Fits the `S` landmarks of `source`, maps them to `L` others, and refines those locally.

    Attributes:
        source: The landmarker of the other scheme. `mean` is in its frame.
        mapping: `(L, S)` thin-plate spline weights from source landmarks to these.
        inverse_mapping: `(S, L)` the reverse, for the face check.
        weights: `(stages, L, D, 2)` regression from each landmark's own descriptor to its update.
        offsets: `(stages, L, 2)` regression intercepts.
        shape_prior: `(stages, L, L)` smooths the updates across neighboring landmarks.
    """

    def __init__(self) -> None:
        super().__init__()
        self.source = Landmarker()
        self.mapping = create_placeholder_buffer()
        self.inverse_mapping = create_placeholder_buffer()
        self.shape_prior = create_placeholder_buffer()
        self.steps = list(REFINEMENT_STEPS)
        self.frame_sides = [2 * math.ceil(_FRAME_RADIUS / step) for step in self.steps]

    @override
    def forward(self, images: Tensor, initial_shapes: Tensor) -> Tensor:
        rotation_scale, centers = estimate_similarity_transform(self.mean, initial_shapes)
        source_shapes: Tensor = self.source(images, self.source.mean @ rotation_scale + centers)
        shapes = self.mapping @ source_shapes
        for stage in range(self.weights.shape[0]):
            features, rotation_scale = self.compute_features(images, shapes, stage)
            descriptors = features.unflatten(-1, (self.mean.shape[0], -1))
            updates = torch.einsum("bnld,ldc->bnlc", [descriptors, self.weights[stage]])
            updates = self.shape_prior[stage] @ (updates + self.offsets[stage])
            shapes = shapes + updates @ rotation_scale
        return shapes

    @override
    def compute_patterns(self, images: Tensor, shapes: Tensor) -> Tensor:
        return self.source.compute_patterns(images, self.inverse_mapping @ shapes)

    def get_scheme_state(self) -> dict[str, Tensor]:
        """Return the state without the tensors that come from `source`."""
        state = self.state_dict()
        return {name: state[name] for name in state if not name.startswith(_SOURCE_PREFIXES)}


def create_landmarker(tensor_names: Collection[str], prefix: str = "") -> Landmarker:
    """Return an unfitted landmarker of the class whose state has `tensor_names`."""
    return TransferredLandmarker() if f"{prefix}mapping" in tensor_names else Landmarker()


def attach_scheme(source: Landmarker, scheme_state: dict[str, Tensor]) -> TransferredLandmarker:
    """Combine a copy of `source` with the `get_scheme_state` of a transfer from its cascade."""
    landmarker, state = TransferredLandmarker(), source.state_dict()
    shared = {name: state[name] for name in state if name.startswith(_SOURCE_PREFIXES)}
    nested = {f"source.{name}": tensor for name, tensor in state.items()}
    landmarker.load_state_dict(scheme_state | shared | nested)
    return landmarker.eval()


def get_scheme_path(name: str) -> Path:
    """Return the file of the shipped scheme `name`."""
    return Path(__file__).with_name(f"scheme_{name}.safetensors")


def load_scheme(name: str, source: Landmarker) -> TransferredLandmarker:
    """Return a landmarker for the shipped scheme `name`. `source` is the shipped landmarker."""
    return attach_scheme(source, safetensors.torch.load_file(get_scheme_path(name)))
