import errno
import json
import os

import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from torchvision.transforms.functional import to_tensor

import ageflow
from ageflow.estimators import ESTIMATORS, HIERARCHIES
from ageflow.model.storage import save_model
from ageflow.training.train import train


def test_load_model_reproduces_outputs(model, model_file, faces):
    inputs = torch.rand(1, 3, 150, 150), faces[0].landmarks[None]
    loaded = ageflow.load(model_file)
    torch.testing.assert_close(loaded(*inputs), model(*inputs), atol=0, rtol=0, equal_nan=True)
    assert loaded.metadata == model.metadata


def test_model_file_contains_no_image_name(model_file, faces):
    assert not any(face.name[:-4].encode() in model_file.read_bytes() for face in faces)


def test_save_model_keeps_existing_file_on_full_disk(model, tmp_path, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "model.safetensors"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(ageflow.AgeflowError, match=r"model\.safetensors: No space"):
        save_model(model, path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"


def edit_header(path, **changes):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["ageflow"]) | changes
    tensors = safetensors.torch.load_file(path)
    return safetensors.torch.save(tensors, {"ageflow": json.dumps(header)})


CORRUPTIONS = {
    "truncated": lambda path: path.read_bytes()[:-100],
    "not a model file": lambda path: b"\x80\x04cos\nsystem\n",
    "not an ageflow model": lambda path: safetensors.torch.save({"a": torch.ones(1)}),
    "format version 99": lambda path: edit_header(path, format_version=99),
    "damaged": lambda path: edit_header(path, recipes=[]),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_load_model_reports_invalid_file_in_one_line(model_file, tmp_path, cause):
    (path := tmp_path / "bad.safetensors").write_bytes(CORRUPTIONS[cause](model_file))
    with pytest.raises(ageflow.AgeflowError, match=rf"\A.*bad\.safetensors: .*{cause}.*\Z"):
        ageflow.load(path)


@pytest.mark.parametrize("hierarchy", HIERARCHIES)
@pytest.mark.parametrize("estimator", ESTIMATORS["age"])
def test_estimator_round_trips_through_model_file(faces, config, tmp_path, estimator, hierarchy):
    overrides = ["estimator.epochs=10"] if estimator in {"mlp", "som"} else []
    overrides += ["estimator.grid_size=4", "estimator.lvq_epochs=2"] if estimator == "som" else []
    settings = config(f"estimator={estimator}", f"hierarchy={hierarchy}", "gender=none", *overrides)
    model = train(faces, settings)
    save_model(model, tmp_path / "model.safetensors")
    loaded = ageflow.load(tmp_path / "model.safetensors")
    for face in faces[::20]:
        (row,) = loaded.predict([face.photo], [face.landmarks])
        expected = float(model(to_tensor(face.photo)[None], face.landmarks[None]).age)
        assert row["age"] == pytest.approx(expected, abs=0.01)
