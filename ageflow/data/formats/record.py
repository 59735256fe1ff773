"""The record type and the parsing functions that the landmark formats share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ageflow.errors import AgeflowError

type Points = list[list[float]]
type Polylines = list[list[int]]


@dataclass(frozen=True)
class LandmarkRecord:
    """One face of a landmark file.

    Attributes:
        points: `(x, y)` in 0-based pixel centers.
        image: The image's name, in a multi-image file.
        location: The record's position in a multi-image file, for error messages.
        size: The image's width and height.
        y_up: Whether y is the image's height minus the row.
        ignores_exif: Whether `points` and `size` refer to the stored, not the upright, image.
        lines: The template's polylines, as lists of point indices.
        labels: The age and gender, as text.
        error: Why this record is invalid. The file's other records stay usable.
    """

    points: Points
    image: str | None = None
    location: str | None = None
    size: tuple[int, int] | None = None
    y_up: bool = False
    ignores_exif: bool = False
    lines: Polylines = field(default_factory=list)
    labels: Mapping[str, str] = field(default_factory=dict)
    error: str | None = None


def iterate_lines(text: str, start: int = 1) -> Iterator[tuple[int, str]]:
    """Yield the line number, from `start`, and the content of each non-comment line of `text`."""
    for number, line in enumerate(text.split("\n"), start):
        if (line := line.strip()) and not line.startswith("#"):
            yield number, line


def parse_points(lines: Iterable[tuple[int, str]]) -> Points:
    """Parse one `x y` pair from each of the numbered `lines`."""
    points = []
    for number, line in lines:
        cells = line.split()
        if len(cells) != 2 or "," in line or ";" in line or "#" in line:
            cells = line.partition("#")[0].replace(", ", " ").replace(";", " ").split()
            # A comma is a decimal comma if another delimiter separates x from y.
            cells = cells[0].split(",") if len(cells) == 1 else [c.replace(",", ".") for c in cells]
        try:
            x, y = cells
            points.append([float(x), float(y)])
        except ValueError:
            raise AgeflowError(f"line {number} must be 'x y', got {line[:40]!r}") from None
    return points


def format_points(points: Points, separator: str = " ") -> str:
    """Format `points` one per line, with `separator` between x and y."""
    return "".join(f"{x:.4f}{separator}{y:.4f}\n" for x, y in points)


def get_single_record(records: Sequence[LandmarkRecord]) -> LandmarkRecord:
    """Return the one element of `records`, for a single-face format."""
    if len(records) != 1:
        raise AgeflowError(f"this format holds one face, not {len(records)}")
    return records[0]
