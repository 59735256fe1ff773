"""Reading the output directories of `evaluate`: single runs, and sweeps."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from ageflow.data.readers.tables import ROLES, read_table
from ageflow.errors import AgeflowError, add_error_context
from ageflow.utils.files import is_hidden, read_text

# Parsed JSON or YAML. Its keys depend on the version of ageflow that wrote it.
type Document = dict[str, Any]

MAX_RUNS = 2000
_MAX_SEARCH_DEPTH = 3
_REQUIRED_METRICS = {"n", "people", "folds", "by_age_band", "cumulative_score", "notes"}


@dataclass(frozen=True)
class Run:
    """One evaluation. Its predictions and config are read on first use."""

    name: str
    directory: Path
    metrics: Document

    @cached_property
    def rows(self) -> list[dict[str, str]]:
        """The rows of `predictions.csv`."""
        rows = _read_rows(path := self.directory / "predictions.csv", "fold")
        if missing := {"image", "age", "true_age"} - rows[0].keys():
            raise AgeflowError(f"{path}: has no column {min(missing)}")
        return rows

    @cached_property
    def config(self) -> Document:
        """The contents of `config.yaml`."""
        with add_error_context(path := self.directory / "config.yaml"):
            try:
                return dict(yaml.safe_load(read_text(path, limit_mb=1)))
            except (yaml.YAMLError, TypeError, ValueError) as error:
                raise AgeflowError("is not a run's config") from error

    def get_column(self, name: str) -> NDArray[np.float64]:
        """Return the numeric prediction column `name`, with NaN for empty cells."""
        cells = [row.get(name) for row in self.rows]
        with add_error_context(f"{self.directory / 'predictions.csv'}: {name}"):
            return np.array(list(map(parse_number, cells)))

    def compute_range_distances(self) -> NDArray[np.float64]:
        """Return each estimate's distance from its labeled age range, in completed years."""
        ages, lows, highs = map(self.get_column, ("age", "true_age_low", "true_age_high"))
        return np.maximum(np.floor(lows) - np.floor(ages), np.floor(ages) - highs).clip(min=0)


@dataclass(frozen=True)
class Sweep:
    """The rows of a `sweep.csv`, and the override keys whose values differ between them."""

    name: str
    jobs: list[dict[str, str]]
    varied_keys: list[str]


def parse_number(cell: str | None) -> float:
    """Parse a CSV `cell`; an empty one is NaN."""
    try:
        # A spreadsheet may have saved the table again, with decimal commas.
        return float(cell.replace(",", ".")) if cell else math.nan
    except ValueError as error:
        raise AgeflowError(f"{cell!r} is not a number") from error


def find_runs(directories: Sequence[Path]) -> tuple[list[Run], list[Sweep]]:
    """Search `directories` recursively. A sweep's jobs are runs too, named by their overrides."""
    runs: dict[Path, Run] = {}
    sweeps = []
    for root in directories:
        with add_error_context(root):
            matches = list(_find_result_directories(root, _MAX_SEARCH_DEPTH))
        if not matches:
            raise AgeflowError(f"{root}: holds no results of `ageflow evaluate`")
        for directory in matches:
            name = (root.resolve().name / directory.relative_to(root)).as_posix()
            names = {directory: name}
            if (directory / "sweep.csv").exists():
                sweeps.append(sweep := _read_sweep(name, directory))
                names = {
                    directory / job["job"]: " ".join(
                        [name, *(f"{key}={job[key]}" for key in sweep.varied_keys)]
                    )
                    for job in sweep.jobs
                    if job["status"] == "ok"
                }
            if len(runs) + len(names) > MAX_RUNS:
                raise AgeflowError(f"a report takes at most {MAX_RUNS} runs")
            runs |= {path.resolve(): Run(names[path], path, _read_metrics(path)) for path in names}
    return list(runs.values()), sweeps


def _find_result_directories(directory: Path, depth: int) -> Iterator[Path]:
    children = sorted(directory.iterdir())
    # A sweep of `train` also writes sweep.csv, but has no scores.
    if (directory / "metrics.json").exists() or (
        (directory / "sweep.csv").exists() and not any(directory.glob("*/model.safetensors"))
    ):
        yield directory
    elif depth:
        for path in children:
            if path.is_dir() and not is_hidden(path):
                yield from _find_result_directories(path, depth - 1)


def _read_metrics(directory: Path) -> Document:
    with add_error_context(path := directory / "metrics.json"):
        try:
            metrics = json.loads(read_text(path, limit_mb=200))
        except json.JSONDecodeError as error:
            raise AgeflowError(f"is damaged: {error}") from error
        if not isinstance(metrics, dict) or not metrics.keys() >= _REQUIRED_METRICS:
            raise AgeflowError("was not written by `ageflow evaluate`")
        return metrics


def _read_sweep(name: str, directory: Path) -> Sweep:
    jobs = _read_rows(path := directory / "sweep.csv", "job")
    if "status" not in jobs[0] or not all(job["job"].isdecimal() for job in jobs):
        raise AgeflowError(f"{path}: was not written by `ageflow evaluate -m`")
    keys = takewhile(lambda key: key != "status", (key for key in jobs[0] if key != "job"))
    return Sweep(name, jobs, [key for key in keys if len({job[key] for job in jobs}) > 1])


def _read_rows(path: Path, required_column: str) -> list[dict[str, str]]:
    table = read_table(path, dict.fromkeys(ROLES, False) | {"id": required_column})
    return [record.others for record in table.records]
