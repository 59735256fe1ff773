"""The options of `ageflow report`."""

from pathlib import Path

from ageflow.cli.parsers.common import Commands, add_command


def add_commands(commands: Commands) -> None:
    """Add `report` to `commands`."""
    report = add_command(commands, "report", "make one HTML page, and plots, of runs or of a sweep")
    help_text = "the results of `evaluate`, or a directory that holds several"
    report.add_argument("directories", nargs="+", type=Path, metavar="DIR", help=help_text)
    help_text = "the page (default: report.html in the first DIR)"
    report.add_argument("--out", type=Path, metavar="FILE", help=help_text)
    help_text = "show the faces with the largest and smallest errors, from this data (repeatable)"
    report.add_argument("--faces", action="append", type=Path, metavar="PATH", help=help_text)
