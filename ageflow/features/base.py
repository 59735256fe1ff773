"""The base class and the registry of feature extractors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ageflow.appearance.front_end import FrontEnd
from ageflow.config.validation import Settings
from ageflow.errors import AgeflowError
from ageflow.linalg.fitted_module import FittedModule
from ageflow.registry import Registry

# Maps an `(L, 2)` anchor and a side to the `(1, 1, side, side)` mean view of the training faces.
type MeanViewFunction = Callable[[Tensor, int], Tensor]


class View(NamedTuple):
    """An upright square around a face, whose coordinates run from -1 to 1."""

    anchor: Tensor  # (L, 2) the mean shape in those coordinates
    size: int  # The side in pixels.


class Feature(FittedModule, ABC):
    """Maps a face to a vector. A subclass needs only `settings` and `forward`.

    The other methods say what the feature fetches, stores, trains and exports.

    Attributes:
        settings: The registered name and the constructor arguments that rebuild the feature.
        uses_textures: Whether `forward` reads `textures`. If nothing does, the warp is skipped.
        is_cacheable: Whether its outputs may be cached. The key does not cover a user's code.
        autocast_dtype: The dtype in which fine-tuning asks it to run its network, if any.
    """

    __jit_ignored_attributes__ = ("settings", "autocast_dtype")

    is_cacheable = False
    settings: Settings

    def __init__(self) -> None:
        super().__init__()
        self.uses_textures = True
        self.autocast_dtype: torch.dtype | None = None

    @abstractmethod
    def forward(self, images: Tensor, landmarks: Tensor, textures: Tensor) -> Tensor:
        """Compute `(B, F)` features.

        Args:
            images: `(B, C, H, W)` in [0, 1], with 1 or 3 channels.
            landmarks: `(B, L, 2)` as `(x, y)`.
            textures: `(B, P)` from the front end. May be `(B, 0)` unless `uses_textures`.
        """

    def fit(self, front_end: FrontEnd) -> Self:
        """Adapt to the mesh of the fitted `front_end`. No label is involved."""
        return self

    def fit_to_faces(self, front_end: FrontEnd, compute_mean_view: MeanViewFunction) -> Self:
        """Like `fit`, for a feature that also needs the mean view of the training faces."""
        return self.fit(front_end)

    def compute_corners(self, landmarks: Tensor) -> Tensor:
        """Return `(B, n, 2)` points that bound the pixels read outside the `(B, L, 2)` mesh."""
        return landmarks[:, :0]

    def get_view(self) -> View | None:
        """Return the view that is the feature's only input, if any. See `encode_views`."""
        return None

    def encode_views(self, views: Tensor) -> Tensor:
        """Compute `(B, F)` features from `(B, 3, size, size)` samples of `get_view()`."""
        raise NotImplementedError

    def with_view_size(self, size: int) -> Feature:
        """Return the same trained feature on a view of `size` pixels."""
        raise AgeflowError(f"feature {self.settings['name']} has no view size")

    def fetch_weights(self) -> Self:
        """Load the weights that a model file does not hold."""
        return self

    def get_stored_state(self) -> dict[str, Tensor]:
        """Return the tensors that a model file holds: all that `fetch_weights` does not load."""
        return self.state_dict()

    def describe_pretraining(self) -> str | None:
        """Name the origin of the pretrained weights, if there are any."""
        return None

    def get_network(self) -> nn.Module | None:
        """Return the submodule that fine-tuning trains, and that may run in 16 bits, if any."""
        return None

    def store_network(self, *, rank: int | None, quantize: bool, embed: bool) -> None:
        """Convert the fine-tuned network to its stored form, and continue with that form.

        Args:
            rank: The rank at which differences from pretrained weights are stored. None is full.
            quantize: Store full-rank differences in 4 bits.
            embed: Store the whole network instead, so that loading fetches nothing.
        """

    def get_fingerprints(self) -> Tensor:
        """Return the fingerprints of the images whose labels the feature was trained on."""
        return torch.empty(0, dtype=torch.long)

    def record_training(self, fingerprints: Tensor, compute_mean_view: MeanViewFunction) -> None:
        """Record the images that the network was fine-tuned on."""

    def strip_for_export(self) -> None:
        """Drop the tensors that `forward` does not read."""


# `build_feature` adapts a registered module that is no `Feature`.
FEATURES = Registry[nn.Module]("ageflow.features", "ageflow.features")
