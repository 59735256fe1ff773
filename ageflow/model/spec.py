"""The specification of the pipeline that estimates one label."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ageflow.appearance.encoder import Block, Encoder
from ageflow.appearance.model import APPEARANCES, AppearanceModel
from ageflow.config.validation import Settings, build_component, call_with_config
from ageflow.data.faces import Label
from ageflow.errors import AgeflowError
from ageflow.estimators import HIERARCHIES
from ageflow.estimators.base import Estimator
from ageflow.estimators.custom import build_estimator
from ageflow.subspaces.pca import PCA


@dataclass(frozen=True)
class PipelineSpec:
    """An encoder and the estimator that reads `label` from its codes.

    Attributes:
        label: `age` or `gender`.
        appearance: The appearance model's registered name and arguments.
        estimator: The same for the estimator.
        hierarchy: The same for the hierarchy around the estimator.
        blocks: The arguments of each feature's `Block`, by the feature's name.
    """

    label: Label
    appearance: Settings
    estimator: Settings
    hierarchy: Settings = field(default_factory=lambda: {"name": "none"})
    blocks: Settings = field(default_factory=dict)

    @property
    def prefix(self) -> str:
        """The prefix of this pipeline's keys in the config."""
        return "" if self.label == "age" else f"{self.label}."

    @property
    def encoding(self) -> tuple[Settings, Settings]:
        return self.appearance, self.blocks

    def build_appearance(self) -> AppearanceModel | None:
        factories: dict[str, Callable[..., AppearanceModel | None]] = {
            **APPEARANCES,
            "none": lambda: None,
        }
        return build_component(f"{self.prefix}appearance", self.appearance, factories)

    def build_encoder(self) -> Encoder:
        if (appearance := self.build_appearance()) is None and not self.blocks:
            raise AgeflowError("appearance=none gives the estimator no input: add features=...")
        create_block = partial(Block, type(appearance.combined) if appearance else PCA)
        blocks = [
            call_with_config(f"features.{name}", create_block, arguments)
            for name, arguments in self.blocks.items()
        ]
        return Encoder(appearance, blocks)

    def build_estimator(self) -> Estimator:
        create_estimator = partial(
            build_estimator, f"{self.prefix}estimator", self.estimator, self.label
        )
        create_estimator()  # Inside the hierarchy, an invalid setting would get the wrong prefix.
        factories = {
            name: partial(hierarchy, create_estimator) for name, hierarchy in HIERARCHIES.items()
        }
        return build_component("hierarchy", self.hierarchy, factories)
