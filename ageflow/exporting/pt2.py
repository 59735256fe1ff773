"""Capturing a model with `torch.export`, and the `.pt2` file that holds the result."""

import io
import warnings

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ageflow.exporting.device_neutrality import remove_device_references
from ageflow.exporting.interface import DYNAMIC_AXES, Interface, Runner


class _TupleOutput(nn.Module):
    """Returns a plain tuple, since a named tuple cannot be loaded without its class."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, faces: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model(images, faces))


class _SingleInput(_TupleOutput):
    def forward(self, image: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(self.model(image))


def capture_program(model: nn.Module, interface: Interface) -> ExportedProgram:
    """Capture the graph of `model` with dynamic batch and image sizes."""
    dims = {name: Dim(name, min=1) for name in ("batch", "height", "width")}
    dynamic_shapes = tuple(
        {index: dims[axis] for index, axis in DYNAMIC_AXES[name].items()}
        for name in interface.inputs
    )
    example = tuple(interface.inputs.values())
    wrapper = (_SingleInput if len(example) == 1 else _TupleOutput)(model)
    program = torch.export.export(wrapper, example, dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:
        # It contains local source paths.
        node.meta.pop("stack_trace", None)
    return program


def serialize_model(model: nn.Module, interface: Interface) -> bytes:
    """Serialize `model` with the signature `interface`."""
    buffer, program = io.BytesIO(), capture_program(model, interface)
    remove_device_references(program)
    with warnings.catch_warnings():
        # torch takes the detector's channels-last weights for views. They are saved whole.
        warnings.filterwarnings("ignore", "No complete tensor found")
        torch.export.save(program, buffer, extra_files=interface.extra_files)
    return buffer.getvalue()


def load_runner(content: bytes) -> Runner:
    """Load the serialized program `content`. This can execute code in it."""
    return torch.export.load(io.BytesIO(content)).module()


def format_load_example(path: str) -> str:
    """Return the lines that load the file at `path`."""
    return f"""Load it in Python:
    import torch
    model = torch.export.load({path!r}).module()  # Append .to("cuda") for a GPU."""
