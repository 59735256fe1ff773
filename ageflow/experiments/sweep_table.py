"""The table of a sweep's jobs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ageflow.data.readers.tables import collect_column_names, format_csv
from ageflow.experiments.job_records import OK, read_record
from ageflow.experiments.objective import is_maximized
from ageflow.experiments.output_directory import SWEEP_FILE
from ageflow.metrics.scores import SCORES, get_ranking_key
from ageflow.training.config import CONFIG_FILE_GROUP
from ageflow.utils.files import write_atomically

OBJECTIVE_COLUMN = "objective_value"


@dataclass(frozen=True)
class SweepTable:
    """A row for each job of a sweep, in job order.

    Attributes:
        path: The file `sweep.csv`.
        rows: Each has `job`, the overrides, `status`, the scores and `objective_value`.
        keys: The overridden keys.
        objective: The metric that ranks the jobs.
    """

    path: Path
    rows: list[dict[str, Any]]
    keys: list[str]
    objective: str

    @property
    def validation_columns(self) -> list[str]:
        """The columns with the scores of the validation rows, if the protocol has such rows."""
        return [f"val_{name}" for name in SCORES if any(f"val_{name}" in row for row in self.rows)]

    def rank_rows(self) -> list[dict[str, Any]]:
        """Return the rows from the best objective value to the worst, and then the failed jobs."""
        sign = -1 if is_maximized(self.objective) else 1
        prefix = "val_" if self.validation_columns else ""

        def get_sort_key(row: dict[str, Any]) -> tuple[object, ...]:
            value = row[OBJECTIVE_COLUMN]
            scores: Any = {name: row.get(prefix + name) for name in SCORES}
            return row["status"] != OK, value is None, sign * (value or 0), get_ranking_key(scores)

        return sorted(self.rows, key=get_sort_key)


def write_sweep_table(directory: Path, jobs: Mapping[int, list[str]], objective: str) -> SweepTable:
    """Write `sweep.csv` from the records in `directory` of `jobs`, the overrides by job index."""
    settings = {
        index: dict(item.lstrip("+").partition("=")[::2] for item in overrides)
        for index, overrides in jobs.items()
    }
    keys = [key for key in collect_column_names([*settings.values()]) if key != CONFIG_FILE_GROUP]
    rows: list[dict[str, Any]] = []
    for index, values in settings.items():
        record = read_record(directory / str(index))
        outcome = {"status": record["status"], OBJECTIVE_COLUMN: record.get("objective")}
        rows.append({"job": index, **values, **outcome, **record.get("scores", {})})
    table = SweepTable(directory / SWEEP_FILE, rows, keys, objective)
    columns = ["job", *keys, "status", *SCORES, *table.validation_columns]
    if objective not in SCORES:
        columns.append(OBJECTIVE_COLUMN)
    cells = [{column: row.get(column) for column in columns} for row in rows]
    write_atomically(table.path, format_csv(cells, columns))
    return table
