import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch

from ageflow.cli.main import run
from ageflow.data.landmarks import write_landmarks
from ageflow.data.synthetic import synthetic_faces
from ageflow.model.storage import save_model
from ageflow.training.config import make_config
from ageflow.training.train import train


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def config():
    """Returns a factory of configs with small textures, which fit quickly."""
    return lambda *overrides: make_config("texture.size=32", "trainer.accelerator=cpu", *overrides)


@pytest.fixture(scope="session")
def faces():
    return synthetic_faces(people=12, photos_per_person=8)


@pytest.fixture(scope="session")
def model(faces, config):
    return train(faces, config("experiment=sam"))


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(model, path)
    return path


@pytest.fixture(scope="session")
def fgnet_template(faces, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fgnet")
    (directory / "images").mkdir()
    for face in faces:
        face.photo.save(directory / "images" / face.name)
        write_landmarks(
            directory / "points" / f"{Path(face.name).stem.lower()}.pts", [(None, face.landmarks)]
        )
    rows = sorted({f"{face.subject},{face.gender}\n" for face in faces})
    (directory / "gender.csv").write_text("subject,gender\n" + "".join(rows))
    return directory


@pytest.fixture
def fgnet(fgnet_template, tmp_path):
    """The synthetic faces in FG-NET's layout, in a directory that the test may modify."""
    return Path(shutil.copytree(fgnet_template, tmp_path / "fgnet"))


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. `evaluate` and `train` get small textures."""

    def run_command(name, *arguments):
        overrides = ["texture.size=32"] if name in {"evaluate", "train"} else []
        code = run([name, *map(str, arguments), *overrides])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run_command


@pytest.fixture(scope="session")
def real_data():
    if "AGEFLOW_DATA" not in os.environ:
        pytest.skip("AGEFLOW_DATA does not name a directory of real data")
    return Path(os.environ["AGEFLOW_DATA"])


@pytest.fixture(scope="session")
def detector_weights(real_data):
    return real_data / "detector/yunet_final.pth"


@pytest.fixture(scope="session")
def _small_landmarkers():
    """A landmarker learns from fewer initial shapes, so that a fit takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ageflow.locate.cascade._SAMPLES", 1200)
        patch.setattr("ageflow.locate.cascade._MAX_DESCRIBED", 18)
        yield


@pytest.fixture(scope="session")
def landmarker_model(faces, config, _small_landmarkers):
    """A model that finds the synthetic faces' landmarks."""
    return train(faces, config("experiment=sam", "landmarker=train", "detector.one_face=true"))


@pytest.fixture(scope="session")
def landmarker_model_file(landmarker_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("landmarker_model") / "model.safetensors"
    save_model(landmarker_model, path)
    return path


@pytest.fixture(scope="session")
def unseen_faces():
    """Subjects that no shared model was trained on."""
    return synthetic_faces(people=12, photos_per_person=5, seed=1)


@pytest.fixture
def image_directory(unseen_faces, tmp_path):
    """The images of `unseen_faces` under FG-NET's file names, with no landmarks."""
    (directory := tmp_path / "album").mkdir()
    for face in unseen_faces:
        face.photo.save(directory / face.name)
    return directory


@pytest.fixture
def tiny_network(monkeypatch):
    """Overrides for a backbone with seeded random weights, which needs no download."""

    def create_network(name, revision, size):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            network = timm.create_model("test_vit", img_size=size, num_classes=0, depth=2)
        return network.eval().requires_grad_(False)

    monkeypatch.setattr("ageflow.features.backbone.load_pretrained_network", create_network)
    return ["features=backbone", "features.backbone.size=48", "features.backbone.span=1.3"]
