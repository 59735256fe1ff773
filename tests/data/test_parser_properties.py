"""Written data reads back, and mutated data gives a result or an `AgeflowError`."""

from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from ageflow.data.landmarks import (
    READABLE_FORMATS,
    WRITABLE_FORMATS,
    read_template_lines,
    write_landmarks,
)
from ageflow.data.readers.dataset import read_source
from ageflow.data.readers.dates import compute_age, parse_date
from ageflow.data.readers.labels import match_split, parse_age_label, parse_gender
from ageflow.data.readers.landmark_finder import LandmarkFinder
from ageflow.data.readers.tables import format_csv, read_table
from ageflow.errors import AgeflowError

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
TRIANGLE = [(10.0, 20.0), (30.0, 20.0), (25.0, 45.0)]
POINT = st.tuples(st.floats(0, 5000, width=32), st.floats(0, 60, width=32))
POINTS = st.lists(POINT, max_size=6).map(TRIANGLE.__add__)
TOKENS = [*'\n\r\0 ,;"&<>{}[]=-/.#²٣', "nan", "1e999", "9" * 5000, "null", "LM=", "POINTS=", "../"]
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 12),
        st.sampled_from(TOKENS).map(str.encode) | st.binary(max_size=3),
    ),
    min_size=1,
    max_size=3,
)
MANIFEST = (
    "image,landmarks,dob,date,gender,subject,split,x,y,w,h\n"
    "a.png,a.pts,1990-02-03,25/02/2020,f,007,train,0,0,40,60\n"
)


def mutate_content(content, edits):
    for position, length, replacement in edits:
        start = int(position * len(content))
        content = content[:start] + replacement + content[start + length :]
    return content


def read_landmarks(file, image_path):
    return [
        e.resolve_landmarks(image_path) for e in LandmarkFinder().find_records(file, image_path)
    ]


@pytest.fixture
def image_path():
    Image.new("L", (40, 60)).save("a.png")
    return Path("a.png")


@pytest.fixture(autouse=True)
def _skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("suffix", WRITABLE_FORMATS)
@seeded
@given(points=POINTS)
def test_landmarks_round_trip(image_path, suffix, points):
    write_landmarks(file := Path(f"a{suffix}"), [(image_path, torch.tensor(points))])
    tolerance = 0.5 if suffix == ".xml" else 2e-3
    (actual,) = read_landmarks(file, image_path)
    torch.testing.assert_close(actual, torch.tensor(points), atol=tolerance, rtol=0)


@seeded
@given(lines=st.lists(st.lists(st.integers(0, 2), max_size=4), max_size=4))
def test_template_lines_round_trip(lines):
    write_landmarks("a.tem", [(None, torch.tensor(TRIANGLE))], lines)
    assert read_template_lines(Path("a.tem")) == lines


@pytest.mark.parametrize("suffix", READABLE_FORMATS)
@seeded
@given(edits=EDITS)
def test_mutated_landmark_file_raises_only_ageflow_error(image_path, suffix, edits):
    (file := Path(f"a{suffix}")).write_text("a.png 10 20 30 20 25 45\n")
    if suffix in WRITABLE_FORMATS:
        write_landmarks(file, [(image_path, torch.tensor(TRIANGLE))], [[0, 1]])
    file.write_bytes(mutate_content(file.read_bytes(), edits))
    with suppress(AgeflowError):
        assert all(points.isfinite().all() for points in read_landmarks(file, image_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@seeded
@given(names=st.lists(st.text('ab ,;"=+@éß€', min_size=1).map("{}.png".format), min_size=1))
def test_table_round_trips(encoding, names):
    rows = [{"image": name.strip(), "age": "3"} for name in names]
    Path("m.csv").write_bytes(format_csv(rows).encode(encoding))
    assert [record.cells for record in read_table(Path("m.csv"), {}).records] == rows


@pytest.fixture(scope="module")
def data_config(config):
    return config().data


@pytest.mark.parametrize("source", ["m.csv", "."])
@settings(seeded, max_examples=60)
@given(edits=EDITS)
def test_mutated_manifest_raises_only_ageflow_error(image_path, data_config, source, edits):
    write_landmarks("a.pts", [(None, torch.tensor(TRIANGLE))])
    Path("m.csv").write_bytes(mutate_content(MANIFEST.encode(), edits))
    with suppress(AgeflowError):
        faces = read_source(Path(source), data_config).faces
        assert all(face.age is None or 0 <= face.age <= 125 for face in faces)


@pytest.mark.parametrize(
    ("pattern", "order"),
    [("%Y-%m-%d", None), ("%d.%m.%Y", "dmy"), ("%m/%d/%Y", "mdy"), ("%b %d, %Y", None)],
)
@seeded
@given(value=st.dates(date(1900, 1, 1), date(2100, 1, 1)))
def test_date_round_trips(pattern, order, value):
    assert parse_date(value.strftime(pattern), order) == value


@seeded
@given(birth_date=st.dates(date(1900, 1, 1), date(2030, 1, 1)), days=st.integers(0, 40_000))
def test_computed_age_matches_day_count(birth_date, days):
    age = compute_age(birth_date, birth_date + timedelta(days))
    assert age == pytest.approx(days / 365.2425, abs=0.01)


@seeded
@given(low=st.integers(0, 100), width=st.integers(0, 25))
def test_age_label_round_trips(low, width):
    assert parse_age_label(f"{low},5") == low + 0.5
    for pattern in ("{}-{}", "({}, {})", "{} to {} years"):
        assert parse_age_label(pattern.format(low, low + width)) == (low, low + width)


@settings(seeded, max_examples=200)
@given(text=st.sampled_from(["25", "20-29", "70+", "03/02/1990", "3 Feb 1990", "f"]), edits=EDITS)
def test_mutated_cell_raises_only_ageflow_error(text, edits):
    text = mutate_content(text.encode(), edits).decode(errors="replace")
    assert match_split(text) in {None, "train", "val", "test"}
    for parse in (
        parse_age_label,
        partial(parse_gender, codes={}),
        partial(parse_date, order=None),
    ):
        with suppress(AgeflowError):
            parse(text)
