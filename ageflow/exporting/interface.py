"""The types that the export formats share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

type Runner = Callable[..., Sequence[Tensor]]

# The names of each input's dynamic axes, by index.
DYNAMIC_AXES = {
    "images": {0: "batch", 2: "height", 3: "width"},
    "landmarks": {0: "batch"},
    "boxes": {0: "batch"},
    "image": {0: "height", 1: "width"},
}


class Interface(NamedTuple):
    """The signature and metadata of an exported model.

    Attributes:
        inputs: An example of each input, by name. torch would specialize on a batch size of 1.
        outputs: The output names, in order.
        extra_files: Text to store with the model, by name.
    """

    inputs: dict[str, Tensor]
    outputs: Sequence[str]
    extra_files: dict[str, str]


class Backend(Protocol):
    """The functions of each format's module."""

    def serialize_model(self, model: nn.Module, interface: Interface) -> bytes: ...

    def load_runner(self, content: bytes) -> Runner: ...

    def format_load_example(self, path: str) -> str: ...
