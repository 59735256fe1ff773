"""Reading a face's bounding box from the columns of a table."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ageflow.data.faces import Box
from ageflow.data.readers.labels import is_missing, normalize_text
from ageflow.data.readers.tables import normalize_heading
from ageflow.errors import AgeflowError

_PREFIX = r"(?:face|b?box|boundingbox|facebox|rect|roi)"
# The headings of each convention, in order of precedence.
_CONVENTIONS = [
    ("corners", "xmin|minx", "ymin|miny", "xmax|maxx", "ymax|maxy"),
    ("corners", "left", "top", "right", "bottom"),
    ("corners", "x0", "y0", "x1", "y1"),
    ("corners", "x1", "y1", "x2", "y2"),
    *(
        (kind, x, y, width, height)
        for width, height in (("w", "h"), ("width", "height"))
        for kind, x, y in (
            ("corner and size", "xmin|minx|left|x0|x1|x", "ymin|miny|top|y0|y1|y"),
            ("center and size", "xcent(er|re)|cent(er|re)x|cx", "ycent(er|re)|cent(er|re)y|cy"),
        )
    ),
]
_HINT = (
    "set data.columns.box=[LEFT,TOP,RIGHT,BOTTOM] to the headings of four columns, "
    "or data.columns.box=false to ignore them"
)


class BoxColumns(NamedTuple):
    """Four `headings`, which hold `corners`, a `corner and size` or a `center and size`."""

    kind: str
    headings: list[str]

    def parse_box(self, cells: Mapping[str, str]) -> Box | None:
        """Return the box in a row's `cells` by heading, or None if all four are missing."""
        texts = [cells[heading] for heading in self.headings]
        if all(map(is_missing, texts)):
            return None
        description = ", ".join(f"{h}={t[:20]}" for h, t in zip(self.headings, texts, strict=True))
        if any(re.fullmatch(r"[1-9]\d?,\d{3}", text) for text in texts):
            raise AgeflowError(
                f"the box {description} has a comma that could separate thousands or decimals"
            )
        try:
            values = [float(normalize_text(text).replace(",", ".")) for text in texts]
        except ValueError:
            raise AgeflowError(f"the box {description} is not four numbers") from None
        left, top, right, bottom = values
        if self.kind == "center and size":
            left, top = left - values[2] / 2, top - values[3] / 2
        if self.kind != "corners":
            right, bottom = left + values[2], top + values[3]
        if not (1 < right - left < math.inf and 1 < bottom - top < math.inf):
            raise AgeflowError(
                f"the box {description}, read as {self.kind}, must be in pixels "
                "and have a positive size"
            )
        return left, top, right, bottom


def find_box_columns(headings: Sequence[str], override: object) -> BoxColumns | None:
    """Find the box columns among `headings`.

    Args:
        headings: The headings that have no other role.
        override: The value of `data.columns.box`: None, False or the four corner headings.
    """
    if override is False:
        return None
    by_key = {normalize_heading(heading): heading for heading in headings}
    if override is not None:
        keys = list(map(normalize_heading, override)) if isinstance(override, list) else []
        if len(keys) != 4 or not by_key.keys() >= set(keys):
            raise AgeflowError(f"has no box columns {override!r} among {headings}: {_HINT}")
        return BoxColumns("corners", [by_key[key] for key in keys])
    # `x0, y0, x1, y1, x2, y2, ...` are landmarks.
    by_key = {
        key: heading
        for key, heading in by_key.items()
        if not ("x3" in by_key and re.fullmatch(r"[xy]\d+", key))
    }

    def find_heading(pattern: str) -> str | None:
        # `face_width` takes precedence over `width`, which may be the image's.
        patterns = f"{_PREFIX}({pattern})", pattern
        return next((by_key[k] for p in patterns for k in by_key if re.fullmatch(p, k)), None)

    for kind, *patterns in _CONVENTIONS:
        if len(matches := list(filter(None, map(find_heading, patterns)))) == 4:
            return BoxColumns(kind, matches)
    if heading := find_heading("bbox|boundingbox|facebox|facelocation"):
        raise AgeflowError(
            f"column {heading!r} could hold corners or a corner and a size: split it into "
            "x_min, y_min, x_max and y_max, or set data.columns.box=false to ignore it"
        )
    return None
