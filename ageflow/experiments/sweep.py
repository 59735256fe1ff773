"""Runs a sweep with any Hydra sweeper and launcher, and resumes one that was interrupted."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from ageflow.errors import AgeflowError, add_error_context
from ageflow.experiments.job_records import OK, JobRecord
from ageflow.experiments.jobs import SweepJob
from ageflow.experiments.launcher import FaultTolerantLauncher
from ageflow.experiments.objective import DEFAULT_OBJECTIVE, is_maximized
from ageflow.experiments.output_directory import SWEEP_FILE, check_no_results, lock_output_directory
from ageflow.experiments.sweep_table import SweepTable, write_sweep_table
from ageflow.experiments.sweeper import GridSweeper
from ageflow.utils.cache import compute_digest
from ageflow.utils.files import write_atomically


def run_sweep(context: HydraContext, job: SweepJob, config: DictConfig) -> SweepTable:
    """Run the sweep that the composed multirun `config` describes, and write `sweep.csv`."""
    directory, arguments = Path(config.hydra.sweep.dir), list(config.hydra.overrides.task)
    sweeper_name, objective = config.hydra.runtime.choices["hydra/sweeper"], config.objective
    is_search = sweeper_name not in ("ageflow", "basic")
    if is_search and job.request.command == "adapt":
        raise AgeflowError(f"hydra/sweeper={sweeper_name} needs an objective, and adapt has none")
    Plugins.instance().register(GridSweeper)
    sweeper_config = _apply_optuna_defaults(config) if sweeper_name == "optuna" else config
    try:
        sweeper: Any = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=job, config=sweeper_config
        )
    except TypeError as error:
        raise AgeflowError(
            f"hydra.sweeper or hydra.launcher has an unknown key: {error}"
        ) from error
    # A grid can rank jobs that estimate no age by their other scores.
    is_required = is_search or objective != DEFAULT_OBJECTIVE
    launcher = FaultTolerantLauncher(
        context, job, config, partial(_check_objective, objective if is_required else None)
    )
    # Hydra's sweeper plugins are facades that delegate to their attribute `sweeper`.
    getattr(sweeper, "sweeper", sweeper).launcher = launcher

    request = job.request
    identity = compute_digest(
        request.command,
        list(map(str, request.data_paths)),
        list(request.paths.values()),
        arguments,
        sweeper_name,
    )
    # A persistent Optuna study would continue with new trials in the directories of its old ones.
    with _lock_sweep(directory, identity, resumable=not config.hydra.sweeper.get("storage")):
        try:
            sweeper.sweep(arguments)
        except ValueError as error:
            # Optuna raises this when it looks up the best trial and all of them have failed.
            statuses = [launcher.read_record(index)["status"] for index in launcher.jobs]
            if isinstance(error, AgeflowError) or OK in statuses:
                raise
            if not statuses:
                raise AgeflowError(f"hydra/sweeper={sweeper_name}: {error}") from error
        finally:
            if launcher.jobs:
                table = write_sweep_table(directory, launcher.jobs, objective)
    if not launcher.jobs:
        raise AgeflowError(f"hydra/sweeper={sweeper_name} launched no job")
    return table


def _apply_optuna_defaults(config: DictConfig) -> DictConfig:
    """Follow the objective's direction, survive failed trials, and sample reproducibly."""
    config = copy.deepcopy(config)
    OmegaConf.set_readonly(config.hydra, False)
    sweeper = config.hydra.sweeper
    overridden_keys = {item.partition("=")[0].lstrip("+") for item in config.hydra.overrides.hydra}
    direction = "maximize" if is_maximized(config.objective) else "minimize"
    if "hydra.sweeper.direction" not in overridden_keys:
        sweeper.direction = direction
    elif sweeper.direction != direction:
        raise AgeflowError(
            f"hydra.sweeper.direction must be {direction} for objective={config.objective}, "
            f"got {sweeper.direction}"
        )
    if "hydra.sweeper.max_failure_rate" not in overridden_keys:
        sweeper.max_failure_rate = sweeper.max_failure_rate or 1.0
    if sweeper.sampler.get("seed", 0) is None:
        sweeper.sampler.seed = config.seed % 2**32
    return config


def _check_objective(objective: str | None, record: JobRecord) -> None:
    if objective and record["status"] == OK and record["objective"] is None:
        raise AgeflowError(
            f"objective={objective}: the job has no such metric. Name a number in the metrics.json "
            "of `evaluate`, such as mae, gender_accuracy or cumulative_score.5. `train` has "
            "metrics only with protocol=predefined or tuning"
        )


@contextmanager
def _lock_sweep(directory: Path, identity: str, *, resumable: bool) -> Iterator[None]:
    """Lock `directory`, which may hold results only of an unfinished sweep with this `identity`."""
    marker = directory / ".unfinished"
    with add_error_context(directory):
        resuming = resumable and marker.is_file() and marker.read_bytes() == identity.encode()
    with lock_output_directory(directory, resuming=resuming):
        if not resuming:
            for job_directory in directory.glob("[0-9]*/"):
                if job_directory.name.isdecimal():
                    check_no_results(job_directory)
        write_atomically(marker, identity)
        try:
            yield
        except AgeflowError:
            if not (directory / SWEEP_FILE).exists():
                marker.unlink()
            raise
        marker.unlink()
