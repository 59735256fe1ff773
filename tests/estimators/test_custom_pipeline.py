"""The modules of docs/extending.md, through training, cross-validation, files and export."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch

import ageflow
from ageflow.errors import AgeflowError
from ageflow.estimators import ESTIMATORS
from ageflow.model.storage import load_model, save_model
from ageflow.training.finetuning.parameters import TrainableTensors

PAGE = Path(__file__).parents[2] / "docs/extending.md"
KNN = "estimator=custom", "estimator._target_=knn.NearestNeighbors"


@pytest.fixture(autouse=True)
def module_file(tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (path := tmp_path / "knn.py").write_text("\n".join(e for e in examples if "nn.Module" in e))
    monkeypatch.syspath_prepend(tmp_path)
    yield path
    sys.modules.pop("knn", None)


def predict_ages(model, faces):
    rows = model.predict([face.photo for face in faces], [face.landmarks for face in faces])
    return torch.tensor([row["age"] for row in rows])


@pytest.mark.parametrize("class_name", ["NearestNeighbors", "Perceptron"])
def test_cross_validation_beats_median_with_custom_estimators(faces, config, class_name):
    overrides = [f"{key}._target_=knn.{class_name}" for key in ("estimator", "gender.estimator")]
    overrides += ["estimator=custom", "gender=custom", "protocol=two_fold"]
    overrides += ["appearance.components=3", "calibration.enabled=false"]
    metrics = ageflow.evaluate(faces, config("experiment=sam", *overrides)).metrics
    ages = torch.tensor([face.age for face in faces])
    assert metrics["mae"] < (ages - ages.median()).abs().float().mean() / 2
    assert metrics["gender_accuracy"] > 0.7


@pytest.mark.parametrize(
    "overrides",
    [
        [*KNN, "+estimator.k=[3,5]", "hierarchy=age", "hierarchy.overlap=5", "hierarchy.trust=0.5"],
        [
            *["estimator=custom", "estimator._target_=knn.Perceptron"],
            *["+estimator._optimizer_.epochs=20", "features=custom"],
            *["features.custom._target_=knn.Thumbnail", "+features.custom._view_.size=32"],
        ],
    ],
    ids=["neighbors_in_hierarchy", "perceptron_with_feature"],
)
def test_custom_model_loads_only_when_allowed_and_exports(faces, unseen_faces, config, overrides):
    model = ageflow.train(faces, config("experiment=sam", "gender=none", *overrides))
    save_model(model, path := Path("model.safetensors"))
    del sys.modules["knn"]
    with pytest.raises(AgeflowError, match="--allow-import knn"):
        load_model(path)
    assert "knn" not in sys.modules
    loaded = load_model(path, allow_import="knn")
    assert predict_ages(loaded, unseen_faces[:8]).equal(predict_ages(model, unseen_faces[:8]))
    assert not any(parameter.requires_grad for parameter in loaded.parameters())
    assert loaded.calibration.ends.numel() == 2
    assert ageflow.export(loaded, "model.pt") < 1e-3


def test_config_file_selects_custom_estimator(faces):
    Path("my_conf/estimator").mkdir(parents=True)
    Path("my_conf/estimator/knn.yaml").write_text(
        re.search(r"(?s)```yaml(.*?)```", PAGE.read_text())[1]
    )
    settings = ageflow.make_config("estimator=knn", "texture.size=32", config_dir="my_conf")
    assert ageflow.train(faces, settings).age.instances[0].k == 9


def test_registered_class_is_selected_by_name_and_loads(faces, config, monkeypatch):
    factories = ESTIMATORS["age"]._discover_factories()
    monkeypatch.setitem(factories, "neighbors", importlib.import_module("knn").NearestNeighbors)
    model = ageflow.train(faces, config("estimator=neighbors", "+estimator.k=2", "gender=none"))
    save_model(model, path := Path("model.safetensors"))
    assert ageflow.load(path).age.instances[0].k == 2


def test_finetuning_trains_custom_estimator(faces, config):
    overrides = ["estimator=custom", "estimator._target_=knn.Perceptron", "gender=none"]
    model = ageflow.train(faces, config(*overrides, "+estimator._optimizer_.epochs=1"))
    trainable = TrainableTensors(model, config("tuning=end_to_end").tuning)
    assert "age.instances.0.layers.0.weight" in trainable.hyperparameters
    assert all(parameter.requires_grad for parameter in model.age.parameters())
    trainable.freeze_tensors()
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_edited_feature_is_not_read_from_cache(faces, config, module_file):
    overrides = "features=custom", "features.custom._target_=knn.Thumbnail", "appearance=none"
    settings = config(*overrides, "gender=none", "+features.custom._view_.size=16")
    before = ageflow.train(faces, settings).encoders[0].blocks[0].subspace.mean
    module_file.write_text(module_file.read_text().replace("self.pool(views)", "self.pool(-views)"))
    importlib.reload(sys.modules["knn"])
    after = ageflow.train(faces, settings).encoders[0].blocks[0].subspace.mean
    torch.testing.assert_close(after, -before)
