"""The model file: safetensors with a JSON header. It holds no code, image or file name."""

import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ageflow.appearance.front_end import FrontEnd
from ageflow.config.validation import Settings
from ageflow.errors import AgeflowError, add_error_context
from ageflow.estimators import ESTIMATORS
from ageflow.estimators.calibration import Calibration
from ageflow.features.base import FEATURES, Feature
from ageflow.features.custom import build_feature
from ageflow.model.face_model import FaceModel
from ageflow.model.metadata import ModelMetadata
from ageflow.model.spec import PipelineSpec
from ageflow.plugins import AllowImport, check_import
from ageflow.utils.files import write_atomically

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("shipped.safetensors")
SHIPPED_APPEARANCE = SHIPPED.with_stem("shipped_appearance")
_HEADER_KEY = "ageflow"


class _Header(TypedDict):
    format_version: int
    front_end: dict[str, Any]
    features: dict[str, Settings]
    coverage: float
    recipes: list[dict[str, Any]]
    metadata: ModelMetadata
    aliases: NotRequired[dict[str, str]]  # Omitted tensors, and the stored ones that they equal.


def save_model(model: FaceModel, path: Path) -> None:
    """Write `model` to `path` atomically."""
    header = _Header(
        format_version=FORMAT_VERSION,
        front_end=model.front_end.settings,
        features={name: each.settings for name, each in model.get_named_features().items()},
        coverage=model.calibration.coverage,
        recipes=[asdict(spec) for spec in model.recipes],
        metadata=model.metadata,
    )
    tensors = {name: _compact_tensor(tensor) for name, tensor in get_stored_state(model).items()}
    # A fine-tuned backbone usually has the model's fingerprints, which take 32 bytes per image.
    for name in model.features:
        key = f"features.{name}.trained_on"
        if key in tensors and len(tensors[key]) and tensors[key].equal(tensors["trained_on"]):
            header.setdefault("aliases", {})[key] = "trained_on"
            del tensors[key]
    write_atomically(path, safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header)}))


def get_stored_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `module` without the weights that its features fetch."""
    state = module.state_dict()
    for path, feature in module.named_modules():
        if isinstance(feature, Feature):
            for key in feature.state_dict().keys() - feature.get_stored_state().keys():
                del state[f"{path}.{key}".lstrip(".")]
    return state


def _compact_tensor(tensor: Tensor) -> Tensor:
    """Convert `tensor` to half precision if that is lossless."""
    tensor = tensor.cpu().contiguous()
    lossless = tensor.dtype == torch.float32 and tensor.half().float().equal(tensor)
    return tensor.half() if lossless else tensor


def load_model(
    name: str | PathLike[str] | None, *, networks: bool = True, allow_import: AllowImport = False
) -> FaceModel:
    """Load a model onto the CPU, in evaluation mode.

    Args:
        name: A model file, or `shipped`. None is `shipped`.
        networks: Fetch the features' pretrained weights. Without them only the landmarker works.
        allow_import: The modules whose classes the file may name, or True for all.
    """
    path = SHIPPED if name is None or str(name) == "shipped" else Path(name).expanduser()
    with add_error_context(path):
        header, tensors = _read_model_file(path)
        try:
            model = _build_model(json.loads(header), tensors, allow_import)
            if networks:
                for feature in model.get_feature_extractors():
                    feature.fetch_weights()
            if networks or not model.features:
                # One forward pass verifies that the tensors' shapes are consistent.
                model(torch.zeros(1, 3, 2, 2), model.front_end.reference[None])
        except AgeflowError:
            raise
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            raise AgeflowError("is damaged: its tensors and metadata do not agree") from error
    return model


def _read_model_file(path: Path) -> tuple[str, dict[str, Tensor]]:
    if path.is_dir():
        raise AgeflowError("is a directory: name the model.safetensors in it")
    path.open("rb").close()  # Raises the system's own error for a missing or unreadable file.
    try:
        with safe_open(path, "pt") as file:
            if _HEADER_KEY not in (metadata := file.metadata() or {}):
                raise AgeflowError("is a safetensors file, but not an ageflow model")
            # Copies outlive the file, which is memory-mapped and may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise AgeflowError("is not a model file, or is truncated") from error
    for name, tensor in tensors.items():
        if tensor.dtype in {torch.float16, torch.bfloat16}:
            tensors[name] = tensor.float()
        if tensor.is_floating_point() and tensors[name].isnan().any():
            raise AgeflowError(f"is damaged: {name} contains NaN")
    return metadata[_HEADER_KEY], tensors


def _build_model(
    header: _Header, tensors: dict[str, Tensor], allow_import: AllowImport
) -> FaceModel:
    if (version := header["format_version"]) > FORMAT_VERSION:
        raise AgeflowError(
            f"has format version {version}, and this ageflow reads {FORMAT_VERSION}: upgrade it"
        )
    specs = [PipelineSpec(**arguments) for arguments in header["recipes"]]
    for spec in specs:
        check_import(spec.estimator, ESTIMATORS[spec.label], allow_import)
    for settings in header["features"].values():
        check_import(settings, FEATURES, allow_import)
    features = {
        name: build_feature(f"features.{name}", settings)
        for name, settings in header["features"].items()
    }
    model = FaceModel(FrontEnd(**header["front_end"]), features, specs, header["metadata"])
    model.calibration = Calibration(coverage=header["coverage"])
    tensors |= {name: tensors[source] for name, source in header.get("aliases", {}).items()}
    model.load_state_dict(tensors, assign=True)
    return model.eval()
