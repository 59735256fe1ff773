"""The devices, ranks and DDP strategy that the `trainer` section selects."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from ageflow.config.trainer import TrainerConfig
from ageflow.errors import AgeflowError
from ageflow.utils.device import CPU, select_device

_UNUSED_PARAMETERS = "_find_unused_parameters_true"


def list_devices(config: TrainerConfig) -> list[torch.device]:
    """Return the devices of this node's ranks. On the CPU, each entry stands for one process."""
    device_type = select_device("cuda" if config.accelerator == "gpu" else config.accelerator).type
    if device_type == "cpu":
        if isinstance(config.devices, list):
            raise AgeflowError(
                f"trainer.devices={config.devices} lists GPUs, but the run is on CPU"
            )
        return [CPU] * (1 if config.devices in (None, "auto", -1) else config.devices)
    first_index, gpu_count = config.gpu or 0, torch.cuda.device_count()
    indices: Sequence[int]
    if isinstance(config.devices, list):
        indices = config.devices
    elif config.devices in ("auto", -1):
        indices = range(first_index, max(gpu_count, first_index + 1))
    else:
        indices = range(first_index, first_index + (config.devices or 1))
    if max(indices) >= gpu_count:
        raise AgeflowError(
            f"the run is set to use GPUs {list(indices)} (trainer.gpu, trainer.devices or "
            f"tuning.devices), but CUDA finds {gpu_count} GPUs"
        )
    return [torch.device("cuda", index) for index in indices]


def get_cluster_environment(config: TrainerConfig) -> ClusterEnvironment | None:
    """Return the environment of `srun` or `torchrun`, if that started a process for each rank.

    Otherwise a job starts its own ranks, even inside a Slurm allocation.
    """
    node_count = config.num_nodes or 1
    if node_count == 1 and config.devices in (None, 1):
        return None
    environment: ClusterEnvironment
    if TorchElasticEnvironment.detect():
        environment = TorchElasticEnvironment()
    # Only `srun` sets the step's task count. A batch script also has `SLURM_NTASKS`.
    elif int(os.environ.get("SLURM_NTASKS" if node_count > 1 else "SLURM_STEP_NUM_TASKS", 1)) > 1:
        if "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise AgeflowError("DDP under Slurm needs --ntasks-per-node, equal to trainer.devices")
        environment = SLURMEnvironment(auto_requeue=False)
    elif node_count == 1:
        return None
    else:
        raise AgeflowError(
            f"trainer.num_nodes={node_count} needs one process per device on each node: start the "
            "command with srun or torchrun"
        )
    if environment.world_size() != node_count * (device_count := len(list_devices(config))):
        raise AgeflowError(
            f"{environment.world_size()} processes were started, but "
            f"trainer.num_nodes={node_count} and trainer.devices={device_count} need "
            f"{node_count * device_count}"
        )
    return environment


def get_global_rank(config: TrainerConfig) -> int:
    """Return this process's rank under `srun` or `torchrun`, and otherwise 0."""
    environment = get_cluster_environment(config)
    return environment.global_rank() if environment else 0


def resolve_device(config: TrainerConfig) -> torch.device:
    """Return the device on which this process does all work other than distributed training."""
    environment, devices = get_cluster_environment(config), list_devices(config)
    return devices[environment.local_rank() % len(devices) if environment else 0]


def get_device_arguments(config: TrainerConfig, *, distributed: bool) -> dict[str, Any]:
    """Return the `Trainer` arguments for all of the run's ranks, or else for this process alone."""
    devices = list_devices(config) if distributed else [resolve_device(config)]
    environment = get_cluster_environment(config) if distributed else None
    strategy = (config.strategy if distributed else None) or "auto"
    if strategy in ("ddp", "ddp_spawn") or (strategy == "auto" and (environment or devices[1:])):
        strategy = f"ddp{_UNUSED_PARAMETERS}"
    if strategy.startswith("ddp_find") and not environment:
        # Plain DDP would run the whole command again in each process.
        strategy = strategy.replace("ddp", "ddp_spawn")
    return {
        "accelerator": devices[0].type,
        "devices": len(devices) if devices[0].type == "cpu" else [each.index for each in devices],
        "num_nodes": (config.num_nodes or 1) if distributed else 1,
        "strategy": strategy,
        "plugins": [environment or LightningEnvironment()],
    }
