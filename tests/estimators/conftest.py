import sys

import pytest

USER_MODULES = """
import torch
from torch import nn


class NearestNeighbors(nn.Module):
    def __init__(self, k=5):
        super().__init__()
        self.k = k

    def fit(self, codes, targets):
        self.codes, self.targets = codes, targets

    def forward(self, codes):
        indices = torch.cdist(codes, self.codes).topk(self.k, largest=False).indices
        return self.targets[indices].mean(dim=1)


class Perceptron(nn.Module):
    def __init__(self, width=8, output_count=1):
        super().__init__()
        layers = nn.LazyLinear(width), nn.Tanh(), nn.Linear(width, output_count)
        self.network = nn.Sequential(*layers)

    def forward(self, codes):
        return self.network(codes)


class FloatMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = 0.0

    def fit(self, codes, targets):
        self.mean = targets.mean().item()

    def forward(self, codes):
        return torch.full_like(codes[:, 0], self.mean)
"""


@pytest.fixture
def user_package(tmp_path, monkeypatch):
    """Makes `user_modules` importable, without importing it. Yields its directory."""
    (directory := tmp_path / "site").mkdir()
    (directory / "user_modules.py").write_text(USER_MODULES)
    monkeypatch.syspath_prepend(directory)
    yield directory
    sys.modules.pop("user_modules", None)
