"""A wrapper around any Hydra launcher that isolates the failures of jobs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig

from ageflow.errors import AgeflowError
from ageflow.experiments.job_records import NOT_RUN, OK, JobRecord, read_record, record_failure
from ageflow.experiments.jobs import SweepJob
from ageflow.experiments.output_directory import RECORD_FILE
from ageflow.training.config import convert_config_errors


class FaultTolerantLauncher:
    """Runs jobs with the configured launcher. An invalid or killed job fails alone.

    Args:
        check_record: Called with each finished job's record. It may raise to abort the sweep.

    Attributes:
        jobs: The overrides of each job that was submitted, by job index.
    """

    def __init__(
        self,
        context: HydraContext,
        job: SweepJob,
        config: DictConfig,
        check_record: Callable[[JobRecord], None],
    ) -> None:
        self.context, self.job, self.config, self.check_record = context, job, config, check_record
        self.launcher = Plugins.instance().instantiate_launcher(context, job, config)
        self.directory = Path(config.hydra.sweep.dir)
        self.jobs: dict[int, list[str]] = {}

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        """Run the jobs, and return each one's objective value or error, like `Launcher.launch`."""
        batch = dict(enumerate(map(list, job_overrides), initial_job_idx))
        self.jobs |= batch
        for index, overrides in batch.items():
            # A resumed sweep keeps only the records of jobs that succeeded with these overrides.
            if self.read_record(index).get("overrides") != overrides:
                (self.directory / str(index) / RECORD_FILE).unlink(missing_ok=True)
        is_parallel = self.config.hydra.runtime.choices["hydra/launcher"] != "basic"
        if is_parallel and (valid := [index for index in batch if self._validate_job(index)]):
            # A killed worker aborts the whole launch. Resubmitting the unfinished jobs one at a
            # time then attributes the error to the right job.
            with suppress(Exception):
                self.launcher.launch(list(map(self._get_overrides, valid)), initial_job_idx)
        for index in batch:
            if not is_parallel or self.read_record(index)["status"] == NOT_RUN:
                self._launch_alone(index)
            self.check_record(self.read_record(index))
        return list(map(self._create_job_return, batch))

    def read_record(self, index: int) -> JobRecord:
        """Return the record of the job `index`."""
        return read_record(self.directory / str(index))

    def _get_overrides(self, index: int) -> list[str]:
        return [*self.jobs[index], f"hydra.sweep.subdir={index}"]

    def _validate_job(self, index: int) -> bool:
        try:
            with convert_config_errors():
                self.context.config_loader.load_sweep_config(self.config, self.jobs[index])
        except AgeflowError as error:
            self._record_failure(index, error)
            return False
        return True

    def _launch_alone(self, index: int) -> None:
        try:
            with convert_config_errors():
                _ = self.launcher.launch([self._get_overrides(index)], index)[0].return_value
        except Exception as error:
            self._record_failure(index, error)

    def _record_failure(self, index: int, error: Exception) -> None:
        directory = self.directory / str(index)
        self.job.report_status(directory, record_failure(directory, error)["status"])

    def _create_job_return(self, index: int) -> JobReturn:
        record = self.read_record(index)
        succeeded = record["status"] == OK
        result = JobReturn(
            overrides=self.jobs[index],
            status=JobStatus.COMPLETED if succeeded else JobStatus.FAILED,
        )
        result.return_value = record["objective"] if succeeded else AgeflowError(record["status"])
        return result
