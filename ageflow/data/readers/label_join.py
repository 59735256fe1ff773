"""Joining a label table to images, by file name or by an id in the file name."""

import re
from pathlib import Path, PureWindowsPath

from ageflow.config.data import DataConfig
from ageflow.data.readers.labels import normalize_number
from ageflow.data.readers.paths import normalize_name
from ageflow.data.readers.records import RecordParser
from ageflow.data.readers.rows import Listing, Row
from ageflow.data.readers.tables import Record, Table
from ageflow.errors import AgeflowError

# By row index: the id that matched, and the records with that id.
type Matches = dict[int, tuple[str, list[Record]]]

_KEY_ROLES = ("image", "id", "subject")


def join_labels(listing: Listing, table: Table, config: DataConfig) -> list[Row]:
    """Apply the records of `table` to the rows of `listing`, and return the rows that match."""
    keys = [key for key in _KEY_ROLES if key in table.roles]
    if not keys:
        raise AgeflowError(
            f"{table.path}: none of {table.headings} identifies a row's images: "
            "set data.columns.id to the column that holds the id in their names"
        )
    # An id column may be a row number, so it ranks last unless data.columns names it.
    key = min(keys, key=lambda key: (key not in config.column_overrides, key == "id"))
    if not (matches := _find_best_matches(listing.rows, table, key)):
        raise AgeflowError(
            f"{table.path}: no {key} in it, such as {table.records[0].cells[key]!r}, is part of an "
            f"image's name, such as {listing.rows[0].name!r}"
        )
    parser, extra_rows = RecordParser(table, config), []
    for index, (matched_id, records) in matches.items():
        # Records of one image with different boxes are different faces.
        faces: dict[tuple[str, ...], list[Record]] = {}
        for record in records:
            faces.setdefault(parser.get_box_key(record), []).append(record)
        original = listing.rows[index]
        copies = [original.copy() for _ in range(len(faces) - 1)]
        extra_rows += copies
        for row, (first, *repeats) in zip([original, *copies], faces.values(), strict=True):
            labels = repeats and parser.get_label_key(first, key)
            if conflicts := [r for r in repeats if parser.get_label_key(r, key) != labels]:
                lines = f"lines {first.line} and {conflicts[0].line}"
                row.problems.append(f"{table.path}: {lines} differ, and are both for {row.name}")
                continue
            file_name_subject = row.subject
            parser.apply_record(row, first, overwrite=config.labels_path is not None)
            is_shared_id = matched_id != normalize_name(row.image_path.stem)
            if key == "subject" or (key == "id" and "subject" not in table.roles and is_shared_id):
                # The file name keeps the leading zeros that a spreadsheet drops.
                table_subject = matched_id if matched_id.isdecimal() else first.cells[key]
                row.subject = file_name_subject or table_subject
    listing.rows += extra_rows
    listing.kind += f", with labels from {table.path.name}"
    matched_lines = {record.line for _, records in matches.values() for record in records}
    if unmatched_count := len(table.records) - len(matched_lines):
        listing.notes.append(f"Rows of the label table that match no photo: {unmatched_count}.")
    return [listing.rows[index] for index in matches] + extra_rows


def _find_best_matches(rows: list[Row], table: Table, key: str) -> Matches:
    """Match `rows` by the one path component that matches the most records."""
    records: dict[str, list[Record]] = {}
    for record in table.records:
        cell = record.cells[key]
        name = PureWindowsPath(cell).as_posix() if key == "image" else cell
        records.setdefault(normalize_name(name), []).append(record)
    components = zip(*(_list_candidate_ids(row, key) for row in rows), strict=True)
    best, *others = sorted((_match_ids(ids, records) for ids in components), key=len, reverse=True)
    for other in others:
        conflicts = [i for i in other.keys() & best.keys() if other[i][1] != best[i][1]]
        if len(other) == len(best) and conflicts:
            index = min(conflicts)
            raise AgeflowError(
                f"{table.path}: the id of {rows[index].name} could be {best[index][0]} or "
                f"{other[index][0]}: add an image column"
            )
    return best


def _match_ids(row_ids: tuple[list[str], ...], records: dict[str, list[Record]]) -> Matches:
    # A spreadsheet converts 007 to 7. That matches too, unless 7 is another image's id.
    exact_ids = {candidate for candidates in row_ids for candidate in candidates}
    by_number: dict[str, list[Record]] = {}
    for name in sorted(records.keys() - exact_ids):
        by_number.setdefault(normalize_number(name), []).extend(records[name])
    matches: Matches = {}
    for index, candidates in enumerate(row_ids):
        for candidate in candidates:
            if match := records.get(candidate) or by_number.get(normalize_number(candidate)):
                matches[index] = candidate, match
                break
    return matches


def _list_candidate_ids(row: Row, key: str) -> list[list[str]]:
    """List the possible ids of `row` per path component: name, directories, first number."""
    path = Path(normalize_name(row.name))
    names = [path.as_posix(), path.name, path.stem]
    if key == "image":
        return [names]
    if row.subject:
        return [[*names, normalize_name(row.subject)], [], []]
    prefixes = [path.stem[: match.start()] for match in re.finditer(r"(?<=.)[-_. ]", path.stem)]
    return [names + prefixes[::-1], list(path.parts[-2::-1]), re.findall(r"\d+", path.stem)[:1]]
