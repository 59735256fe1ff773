"""`.tem`, of Psychomorph and WebMorph: a point count, the points, and then polylines."""

from collections.abc import Sequence
from itertools import islice, takewhile

from ageflow.data.formats.record import (
    LandmarkRecord,
    Polylines,
    format_points,
    get_single_record,
    iterate_lines,
    parse_points,
)
from ageflow.errors import AgeflowError


def parse_records(text: str) -> list[LandmarkRecord]:
    """Parse the file content `text`."""
    lines = list(iterate_lines(text))
    if not lines or not _is_count(declared := lines[0][1]):
        raise AgeflowError("is not a .tem file: its first line must be the number of points")
    # The next single integer is the polyline count.
    points = parse_points(takewhile(lambda line: not line[1].isdecimal(), lines[1:]))
    if len(points) != int(declared):
        raise AgeflowError(f"has {len(points)} points, but its first line says {declared}")
    words = [word for _, line in lines[1 + len(points) :] for word in line.split()]
    return [LandmarkRecord(points, lines=_parse_polylines(words, len(points)))]


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def _parse_polylines(words: list[str], point_count: int) -> Polylines:
    """Parse a count, and then each polyline's closed flag, length and point indices.

    No estimate depends on the polylines, so a malformed section gives none instead of an error.
    """
    numbers = map(int, takewhile(_is_count, words))
    polylines = []
    for _ in range(next(numbers, 0)):
        is_closed, length = next(numbers, 0), next(numbers, -1)
        indices = list(islice(numbers, max(length, 0)))
        if len(indices) != length or max(indices, default=0) >= point_count:
            return []
        polylines.append(indices + indices[:1] if is_closed else indices)
    return polylines


def format_records(records: Sequence[LandmarkRecord]) -> str:
    """Return the file content for `records`."""
    record = get_single_record(records)
    # WebMorph's editor drops every row that has a negative number.
    points = [[max(0.0, x), max(0.0, y)] for x, y in record.points]
    polylines = "".join(f"0\n{len(line)}\n{' '.join(map(str, line))}\n" for line in record.lines)
    return f"{len(points)}\n{format_points(points, '\t')}{len(record.lines)}\n{polylines}"
