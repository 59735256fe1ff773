"""`.tps`, of tpsDig and geomorph: one record per face, with y measured from the bottom edge."""

import re
from collections.abc import Sequence
from itertools import islice, takewhile
from pathlib import PurePosixPath

from ageflow.data.formats.record import (
    LandmarkRecord,
    Points,
    format_points,
    iterate_lines,
    parse_points,
)
from ageflow.errors import AgeflowError

_FIELD = re.compile(r"([a-z]\w*)\s*=(.*)", re.IGNORECASE)


def parse_records(text: str) -> list[LandmarkRecord]:
    """Parse the file content `text`."""
    blocks: list[list[tuple[int, str]]] = []
    for number, line in iterate_lines(text):
        if (field := _FIELD.match(line)) and field[1].upper() in {"LM", "LM3"}:
            blocks.append([])
        if blocks:
            blocks[-1].append((number, line))
    if not blocks:
        raise AgeflowError("is not a .tps file: it has no 'LM=' line")
    return list(map(_parse_record, blocks))


def _parse_record(lines: list[tuple[int, str]]) -> LandmarkRecord:
    fields = {m[1].upper(): m[2].strip() for _, line in lines if (m := _FIELD.match(line))}
    image, location = fields.get("IMAGE") or fields.get("ID"), f"line {lines[0][0]}"
    try:
        if "LM3" in fields:
            raise AgeflowError("holds 3-D points")
        points = _parse_blocks(lines)
        if [-1, -1] in points:
            raise AgeflowError(f"point {points.index([-1, -1]) + 1} is missing: it is -1 -1")
    except AgeflowError as error:
        return LandmarkRecord([], image, location, error=str(error))
    if _is_y_negated(points):
        return LandmarkRecord([[x, -y] for x, y in points], image, location)
    return LandmarkRecord(points, image, location, y_up=True)


def _is_y_negated(points: Points) -> bool:
    """Detect WebMorph's `-y`, which as a height would put most `points` below the image."""
    return sum(y < 0 for _, y in points) > len(points) / 2


def _parse_blocks(lines: list[tuple[int, str]]) -> Points:
    """Parse the landmarks of a record, and then the points of its curves."""
    points, section = [], "LM"
    for index, (_, line) in enumerate(lines):
        if not (field := _FIELD.match(line)):
            continue
        key, declared = field[1].upper(), field[2].strip()
        if key in {"CURVES", "OUTLINES"}:
            section = key
        elif key == "LM" or (key, section) == ("POINTS", "CURVES"):
            rows = takewhile(lambda row: not _FIELD.match(row[1]), islice(lines, index + 1, None))
            block = parse_points(rows)
            if str(len(block)) != (declared.lstrip("0") or "0"):
                raise AgeflowError(f"has {len(block)} points, and says {key}={declared[:20]}")
            points += block
    return points


def format_records(records: Sequence[LandmarkRecord]) -> str:
    """Return the file content for `records`."""
    blocks = []
    for record in records:
        if not (record.size and record.image):
            raise AgeflowError("this format needs each face's image")
        if not record.image.isprintable():
            raise AgeflowError(f"this format cannot hold the name {record.image!r}")
        points = [[x, record.size[1] - y] for x, y in record.points]
        if _is_y_negated(points):
            raise AgeflowError(f"most of the landmarks of {record.image!r} are below the image")
        rows = format_points(points)
        names = f"IMAGE={record.image}\nID={PurePosixPath(record.image).stem}\n"
        blocks.append(f"LM={len(record.points)}\n{rows}{names}")
    return "".join(blocks)
