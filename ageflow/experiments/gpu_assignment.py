"""Assignment of GPUs to the jobs of a sweep."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from ageflow.config.trainer import TrainerConfig
from ageflow.training.trainer_devices import get_cluster_environment
from ageflow.utils.cache import compute_digest


@contextmanager
def reserve_gpus(
    config: TrainerConfig, job_index: int, sweep_directory: Path
) -> Iterator[int | None]:
    """Reserve `config.devices` consecutive GPUs for the block, and yield the first one's index.

    The job gets a group of GPUs that no other job of the sweep holds. If all groups are held, they
    are shared round-robin by `job_index`. A config that names its GPUs yields `config.gpu`.
    """
    group_size = config.devices or 1
    if (
        config.accelerator == "cpu"
        or config.gpu is not None
        or not isinstance(group_size, int)
        or get_cluster_environment(config)
        or (group_count := torch.cuda.device_count() // group_size) < 2
    ):
        yield config.gpu
        return
    host = compute_digest(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"))[:8]
    first_indices = [(job_index + i) % group_count * group_size for i in range(group_count)]
    for first_index in first_indices:
        indices = range(first_index, first_index + group_size)
        if locks := _try_locks([sweep_directory / ".gpus" / f"{host}-{i}.lock" for i in indices]):
            with locks:
                yield first_index
            return
    yield first_indices[0]


def _try_locks(paths: list[Path]) -> ExitStack | None:
    """Acquire the locks at all `paths` without blocking, or none of them."""
    with suppress(Timeout), ExitStack() as locks:
        for path in paths:
            locks.enter_context(FileLock(path, blocking=False))
        return locks.pop_all()
    return None
