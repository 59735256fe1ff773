import json
import signal
from pathlib import Path

import pytest

import ageflow
from ageflow.evaluation.evaluate import evaluate

SWEEP = "--out", "s", "-m", "protocol=two_fold", "appearance.components=5,7,9"


def read_job_maes():
    return [json.loads(Path(f"s/{job}/metrics.json").read_text())["mae"] for job in range(3)]


@pytest.fixture
def _interrupted_sweep(cli, fgnet, monkeypatch):
    """A sweep that received SIGINT in its second job."""

    def evaluate_or_interrupt(faces, config):
        if config.appearance["components"] == 7:
            raise KeyboardInterrupt
        return evaluate(faces, config)

    with monkeypatch.context() as patch:
        patch.setattr("ageflow.experiments.tasks.evaluate", evaluate_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            cli("evaluate", "--data", fgnet, *SWEEP)


def test_killed_sweep_resumes_and_keeps_finished_jobs(cli, fgnet, signal_command):
    exit_code, _ = signal_command(["evaluate", "--data", fgnet, *SWEEP], "s/0/job.json")
    assert exit_code == -signal.SIGKILL
    modification_time = Path("s/0/metrics.json").stat().st_mtime_ns
    assert cli("evaluate", "--data", fgnet, *SWEEP).code == 0
    assert Path("s/0/metrics.json").stat().st_mtime_ns == modification_time
    assert len(set(read_job_maes())) == Path("s/sweep.csv").read_text().count(",ok,") == 3
    assert cli("evaluate", "--data", fgnet, *SWEEP).code == 2


@pytest.mark.usefixtures("_interrupted_sweep")
def test_sweep_resumes_only_for_identical_command(cli, fgnet):
    assert Path("s/sweep.csv").read_text().count("not run") == 2
    assert cli("evaluate", "--data", fgnet, *SWEEP, "seed=1").code == 2
    assert cli("train", "--data", fgnet, *SWEEP).code == 2
    Path("s/1/predictions.csv").write_text("partial output of the interrupted job")
    assert cli("evaluate", "--data", fgnet, *SWEEP).code == 0


@pytest.mark.usefixtures("_interrupted_sweep")
def test_resumed_sweep_reruns_job_whose_data_changed(cli, fgnet):
    for directory in ("images", "points"):
        min((fgnet / directory).iterdir()).unlink()
    assert cli("evaluate", "--data", fgnet, *SWEEP).code == 0
    assert json.loads(Path("s/0/metrics.json").read_text())["n"] == 95


def test_finetuning_exits_with_143_on_sigterm_and_resumes(cli, fgnet, signal_command):
    arguments = "--data", fgnet, "tuning=end_to_end", "tuning.epochs=8", "tuning.patience=8"
    exit_code, stderr = signal_command(
        ["train", "--out", "resumed", *arguments], "resumed/tuning/*/last.ckpt", signal.SIGTERM
    )
    assert (exit_code, stderr) == (143, "ageflow: terminated by SIGTERM\n")
    assert not Path("resumed/model.safetensors").exists()
    directories = "resumed", "uninterrupted"
    assert [cli("train", "--out", out, *arguments).code for out in directories] == [0, 0]
    actual, expected = (
        ageflow.load(f"{out}/model.safetensors").metadata["tuning"]["held_out_errors"]
        for out in directories
    )
    assert actual == pytest.approx(expected, abs=1e-3)
