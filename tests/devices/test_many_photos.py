"""The solvers for large data sets, on a second device."""

import pytest
import torch

from ageflow.estimators.svm import LinearSVM
from ageflow.linalg.quantized import QuantizedMatrix
from ageflow.subspaces.pca import PCA
from ageflow.subspaces.pls import PLS
from ageflow.training.train import train
from ageflow.validation.duplicates import find_near_duplicates

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("appearance", "on_disk"), [("sam", False), ("aam", True)])
def test_train_matches_cpu(faces, config, monkeypatch, request, device, appearance, on_disk):
    def predict_ages(*overrides):
        settings = f"appearance={appearance}", "cache.enabled=false", "gender=none"
        model = train(faces, config(*settings, *overrides))
        rows = model.predict([f.photo for f in faces[:4]], [f.landmarks for f in faces[:4]])
        return [row[name] for row in rows for name in ("age", "age_high")]

    monkeypatch.setattr("ageflow.linalg.gram.MAX_SAMPLES", 90)
    monkeypatch.setattr("ageflow.validation.duplicates._MAX_COMPARED", 90)
    monkeypatch.setattr("ageflow.training.data_module.fits_in_memory", lambda *_: not on_disk)
    expected = predict_ages()
    if device == "simulated":
        request.getfixturevalue("simulated_gpu")
    actual = predict_ages(*["trainer.accelerator=gpu"] * (device == "cuda"))
    assert actual == pytest.approx(expected, abs=0.02)


def test_solver_loops_do_not_synchronize(simulated_gpu, monkeypatch):
    count_waits = simulated_gpu.count_waits
    monkeypatch.setattr("ageflow.validation.duplicates._MAX_COMPARED", 90)
    samples = torch.randn(600, 30, device=simulated_gpu.device)
    quantized = QuantizedMatrix.zeros(600, 30, simulated_gpu.device)
    assert count_waits(lambda: [quantized.__setitem__(row, samples[row]) for row in range(50)]) == 0
    assert count_waits(PLS(4).fit, quantized, samples[:, 0]) == 0
    assert count_waits(LinearSVM().fit, samples, samples[:, 0].sign()) == 0
    # Each copies its random numbers once, so that they are equal on all devices.
    assert count_waits(PCA(4).fit, quantized) == count_waits(find_near_duplicates, samples) == 1
