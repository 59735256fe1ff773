"""Interpreting the records of a label table."""

import re
from collections.abc import Iterator

from ageflow.config.data import DataConfig
from ageflow.data.readers.boxes import find_box_columns
from ageflow.data.readers.dates import compute_age, infer_date_order, parse_date
from ageflow.data.readers.labels import (
    build_gender_codes,
    is_missing,
    match_age_range,
    match_split,
    normalize_number,
)
from ageflow.data.readers.rows import Row
from ageflow.data.readers.tables import Record, Table, normalize_heading
from ageflow.errors import AgeflowError, add_error_context

# These columns also stay in `Face.others`. A role's first pattern that matches a heading wins.
_OPTIONAL_ROLES = {
    "birth_date": [r"dob|birth(date|day)?|dateofbirth|born", r"yob|birthyear|yearofbirth"],
    "photo_date": [
        r"(photo|image|picture|capture|acquisition)(date|taken)|date(time)?(taken|original)"
        r"|dateof(the)?(photo|image|picture|capture|acquisition)|taken(on|at)?|doa",
        r"(visit|session|scan|exam)?date(time)?|timestamp",
        r"(photo|image)?year(taken)?",
    ],
    "age_range": [r"age(group|range|band|bracket|bin|class|category)"],
    "split": [r"(data)?(split|partition)", r"(data|sub)?set|usage|phase"],
}


class RecordParser:
    """Applies the records of a table to rows.

    Args:
        table: The label table.
        config: The `data` section.
    """

    def __init__(self, table: Table, config: DataConfig) -> None:
        self._table, self._overrides = table, config.column_overrides
        self._gender_codes = build_gender_codes(config.genders)
        self._headings = list(table.records[0].others)
        self._date_columns: list[str] = []
        self._range_column: str | None = None
        with add_error_context(table.path):
            self._box_columns = find_box_columns(self._headings, self._overrides.get("box"))
            self._split_column = self._find_column("split")
            # A column of fold numbers may also be headed `split`.
            if "split" not in self._overrides and not any(
                map(match_split, self._iterate_cells(self._split_column))
            ):
                self._split_column = None
            has_ages = not all(is_missing(r.cells.get("age", "")) for r in table.records)
            if not has_ages and self._overrides.get("age") is not False:
                self._find_age_columns()
        self._date_order = config.date_order or infer_date_order(
            text for heading in self._date_columns for text in self._iterate_cells(heading)
        )

    @property
    def has_ages(self) -> bool:
        """Whether the table has ages, age ranges or the dates to compute ages from."""
        return bool("age" in self._table.roles or self._date_columns or self._range_column)

    def get_unused_headings(self) -> list[str]:
        """Return the headings that have no role."""
        box_headings = self._box_columns.headings if self._box_columns else []
        used = {*box_headings, *self._date_columns, self._range_column, self._split_column}
        return [heading for heading in self._headings if heading not in used]

    def get_box_key(self, record: Record) -> tuple[str, ...]:
        """Return the box cells of `record`, which distinguish the faces of one image."""
        headings = self._box_columns.headings if self._box_columns else []
        return tuple(normalize_number(record.others[heading]) for heading in headings)

    def get_label_key(self, record: Record, ignored_role: str) -> list[str]:
        """Return the label cells of `record`, without that of `ignored_role`, for comparison."""
        roles = [role for role in ("age", "gender", "subject") if role != ignored_role]
        headings = filter(None, [*self._date_columns, self._range_column, self._split_column])
        cells = [record.cells.get(role, "") for role in roles]
        return list(map(normalize_number, cells + [record.others[h] for h in headings]))

    def apply_record(self, row: Row, record: Record, *, overwrite: bool = True) -> None:
        """Set the labels and other columns of `record` on `row`, as `Row.set_labels` does."""
        source = f"{self._table.path}: line {record.line}"
        if record.error:
            row.problems.append(f"{source}: {record.error}")
            return
        cells, others = dict(record.cells), record.others
        row.others |= others
        with row.collect_errors(source):
            if self._range_column:
                cells["age"] = others[self._range_column]
            dates = [others[heading] for heading in self._date_columns]
            if dates and not any(map(is_missing, dates)):
                birth_date, image_date = (parse_date(text, self._date_order) for text in dates)
                cells["age"] = str(compute_age(birth_date, image_date))
            if self._box_columns:
                row.box = self._box_columns.parse_box(others)
            if self._split_column and not is_missing(text := others[self._split_column]):
                row.split = match_split(text)
                if row.split is None:
                    raise AgeflowError(f"split {text[:40]!r} is not train, val or test")
        row.set_labels(cells, source, self._gender_codes, overwrite=overwrite)

    def _find_age_columns(self) -> None:
        birth_column = self._find_column("birth_date")
        if birth_column and (image_column := self._find_column("photo_date")):
            self._date_columns = [birth_column, image_column]
        # An `age_group` column may also hold class indices, which are not ages.
        elif any(map(match_age_range, self._iterate_cells(name := self._find_column("age_range")))):
            self._range_column = name

    def _find_column(self, role: str) -> str | None:
        if (override := self._overrides.get(role)) is False:
            return None
        is_given = override is not None
        for pattern in (
            [re.escape(normalize_heading(override))] if is_given else _OPTIONAL_ROLES[role]
        ):
            matches = [h for h in self._headings if re.fullmatch(pattern, normalize_heading(h))]
            if len(matches) > 1:
                raise AgeflowError(
                    f"{' and '.join(map(repr, matches))} could each be the {role} column: "
                    f"rename one, or set data.columns.{role}"
                )
            if matches:
                return matches[0]
        if is_given:
            raise AgeflowError(
                f"has no column {override!r} for data.columns.{role}: it has {self._table.headings}"
            )
        return None

    def _iterate_cells(self, heading: str | None) -> Iterator[str]:
        """Yield the distinct cells under `heading`."""
        return iter({record.others[heading] for record in self._table.records} if heading else ())
