"""Features from a pretrained network, on an upright view of the face."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Self, override

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from ageflow.appearance.front_end import FrontEnd
from ageflow.config.validation import validate_boolean, validate_integer, validate_positive
from ageflow.data.fingerprints import merge_fingerprints
from ageflow.errors import AgeflowError
from ageflow.features.base import FEATURES, Feature, MeanViewFunction, View
from ageflow.features.deltas import WeightDeltas
from ageflow.features.networks import (
    UnsupportedSizeError,
    check_input_size,
    create_network,
    get_pretrained_config,
    load_pretrained_network,
)
from ageflow.features.views import (
    MEAN_VIEW_SIZE,
    compute_anchor,
    compute_view_corners,
    match_anchor,
    sample_smoothed_views,
)
from ageflow.geometry.landmark_checks import find_scheme_mismatches
from ageflow.geometry.procrustes import align_shapes
from ageflow.linalg.batched import create_empty_buffer, create_placeholder_buffer

_DEFAULT_SIZES = (168, 160, 192, 224)


@FEATURES.register("backbone")
class Backbone(Feature):
    """Aligns a square around the face by its landmarks, and passes it through a timm network.

    Args:
        network: One of `timm.list_pretrained()`.
        revision: Its commit, branch or tag on the Hugging Face Hub. `fit` resolves it to a commit.
        size: The side of the view in pixels. With None, `fit` selects one that suits the network.
        span: The side of the view, as a multiple of the longer side of the mean shape.
        mirror: Average the features of the view and of its mirror image, in evaluation mode.
        embedded: Whether the stored state holds the whole network, so that nothing is fetched.
    """

    is_cacheable = True

    if TYPE_CHECKING:  # TorchScript would take the annotation for the module's type.
        network: Any

    def __init__(
        self,
        *,
        network: str,
        revision: str | None,
        size: int | None,
        span: float,
        mirror: bool,
        embedded: bool = False,
    ) -> None:
        super().__init__()
        self.uses_textures = False
        self.span = validate_positive("span", span, below=4)
        self.mirror = validate_boolean("mirror", mirror)
        self.settings = {"name": "backbone", "network": network, "revision": revision}
        self.settings |= {"size": size, "span": span, "mirror": mirror}
        if validate_boolean("embedded", embedded):
            self.settings["embedded"] = True
        self._set_size(_DEFAULT_SIZES[0] if size is None else size)
        self.anchor = create_placeholder_buffer()  # (L, 2) the mean shape in the view
        self.levels = create_placeholder_buffer()  # (2, 3, 1, 1) input mean and deviation
        self.changes = WeightDeltas()
        self.mean_view = create_empty_buffer()  # (1, 1, S, S) of the fine-tuning images
        self.trained_on = create_empty_buffer(dtype=torch.long)  # Their fingerprints.

    def _set_size(self, size: int) -> None:
        self.size = validate_integer("size", size, minimum=28, maximum=1024)

    @override
    def forward(self, images: Tensor, landmarks: Tensor, textures: Tensor) -> Tensor:
        return self.encode_views(sample_smoothed_views(images, landmarks, self.anchor, self.size))

    @override
    def encode_views(self, views: Tensor) -> Tensor:
        inputs = (views - self.levels[0]) / self.levels[1]
        mirror = self.mirror and not self.training
        if mirror:
            inputs = torch.cat([inputs, inputs.flip(3)])
        if is_scripting():
            maps = self.network.forward_features(inputs)
        else:
            maps = self._compute_maps(inputs)
        features: Tensor = self.network.forward_head(maps, pre_logits=True).to(views.dtype)
        if maps.dim() == 3:
            # A transformer's class token omits much of the skin texture that its patches encode.
            features = torch.cat([features, maps.to(views.dtype).mean(dim=1)], dim=1)
        return features.unflatten(0, [2, -1]).mean(dim=0) if mirror else features

    def _compute_maps(self, inputs: Tensor) -> Tensor:
        """Run the network's trunk in its own dtype, under autocast if that is set."""
        inputs = inputs.to(next(self.network.parameters()).dtype)
        dtype = self.autocast_dtype
        with nullcontext() if dtype is None else torch.autocast(inputs.device.type, dtype):
            maps: Tensor = self.network.forward_features(inputs)
        return maps.to(inputs.dtype)

    @override
    def fit(self, front_end: FrontEnd) -> Self:
        self.anchor = compute_anchor(front_end.reference.cpu(), self.span)
        self._load_at_supported_size()
        return self

    @override
    def fit_to_faces(self, front_end: FrontEnd, compute_mean_view: MeanViewFunction) -> Self:
        """A fine-tuned backbone keeps the view that it was trained on, in any landmark scheme."""
        if not len(self.trained_on):
            return self.fit(front_end)
        reference = front_end.reference.cpu()
        if find_scheme_mismatches([reference], self.anchor, ""):
            initial = compute_anchor(reference, self.span)
            self.anchor = match_anchor(initial, compute_mean_view, self.mean_view)
        else:
            self.anchor = align_shapes(reference, self.anchor)
        return self

    def _load_at_supported_size(self) -> None:
        name, requested = self.settings["network"], self.settings["size"]
        sizes = [requested or _DEFAULT_SIZES[0]]
        if requested is None:
            sizes = [*_DEFAULT_SIZES, get_pretrained_config(name).input_size[-1]]
        for size in sizes:
            self._set_size(size)
            try:
                check_input_size(self.fetch_weights().network, size)
            except UnsupportedSizeError as error:
                failure = error
            else:
                self.settings["size"] = size
                return
        hint = "; size=null selects one that does" if requested else ""
        raise AgeflowError(f"size={self.size} does not suit network {name}: {failure}{hint}")

    @override
    def with_view_size(self, size: int) -> Backbone:
        if size == self.size:
            return self
        if "embedded" in self.settings:
            fixed = get_pretrained_config(self.settings["network"]).fixed_input_size
        else:
            fixed = "pos_embed" in self.changes.list_changed_tensors()
        if fixed:
            raise AgeflowError(
                f"its position embeddings were fine-tuned, so size must be {self.size}, got {size}"
            )
        arguments = {key: value for key, value in self.settings.items() if key != "name"}
        arguments["size"] = size
        resized = Backbone(**arguments)
        resized.load_state_dict(self.get_stored_state())
        resized._load_at_supported_size()
        return resized

    @override
    def fetch_weights(self) -> Self:
        if "embedded" not in self.settings or self.get_network() is None:
            self.network = self._load_pretrained_network()
            self.changes.add_to(self.network)
        config = self.network.pretrained_cfg
        self.settings["revision"] = config.get("revision", self.settings["revision"])
        self.levels = torch.tensor([config["mean"], config["std"]])[..., None, None]
        return self.to(self.anchor.device)

    def _load_pretrained_network(self) -> nn.Module:
        return load_pretrained_network(
            self.settings["network"], self.settings["revision"], self.size
        )

    @override
    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        has_weights = any(key.startswith(f"{prefix}network.") for key in state_dict)
        if (has_weights or "embedded" in self.settings) and self.get_network() is None:
            self.network = create_network(self.settings["network"], self.size)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @override
    def get_stored_state(self) -> dict[str, Tensor]:
        state = self.state_dict()
        if "embedded" in self.settings:
            return state
        return {key: tensor for key, tensor in state.items() if not key.startswith("network.")}

    @override
    def store_network(self, *, rank: int | None, quantize: bool, embed: bool) -> None:
        if embed or "embedded" in self.settings:
            self.settings["embedded"], self.changes = True, WeightDeltas()
            for weights in self.network.parameters():
                # The model file holds a tensor in half precision if that loses nothing.
                if weights.ndim > 1:
                    weights.data = weights.data.half().to(weights.dtype)
        else:
            pretrained = self._load_pretrained_network()
            self.changes = WeightDeltas().fit(
                pretrained, self.network, rank=rank, quantize=quantize
            )
            self.changes.add_to(pretrained)
            self.network.load_state_dict(pretrained.state_dict())
            self.changes.to(self.anchor.device)

    @override
    def compute_corners(self, landmarks: Tensor) -> Tensor:
        return compute_view_corners(self.anchor.to(landmarks), landmarks)

    @override
    def get_view(self) -> View:
        return View(self.anchor, self.size)

    @override
    def describe_pretraining(self) -> str:
        return f"the public weights of timm/{self.settings['network']}"

    @override
    def get_network(self) -> nn.Module | None:
        return self._modules.get("network")

    @override
    def get_fingerprints(self) -> Tensor:
        return self.trained_on

    @override
    def record_training(self, fingerprints: Tensor, compute_mean_view: MeanViewFunction) -> None:
        device = self.anchor.device
        self.trained_on = merge_fingerprints(self.trained_on, fingerprints).to(device)
        self.mean_view = compute_mean_view(self.anchor.cpu(), MEAN_VIEW_SIZE).to(device)

    @override
    def strip_for_export(self) -> None:
        del self.changes, self.mean_view, self.trained_on
