"""Data sets that are a directory of images, labeled by a known layout or by a table."""

import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ageflow.config.data import DataConfig
from ageflow.data.layouts.base import select_layout
from ageflow.data.photos import list_images
from ageflow.data.readers.label_join import join_labels
from ageflow.data.readers.labels import match_split, normalize_number
from ageflow.data.readers.manifest import read_manifest
from ageflow.data.readers.records import RecordParser
from ageflow.data.readers.rows import Listing, Row, assign_splits_by_directory
from ageflow.data.readers.tables import MissingHeaderError, Table, read_table
from ageflow.data.readers.workbooks import WORKBOOK_SUFFIXES
from ageflow.errors import AgeflowError, add_error_context
from ageflow.utils.files import is_hidden

# Tables with these columns are ageflow's own output, whose ages are estimates.
_OUTPUT_COLUMNS = ({"face", "status"}, {"fold", "true_age"})


def read_directory(directory: Path, config: DataConfig) -> Listing:
    """List the images in `directory` and its subdirectories, with their labels."""
    notes: list[str] = []
    find_tables = cache(partial(_find_tables, directory, config, notes))
    with add_error_context(directory):
        depth = len(directory.parts)
        paths = [path for path in list_images(directory) if path.parts[depth] != "outputs"]
        if not paths:
            raise AgeflowError("holds no photos")
    rows = [Row("/".join(path.parts[depth:]), path) for path in paths]
    assign_splits_by_directory(rows)
    layout = select_layout(config.layout, directory, rows, has_table=lambda: bool(find_tables()))
    listing = Listing("a directory", rows, notes, directory)
    if layout:
        listing.kind = f"{layout.title}'s layout"
        listing.rows = layout.label_rows(directory, rows, config)
    tables = [] if layout and layout.has_label_files and not config.labels else find_tables()
    if len(tables) > 1:
        _join_split_tables(listing, tables, config)
    elif tables and not (config.labels or layout) and tables[0].roles >= {"image", "landmarks"}:
        return read_manifest(tables[0], config)
    elif tables:
        join_labels(listing, tables[0], config)
    return listing


def _find_tables(directory: Path, config: DataConfig, notes: list[str]) -> list[Table]:
    """Read the table that `config` names, or else the label tables in `directory`."""
    if config.labels_path:
        return [read_table(config.labels_path, config.column_overrides)]
    tables: list[Table] = []
    for path in [] if config.labels is False else sorted(directory.iterdir()):
        is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
        is_table = is_workbook or path.suffix.lower() in {".csv", ".tsv"}
        # Excel keeps a lock file `~$NAME` beside an open workbook.
        if not is_table or is_hidden(path) or path.name.startswith("~$"):
            continue
        try:
            table = read_table(path, config.column_overrides)
            if any(columns <= set(table.headings) for columns in _OUTPUT_COLUMNS):
                continue
            has_labels = (
                table.roles & {"gender", "landmarks"} or RecordParser(table, config).has_ages
            )
        except AgeflowError as error:
            if not (is_workbook and isinstance(error.__cause__, MissingHeaderError)):
                hint = "If it holds no labels, set data.labels=false"
                raise AgeflowError(f"{error}. {hint}") from error
            has_labels = False
        if not has_labels:
            notes.append("A table in the directory has no age or gender column: see data.columns.")
        # A workbook is often saved beside its own CSV export.
        elif not any(_have_equal_cells(table, other) for other in tables):
            tables.append(table)
    return tables


def _have_equal_cells(first: Table, second: Table) -> bool:
    def list_cells(table: Table) -> list[str]:
        records = ((record.cells | record.others).values() for record in table.records)
        return [normalize_number(cell).replace(",", ".") for cells in records for cell in cells]

    return len(first.records) == len(second.records) and list_cells(first) == list_cells(second)


def _join_split_tables(listing: Listing, tables: list[Table], config: DataConfig) -> None:
    """Join tables such as `train.csv` and `test.csv`, whose names give their rows' split."""
    splits = [
        next(filter(None, map(match_split, re.split(r"[\W_]+", table.path.stem))), None)
        for table in tables
    ]
    if None in splits or len(set(splits)) < len(tables):
        names = " and ".join(table.path.name for table in tables)
        raise AgeflowError(
            f"{listing.directory}: {names} could each hold the labels: give one as --labels"
        )
    # Each table labels its own copy of the rows, so an image in two tables is on two sides.
    labeled = []
    for table, split in zip(tables, splits, strict=True):
        rows = [row for row in listing.rows if row.split in {None, split}] or listing.rows
        subset = Listing("", [row.copy() for row in rows], listing.notes)
        labeled += [replace(row, split=split) for row in join_labels(subset, table, config)]
    names_with_labels = {row.name for row in labeled}
    listing.rows = labeled + [row for row in listing.rows if row.name not in names_with_labels]
