"""Each job on a second device against the CPU: a simulated one always, and CUDA if there is any."""

import copy

import pytest
import torch

from ageflow.evaluation.evaluate import evaluate
from ageflow.locate.detector import Detector
from ageflow.training.adaptation import adapt
from ageflow.training.train import train

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

OVERRIDES = [
    "experiment=sam appearance.components=[4,8]",
    "appearance=aam estimator=distance hierarchy=both texture.colour=true",
    "appearance=aam estimator=mlp estimator.epochs=10 hierarchy=age",
    "appearance=aam estimator=som estimator.epochs=5 estimator.lvq_epochs=3 estimator.grid_size=4",
    "experiment=detail appearance.components=20 features.detail.cells=4",
    "appearance=none features=detail features.detail.cells=4 estimator=distribution gender=ridge",
]


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=needs_cuda)])
def run_on_both(request, config):
    """Return the results of `job(config, device)` on the CPU and on the second device."""

    def run_on_devices(job, *overrides):
        overrides = *overrides, "cache.enabled=false"
        expected = job(config(*overrides), "cpu")
        if request.param == "cuda":
            return expected, job(config(*overrides, "trainer.accelerator=gpu"), "cuda")
        return expected, job(config(*overrides), request.getfixturevalue("simulated_gpu").device)

    return run_on_devices


def predict_rows(model, device, faces, *, annotated=True):
    photos, points = [face.photo for face in faces], [face.landmarks for face in faces]
    model = copy.deepcopy(model).to(device)
    return model.predict(
        photos, points if annotated else None, detector=Detector(one_face=True), threshold=18
    )


def assert_rows_match(expected, actual, tolerance=0.02):
    assert any(row["age"] for row in expected)
    assert actual == [pytest.approx(row, abs=tolerance) for row in expected]


@pytest.mark.parametrize("overrides", OVERRIDES)
def test_train_and_predict_match_cpu(run_on_both, faces, unseen_faces, overrides):
    def run_job(config, device):
        return predict_rows(train(faces[::2], config), device, unseen_faces[:4])

    assert_rows_match(*run_on_both(run_job, *overrides.split()))


def test_backbone_matches_cpu(run_on_both, faces, unseen_faces, tiny_network):
    def run_job(config, device):
        return predict_rows(train(faces[::2], config), device, unseen_faces[:4])

    assert_rows_match(*run_on_both(run_job, "estimator=kernel_ridge", *tiny_network))


@pytest.mark.parametrize(
    "overrides", ["experiment=sam", "experiment=aam", "estimator=kernel_ridge"]
)
def test_evaluate_matches_cpu(run_on_both, faces, overrides):
    def run_job(config, device):
        return evaluate(faces, config).predictions

    assert_rows_match(
        *run_on_both(run_job, overrides, "protocol=lopo", "calibration.in_evaluate=true")
    )


def test_adapt_matches_cpu(run_on_both, model, unseen_faces):
    def run_job(config, device):
        return predict_rows(adapt(model, unseen_faces, config), device, unseen_faces[:4])

    assert_rows_match(*run_on_both(run_job, "trained.refit_heads=true"))


@pytest.mark.usefixtures("_small_landmarkers")
def test_landmarker_matches_cpu(run_on_both, faces, unseen_faces, monkeypatch):
    monkeypatch.setattr("ageflow.locate.cascade._SAMPLES", 300)

    def run_job(config, device):
        return predict_rows(train(faces[::3], config), device, unseen_faces[:4], annotated=False)

    assert_rows_match(
        *run_on_both(run_job, "landmarker=train", "detector.one_face=true"), tolerance=1
    )


@needs_cuda
@pytest.mark.parametrize("precision", ["full", "mixed"])
def test_finetuning_matches_cpu(faces, config, tiny_network, precision):
    settings = "tuning=end_to_end", "tuning.epochs=2", f"tuning.precision={precision}"
    expected, actual = (
        train(faces, config(*settings, *tiny_network, f"trainer.accelerator={name}")).metadata[
            "tuning"
        ]["held_out_errors"]
        for name in ("cpu", "gpu")
    )
    assert actual == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("estimator", ["mlp", "som"])
def test_wait_count_is_independent_of_epochs(faces, config, simulated_gpu, estimator):
    def count_waits(epochs):
        settings = f"estimator={estimator}", f"estimator.epochs={epochs}", "cache.enabled=false"
        return simulated_gpu.count_waits(
            train, faces[::2], config("appearance=aam", "gender=none", *settings)
        )

    assert 0 < count_waits(3) == count_waits(9)


def test_simulated_device_rejects_mixed_devices(simulated_gpu):
    moved = torch.ones(3).to(simulated_gpu.device)
    assert (moved + torch.ones_like(moved)).cpu().numpy().sum() == 6
    with pytest.raises(AssertionError, match="two devices"):
        moved + torch.ones(3)
