import csv
import json
from pathlib import Path

import pytest
import yaml

from ageflow.evaluation.evaluate import evaluate

QUICK = "--out", "s", "protocol=two_fold", "calibration.enabled=false"
OPTUNA = "-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=4"


def read_sweep_rows():
    return list(csv.DictReader(Path("s/sweep.csv").read_text().splitlines()))


def read_best_value():
    return yaml.safe_load(Path("s/optimization_results.yaml").read_text())["best_value"]


@pytest.mark.parametrize(
    ("name", "key"), [("mlp", "estimator.momentum"), ("som", "estimator.grid_size")]
)
def test_shipped_search_space_runs_and_is_reported(cli, fgnet, name, key):
    search = f"sweep={name}_optuna", "hydra.sweeper.n_trials=3", "estimator.epochs=5"
    assert cli("evaluate", "--data", fgnet, *QUICK, *search, "gender=none").code == 0
    rows = read_sweep_rows()
    assert len({row[key] for row in rows}) > 1
    assert read_best_value() == min(float(row["mae"]) for row in rows)


def test_optuna_maximizes_score_and_records_failed_trials(cli, fgnet):
    space = "hydra/sweeper/sampler=grid", "appearance.components=7,12,99", "gender=none"
    result = cli(
        "evaluate", "--data", fgnet, *QUICK, *OPTUNA, *space, "objective=cumulative_score.2"
    )
    assert result.code == 1
    rows = {row["appearance.components"]: row for row in read_sweep_rows()}
    assert "at most 16" in rows.pop("99")["status"]
    worst, best = sorted(float(row["objective_value"]) for row in rows.values())
    assert read_best_value() == best > worst
    assert cli("report", "s").code == 0


def test_optuna_reports_when_every_trial_fails(cli, fgnet):
    result = cli("evaluate", "--data", fgnet, *QUICK, *OPTUNA, "hierarchy=tall,wide")
    assert result.code == 1
    assert ["Could not find" in row["status"] for row in read_sweep_rows()] == [True] * 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*OPTUNA, "seed=0,1", "objective=rmse"), "objective=rmse: the job has no such metric"),
        ((*OPTUNA, "seed=0,1", "hydra.sweeper.direction=maximize"), "must be minimize"),
        (("-m", "seed=interval(0,1)"), "needs hydra/sweeper=optuna"),
        (("-m", "seed=range(1000000000)"), "the limit is 100000"),
    ],
)
def test_invalid_sweep_is_refused(cli, fgnet, overrides, message):
    result = cli("evaluate", "--data", fgnet, *QUICK, *overrides)
    assert (result.code, message in result.err) == (2, True)


def test_sweep_ranks_on_validation_metrics(cli, fgnet, monkeypatch):
    def evaluate_with_opposite_validation(faces, config):
        evaluation = evaluate(faces, config)
        evaluation.metrics["validation"] = {"mae": 100 - evaluation.metrics["mae"]}
        return evaluation

    monkeypatch.setattr("ageflow.experiments.tasks.evaluate", evaluate_with_opposite_validation)
    result = cli("evaluate", "--data", fgnet, *QUICK, "-m", "appearance.components=7,12")
    best_row = min(read_sweep_rows(), key=lambda row: float(row["val_mae"]))
    assert float(best_row["mae"]) == max(float(row["mae"]) for row in read_sweep_rows())
    assert result.out.splitlines()[2].split()[0] == best_row["job"]
    assert "optimistic" not in result.out


def test_sweep_tabulates_nested_objective(cli, fgnet):
    cli("evaluate", "--data", fgnet, *QUICK, "-m", "objective=cumulative_score.5")
    expected = json.loads(Path("s/0/metrics.json").read_text())["cumulative_score"]["5"]
    assert float(read_sweep_rows()[0]["objective_value"]) == expected


def test_failed_job_keeps_traceback(cli, fgnet, monkeypatch):
    def divide_by_zero(faces, config):
        return 1 / 0

    monkeypatch.setattr("ageflow.experiments.tasks.evaluate", divide_by_zero)
    result = cli("evaluate", "--data", fgnet, *QUICK, "-m")
    assert read_sweep_rows()[0]["status"] == "ZeroDivisionError: division by zero"
    assert "in divide_by_zero" in Path("s/0/traceback.txt").read_text()
    assert (result.code, "traceback.txt" in result.out) == (1, True)
