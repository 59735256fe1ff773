"""The shipped model, on real photos. Loading it fetches its backbone's public weights."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ageflow
from ageflow import render
from ageflow.data.photos import list_images
from ageflow.evaluation.evaluate import evaluate
from ageflow.locate.detector import Detector
from ageflow.model.storage import SHIPPED
from ageflow.training.config import make_config
from ageflow.training.loading import load_data


@pytest.fixture(scope="module")
def shipped(real_data):
    return ageflow.load()


@pytest.fixture(scope="module")
def detector(detector_weights):
    return Detector(weights=detector_weights)


def compute_metrics(path, detector, *overrides):
    config = make_config("trained.model=shipped", *overrides)
    config.detector.weights = str(detector.weights)
    return evaluate(load_data(path, config), config).metrics


def test_weights_stay_under_size_limit():
    assert 0 < sum(path.stat().st_size for path in SHIPPED.parent.glob("*.safetensors")) < 25e6


def test_london_set_metrics_match_model_card(real_data, detector):
    metrics = compute_metrics(real_data / "london", detector)
    assert metrics["answered"] == 1
    assert metrics["mae"] == pytest.approx(5.66, abs=0.1)
    assert metrics["coverage"] >= 0.8


def test_evaluate_refuses_training_images(real_data, detector, tmp_path):
    for photo in sorted((real_data / "utkface/train").glob("30_0_0_*"))[:5]:
        photo.copy_into(tmp_path)
    with pytest.raises(ageflow.AgeflowError, match="trained on"):
        compute_metrics(tmp_path, detector)


def test_predict_gives_no_age_for_non_faces(shipped, detector, real_data):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), dtype=np.uint8)
    photos = [real_data / "detector/dog_face.png", Image.new("L", (300, 300), 128), noise]
    for each_detector in (detector, Detector(one_face=True)):
        assert [row["age"] for row in shipped.predict(photos, detector=each_detector)] == [None] * 3


def test_aged_moves_estimate_of_unannotated_photo(shipped, detector, real_data):
    face = render.find_sitter(shipped, next(list_images(real_data / "london")), detector=detector)
    assert np.array_equal(render.aged(shipped, face, face.age), face.photo)
    images = [render.aged(shipped, face, age) for age in (10, 55)]
    young, old = shipped.predict(images, detector=detector)
    assert young["age"] + 2 < face.age < old["age"] - 2


def test_only_hashes_have_a_row_per_training_image(shipped):
    photos = shipped.metadata["photos"]
    long_tensors = [
        tensor
        for tensor in shipped.state_dict().values()
        if photos // 2 < max(tensor.shape, default=0)
    ]
    assert {tensor.dtype for tensor in long_tensors} == {torch.long}


def test_landmarks_command_needs_no_download(cli, real_data, detector_weights, monkeypatch):
    monkeypatch.delattr("ageflow.features.backbone.load_pretrained_network")
    photo, options = real_data / "london/001_03.jpg", ("--detector-weights", detector_weights)
    result = cli("landmarks", *options, "--out", "points", photo)
    assert (result.code, result.err) == (0, "")
    assert "n_points: 68" in Path("points/001_03.pts").read_text()
