"""`ageflow download`."""

import argparse

from huggingface_hub.constants import HF_HUB_CACHE

from ageflow.locate.weights import download_yunet
from ageflow.model.storage import load_model


def run(options: argparse.Namespace) -> int:
    """Fill the caches that `options.model`, or the shipped model, reads. Return the exit code."""
    load_model(options.model)
    print(f"Backbones: {HF_HUB_CACHE}")
    print(f"Face detector: {download_yunet()}")
    return 0
