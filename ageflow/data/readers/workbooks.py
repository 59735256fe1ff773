"""Reading the cells of spreadsheet workbooks as text."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ageflow.errors import AgeflowError
from ageflow.utils.files import check_file

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}

# Workbooks are compressed, so this is about as many cells as the limit for CSV.
_LIMIT_MB = 50


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Return the rows of each visible sheet, by sheet name. Call it in `add_error_context`."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    check_file(path, limit_mb=_LIMIT_MB)
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            # calamine does not read the merged cells of ODS.
            get_sheet = partial(
                workbook.get_sheet_by_name, load_merged_cells=path.suffix.lower() != ".ods"
            )
            return {
                sheet.name: _read_cells(get_sheet(sheet.name))
                for sheet in workbook.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            }
    except CalamineError as error:
        raise AgeflowError(f"is not a readable workbook: {error}") from error


def _read_cells(sheet: CalamineSheet) -> list[list[str]]:
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged across rows, such as a subject's, applies to each of them.
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _format_cell(value: object) -> str:
    """Format `value` as in CSV. Dates become ISO 8601."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
