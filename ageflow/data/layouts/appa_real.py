"""The layout of APPA-REAL."""

import re
from contextlib import suppress
from pathlib import Path
from typing import override

from ageflow.config.data import DataConfig
from ageflow.data.layouts.base import LAYOUTS, Layout, find_split_root
from ageflow.data.photos import read_image_size
from ageflow.data.readers.records import RecordParser
from ageflow.data.readers.rows import Row
from ageflow.data.readers.tables import read_table
from ageflow.errors import AgeflowError

_TABLE_PATTERN = "gt_avg_*.csv"
_CROP_SUFFIX = "_face.jpg"
# A crop is the detected face with a margin of 40% on each side.
_MARGIN = 0.4 / 1.8


@LAYOUTS.register("appa_real")
class AppaRealLayout(Layout):
    """`train`, `valid` and `test`, each with a table `gt_avg_SPLIT.csv`.

    An image is represented by its face crop `NAME_face.jpg`, if that exists.
    """

    title = "APPA-REAL"
    has_label_files = True

    @override
    def count_matches(self, directory: Path, rows: list[Row]) -> int:
        if not any(find_split_root(directory).glob(_TABLE_PATTERN)):
            return 0
        return sum(bool(re.match(r"\d{6}\.jpg", row.image_path.name)) for row in rows)

    @override
    def label_rows(self, directory: Path, rows: list[Row], config: DataConfig) -> list[Row]:
        # In sorted order, a crop replaces its uncropped image.
        rows_by_name = {row.image_path.name.removesuffix(_CROP_SUFFIX): row for row in rows}
        for path in sorted(find_split_root(directory).glob(_TABLE_PATTERN)):
            table = read_table(path, config.column_overrides)
            parser = RecordParser(table, config)
            for record in table.records:
                if row := rows_by_name.get(record.cells.get("image", "")):
                    parser.apply_record(row, record)
                    _set_crop_box(row)
        return list(rows_by_name.values())


def _set_crop_box(row: Row) -> None:
    """Set the box of the labeled face, since a crop's margin may hold other faces."""
    # An unreadable image is reported when it is decoded.
    with suppress(AgeflowError, OSError):
        width, height = read_image_size(row.image_path)
        # Where the authors' detector failed, the "crop" is the whole image, which is not square.
        if row.name.endswith(_CROP_SUFFIX) and abs(width - height) <= 0.02 * width:
            left, top = _MARGIN * width, _MARGIN * height
            row.box = left, top, width - left, height - top
