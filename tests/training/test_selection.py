import pytest

from ageflow.evaluation.evaluate import evaluate
from ageflow.training.train import train

MLP = ["estimator=mlp", "estimator.epochs=60", "gender=none"]


def test_batched_selection_matches_separate_cross_validations(faces, config):
    grid = [(units, rate, trust) for units in (2, 9) for rate in (0.001, 0.2) for trust in (0.1, 1)]

    def build_config(units, rate, trust):
        overrides = f"estimator.hidden_units={units}", f"estimator.learning_rate={rate}"
        return config(
            *MLP, *overrides, "hierarchy=age", "hierarchy.overlap=3", f"hierarchy.trust={trust}"
        )

    best = min(grid, key=lambda point: evaluate(faces, build_config(*point)).metrics["mae"])
    (spec,) = train(faces, build_config("[2,9]", "[0.001,0.2]", "[0.1,1]")).recipes
    selected = spec.estimator | spec.hierarchy
    assert (selected["hidden_units"], selected["learning_rate"], selected["trust"]) == best


def test_selection_rejects_diverging_candidate(faces, config):
    (spec,) = train(faces, config(*MLP, "estimator.learning_rate=[500,0.2]")).recipes
    assert spec.estimator["learning_rate"] == 0.2


def test_repeats_match_separate_seeds(faces, config):
    settings = [*MLP, "protocol=two_fold", "estimator.hidden_units=[3,8]"]
    batched = evaluate(faces, config(*settings, "seed=3", "repeats=2")).metrics
    separate = [
        evaluate(faces, config(*settings, f"seed={seed}")).metrics["mae"] for seed in (3, 4)
    ]
    assert [each["mae"] for each in batched["by_seed"]] == pytest.approx(separate, abs=1e-4)
    assert batched["mae"] == pytest.approx(sum(separate) / 2, abs=1e-4)
    assert batched["mae_spread"] == pytest.approx(abs(separate[0] - separate[1]) / 2**0.5, abs=1e-4)
