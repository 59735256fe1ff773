"""The TorchScript format.

torch 2.16 has no `torch.jit.script`, `save` or `load`. Only this module uses the TorchScript
API that remains.
"""

import io
import json
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ageflow.exporting.interface import Interface


class _Wrapper(torch.jit.ScriptModule):
    """A `ScriptModule` compiles its children when its constructor ends."""

    def __init__(self, model: nn.Module, inputs: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        names = ", ".join(inputs)
        self.define(f"def forward(self, {names}):\n    return self.model({names})\n")


def serialize_model(model: nn.Module, interface: Interface) -> bytes:
    """Serialize `model` with the signature `interface`."""
    with warnings.catch_warnings():
        # torch warns that this may break; the caller checks the result against the model.
        warnings.filterwarnings("ignore", ".*torch.jit.script", FutureWarning)
        compiled = _Wrapper(model, list(interface.inputs))
        return _strip_debug_records(compiled.save_to_buffer(_extra_files=interface.extra_files))


def _strip_debug_records(content: bytes) -> bytes:
    """Remove the debug records, which contain local source paths."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    return buffer.getvalue()


def load_runner(content: bytes) -> Any:
    """Load `content` as LibTorch's `torch::jit::load` does. This can execute code in it."""
    core: Any = torch._C
    return core.import_ir_module_from_buffer(
        core.CompilationUnit(), content, None, {}, False
    ).forward


def format_load_example(path: str) -> str:
    """Return the lines that load the file at `path`."""
    return f"""Load it in C++:
    auto model = torch::jit::load({json.dumps(path, ensure_ascii=False)});
or in Python with torch 2.15 or older:
    model = torch.jit.load({path!r})
torch 2.16 has no torch.jit.load: for that Python, export to a name that ends in .pt2 or .onnx."""
