"""Parsing ages, age ranges, genders and split names."""

import re
import unicodedata
from collections.abc import Mapping

from ageflow.config.limits import MAX_AGE
from ageflow.data.faces import AgeRange, Gender, Split
from ageflow.data.readers.paths import normalize_name
from ageflow.errors import AgeflowError

_MISSING_VALUES = {
    "",
    "-",
    "--",
    "\N{EN DASH}",
    "\N{EM DASH}",
    ".",
    "?",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "none",
    "null",
    "unknown",
    "missing",
}
_GENDERS: dict[str, Gender | None] = {
    **dict.fromkeys(("f", "female", "woman", "women", "girl"), "female"),
    **dict.fromkeys(("m", "male", "man", "men", "boy"), "male"),
    # Valid values for which the model has no class.
    **dict.fromkeys(
        (
            "nonbinary",
            "non-binary",
            "non binary",
            "nb",
            "other",
            "diverse",
            "x",
            "u",
            "prefer not to say",
        )
    ),
}
_AGE = re.compile(
    r"(?P<number>[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?)\s*(y|yo|yrs?|years?( old)?)?\.?"
)
_YEARS = r"(\d{1,3}(?:\.\d+)?)"
_UNIT = r"\s*(?:y|yo|yrs?|years?(?: old)?)?"
_CLOSED_RANGE = re.compile(rf"[(\[]?{_YEARS}\s*(?:-|--|to|\.\.|~)\s*{_YEARS}[)\]]?{_UNIT}")
_RANGE_PAIR = re.compile(rf"([(\[])\s*{_YEARS}\s*[,;]\s*{_YEARS}\s*([)\]])")
_LOWER_BOUND = re.compile(
    rf"(?:more than|older than|over|above|>=?|≥)\s*{_YEARS}{_UNIT}"
    rf"|{_YEARS}{_UNIT}\s*(?:\+|plus|(?:and|or) (?:over|older|above|more|up)){_UNIT}"
)
_STRICT_UPPER_BOUND = re.compile(rf"(?:less than|younger than|under|below|<)\s*{_YEARS}{_UNIT}")
_UPPER_BOUND = re.compile(
    rf"(?:up to|<=|≤)\s*{_YEARS}{_UNIT}|{_YEARS}{_UNIT}\s*(?:and|or) (?:under|younger|below|less)"
)
_DASHES = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{HYPHEN}", "-"))
_SPLITS: dict[Split, re.Pattern[str]] = {
    "train": re.compile(r"train(ing)?|trn"),
    "val": re.compile(r"val(id(ation|ate)?)?|dev(el(opment)?)?"),
    "test": re.compile(r"test(ing)?|tst"),
}
_INTEGER = re.compile(r"0*(\d+?)([.,]0{1,2})?")


class GenderCodeError(AgeflowError):
    """The gender column has numeric codes, and `data.genders` does not map them."""


def normalize_text(text: str) -> str:
    """Apply `normalize_name`, and convert full-width characters to ASCII."""
    return unicodedata.normalize("NFKC", normalize_name(text))


def is_missing(text: str) -> bool:
    """Return whether `text` is a missing-value marker, such as `NA`."""
    return normalize_name(text) in _MISSING_VALUES


def normalize_number(text: str) -> str:
    """Normalize `text`, mapping `007` and `7.0` to `7` as a spreadsheet does."""
    word = normalize_text(text)
    number = _INTEGER.fullmatch(word) if len(word) < 40 else None
    return number[1] if number else word


def parse_age(text: str) -> float | None:
    """Parse `text` as an age in years. Return None for a missing value."""
    if is_missing(text):
        return None
    if len(text) > 40 or not (match := _AGE.fullmatch(normalize_text(text).translate(_DASHES))):
        raise AgeflowError(f"age {text[:40]!r} is not a number of years or a range")
    if not 0 <= (age := float(match["number"].replace(",", "."))) <= MAX_AGE:
        raise AgeflowError(f"age {text} is not from 0 to {MAX_AGE:g}")
    return age


def match_age_range(text: str) -> AgeRange | None:
    """Return the inclusive range in completed years that `text` denotes, or None if it is none."""
    text = normalize_text(text[:40]).translate(_DASHES)
    if match := _CLOSED_RANGE.fullmatch(text):
        return float(match[1]), float(match[2])
    if match := _RANGE_PAIR.fullmatch(text):
        # Adience's `(25, 32)` is inclusive. Mixed brackets, as in `(20, 30]`, are half-open.
        brackets = match[1] + match[4]
        return float(match[2]) + (brackets == "(]"), float(match[3]) - (brackets == "[)")
    if match := _LOWER_BOUND.fullmatch(text):
        return float(match[1] or match[2]), MAX_AGE
    if match := _STRICT_UPPER_BOUND.fullmatch(text):
        return 0.0, float(match[1]) - 1
    if match := _UPPER_BOUND.fullmatch(text):
        return 0.0, float(match[1] or match[2])
    if match := re.fullmatch(r"([1-9]0)'?s", text):
        return float(match[1]), float(match[1]) + 9
    return None


def parse_age_label(text: str) -> float | AgeRange | None:
    """Parse `text` as an age in years or as an age range. Return None for a missing value."""
    if text.isdecimal() or (age_range := match_age_range(text)) is None:
        return parse_age(text)
    low, high = age_range
    if not low <= min(high, MAX_AGE):
        raise AgeflowError(f"age range {text!r} must increase, and start from 0 to {MAX_AGE:g}")
    return low, min(high, MAX_AGE)


def match_split(text: str) -> Split | None:
    """Return the split that `text` names, as `Training set` or `valid` do, or None."""
    word = re.sub(r"[\W_]*(set|data|split|images)?$", "", normalize_text(text[:40]))
    return next((split for split, pattern in _SPLITS.items() if pattern.fullmatch(word)), None)


def build_gender_codes(genders: Mapping[str, object]) -> dict[str, Gender]:
    """Invert the setting `data.genders` into a map from normalized code to gender."""
    codes: dict[str, Gender] = {}
    for gender in ("female", "male"):
        code = genders.get(gender)
        if code is not None and codes.setdefault(normalize_number(str(code)), gender) != gender:
            raise AgeflowError(f"data.genders maps the code {code} to both female and male")
    return codes


def parse_gender(text: str, codes: Mapping[str, Gender]) -> Gender | None:
    """Parse `text` as a gender, by the user's `codes` first. Return None for a missing value."""
    if (word := normalize_number(text)) in codes:
        return codes[word]
    if word.rstrip(".") in _GENDERS or is_missing(word):
        return _GENDERS.get(word.rstrip("."))
    hint = "map the codes, as in data.genders.female=1 data.genders.male=0"
    if not codes and word in {"0", "1", "2", "-1"}:
        raise GenderCodeError(f"gender {text} is a code, and data sets disagree on those: {hint}")
    raise AgeflowError(f"gender {text[:40]!r} is neither female nor male: correct it, or {hint}")
