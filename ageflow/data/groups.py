"""Grouping faces by age band, gender, subject or a column of their label table."""

from collections.abc import Sequence

from torch import Tensor

from ageflow.data.faces import Face, encode_labels
from ageflow.data.readers.paths import normalize_name
from ageflow.errors import AgeflowError

_BAND_YEARS = 10


def assign_age_bands(ages: Tensor) -> Tensor:
    """Return the band index of each of `ages`, or -1 for NaN.

    The bands are those of Bukar et al. 2016, in completed years: 0-10, 11-20 and so on.
    """
    return ((ages.floor() - 1).clamp(min=0) // _BAND_YEARS).nan_to_num(-1).long()


def format_age_band(band: int) -> str:
    """Return the label of the band with index `band`, such as `11-20`."""
    return f"{band * _BAND_YEARS + (band > 0)}-{(band + 1) * _BAND_YEARS}"


def group_by_column(faces: Sequence[Face], column: str) -> dict[str, list[int]]:
    """Return the indices of `faces` by their value in `column`, sorted by that value.

    Faces without a value are under the key `""`.
    """
    bands = assign_age_bands(encode_labels(faces)["age"]).tolist()
    rows = [
        {
            "age": format_age_band(band) if band >= 0 else None,
            "gender": face.gender,
            "subject": face.subject,
        }
        | {key: value for key in ("split", "dataset") if (value := getattr(face, key))}
        | {normalize_name(heading): cell for heading, cell in face.others.items()}
        for face, band in zip(faces, bands, strict=True)
    ]
    key, headings = normalize_name(column), {heading for row in rows for heading in row}
    if key not in headings:
        raise AgeflowError(f"names {column!r}, and the data has {', '.join(sorted(headings))}")
    groups: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(row.get(key) or "", []).append(index)
    order = sorted(groups, key=lambda name: (bands[groups[name][0]] * (key == "age"), name))
    return {name: groups[name] for name in order}
