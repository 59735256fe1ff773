"""UTKFace's lists: an image name and then `x y` pairs on each line."""

import re
from itertools import batched, takewhile

from ageflow.data.formats.record import LandmarkRecord, iterate_lines
from ageflow.errors import AgeflowError

_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?|nan", re.IGNORECASE)


def parse_records(text: str) -> list[LandmarkRecord]:
    """Parse the file content `text`."""
    records = []
    for number, line in iterate_lines(text):
        # A name can hold spaces, so the numbers are taken from the end.
        words = line.split()
        count = sum(1 for _ in takewhile(_NUMBER.fullmatch, reversed(words[1:])))
        name = next((word for word in words[:1] if "." in word), " ".join(words[: -count or None]))
        values = [float(word.replace(",", ".")) for word in words[len(words) - count :]]
        if count % 2 or count < 6:
            error = f"must end in pairs of x and y, got {count} numbers"
            records.append(LandmarkRecord([], name, f"line {number}", error=error))
        else:
            points = list(map(list, batched(values, 2, strict=True)))
            records.append(LandmarkRecord(points, name, f"line {number}"))
    if all(record.error for record in records):
        raise AgeflowError("is not a landmark list: no line has a name and then x y x y ...")
    return records
