from pathlib import Path

import pytest
import torch
from PIL import Image

import ageflow
from ageflow.data.batches import BatchRunner
from ageflow.data.landmarks import read_template_lines
from ageflow.inference.prediction import iterate_predictions
from ageflow.locate.detector import Detector
from ageflow.locate.scheme import TransferredLandmarker, load_scheme
from ageflow.locate.scheme_fitting import transfer_landmarker
from ageflow.model.storage import load_model, save_model
from ageflow.training.loading import load_data
from ageflow.training.train import train
from ageflow.utils.device import CPU


@pytest.fixture(scope="module")
def source():
    return load_model("shipped", networks=False).landmarker


def test_transfer_declines_faces_that_source_does_not_recognize(source, faces):
    assert transfer_landmarker(source, faces, BatchRunner(CPU), seed=0) is None


def test_webmorph_scheme_has_template_lines_and_survives_saving(source, model_file):
    model = ageflow.load(model_file)
    model.landmarker = landmarker = load_scheme("webmorph", source)
    assert (len(landmarker.mean), len(landmarker.get_lines())) == (189, 44)
    save_model(model, Path("a.safetensors"))
    inputs = torch.rand(1, 1, 240, 240), landmarker.mean[None, None] + 120
    assert ageflow.load("a.safetensors").landmarker(*inputs).equal(landmarker(*inputs))


def test_landmarks_command_writes_lines_and_lists_doubtful_fits(cli, faces):
    faces[0].photo.save("face.png")
    Image.new("L", (150, 150), 128).save("gray.png")
    options = "--scheme", "webmorph", "--format", "tem", "--one-face", "--out", "points"
    result = cli("landmarks", "face.png", "gray.png", *options)
    assert len(read_template_lines(Path("points/face.tem"))) == 44
    assert (
        result.out.index("Doubtful") < result.out.index("gray.png") < result.out.index("face.png")
    )


def test_transfer_fits_unseen_london_faces(real_data, detector_weights, config, monkeypatch):
    monkeypatch.setattr("ageflow.locate.scheme_fitting._VIEW_COUNT", 48)
    faces = [face for face in load_data(real_data / "london", config()).faces if face.age]
    settings = config("landmarker=train", "appearance.components=4", "gender=none")
    settings.detector.weights = str(detector_weights)
    model = train(faces[:12], settings)
    assert isinstance(model.landmarker, TransferredLandmarker)
    results = iterate_predictions(
        model, [f.photo for f in faces[-5:]], detector=Detector(weights=detector_weights), find=True
    )
    errors = [
        (result.face_results[0].landmarks - face.landmarks).norm(dim=1).mean()
        / (face.landmarks[0] - face.landmarks[1]).norm()
        for face, result in zip(faces[-5:], results, strict=True)
    ]
    assert sum(errors) / len(errors) < 0.055
