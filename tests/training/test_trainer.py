import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule

import ageflow
from ageflow.config.trainer import TrainerConfig
from ageflow.errors import AgeflowError, Terminated
from ageflow.training.trainer import run_fit
from ageflow.training.trainer_devices import get_device_arguments, resolve_device

SLURM_VARIABLES = {"NTASKS": 8, "NTASKS_PER_NODE": 4, "PROCID": 6, "LOCALID": 2, "NODEID": 1}


class SignalingModule(LightningModule):
    """Sends SIGTERM to this process in its first step."""

    def __init__(self, step_count):
        super().__init__()
        self.automatic_optimization, self.step_count = False, step_count

    def train_dataloader(self):
        return range(self.step_count)

    def training_step(self, batch):
        if batch == 0:
            signal.raise_signal(signal.SIGTERM)

    def configure_optimizers(self):
        return None


@pytest.fixture
def _four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize("step_count", [1, 3])
def test_run_fit_exits_with_143_on_sigterm(step_count):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Terminated) as error:
        run_fit(SignalingModule(step_count), TrainerConfig(accelerator="cpu"))
    assert error.value.code == 143
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.usefixtures("_four_gpus")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"devices": 2, "gpu": 2}, [2, 3]),
        ({"devices": [3, 1]}, [3, 1]),
        ({"devices": -1}, [0, 1, 2, 3]),
    ],
)
def test_device_arguments_spawn_ranks_inside_batch_script(monkeypatch, settings, expected):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    arguments = get_device_arguments(TrainerConfig(**settings), distributed=True)
    assert arguments["devices"] == expected
    assert arguments["strategy"].startswith("ddp_spawn")
    assert resolve_device(TrainerConfig(**settings)).index == expected[0]


@pytest.mark.usefixtures("_four_gpus")
def test_slurm_rank_uses_gpu_of_its_local_rank(monkeypatch):
    for name, value in SLURM_VARIABLES.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert resolve_device(TrainerConfig(devices=4, num_nodes=2)) == torch.device("cuda:2")
    with pytest.raises(AgeflowError, match="8 processes were started"):
        resolve_device(TrainerConfig(devices=2, num_nodes=2))
    with pytest.raises(AgeflowError, match="CUDA finds 4 GPUs"):
        resolve_device(TrainerConfig(devices=2, gpu=3))


def test_fine_tuning_spans_two_slurm_nodes(fgnet):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    overrides = "tuning=end_to_end", "tuning.epochs=2", "trainer.num_nodes=2", "texture.size=32"
    command = [sys.executable, "-m", "ageflow", "train", "--data", fgnet, "--out", "run"]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "1",
        "SLURM_LOCALID": "0",
    }
    processes = [
        subprocess.Popen(
            [*command, *overrides, "logger=csv", "--device", "cpu"],
            env=environment | {"SLURM_PROCID": rank, "SLURM_NODEID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert ["Model: " in output for output in outputs] == [True, False]
    assert len(ageflow.load("run/model.safetensors").metadata["tuning"]["held_out_errors"]) == 3
    assert [path.name for path in Path("run/csv").iterdir()] == ["version_0"]
