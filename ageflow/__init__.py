"""Differentiable appearance models that estimate age and apparent gender from faces.

Throughout, points are `(x, y)` in 0-based pixel centers, and images are RGB. The names below are
imported on first use, so that `ageflow --help` does not import torch.
"""

import importlib
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING

import ageflow
from ageflow.errors import AgeflowError

_LAZY_MODULES = {
    "Detector": "ageflow.locate.detector",
    "FaceModel": "ageflow.model.face_model",
    "adapt": "ageflow.training.adaptation",
    "evaluate": "ageflow.evaluation.evaluate",
    "load_data": "ageflow.training.loading",
    "make_config": "ageflow.training.config",
    "train": "ageflow.training.train",
}

if TYPE_CHECKING:
    from ageflow.evaluation.evaluate import evaluate
    from ageflow.locate.detector import Detector
    from ageflow.model.face_model import FaceModel
    from ageflow.training.adaptation import adapt
    from ageflow.training.config import make_config
    from ageflow.training.loading import load_data
    from ageflow.training.train import train
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)


__all__ = [
    "AgeflowError",
    "Detector",
    "FaceModel",
    "adapt",
    "evaluate",
    "export",
    "load",
    "load_data",
    "make_config",
    "train",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# `ageflow.FaceModel` is resolved lazily when `inspect.signature` evaluates an annotation.
def load(
    path: str | PathLike[str] | None = None, *, allow_import: bool | str | Sequence[str] = False
) -> ageflow.FaceModel:
    """Load a model onto the CPU. No code in the file is run.

    Args:
        path: A file that `ageflow train` wrote, or `shipped`. None is `shipped`.
        allow_import: The modules that may be imported for classes that the file names, or True
            for any. Registered classes need no import.
    """
    from ageflow.model.storage import load_model

    return load_model(path, allow_import=allow_import)


def export(
    model: ageflow.FaceModel,
    path: str | PathLike[str],
    format: str | None = None,
    *,
    boxes: bool = False,
    photos: bool = False,
    detector: ageflow.Detector | None = None,
) -> float:
    """Write `model` as a file that runs without ageflow, after verifying the file against it.

    Args:
        model: The model to export.
        path: The output file.
        format: `torchscript`, `pt2` or `onnx`. By default the suffix of `path` selects one of the
            last two, and any other suffix the first.
        boxes: Include the landmarker, and take each face's box instead of its landmarks.
        photos: Include the detector too, and take one whole photo.
        detector: The detector that `photos` includes. None is the default one.

    Returns:
        The largest difference in any estimate between the file and the model.
    """
    from ageflow.exporting.export import export_model

    return export_model(model, path, format, boxes=boxes, photos=photos, detector=detector)
