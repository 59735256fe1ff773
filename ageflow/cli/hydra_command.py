"""The command-line side of `evaluate`, `train` and `adapt`."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ageflow.cli.parsers.common import get_overrides, get_path_settings
from ageflow.errors import escape_control_characters
from ageflow.experiments.job_records import OK, TRACEBACK_FILE
from ageflow.experiments.jobs import Request
from ageflow.experiments.runner import format_config, run_request
from ageflow.experiments.sweep_table import OBJECTIVE_COLUMN, SweepTable
from ageflow.metrics.scores import SCORES, format_metric
from ageflow.training.config import ConfigSources
from ageflow.utils.console import print_report_command, print_table


def run_command(options: argparse.Namespace, print_result: Callable[[Any, Path], None]) -> int:
    """Run the command that `options` describes, and return its exit code.

    Args:
        print_result: Prints a single run's `Evaluation` or `FaceModel` and its output directory.
    """
    request = Request(
        options.command,
        options.data or [],
        options.out,
        get_path_settings(options),
        get_overrides(options),
        ConfigSources(options.config, options.config_dir, options.config_name),
        options.multirun,
    )
    if options.cfg:
        print(format_config(request, options.cfg, options.package, resolve=options.resolve), end="")
        return 0
    result = run_request(request, _print_job_status)
    if isinstance(result, SweepTable):
        _print_sweep(result)
        return int(any(row["status"] != OK for row in result.rows))
    if result:
        print_result(result.value, result.output_directory)
    return 0


def _print_job_status(job_directory: Path, status: str) -> None:
    print(escape_control_characters(f"job {job_directory.name}: {status}"), file=sys.stderr)


def _print_sweep(table: SweepTable) -> None:
    rows = table.rank_rows()
    varied_keys = ["job", *(key for key in table.keys if len({row.get(key) for row in rows}) > 1)]
    # With validation rows, the test scores are only in the file: they must not guide the choice.
    prefix, label = ("val_", "Validation ") if table.validation_columns else ("", "")
    columns = {prefix + name: (label + heading, spec) for name, (heading, spec) in SCORES.items()}
    if table.objective not in SCORES:
        columns[OBJECTIVE_COLUMN] = (label + table.objective, ".4g")
    columns = {k: v for k, v in columns.items() if any(row.get(k) is not None for row in rows)}
    print_table(
        [*varied_keys, *(heading for heading, _ in columns.values()), "status"],
        (
            [
                *(_shorten_float(row.get(key)) for key in varied_keys),
                *(format_metric(row.get(key), spec) for key, (_, spec) in columns.items()),
                row["status"],
            ]
            for row in rows
        ),
    )
    if columns and len(rows) > 1 and not prefix:
        print(
            "\nThe best score is optimistic: it was selected on the test subjects. For an unbiased"
            "\none, use protocol=predefined, or nested selection: key=[a,b] without -m."
        )
    directory = table.path.parent
    print("", escape_control_characters(f"Results: {table.path}"), sep="\n")
    if any(row["status"] != OK for row in rows):
        print(escape_control_characters(f"Tracebacks: {directory / 'JOB' / TRACEBACK_FILE}"))
    if any(row.get(name) is not None for row in rows for name in SCORES):
        print_report_command(directory)


def _shorten_float(value: object) -> object:
    """Round the 17-digit values that Optuna samples."""
    text = str(value)
    return (
        f"{float(text):.4g}" if len(text) > 12 and text.replace(".", "", 1).isdecimal() else value
    )
