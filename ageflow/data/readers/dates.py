"""Computing ages from a date of birth and the date of the image."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date

from ageflow.config.limits import MAX_AGE
from ageflow.data.readers.labels import normalize_text
from ageflow.errors import AgeflowError

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for length in (3, 4, None)
}
_TIME = re.compile(r"(,?\s|t)\d{1,2}:\d\d(:\d\d(\.\d+)?)?\s?([ap]m|z|utc|[-+]\d\d:?\d\d)?$")
_ORDINAL_SUFFIX = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_DAYS_PER_YEAR = 365.2425


def infer_date_order(texts: Iterable[str]) -> str | None:
    """Return `dmy` or `mdy` if the numeric dates among `texts` are valid in only that order."""
    orders = set()
    for fields in map(_split_fields, texts):
        if _is_year_last(fields):
            first, second = int(fields[0]), int(fields[1])
            if min(first, second) <= 12 < max(first, second):
                orders.add("dmy" if first > 12 else "mdy")
    return orders.pop() if len(orders) == 1 else None


def parse_date(text: str, order: str | None) -> date:
    """Parse `text` as a date with a four-digit year. A year alone stands for its middle.

    Args:
        text: A date such as `2024-03-01`, `1 March 2024` or `01/03/2024`, with an optional time.
        order: `dmy` or `mdy`, for numeric dates that end in the year. If it is None, a date
            whose day and month could be swapped is an error.
    """
    fields = _split_fields(text)
    if _is_year_last(fields):
        order = order or infer_date_order([text])
        if order is None and int(fields[0]) != int(fields[1]) and int(fields[0]) <= 12:
            raise AgeflowError(
                f"the day and month of {text!r} could be swapped: set data.date_order=dmy "
                "or data.date_order=mdy, or write dates as YYYY-MM-DD"
            )
        fields = fields[::-1] if order == "dmy" else [fields[2], *fields[:2]]
    elif len(fields) == 3 and len(fields[2]) == 4 and fields[2].isdecimal():
        fields = [fields[2], *fields[:2]] if fields[0] in _MONTHS else fields[::-1]
    elif len(fields) == 1 and len(digits := fields[0]) in {4, 8}:
        fields = [digits[:4], digits[4:6] or "7", digits[6:] or "1"]
    with suppress(ValueError, OverflowError):
        year, month, day = fields
        if len(year) == 4:
            return date(int(year), _MONTHS.get(month) or int(month), int(day))
    raise AgeflowError(f"{text[:40]!r} is not a date with a four-digit year, such as 2024-03-31")


def compute_age(birth_date: date, image_date: date) -> float:
    """Return the age in years on `image_date`. Its integer part is the completed years."""
    before_birthday = (image_date.month, image_date.day) < (birth_date.month, birth_date.day)
    years = image_date.year - birth_date.year - before_birthday
    if not 0 <= years < MAX_AGE:
        raise AgeflowError(
            f"the age from {birth_date} to {image_date} is not from 0 to {MAX_AGE:g}"
        )
    # Counted from the first of the month, since February 29 is not in every year.
    month_start = date(birth_date.year + years, birth_date.month, 1)
    days = (image_date - month_start).days - (birth_date.day - 1)
    return round(years + days / _DAYS_PER_YEAR, 3)


def _split_fields(text: str) -> list[str]:
    text = _ORDINAL_SUFFIX.sub("", _TIME.sub("", normalize_text(text[:60])))
    return re.findall(r"[^-/.:,\s年月日]+", text.removesuffix(".0"))


def _is_year_last(fields: list[str]) -> bool:
    """Return whether `fields` are a day and a month as numbers, and then a four-digit year."""
    return bool(re.fullmatch(r"\d\d? \d\d? \d{4}", " ".join(fields)))
