"""Loading the face detector's pretrained weights."""

import pickle
from pathlib import Path

import torch
from kornia.core.download import hf_url
from kornia.models.yunet import YuNet

from ageflow.data.downloads import fetch_pinned_file
from ageflow.errors import AgeflowError, add_error_context
from ageflow.utils.files import check_file

WEIGHTS_VARIABLE = "AGEFLOW_DETECTOR_WEIGHTS"

_NAME = "yunet_final.pth"
_URLS = [hf_url("yunet", _NAME), f"https://github.com/kornia/data/raw/main/{_NAME}"]
_SHA256 = "ee0a3035c5cbfc9484a31332223c9fd9c0ddcdb7c46b6a19e558ed393b6f2c67"


def download_yunet() -> Path:
    """Return the weights in torch's hub cache, after downloading them if needed."""
    try:
        return fetch_pinned_file(_URLS, _SHA256, Path(torch.hub.get_dir(), "checkpoints", _NAME))
    except AgeflowError as error:
        raise AgeflowError(
            f"the face detector's weights could not be downloaded ({error}). Name a copy of "
            f"kornia's {_NAME} with --detector-weights FILE, the setting detector.weights or "
            f"{WEIGHTS_VARIABLE}. If each photo is one face, --one-face needs no detector."
        ) from error


def load_yunet(weights_path: Path | None) -> YuNet:
    """Return YuNet in evaluation mode, with the weights at `weights_path` or the download."""
    weights_path = weights_path or download_yunet()
    with add_error_context(weights_path):
        check_file(weights_path, limit_mb=10)
        network = YuNet("test", pretrained=False)
        try:
            network.load_state_dict(torch.load(weights_path, map_location="cpu", weights_only=True))
        except (
            pickle.UnpicklingError,
            RuntimeError,
            EOFError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise AgeflowError("is not kornia's yunet_final.pth") from error
    return network.eval()
