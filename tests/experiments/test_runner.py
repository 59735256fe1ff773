import json
import os
import sys
from pathlib import Path

import pytest
import torch
import yaml

from ageflow.config.trainer import TrainerConfig
from ageflow.experiments.gpu_assignment import reserve_gpus
from ageflow.experiments.output_directory import create_output_path, lock_output_directory

QUICK = "protocol=two_fold", "calibration.enabled=false", "gender=none"


class HookRecorder:
    """A Hydra callback that appends the names of its hooks to a file."""

    def __getattr__(self, name):
        def record_hook(**_):
            with Path("hooks.txt").open("a") as file:
                print(name, file=file)

        return record_hook


@pytest.mark.parametrize("name", ["o${date}", r"a\${b}", "it's ${oc.env:HOME} \\", "顔=é,1"])
@pytest.mark.parametrize("mode", [[], ["-m"]], ids=["run", "sweep"])
def test_output_directory_is_never_interpolated(cli, fgnet, name, mode):
    assert cli("evaluate", "--data", fgnet, "--out", name, *QUICK, *mode).code == 0
    assert Path(name, "0" if mode else "", "metrics.json").exists()
    assert {path.name for path in Path().iterdir()} == {"fgnet", name}


def test_output_directory_with_malformed_interpolation_is_refused(cli):
    result = cli("train", "--out", "a${b")
    assert (result.code, "--out" in result.err) == (2, True)
    assert list(Path().iterdir()) == []


def test_simultaneous_runs_never_share_output_directory(cli, fgnet):
    assert len({create_output_path("train") for _ in range(20)}) == 20
    with lock_output_directory(Path("run")):
        for mode in ([], ["-m"]):
            result = cli("train", "--data", fgnet, "--out", "run", *mode)
            assert (result.code, "another run is writing here" in result.err) == (2, True)
        assert [path.name for path in Path("run").iterdir()] == [".ageflow.lock"]


def test_recorded_config_reproduces_run(cli, fgnet):
    environment, arguments = dict(os.environ), list(sys.argv)
    overrides = (
        "estimator=mlp",
        "estimator.epochs=9",
        "seed=4",
        "--batch-size",
        7,
        "--device",
        "cpu",
    )
    cli("evaluate", "--data", fgnet, "--out", "a", *QUICK, *overrides)
    assert cli("evaluate", "--data", fgnet, "--out", "b", "--config", "a/config.yaml").code == 0
    for name in ("config.yaml", "predictions.csv"):
        assert Path("a", name).read_text() == Path("b", name).read_text()
    trainer = yaml.safe_load(Path("b/config.yaml").read_text())["trainer"]
    assert (trainer["accelerator"], trainer["batch_size"]) == ("cpu", 7)
    assert (dict(os.environ), sys.argv) == (environment, arguments)


def test_data_option_is_repeatable(cli, fgnet):
    for directory in ("images", "points"):
        Path("other", directory).mkdir(parents=True)
        for path in sorted((fgnet / directory).iterdir())[:32]:
            path.rename(Path("other", directory, path.name))
    (fgnet / "gender.csv").unlink()
    assert cli("evaluate", "--data", fgnet, "--data", "other", "--out", "run", *QUICK).code == 0
    assert json.loads(Path("run/metrics.json").read_text())["n"] == 96


@pytest.mark.parametrize(("mode", "name"), [([], "run"), (["-m"], "multirun")])
def test_hydra_callbacks_are_called(cli, fgnet, monkeypatch, mode, name):
    monkeypatch.setitem(sys.modules, "own_hooks", sys.modules[__name__])
    callback = "+hydra.callbacks.own._target_=own_hooks.HookRecorder"
    assert cli("evaluate", "--data", fgnet, *QUICK, callback, *mode).code == 0
    expected = [f"on_{name}_start", "on_job_start", "on_job_end", f"on_{name}_end"]
    assert Path("hooks.txt").read_text().split() == expected


def test_launcher_override_without_multirun_is_refused(cli):
    assert "hydra/launcher has no effect without -m" in cli("train", "hydra/launcher=joblib").err


@pytest.mark.parametrize(
    ("gpu_count", "devices", "expected"),
    [(2, None, [0, 1, 0]), (2, 2, [None] * 3), (4, 2, [0, 2, 0]), (5, 2, [0, 2, 0])],
)
def test_reserve_gpus_assigns_whole_groups(monkeypatch, gpu_count, devices, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    for job_index, first_index in enumerate(expected):
        with reserve_gpus(TrainerConfig(devices=devices), job_index, Path()) as actual:
            assert actual == first_index


def test_reserve_gpus_prefers_idle_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with (
        reserve_gpus(TrainerConfig(), 0, Path()) as slow_job,
        reserve_gpus(TrainerConfig(), 2, Path()) as second_job,
        reserve_gpus(TrainerConfig(), 3, Path()) as third_job,
    ):
        assert (slow_job, second_job, third_job) == (0, 1, 1)
