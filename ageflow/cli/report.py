"""`ageflow report`."""

import argparse
from functools import partial

from ageflow.errors import escape_control_characters
from ageflow.reporting.report import write_report


def run(options: argparse.Namespace) -> int:
    """Write the report, and return the exit code."""
    path, portrait_selector = options.out or options.directories[0] / "report.html", None
    if options.faces:
        # Only portraits need torch, which takes seconds to import.
        from ageflow.reporting.portraits import select_portraits

        portrait_selector = partial(select_portraits, options.faces)
    plot_directory, comparison_lines = write_report(options.directories, path, portrait_selector)
    for line in [*comparison_lines, f"Report: {path}", f"Plots: {plot_directory}"]:
        print(escape_control_characters(line))
    return 0
