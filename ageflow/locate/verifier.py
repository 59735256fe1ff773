"""A small network that scores whether landmarks of any scheme lie on a face."""

import math
import threading
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

VERIFIER_WEIGHTS = Path(__file__).with_name("verifier.safetensors")
PATCH_SIZE = 40

# The side of a patch, relative to the longer side of the landmarks' bounding box.
_PATCH_SPAN = 1.4
_CHANNEL_COUNTS = (3, 16, 32, 32, 48, 48)
_STRIDES = (2, 2, 1, 2, 1)
_CONTRAST_WINDOW = 7
_INITIALIZATION_LOCK = threading.Lock()


def crop_verification_patch(image: Image.Image, landmarks: Tensor) -> Tensor:
    """Crop the input of `LandmarkVerifier` around `(L, 2)` CPU `landmarks`. Thread-safe.

    Returns:
        `(2, PATCH_SIZE, PATCH_SIZE)` uint8: the grayscale crop, and a heat map of the landmarks.
    """
    points = landmarks.numpy(force=True) + np.float64(0.5)
    low, high = points.min(axis=0), points.max(axis=0)
    step = max(_PATCH_SPAN * float((high - low).max()) / PATCH_SIZE, 1e-3)
    origin = (low + high - step * PATCH_SIZE) / 2
    patch = np.zeros((2, PATCH_SIZE, PATCH_SIZE), np.uint8)

    (left, right), (top, bottom) = spans = [
        (max(math.ceil(-start / step), 0), min(math.floor((length - start) / step), PATCH_SIZE))
        for start, length in zip(origin.tolist(), image.size, strict=True)
    ]
    if left < right and top < bottom:
        box = (origin + step * np.transpose(spans)).clip(0, image.size).ravel().tolist()
        size = right - left, bottom - top
        crop = image.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=1.5)
        pixels = np.asarray(crop.convert("L"))
        patch[0] = pixels.mean()
        patch[0, top:bottom, left:right] = pixels

    offsets = ((points - origin) / step - 0.5).T[..., None] - np.arange(PATCH_SIZE)
    column_weights, row_weights = np.maximum(1 - np.abs(offsets), 0)
    patch[1] = 255 * np.minimum(row_weights.T @ column_weights, 1)
    return torch.from_numpy(patch)


class LandmarkVerifier(nn.Module):
    """Maps `(B, 2, S, S)` uint8 patches to the `(B,)` log-odds that the landmarks fit a face.

    It sees the landmarks as an unordered heat map, so it needs no knowledge of their scheme. The
    face must be within 45 degrees of upright. `scripts/build_verifier.py` trains it.
    """

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for (inputs, outputs), stride in zip(pairwise(_CHANNEL_COUNTS), _STRIDES, strict=True):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(_CHANNEL_COUNTS[-1] * (PATCH_SIZE // 8) ** 2, 1)
        indices = torch.arange(PATCH_SIZE)
        window = ((indices - indices[:, None]).abs() <= _CONTRAST_WINDOW // 2).float()
        self.blur = nn.Buffer(window / window.sum(dim=1, keepdim=True), persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        """See the class."""
        pixels, heat_map = patches.float().unbind(dim=1)
        pixels = nn.functional.layer_norm(pixels, pixels.shape[1:], eps=4.0)
        detail = pixels - self.blur @ pixels @ self.blur.T
        contrast = self.blur @ detail.abs() @ self.blur.T
        inputs = torch.stack([pixels, detail / (contrast + 0.1), heat_map / 64], dim=-1)
        logits: Tensor = self.classifier(self.features(inputs.permute(0, 3, 1, 2)).flatten(1))
        return logits.squeeze(1)


@cache
def load_verifier() -> LandmarkVerifier:
    """Return the shipped verifier, on the CPU."""
    # Initialization must not advance the caller's generator. The meta device would import sympy.
    with _INITIALIZATION_LOCK, torch.random.fork_rng(devices=[]):
        verifier = LandmarkVerifier()
    verifier.load_state_dict(safetensors.torch.load_file(VERIFIER_WEIGHTS))
    return verifier.eval().requires_grad_(False)
