"""Exporting a model to a file that runs without ageflow."""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import cast

import torch

from ageflow.config.validation import validate_choice
from ageflow.errors import AgeflowError
from ageflow.exporting.interface import Backend, Interface
from ageflow.exporting.verification import create_test_inputs, verify_export
from ageflow.exporting.wrappers import build_export_module, describe_conventions
from ageflow.locate.detector import Detector
from ageflow.model.face_model import FaceModel
from ageflow.utils.files import check_file_signature, replace_atomically

# Each is a module of this package, which is imported only when it is used.
FORMATS = ("torchscript", "pt2", "onnx")
_METADATA_FILE = "ageflow.json"


def infer_format(path: Path) -> str:
    """Return the format that the suffix of `path` selects."""
    return {".pt2": "pt2", ".onnx": "onnx"}.get(path.suffix.lower(), "torchscript")


def import_backend(format: str) -> Backend:
    """Import the module of `format`. A torch without TorchScript still serves the others."""
    validate_choice("format", format, dict.fromkeys(FORMATS))
    with _convert_exporter_errors(format):
        return cast(Backend, importlib.import_module(f"ageflow.exporting.{format}"))


@torch.no_grad()
def export_model(
    model: FaceModel,
    name: str | PathLike[str],
    format: str | None,
    *,
    boxes: bool = False,
    photos: bool = False,
    detector: Detector | None = None,
) -> float:
    """See `ageflow.export`."""
    path = Path(name).expanduser()
    backend = import_backend(format := format or infer_format(path))
    if path.suffix == ".safetensors":
        raise AgeflowError(f"{path}: names a trained model: choose a name such as model.pt")
    check_file_signature(path, _METADATA_FILE.encode(), "exported model")
    with replace_atomically(path) as temporary_path:
        module = build_export_module(model, boxes=boxes, photos=photos, detector=detector)
        mean_shape = model.front_end.reference.detach().cpu().float()
        inputs, *test_inputs = create_test_inputs(mean_shape, boxes=boxes, photos=photos)
        outputs = module(*inputs.values())._fields
        description = {
            "inputs": list(inputs),
            "outputs": outputs,
            "conventions": describe_conventions([*inputs, *outputs]),
            "mean_shape": mean_shape.tolist(),
        }
        metadata = json.dumps({**description, **model.metadata})
        interface = Interface(inputs, outputs, {_METADATA_FILE: metadata})
        with _convert_exporter_errors(format):
            content = backend.serialize_model(module, interface)
            temporary_path.write_bytes(content)
            return verify_export(backend.load_runner(content), module, test_inputs)


@contextmanager
def _convert_exporter_errors(format: str) -> Iterator[None]:
    """Convert any exporter error: they share no type, and some timm networks do raise one."""
    try:
        yield
    except AgeflowError, OSError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise AgeflowError(
            f"not written, because this model does not work as {format} ({cause}): "
            "try another format"
        ) from error
