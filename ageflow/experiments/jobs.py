"""Hydra's task functions: one for a single run, and one for each job of a sweep."""

import copy
import multiprocessing
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ageflow.config.paths import with_paths
from ageflow.config.schema import Config
from ageflow.data.faces import FaceCollection
from ageflow.data.fingerprints import compute_file_digests
from ageflow.errors import AgeflowError
from ageflow.experiments.gpu_assignment import reserve_gpus
from ageflow.experiments.job_records import (
    OK,
    TRACEBACK_FILE,
    JobRecord,
    read_record,
    record_failure,
    write_record,
)
from ageflow.experiments.objective import get_objective_value
from ageflow.experiments.output_directory import (
    check_no_results,
    list_result_files,
    lock_output_directory,
)
from ageflow.experiments.tasks import TASKS, TaskResult
from ageflow.metrics.scores import SCORES
from ageflow.training.config import ConfigSources, resolve_config
from ageflow.training.loading import load_data
from ageflow.training.trainer_devices import get_cluster_environment, get_global_rank
from ageflow.utils.cache import compute_digest
from ageflow.utils.files import write_atomically

# The sections that `load_data` may read.
_DATA_SECTIONS = ("data", "landmarker", "detector", "trained", "protocol")


@dataclass(frozen=True)
class Request:
    """One invocation of a command. Paths bypass Hydra, whose override grammar would alter them.

    Attributes:
        command: `evaluate`, `train` or `adapt`.
        data_paths: The data sets. With none, synthetic faces are used.
        output_directory: `None` creates one in `outputs/`.
        paths: Values for the path fields of the config, by `(section, field)`.
        overrides: Hydra overrides.
        sources: The user's own config file and directory.
        multirun: Whether to sweep, as with Hydra's `--multirun`.
    """

    command: str
    data_paths: list[Path] = field(default_factory=list)
    output_directory: Path | None = None
    paths: dict[tuple[str, str], str] = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    sources: ConfigSources = field(default_factory=ConfigSources)
    multirun: bool = False


class _Job:
    """Loads the data and runs the task. The jobs of one process share the loaded data."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._data: tuple[list[object], FaceCollection] | None = None
        self._data_digest: str | None = None

    def _resolve_config(self, hydra_config: DictConfig) -> Config:
        paths = self.request.paths
        if HydraConfig.get().job.chdir:
            absolute = {key: _get_runtime_path("cwd") / path for key, path in paths.items()}
            paths = paths | {key: str(path) for key, path in absolute.items() if path.exists()}
        return with_paths(resolve_config(hydra_config), paths)

    def _load_data(self, config: Config) -> FaceCollection:
        sections = [getattr(config, name) for name in _DATA_SECTIONS]
        if self._data is None or self._data[0] != sections:
            base = _get_runtime_path("cwd") if HydraConfig.get().job.chdir else Path()
            paths = [base / path for path in self.request.data_paths]
            self._data, self._data_digest = (
                (sections, load_data(paths or None, config)),
                None,
            )
        return self._data[1]

    def _run_task(self, config: Config, directory: Path, gpu: int | None) -> TaskResult:
        """Run the task on `gpu`. Only rank 0 writes results into `directory`."""
        runtime = copy.deepcopy(config)
        runtime.trainer.gpu = gpu
        runtime.trainer.default_root_dir = config.trainer.default_root_dir or str(directory)
        if runtime.tuning:
            runtime.tuning.folder = runtime.tuning.folder or str(directory / "tuning")
        result = TASKS[self.request.command](self._load_data(config), runtime)
        if get_global_rank(config.trainer) == 0:
            result.write(directory)
            # Without this job's GPU and directories, the file can configure another run.
            recorded = replace(result.config, trainer=config.trainer, tuning=config.tuning)
            text = yaml.safe_dump(asdict(recorded), sort_keys=False, allow_unicode=True)
            write_atomically(directory / "config.yaml", text)
        return result


class SingleJob(_Job):
    """The task function of a single run. It returns the objective's value.

    Attributes:
        outcome: The result, the error that the job raised, or `None` on a rank other than 0.
    """

    outcome: TaskResult | Exception | None = None

    def __call__(self, hydra_config: DictConfig) -> float | None:
        try:
            config = self._resolve_config(hydra_config)
            if get_cluster_environment(config.trainer) and not self.request.output_directory:
                raise AgeflowError(
                    "a run under srun or torchrun needs an --out that all ranks share"
                )
            directory = _get_runtime_path("output_dir")
            is_rank_zero = get_global_rank(config.trainer) == 0
            with lock_output_directory(directory) if is_rank_zero else nullcontext():
                check_no_results(directory)
                result = self._run_task(config, directory, config.trainer.gpu)
        except Exception as error:
            # Hydra would print a line of its own before it re-raised the error.
            self.outcome = error
            raise
        self.outcome = result if is_rank_zero else None
        return get_objective_value(result.metrics, config.objective)


class SweepJob(_Job):
    """The task function of a sweep. It records its outcome, and returns the objective's value.

    Args:
        report_status: Called with the job's directory and status, in the job's process.
    """

    def __init__(self, request: Request, report_status: Callable[[Path, str], None]) -> None:
        super().__init__(request)
        self.report_status = report_status

    def __call__(self, hydra_config: DictConfig) -> float | None:
        _replace_loky_start_method()
        directory = _get_runtime_path("output_dir")
        try:
            config = self._resolve_config(hydra_config)
            if get_global_rank(config.trainer):
                self._run_task(config, directory, config.trainer.gpu)
                return None
            # After a launcher fails, a job is resubmitted while its first copy may still run.
            with FileLock(directory / ".job.lock"):
                record = self._run_unless_finished(config, directory)
        except Exception as error:
            record = record_failure(directory, error)
        self.report_status(directory, record["status"])
        return record.get("objective")

    def _run_unless_finished(self, config: Config, directory: Path) -> JobRecord:
        data, hydra = self._load_data(config), HydraConfig.get()
        self._data_digest = self._data_digest or _compute_data_digest(data)
        inputs = compute_digest(self._data_digest, asdict(config))
        if (record := read_record(directory)).get("inputs") == inputs:
            return record
        for path in (*list_result_files(directory), directory / TRACEBACK_FILE):
            path.unlink(missing_ok=True)
        with reserve_gpus(config.trainer, hydra.job.num, directory.parent) as gpu:
            metrics = self._run_task(config, directory, gpu).metrics
        validation = metrics.get("validation") or {}
        record = {
            "status": OK,
            "overrides": list(hydra.overrides.task),
            "inputs": inputs,
            "scores": {name: metrics.get(name) for name in SCORES}
            | {f"val_{name}": validation[name] for name in SCORES if name in validation},
            "objective": get_objective_value(metrics, config.objective),
        }
        write_record(directory, record)
        return record


def _get_runtime_path(key: str) -> Path:
    """Return the path `hydra.runtime.<key>`, which Hydra stores without escaping `${`."""
    runtime: Any = OmegaConf.to_container(HydraConfig.get().runtime, resolve=False)
    return Path(runtime[key])


def _compute_data_digest(data: FaceCollection) -> str:
    faces = data.faces + data.unannotated
    labels = [(f.age, f.age_range, f.gender, f.subject, f.split, f.weight) for f in faces]
    geometry = [(face.landmarks, face.box) for face in faces]
    return compute_digest(compute_file_digests(faces), labels, geometry)


def _replace_loky_start_method() -> None:
    """Let a joblib worker spawn DDP ranks, which could not look up loky's start method."""
    if multiprocessing.get_start_method(allow_none=True) in ("loky", "loky_init_main"):
        multiprocessing.set_start_method("spawn", force=True)
