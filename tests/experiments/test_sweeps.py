import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from joblib.externals.loky import get_reusable_executor

from ageflow.training.config import make_config

MLP = ["estimator=mlp", "estimator.epochs=50", "protocol=two_fold"]
LAUNCHERS = {
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local"],
}


def read_sweep_rows():
    return list(csv.DictReader(Path("s/sweep.csv").read_text().splitlines()))


def read_mae(directory):
    return json.loads(Path(directory, "metrics.json").read_text())["mae"]


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ("appearance.components=5,99,9", "at most 16"),
        ("estimator.learning_rate=0.2,900,0.3", "diverged"),
        ("hierarchy=none,tall,age", "Could not find 'hierarchy/tall'"),
    ],
)
def test_sweep_records_failed_job_and_continues(cli, fgnet, sweep, cause):
    result = cli("evaluate", "--data", fgnet, "--out", "s", "-m", *MLP, sweep)
    assert result.code == 1
    assert "optimistic" in result.out
    rows, (key, values) = read_sweep_rows(), sweep.split("=")
    assert [row[key] for row in rows] == values.split(",")
    assert [row["status"] == "ok" for row in rows] == [True, False, True]
    assert cause in rows[1]["status"]
    assert cause in Path("s/1/traceback.txt").read_text()
    assert float(rows[2]["mae"]) == read_mae("s/2")


def test_sweep_job_matches_single_run_with_same_seed(cli, fgnet):
    assert cli("evaluate", "--data", fgnet, "--out", "s", "-m", *MLP, "seed=0,1").code == 0
    cli("evaluate", "--data", fgnet, "--out", "one", *MLP, "seed=1", "cache.enabled=false")
    assert read_mae("one") == read_mae("s/1") != read_mae("s/0")


def test_shipped_grid_expands_to_jobs_unless_overridden(cli, fgnet):
    fixed = "estimator.epochs=5", "estimator.hidden_units=4", "estimator.momentum=0,0.5"
    assert cli("evaluate", "--data", fgnet, "--out", "s", "-m", "sweep=mlp", *fixed).code == 0
    points = [
        (row["estimator.learning_rate"], row["estimator.momentum"]) for row in read_sweep_rows()
    ]
    assert points == [("0.2", "0"), ("0.2", "0.5"), ("0.3", "0"), ("0.3", "0.5")]


def test_shipped_grids_are_candidates_without_multirun():
    assert make_config("experiment=lanitis", "sweep=som").estimator["age_ranges"] == [7, 9, 12]
    assert 13 in make_config("experiment=sam", "sweep=components").appearance["components"]


def test_sweep_refuses_to_overwrite_results(cli, fgnet):
    cli("evaluate", "--data", fgnet, "--out", "s", "-m", "seed=0,1")
    before = read_sweep_rows()
    assert cli("evaluate", "--data", fgnet, "--out", "s", "-m", "seed=2,3").code == 2
    assert read_sweep_rows() == before


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_launcher_matches_single_run_and_survives_killed_worker(cli, fgnet, launcher):
    # The process that runs job 1 is killed, as by the kernel's OOM killer.
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "def kill_worker(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith('1/.job.lock'):\n"
        "        os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(kill_worker)\n"
    )
    arguments = ["--data", str(fgnet), *MLP, "cache.enabled=false"]
    sweep = ["--out", "s", "-m", *arguments, "texture.size=32", "seed=0,1,2", *LAUNCHERS[launcher]]
    command = [sys.executable, "-m", "ageflow", "evaluate", *sweep]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": "."}, capture_output=True)
    assert result.returncode == 1
    rows = read_sweep_rows()
    assert [row["status"] == "ok" for row in rows] == [True, False, True]
    assert rows[1]["status"] != "not run"
    cli("evaluate", "--out", "one", *arguments, "seed=2")
    assert float(rows[2]["mae"]) == pytest.approx(read_mae("one"), abs=1e-5)


def test_joblib_job_fine_tunes_with_ddp_and_logs(cli, fgnet):
    tuning = "tuning=end_to_end", "tuning.epochs=1", "tuning.devices=2", "tuning.workers=1"
    arguments = "--data", fgnet, "--out", Path("s").absolute(), "--device", "cpu", "logger=csv"
    try:
        assert cli("train", *arguments, "-m", *tuning, *LAUNCHERS["joblib"]).code == 0
    finally:
        get_reusable_executor(reuse=True).shutdown()
    rows = list(csv.DictReader(Path("s/0/csv/version_0/metrics.csv").read_text().splitlines()))
    assert rows[1]["epoch"] == "0"  # Logged by rank 0, after the closed-form start.
    assert float(rows[-1]["photos"]) == 96  # Logged by the job's own process.
