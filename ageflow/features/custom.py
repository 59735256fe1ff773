"""The adapter that makes a `Feature` of any `nn.Module` that maps images to vectors."""

from functools import partial
from typing import Any, Self, override

import torch
from torch import Tensor, nn

from ageflow.appearance.front_end import FrontEnd
from ageflow.config.validation import (
    Settings,
    call_with_config,
    validate_integer,
    validate_positive,
)
from ageflow.errors import AgeflowError
from ageflow.features.base import FEATURES, Feature
from ageflow.features.views import compute_anchor, compute_view_corners, sample_smoothed_views
from ageflow.linalg.batched import create_placeholder_buffer
from ageflow.plugins import build_module, register_tensor_attributes, resize_state


def build_feature(section: str, settings: Settings) -> Feature:
    """Build the feature that a config's `section` describes, adapted if necessary."""
    arguments = dict(settings)
    view = arguments.pop("_view_", {})
    # Random initial weights are then the same in every run.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module = build_module(section, arguments, FEATURES)
    if not isinstance(module, Feature):
        module = call_with_config(f"{section}._view_", partial(CustomFeature, module), view)
    elif view:
        raise AgeflowError(f"{section}._view_ has no effect: {type(module).__name__} is a Feature")
    if settings.get("_target_") or not hasattr(module, "settings"):
        module.settings = dict(settings)
    return module


class CustomFeature(Feature):
    """Passes an aligned square around each face through a user's module, which stays frozen.

    Args:
        module: Maps `(B, 3, size, size)` RGB in [0, 1] to `(B, ...)`, which is flattened.
        size: The side of the view in pixels.
        span: The side of the view, as a multiple of the longer side of the mean shape.
    """

    def __init__(self, module: nn.Module, *, size: int = 112, span: float = 1.4) -> None:
        super().__init__()
        self.uses_textures = False
        self.size = validate_integer("size", size, minimum=8, maximum=1024)
        self.span = validate_positive("span", span, below=4)
        register_tensor_attributes(module)
        self.module = module.eval()
        self.anchor = create_placeholder_buffer()  # (L, 2) the mean shape in the view

    @override
    def fit(self, front_end: FrontEnd) -> Self:
        self.anchor = compute_anchor(front_end.reference.cpu(), self.span)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # This call initializes any lazy layers.
            outputs = self.module(torch.zeros(2, 3, self.size, self.size))
        if not isinstance(outputs, Tensor) or outputs.ndim < 2 or len(outputs) != 2:
            name = type(self.module).__name__
            raise AgeflowError(f"{name}.forward must map (B, 3, H, W) images to a (B, F) tensor")
        return self.requires_grad_(False)

    @override
    def forward(self, images: Tensor, landmarks: Tensor, textures: Tensor) -> Tensor:
        views = sample_smoothed_views(images, landmarks, self.anchor, self.size)
        features: Tensor = self.module(views)
        return features.flatten(1)

    @override
    def compute_corners(self, landmarks: Tensor) -> Tensor:
        return compute_view_corners(self.anchor.to(landmarks), landmarks)

    @override
    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        resize_state(self.module, state_dict, f"{prefix}module.", self.anchor.device)
