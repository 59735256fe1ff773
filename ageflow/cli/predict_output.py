"""The outputs of `ageflow predict`: a terminal table, or rows streamed as CSV or JSON."""

import csv
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ageflow.data.readers.tables import format_csv
from ageflow.errors import AgeflowError, add_error_context
from ageflow.inference.rows import Prediction
from ageflow.metrics.scores import format_metric
from ageflow.utils.console import print_table
from ageflow.utils.files import check_file, replace_atomically

_COLUMNS = frozenset(Prediction.__annotations__)
_HIDDEN_COLUMNS = {"age_high", "left", "top", "right", "bottom", "landmarks"}


def print_rows(rows: Iterable[Prediction], columns: list[str]) -> None:
    """Print a table, without the box and without empty columns."""
    cells: list[dict[str, Any]] = [dict(row) for row in rows]
    for row in cells:
        if row["age_low"] is not None:
            row["age_low"] = f"{math.floor(row['age_low'])}-{math.ceil(row['age_high'])}"
        row["age"] = format_metric(row["age"], ".1f")
    shown = [
        column
        for column in columns
        if column not in _HIDDEN_COLUMNS and any(row[column] is not None for row in cells)
    ]
    headings = ["interval" if column == "age_low" else column for column in shown]
    print_table(headings, [[row[column] for column in shown] for row in cells])


def write_rows(
    rows: Iterable[Prediction], columns: list[str], file: BinaryIO, *, as_json: bool = False
) -> None:
    """Write and flush each row as it comes. Interrupted JSON is still closed."""
    file.write(b"[" if as_json else format_csv([], columns).encode())
    try:
        for index, row in enumerate(rows):
            if as_json:
                text = f"{',' * bool(index)}\n{json.dumps(row)}"
            else:
                text = format_csv([row], columns, header=False)
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
    finally:
        file.write(b"\n]\n" if as_json else b"")


@contextmanager
def open_result_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for results. A new file grows row by row; an existing one is replaced at the end.

    An existing file stays as it is if the context raises, or if it holds more than predictions.
    """
    if not path.exists():
        with add_error_context(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                yield file
        return
    with add_error_context(path):
        _check_replaceable(path)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        yield file
        _check_replaceable(path)  # It may have been edited during a long run.


def _check_replaceable(path: Path) -> None:
    if not path.exists() or not check_file(path, limit_mb=100_000):
        return
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        try:
            if path.suffix.lower() == ".json":
                headers = _read_json_columns(file)
            else:
                headers = _read_csv_columns(file)
            for header in headers:
                if header[:3] != ["image", "face", "status"]:
                    raise ValueError
                if added := [name for name in header if name not in _COLUMNS]:
                    raise AgeflowError(
                        f"has the column {added[0]!r}, which would be lost: choose another --out"
                    )
        except AgeflowError:
            raise
        except (ValueError, TypeError, RecursionError, csv.Error) as error:
            raise AgeflowError(
                "exists, and holds no predictions, or edited ones: choose another --out"
            ) from error


def _read_csv_columns(lines: Iterable[str]) -> Iterator[list[str]]:
    """Yield the header. Raise `ValueError` at a row that `write_rows` did not write."""
    reader = csv.reader(lines)
    yield (header := next(reader))
    for row in reader:
        if row and (len(row) != len(header) or not row[2]):
            raise ValueError


def _read_json_columns(lines: Iterator[str]) -> Iterator[list[str]]:
    """Yield the keys of each row, from the layout of `write_rows`."""
    if next(lines).strip() != "[":
        raise ValueError
    for line in lines:
        if (text := line.strip().removesuffix(",")) not in {"]", ""}:
            yield list(json.loads(text))
