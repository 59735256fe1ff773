"""The record that each job of a sweep leaves in its output directory."""

import json
import traceback
from pathlib import Path
from typing import NotRequired, TypedDict

from ageflow.errors import AgeflowError
from ageflow.experiments.output_directory import RECORD_FILE
from ageflow.utils.files import write_atomically

TRACEBACK_FILE = "traceback.txt"
OK, NOT_RUN = "ok", "not run"


class JobRecord(TypedDict):
    """The content of `job.json`.

    Attributes:
        status: `ok`, `not run`, or the error message.
        overrides: The job's Hydra overrides.
        inputs: A digest of the job's config and data.
        scores: The headline metrics, and with the prefix `val_` those of the validation rows.
        objective: The value of the configured objective.
    """

    status: str
    overrides: NotRequired[list[str]]
    inputs: NotRequired[str]
    scores: NotRequired[dict[str, float | None]]
    objective: NotRequired[float | None]


def read_record(job_directory: Path) -> JobRecord:
    """Return the record in `job_directory`, whose status is `not run` if there is none."""
    path = job_directory / RECORD_FILE
    record: JobRecord = json.loads(path.read_bytes()) if path.exists() else {"status": NOT_RUN}
    return record


def write_record(job_directory: Path, record: JobRecord) -> None:
    """Write `record` into `job_directory`."""
    write_atomically(job_directory / RECORD_FILE, json.dumps(record))


def record_failure(job_directory: Path, error: Exception) -> JobRecord:
    """Write the traceback of `error` and a record with its message, and return the record."""
    write_atomically(job_directory / TRACEBACK_FILE, "".join(traceback.format_exception(error)))
    prefix = "" if isinstance(error, AgeflowError) else f"{type(error).__name__}: "
    record: JobRecord = {"status": " ".join(f"{prefix}{error}".split())}
    write_record(job_directory, record)
    return record
