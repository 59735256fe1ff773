from functools import partial

import pytest
import torch

from ageflow.estimators import MLP, SOM
from ageflow.estimators.epochs import run_epochs
from ageflow.utils.curves import CurveRecorder, use_curve_recorder

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def problem():
    codes = torch.randn(200, 4).double()
    return codes, (30 + 8 * codes[:, 0] + torch.randn(200)).round()


def fit_with_curves(estimator, *arguments):
    with use_curve_recorder(recorder := CurveRecorder()):
        estimator.fit(*arguments)
    return recorder.compute_means()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("epochs", [0, 1, 5])
def test_run_epochs_runs_each_step_once_with_its_arguments(device, epochs):
    state, increments = torch.zeros(2, device=device), torch.arange(1.0, epochs + 1, device=device)
    losses = run_epochs(lambda step: state.add_(step) * 2, zip(increments), state, epochs)
    torch.testing.assert_close(losses, 2 * increments.cumsum(0).expand(2, -1))
    assert state.tolist() == [epochs * (epochs + 1) / 2] * 2


def test_mlp_curve_is_training_error_averaged_over_nonempty_problems(problem):
    codes, ages = problem
    sample_mask = torch.tensor([[True], [False]]).expand(2, 200)
    curves = fit_with_curves(MLP(epochs=21), codes, ages, sample_mask)
    errors = (MLP(epochs=20).fit(codes, ages)(codes) - ages) / (ages.max() - ages.min())
    assert curves[20]["mlp/loss"] == pytest.approx(float(errors.square().mean()), rel=1e-4)
    assert curves[20]["mlp/loss"] < curves[0]["mlp/loss"] / 2


def test_som_curves_end_at_quantization_error_and_decrease(problem):
    codes, ages = problem
    curves = fit_with_curves(SOM(grid_size=5, epochs=200, lvq_epochs=10), codes, ages)
    som = SOM(grid_size=5, epochs=200, lvq_epochs=0).fit(codes, ages)
    expected = torch.cdist((codes - som.mean) / som.scale, som.units).amin(dim=1).square().mean()
    assert curves[199]["som/quantization_error"] == pytest.approx(float(expected), rel=0.02)
    assert curves[9]["som/lvq_loss"] < curves[0]["som/lvq_loss"]


@requires_cuda
@pytest.mark.parametrize("create_estimator", [MLP, partial(SOM, grid_size=5, soft=True)])
def test_cuda_graph_training_matches_cpu(problem, create_estimator):
    arguments = *problem, torch.arange(200) % 3 != torch.arange(3)[:, None]
    on_cpu, on_cuda = create_estimator(), create_estimator()
    expected_curves = fit_with_curves(on_cpu, *arguments)
    actual_curves = fit_with_curves(on_cuda, *(tensor.cuda() for tensor in arguments))
    # Rounding can change a sample's best matching unit, after which two maps differ slightly.
    assert (on_cuda(problem[0].cuda()).cpu() - on_cpu(problem[0])).abs().mean() < 0.3
    for step, expected in expected_curves.items():
        assert actual_curves[step] == pytest.approx(expected, rel=0.03)
