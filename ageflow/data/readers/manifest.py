"""Data sets that one file lists: a manifest, or a multi-image landmark file."""

from pathlib import Path

from ageflow.config.data import DataConfig
from ageflow.data.landmarks import READABLE_FORMATS
from ageflow.data.photos import is_image_path
from ageflow.data.readers.labels import is_missing
from ageflow.data.readers.landmark_finder import LandmarkFinder
from ageflow.data.readers.paths import PathResolver, get_relative_name
from ageflow.data.readers.records import RecordParser
from ageflow.data.readers.rows import Listing, Row, assign_splits_by_directory
from ageflow.data.readers.tables import Table, normalize_heading
from ageflow.errors import AgeflowError


def read_manifest(table: Table, config: DataConfig) -> Listing:
    """List one row per record of `table`, which needs an image column."""
    if "image" not in table.roles:
        raise AgeflowError(
            f"{table.path}: none of {table.headings} is an image column: set data.columns.image, "
            "or pass the image directory as --data to join this table to it by id"
        )
    directory, resolver, rows = table.path.parent, PathResolver(), []
    parser = RecordParser(table, config)
    id_is_subject = "subject" not in config.column_overrides and _is_id_subject(table)
    for record in table.records:
        name, origin = record.cells["image"], f"{table.path}: line {record.line}"
        row = Row(name, directory / name, origin)
        with row.collect_errors(origin):
            if not name:
                raise AgeflowError("names no image")
            row.image_path = path = resolver.resolve_path(directory, name, is_image_path)
            is_absolute = Path(name).is_absolute()
            row.name = path.as_posix() if is_absolute else get_relative_name(path, directory)
            if not is_missing(file := record.cells.get("landmarks", "")):
                row.landmarks = resolver.resolve_path(
                    directory, file, lambda path: path.suffix.lower() in READABLE_FORMATS
                )
        parser.apply_record(row, record)
        if id_is_subject:
            row.set_labels({"subject": record.cells["id"]}, origin, {})
        rows.append(row)
    assign_splits_by_directory(rows)
    unused = parser.get_unused_headings()
    has_role = {"age": parser.has_ages, "subject": id_is_subject or "subject" in table.roles}
    notes = [
        f"No column is taken as the {role}. If one of {unused} is, set data.columns.{role}."
        for role in has_role
        if unused and not has_role[role] and role not in config.column_overrides
    ]
    return Listing("a manifest", rows, notes)


def _is_id_subject(table: Table) -> bool:
    """Return whether the `id` column identifies subjects. It may instead identify rows."""
    if "id" not in table.roles or "subject" in table.roles:
        return False
    row_count, id_count = len(table.records), len({r.cells["id"] for r in table.records})
    if id_count == row_count:
        return False
    # Row numbers may repeat by mistake. Another id column would then hold the subjects.
    for heading in table.records[0].others:
        is_id = normalize_heading(heading).endswith(("id", "name", "code"))
        value_count = len({record.others[heading] for record in table.records})
        if is_id and 1 < value_count < id_count and 3 * id_count > 2 * row_count:
            raise AgeflowError(
                f"{table.path}: the id column and {heading!r} could each be the subject column: "
                "set data.columns.subject"
            )
    return True


def read_landmark_listing(file: Path) -> Listing:
    """List one row per record of the multi-image landmark `file`."""
    finder, rows = LandmarkFinder(file), []
    for entry in finder.iterate_records(file):
        path = finder.resolve_image_path(entry)
        rows.append(Row(get_relative_name(path, file.parent), path, landmarks=entry))
    assign_splits_by_directory(rows)
    return Listing("a landmark file", rows)
