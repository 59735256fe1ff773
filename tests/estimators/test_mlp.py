import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPRegressor

from ageflow.errors import AgeflowError
from ageflow.estimators.mlp import MLP


@pytest.fixture
def problem():
    codes = torch.randn(90, 5).double()
    codes = (codes - codes.mean(dim=0)) / codes.std(dim=0, correction=0)
    ages = codes[:, 0] + codes[:, 1].abs() + 0.3 * torch.randn(90)
    return codes, 40 * (ages - ages.min()) / (ages.max() - ages.min())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_mlp_matches_scikit_learn_from_same_initial_weights(problem):
    codes, ages = problem
    initial = MLP(epochs=0).fit(codes, ages)

    class ReferenceMLP(MLPRegressor):
        def _init_coef(self, fan_in, fan_out, dtype):
            if fan_out == 1:
                return initial.weights.numpy() / 40, initial.offset[0].numpy() / 40
            return initial.hidden_weights.numpy().copy(), initial.hidden_offsets[0].numpy().copy()

    reference = ReferenceMLP(
        hidden_layer_sizes=(15,),
        activation="tanh",
        solver="sgd",
        alpha=1.0,
        learning_rate_init=0.2,
        momentum=0.7,
        nesterovs_momentum=False,
        max_iter=80,
        n_iter_no_change=80,
    ).fit(codes.numpy(), ages.numpy() / 40)
    expected = (40 * reference.predict(codes.numpy())).clip(0)
    np.testing.assert_allclose(MLP(epochs=80).fit(codes, ages)(codes), expected, atol=1e-3)


def test_mlp_batched_hyperparameters_match_separate_fits(problem):
    settings = {"hidden_units": [3, 20], "learning_rate": [0.1, 0.3], "seed": [5, 6]}
    batched = MLP(epochs=60).set_batched_hyperparameters(
        **{name: torch.tensor(pair) for name, pair in settings.items()}
    )
    for index, actual in enumerate(batched.fit(*problem)(problem[0])):
        separate = MLP(epochs=60, **{name: pair[index] for name, pair in settings.items()})
        torch.testing.assert_close(actual, separate.fit(*problem)(problem[0]), atol=1e-3, rtol=0)


def test_mlp_seed_determines_weights(problem):
    first, again, other = (MLP(seed=seed, epochs=5).fit(*problem).weights for seed in (1, 1, 2))
    assert first.equal(again)
    assert not first.equal(other)


@pytest.mark.parametrize("learning_rate", [3, 1e6])
def test_mlp_raises_on_divergence(problem, learning_rate):
    with pytest.raises(AgeflowError, match="diverged"):
        MLP(learning_rate=learning_rate).fit(*problem)
