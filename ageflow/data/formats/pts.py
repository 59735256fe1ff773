"""`.pts`, as FG-NET and menpo write it. Its coordinates are 1-based."""

import re
from collections.abc import Sequence

from ageflow.data.formats.record import (
    LandmarkRecord,
    format_points,
    get_single_record,
    iterate_lines,
    parse_points,
)
from ageflow.errors import AgeflowError

_POINT_COUNT = re.compile(r"n_points\s*:?\s*(\d{1,9})\b", re.IGNORECASE)


def parse_records(text: str) -> list[LandmarkRecord]:
    """Parse the file content `text`."""
    header, opening, rest = text.partition("{")
    if not opening or not (declared := _POINT_COUNT.search(header)):
        raise AgeflowError("is not a .pts file: it needs an 'n_points:' line, then '{'")
    body, closing, trailer = rest.partition("}")
    if not closing:
        raise AgeflowError("is truncated: it has no closing '}'")
    if "{" in trailer:
        raise AgeflowError("holds more than one set of points")
    points = parse_points(iterate_lines(body, start=header.count("\n") + 1))
    if len(points) != int(declared[1]):
        raise AgeflowError(f"has {len(points)} points, but says n_points: {declared[1]}")
    return [LandmarkRecord([[x - 1, y - 1] for x, y in points])]


def format_records(records: Sequence[LandmarkRecord]) -> str:
    """Return the file content for `records`."""
    points = [[x + 1, y + 1] for x, y in get_single_record(records).points]
    return f"version: 1\nn_points: {len(points)}\n{{\n{format_points(points)}}}\n"
