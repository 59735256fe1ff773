"""Terminal output."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ageflow.errors import escape_control_characters


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` to standard output. The header is omitted if all `headings` are empty."""
    columns = [Column(Text(heading), overflow="fold") for heading in headings]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, show_header=any(headings))
    for row in rows:
        # As `Text`, a file name is never read as markup.
        table.add_row(
            *(Text("" if cell is None else escape_control_characters(str(cell))) for cell in row)
        )
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_report_command(output_directory: Path) -> None:
    """Print the shell-quoted command that plots the results in `output_directory`."""
    name = (
        f"./{output_directory}" if str(output_directory).startswith("-") else str(output_directory)
    )
    print(escape_control_characters(f"For plots: ageflow report {shlex.quote(name)}"))
