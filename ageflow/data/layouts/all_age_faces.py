"""The layout of All-Age-Faces."""

from pathlib import Path
from typing import override

from ageflow.config.data import DataConfig
from ageflow.data.faces import Split
from ageflow.data.formats.record import LandmarkRecord, iterate_lines, parse_points
from ageflow.data.layouts.base import LAYOUTS, FileNameLayout
from ageflow.data.readers.landmark_finder import LandmarkFileRecord
from ageflow.data.readers.rows import Row
from ageflow.data.text import decode_text_file
from ageflow.errors import add_error_context

_ORIGINALS, _LISTS, _LANDMARKS = "original images", "image sets", "key points"
_LAST_FEMALE_SERIAL = 7380


@LAYOUTS.register("all_age_faces")
class AllAgeFacesLayout(FileNameLayout):
    """A serial number and the age in each name, with split lists and landmarks beside the images.

    The data set's root stands for its `original images`, which the landmarks refer to.
    """

    title = "All-Age-Faces"
    example = "00000A02.jpg"
    pattern = r"(?P<subject>\d{5})A(?P<age>\d{2})"
    has_label_files = True

    @override
    def count_matches(self, directory: Path, rows: list[Row]) -> int:
        # Without the lists, the names are indistinguishable from FG-NET's.
        has_lists = (_find_root(directory) / _LISTS).is_dir()
        return super().count_matches(directory, rows) if has_lists else 0

    @override
    def label_rows(self, directory: Path, rows: list[Row], config: DataConfig) -> list[Row]:
        root = _find_root(directory)
        originals = [row for row in rows if row.name.startswith(f"{_ORIGINALS}/")]
        has_landmarks = bool(originals) or directory.resolve().name == _ORIGINALS
        rows = [row for row in originals or rows if not row.name.startswith("example/")]
        splits = _read_splits(root / _LISTS)
        for row in super().label_rows(directory, rows, config):
            if row.subject:
                row.gender = "female" if int(row.subject) <= _LAST_FEMALE_SERIAL else "male"
                row.split = splits.get(row.image_path.name)
            path = root / _LANDMARKS / f"{row.image_path.stem}.txt"
            if has_landmarks and path.is_file():
                with row.collect_errors(path):
                    points = parse_points(iterate_lines(decode_text_file(path, limit_mb=1)))
                    row.bundled_landmarks = LandmarkFileRecord(path, LandmarkRecord(points))
        return rows


def _find_root(directory: Path) -> Path:
    return directory if (directory / _LISTS).is_dir() else directory.resolve().parent


def _read_splits(directory: Path) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    for split in ("train", "val"):
        if (path := directory / f"{split}.txt").is_file():
            with add_error_context(path):
                lines = iterate_lines(decode_text_file(path, limit_mb=10))
                splits |= {line.split()[0]: split for _, line in lines}
    return splits
