"""The layout of FairFace."""

from pathlib import Path
from typing import override

from ageflow.config.data import DataConfig
from ageflow.data.layouts.base import LAYOUTS, Layout, find_split_root
from ageflow.data.readers.records import RecordParser
from ageflow.data.readers.rows import Row
from ageflow.data.readers.tables import read_table

_SIGNATURE_COLUMN = b"service_test"


@LAYOUTS.register("fairface")
class FairFaceLayout(Layout):
    """`train` and `val`, each with a table of age ranges and genders.

    `val` becomes the test split: it is the set that results are published on.
    """

    title = "FairFace"
    has_label_files = True

    @override
    def count_matches(self, directory: Path, rows: list[Row]) -> int:
        return len(rows) if _find_tables(directory) else 0

    @override
    def label_rows(self, directory: Path, rows: list[Row], config: DataConfig) -> list[Row]:
        name = directory.resolve().name
        rows_by_name = {"/".join(f"{name}/{row.name}".split("/")[-2:]): row for row in rows}
        for path in _find_tables(directory):
            table = read_table(path, config.column_overrides)
            parser = RecordParser(table, config)
            for record in table.records:
                if row := rows_by_name.get(record.cells.get("image", "")):
                    parser.apply_record(row, record)
                    row.split = "test" if record.cells["image"].startswith("val/") else "train"
        return rows


def _find_tables(directory: Path) -> list[Path]:
    tables = []
    for path in sorted(find_split_root(directory).glob("[!.]*.csv")):
        with path.open("rb") as file:
            # ageflow's own predictions repeat this column, under another first heading.
            header = file.readline(200)
            if _SIGNATURE_COLUMN in header and b"file" in header[:10]:
                tables.append(path)
    return tables
