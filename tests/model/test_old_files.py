"""Files of each released format must load with the same outputs. Never regenerate them."""

import json
from pathlib import Path

import pytest
import torch

import ageflow
from ageflow.model.storage import SHIPPED

FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")
FORMAT_1_OUTPUTS = json.loads((FORMAT_1_DIRECTORY / "outputs.json").read_text())
SHIPPED_OUTPUTS = json.loads(Path(__file__).with_name("shipped_outputs.json").read_text())


def compute_outputs(model):
    """Run `model` on a sinusoidal pattern, which unlike the synthetic faces never changes."""
    line, period = torch.arange(80.0), torch.arange(1.0, 7).view(2, 3, 1, 1)
    images = 0.5 + 0.4 * (line / (3 + period)).sin() * (line[:, None] / (11 - period)).cos()
    shape = model.front_end.reference / model.front_end.reference.abs().max()
    landmarks = 40 + shape * torch.tensor([[[30.0, 30.0]], [[29.0, 31.0]]])
    outputs = model(images, landmarks)._asdict()
    if model.landmarker is not None:
        shapes = model.landmarker(images[:, :1], landmarks[:, None])
        outputs["landmarks"] = shapes[:, 0, ::17]
        outputs["likeness"] = model.landmarker.compute_likeness(images[:, :1], shapes)
    return {name: values.flatten().tolist() for name, values in outputs.items()}


def assert_outputs_match(path, expected):
    actual = compute_outputs(ageflow.load(path))
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values, abs=2e-3), name


@pytest.mark.parametrize("name", FORMAT_1_OUTPUTS)
def test_format_1_file_reproduces_outputs(name):
    assert_outputs_match(FORMAT_1_DIRECTORY / f"{name}.safetensors", FORMAT_1_OUTPUTS[name])


@pytest.mark.parametrize("name", SHIPPED_OUTPUTS)
def test_shipped_file_reproduces_outputs(name):
    assert_outputs_match(SHIPPED.with_stem(name), SHIPPED_OUTPUTS[name])
