"""Output directories, in which no run overwrites another."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from ageflow.errors import AgeflowError, add_error_context

MODEL_FILE = "model.safetensors"
RECORD_FILE = "job.json"
SWEEP_FILE = "sweep.csv"
_RESULT_FILES = (
    "config.yaml",
    "metrics.json",
    "predictions.csv",
    MODEL_FILE,
    SWEEP_FILE,
    "check.json",
    RECORD_FILE,
)


def create_output_path(command: str) -> Path:
    """Return a unique path in `outputs/` for a run of `command`."""
    return Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}-{command}-{secrets.token_hex(3)}")


def create_output_directory(directory: Path) -> None:
    """Create `directory` and its parents, unless it exists."""
    with add_error_context(directory):
        if directory.is_file():
            raise AgeflowError("is a file, but --out must be a directory")
        directory.mkdir(parents=True, exist_ok=True)


def list_result_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that are the results of a run."""
    return [directory / name for name in _RESULT_FILES if (directory / name).exists()]


def check_no_results(directory: Path) -> None:
    """Raise if `directory` holds the results of a run."""
    if paths := list_result_files(directory):
        raise AgeflowError(
            f"{directory}: already holds a run ({paths[0].name}): choose another --out"
        )


@contextmanager
def lock_output_directory(directory: Path, *, resuming: bool = False) -> Iterator[None]:
    """Create and lock `directory` for the block. Unless `resuming`, it must hold no results."""
    create_output_directory(directory)
    lock = FileLock(directory / ".ageflow.lock", blocking=False)
    with add_error_context(directory):
        try:
            lock.acquire()
        except Timeout:
            raise AgeflowError("another run is writing here: choose another --out") from None
    try:
        if not resuming:
            check_no_results(directory)
        yield
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
