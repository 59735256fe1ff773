"""Reading CSV files and workbooks as spreadsheets save them, and writing CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ageflow.data.readers.paths import normalize_name
from ageflow.data.readers.workbooks import WORKBOOK_SUFFIXES, read_sheets
from ageflow.data.text import decode_text_file
from ageflow.errors import AgeflowError, add_error_context

type NumberedRows = Iterator[tuple[int, list[str]]]

_ID_SUFFIX = r"(id|name|no|nr|num|number|code)?"
# The headings of each role, without spaces or punctuation. The first pattern that matches wins.
ROLES = {
    "image": [r"(image|img|photo|picture|file)s?(name|path|file|filename)?|path"],
    "landmarks": [r"(landmark|point|template|pts|tem)s?(file|path)?"],
    "age": [
        r"(face|real|true|actual|subject)?age(in)?(years|yrs|y)?",
        r"(patient|participant|person|chronological)age|ageat(photo|capture|visit)",
    ],
    "gender": [
        r"(face|true|subject)?(gender|sex)(mf|fm)?",
        r"(patient|participant|person)(gender|sex)",
    ],
    "subject": [
        r"(subject|subj|person|participant|identity|individual)(id|name|no|number)?|faceid|idnum",
        r"(patient|client|customer|volunteer|user|child|student|speaker|actor|celeb|celebrity"
        r"|member|employee|donor|respondent|model)id|[ps]id|mrn",
        rf"(subject|person|participant|patient|volunteer|speaker|celebrity){_ID_SUFFIX}",
    ],
    "id": [r"id|(image|photo|file)id"],
}

_NO_HEADER = (
    "has no header row with a column such as image, subject, age or gender. "
    "If its columns have other names, give them, as in data.columns.age=Alter"
)
_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 50
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# The escapes by which spreadsheets and `format_csv` keep a cell as text.
_ESCAPED_TEXT = re.compile(r"=\"(.*)\"|'([-=+@].*|\d+)")


class Record(NamedTuple):
    """A table row: its line number, `cells` by role, `others` by heading, and any syntax error."""

    line: int
    cells: dict[str, str]
    others: dict[str, str]
    error: str | None


@dataclass(frozen=True)
class Table:
    """A parsed table, and the column `roles` that its `headings` have."""

    path: Path
    headings: list[str]
    roles: set[str]
    records: list[Record]


class MissingHeaderError(AgeflowError):
    """No row of the file has a known heading."""


class _Header(NamedTuple):
    """A header candidate. The one with the highest `rank` is selected."""

    rank: tuple[int, int, int]
    row_index: int
    indices: dict[str, list[int]]


def read_table(path: Path, columns: Mapping[str, object], *, max_rows: int | None = None) -> Table:
    """Read a table. Its header is the row that matches the most column roles.

    Args:
        path: A workbook, or a text file with any common delimiter.
        columns: Overrides by role: a heading, or False if no column has that role.
        max_rows: The maximum number of records.
    """
    with add_error_context(path):
        if path.suffix.lower() == ".numbers":
            raise AgeflowError("is a Numbers document: export it as CSV or .xlsx")
        is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
        header, rows = (_read_workbook if is_workbook else _read_delimited)(path, columns)
        headings = [cell.strip() for cell in next(islice(rows, header.row_index, None))[1]]
        roles = _select_columns(headings, header.indices, columns)
        parsed = (_parse_row(line, row, headings, roles) for line, row in rows)
        records = list(islice(filter(None, parsed), max_rows and max_rows + 1))
        if not records:
            raise AgeflowError("has no rows under its header")
        if max_rows and len(records) > max_rows:
            raise AgeflowError(f"has more than {max_rows} rows, which is the limit")
        return Table(path, headings, set(roles), records)


def _read_delimited(path: Path, columns: Mapping[str, object]) -> tuple[_Header, NumberedRows]:
    text = decode_text_file(path, limit_mb=200)
    headers = {
        delimiter: header
        for delimiter in _DELIMITERS
        if (header := _find_header(_iterate_csv(text[:1_000_000], delimiter), columns))
    }
    if not headers:
        raise MissingHeaderError(_NO_HEADER)
    delimiter = max(headers, key=lambda delimiter: headers[delimiter].rank)
    return headers[delimiter], _iterate_csv(text, delimiter)


def _iterate_csv(text: str, delimiter: str) -> NumberedRows:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise AgeflowError(f"line {line}: {error}: is a quote left open?") from error


def _read_workbook(path: Path, columns: Mapping[str, object]) -> tuple[_Header, NumberedRows]:
    sheets = read_sheets(path)
    headers = {
        name: header
        for name, rows in sheets.items()
        if (header := _find_header(enumerate(rows), columns))
    }
    if not headers:
        raise MissingHeaderError(_NO_HEADER)
    role_count = max(len(header.indices) for header in headers.values())
    name, *others = (name for name in headers if len(headers[name].indices) == role_count)
    if others:
        raise AgeflowError(
            f"the sheets {name!r} and {others[0]!r} could each hold the labels: "
            "hide one, or save each as a file"
        )
    return headers[name], enumerate(sheets[name], start=1)


def _find_header(rows: NumberedRows, columns: Mapping[str, object]) -> _Header | None:
    candidates = []
    # A syntax error is reported when the records are read.
    with suppress(AgeflowError):
        for index, (_, row) in enumerate(islice(rows, _MAX_HEADER_ROW)):
            if indices := _match_roles(row, columns):
                rank = len(indices), sum(map(bool, row)), -index
                candidates.append(_Header(rank, index, indices))
    return max(candidates, key=lambda header: header.rank, default=None)


def normalize_heading(heading: object) -> str:
    """Normalize `heading`, and remove its spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize_name(str(heading)))


def _match_roles(row: list[str], columns: Mapping[str, object]) -> dict[str, list[int]]:
    headings = list(map(normalize_heading, row))
    assigned = {normalize_heading(heading) for heading in columns.values()}

    def find_columns(role: str) -> list[int]:
        if role in columns:
            expected = None if columns[role] is False else normalize_heading(columns[role])
            return [index for index, heading in enumerate(headings) if heading == expected]
        candidates = (
            [i for i, h in enumerate(headings) if h not in assigned and re.fullmatch(pattern, h)]
            for pattern in ROLES[role]
        )
        return next(filter(None, candidates), [])

    return {role: indices for role in ROLES if (indices := find_columns(role))}


def _select_columns(
    header: list[str], indices: dict[str, list[int]], columns: Mapping[str, object]
) -> dict[str, int]:
    for role, heading in columns.items():
        if role in ROLES and heading is not False and role not in indices:
            raise AgeflowError(
                f"has no column {heading!r} for data.columns.{role}: it has {header}"
            )
    for role, matches in indices.items():
        if len(matches) > 1 and role != "id":
            candidates = " and ".join(repr(header[index]) for index in matches)
            raise AgeflowError(
                f"{candidates} could each be the {role} column: "
                f"rename one, or set data.columns.{role}"
            )
    return {role: matches[0] for role, matches in indices.items()}


def _parse_row(
    line: int, row: list[str], header: list[str], roles: dict[str, int]
) -> Record | None:
    """Parse `row`. Return None for an empty row, a comment or a repeated header."""
    cells = [cell.strip() for cell in row]
    if not any(cells) or cells == header or (cells[0].startswith("#") and not any(cells[1:])):
        return None
    error = None
    if any(cells[len(header) :]):
        error = f"has {len(cells)} cells under {len(header)} headings: is a comma not in quotes?"
    elif any(
        cell.count("\n")
        and cell.count(",") + cell.count(";") + cell.count("\t") >= 2 * len(header) - 2
        for cell in cells
    ):
        error = "has a cell that contains the rows below it: is a quote left open?"
    cells = [
        (m[1] or m[2] or "") if (m := _ESCAPED_TEXT.fullmatch(cell)) else cell for cell in cells
    ]
    cells += [""] * (len(header) - len(cells))
    used = {index for role, index in roles.items() if role != "id"}
    others = {name: cells[index] for index, name in enumerate(header) if name and index not in used}
    return Record(line, {role: cells[index] for role, index in roles.items()}, others, error)


def collect_column_names(rows: Iterable[Mapping[str, object]]) -> list[str]:
    """Return the keys of `rows` in order of first occurrence."""
    return list(dict.fromkeys(column for row in rows for column in row))


def format_csv(
    rows: Sequence[Mapping[str, object]],
    columns: Sequence[str] | None = None,
    *,
    header: bool = True,
) -> str:
    """Format `rows` as CSV, escaping text that a spreadsheet would evaluate as a formula.

    Args:
        rows: Cells by column name.
        columns: The columns to write; by default all.
        header: Whether to write the header row.
    """
    columns = columns or collect_column_names(rows)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str) or re.fullmatch(r"-\d+(\.\d+)?", cell):
        return cell
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
