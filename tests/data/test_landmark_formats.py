import json
import ntpath
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from ageflow.data.landmarks import WRITABLE_FORMATS, read_template_lines, write_landmarks
from ageflow.data.readers.landmark_finder import LandmarkFinder
from ageflow.errors import AgeflowError

POINTS = [[10.0, 20.0], [30.0, 20.0], [25.0, 45.0]]
YX = [[y, x] for x, y in POINTS]
PARTS = (
    '<part name="10" x="25" y="45"/><part name="2" x="10" y="20"/><part name="9" x="30" y="20"/>'
)


def build_xml(boxes, size=""):
    return (
        "<?xml version='1.0' encoding='ISO-8859-1'?>\n"
        f"<dataset><images><image file='a.png' {size}>{boxes}</image></images></dataset>"
    )


SAMPLES = {
    "fgnet.pts": "version: 1\r\nn_points:  3\r\n{\r\n11 21\r\n31.0 21\r\n26 46\r\n}\r\n",
    "commas.pts": "\ufeffversion: 1\nn_points: 3\n{\n11,0 21,0\n\n31,0\t21,0\n26, 46\n}",
    "webmorph.tem": "3\n10\t20 \n# eyes\n30\t20\n25\t45\n1\n0\n2\n0 1\n43\n",
    "v1.ljson": json.dumps({"version": 1, "groups": [{"landmarks": [{"point": p}]} for p in YX]}),
    "v2.ljson": json.dumps({"version": 2, "landmarks": {"points": YX}}),
    "v3.ljson": json.dumps({"version": 3, "groups": {"PTS": {"landmarks": {"points": YX}}}}),
    "tpsdig.tps": "lm=3\n10 40\n30 40\n25 15\n"
    "OUTLINES=1\nPOINTS=1\n5 5\nImage=C:\\x\\A.PNG\nSCALE=0.1\n",
    "curves.tps": "LM=1\n10 40\nCURVES=2\nPOINTS=1\n30 40\nPOINTS=1\n25 15\nID=a\n",
    "only_curves.tps": "LM=0\nCURVES=1\nPOINTS=3\n10 40\n30 40\n25 15\nID=a\n",
    "webmorph.tps": "LM=3\n10 -20\n30 -20\n25 -45\nID=a\n",
    "dlib.xml": build_xml(f"<box/><box ignore='1'>{PARTS}</box><box>{PARTS}</box>"),
    "utkface.txt": "b.jpg 1 2 3 4 5 6 \na.jpg 10 20 30 20 25 45 \n",
}
MALFORMED = {
    "short.tem": ("4\n10 20\n30 20\n25 45\n0\n", "has 3 points, but its first line says 4"),
    "long.tem": ("3\n10 20\n30 20\n25 45\n1 1\n0\n", "has 4 points"),
    "null.ljson": (
        json.dumps({"version": 2, "landmarks": {"points": [*YX, [None, None]]}}),
        "point 4",
    ),
    "other.ljson": ("[1, 2]", "not menpo's LJSON"),
    "cut.ljson": ('{"version": 2, "land', "not JSON"),
    "curve.tps": ("LM=1\n1 2\nCURVES=1\nPOINTS=3\n4 5\n7 9\nID=a\n", "says POINTS=3"),
    "3d.tps": ("LM3=3\n1 2 3\n4 5 6\n7 8 9\nID=a\n", "3-D"),
    "na.tps": ("LM=3\n1 2\nNA NA\n7 8\nID=a\n", "line 3"),
    "twice.xml": (build_xml(f"<box>{PARTS * 2}</box>"), "same name"),
    "resized.xml": (
        build_xml(f"<box>{PARTS}</box>", "width='400' height='600'"),
        "annotated at 400 x 600",
    ),
    "voc.xml": ("<annotation/>", "not dlib's XML"),
    "odd.txt": ("a.jpg 1 2 3 4 5 6 7\nb.jpg 1 2 3 4 5 6\n", "line 1"),
    "fractions.tem": ("3\n0.1 0.2\n0.3 0.2\n0.2 0.5\n0\n", "must be in pixels"),
    "huge.pts": (" " * 10_000_001, "limit"),
}


@pytest.fixture
def image_path():
    Image.new("L", (40, 60)).save("a.png")
    return Path("a.png")


def read_landmarks(file, image_path):
    return [
        entry.resolve_landmarks(image_path)
        for entry in LandmarkFinder().find_records(Path(file), image_path)
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_parser_returns_zero_based_xy(image_path, name):
    Path(name).write_bytes(SAMPLES[name].encode())
    assert [points.tolist() for points in read_landmarks(name, image_path)] == [POINTS]


@pytest.mark.parametrize("name", MALFORMED)
def test_parser_error_names_file_and_cause(image_path, name):
    text, cause = MALFORMED[name]
    Path(name).write_text(text)
    with pytest.raises(AgeflowError, match=f"{name}: .*{cause}"):
        read_landmarks(name, image_path)


@pytest.mark.parametrize("suffix", WRITABLE_FORMATS)
@pytest.mark.parametrize("count", [5, 189])
def test_write_landmarks_round_trips(suffix, count):
    image_path, file = Path("año <1>/顔 & é.jpg"), Path(f"out/landmarks{suffix}")
    image_path.parent.mkdir()
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (60, 40)).save(image_path, exif=exif)
    points = 70 * torch.rand(count, 2) - 5 * (suffix != ".tem")
    write_landmarks(file, [(image_path, points)])
    tolerance = 0.5 if suffix == ".xml" else 1e-3
    torch.testing.assert_close(read_landmarks(file, image_path), [points], atol=tolerance, rtol=0)


def test_write_landmarks_follows_format_conventions(image_path):
    for suffix in WRITABLE_FORMATS:
        write_landmarks(Path(f"a{suffix}"), [(image_path, torch.tensor(POINTS))])
    assert "{\n11.0000 21.0000\n" in Path("a.pts").read_text()
    assert Path("a.tem").read_text().endswith("25.0000\t45.0000\n0\n")
    assert json.loads(Path("a.ljson").read_text())["groups"]["LJSON"]["landmarks"]["points"] == YX
    assert Path("a.tps").read_text().endswith("25.0000 15.0000\nIMAGE=a.png\nID=a\n")
    assert '<box top="20" left="10" width="21" height="26">' in Path("a.xml").read_text()
    assert '<part name="02" x="25" y="45" />' in Path("a.xml").read_text()


def test_written_tem_has_lines_and_no_negative_number():
    points = torch.tensor([[-3.0, 20], [30, -0.00001], [25, 45]])
    write_landmarks("a.tem", [(None, points)], lines=[[0, 1], [1, 2, 0]])
    assert Path("a.tem").read_text() == (
        "3\n0.0000\t20.0000\n30.0000\t0.0000\n25.0000\t45.0000\n2\n0\n2\n0 1\n0\n3\n1 2 0\n"
    )
    with pytest.raises(AgeflowError, match="indices from 0 to 2"):
        write_landmarks("a.tem", [(None, points)], lines=[[0, 3]])


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ("2\n0\n2\n0 1\n1\n3\n0 1 2\n43\n", [[0, 1], [0, 1, 2, 0]]),
        ("1\n0\n2\n0 9\n", []),
        ("999999999\n0\n2\n0", []),
        ("", []),
    ],
)
def test_read_template_lines_parses_polylines(section, expected):
    Path("a.tem").write_text(f"3\n10 20\n30 20\n25 45\n{section}")
    assert read_template_lines(Path("a.tem")) == expected


@pytest.mark.parametrize("orientation", range(1, 9))
def test_dlib_coordinates_ignore_exif_orientation(orientation):
    pixels, exif = np.zeros((60, 40), np.uint8), Image.Exif()
    for value, (x, y) in enumerate(POINTS, start=1):
        pixels[int(y), int(x)] = value
    exif[274] = orientation
    Image.fromarray(pixels).save(path := Path("a.png"), exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    expected = [np.argwhere(upright == value)[0, ::-1].tolist() for value in (1, 2, 3)]

    Path("dlib.xml").write_text(build_xml(f"<box>{PARTS}</box>", "width='40' height='60'"))
    assert read_landmarks("dlib.xml", path)[0].tolist() == expected
    write_landmarks("out.xml", [(path, torch.tensor(expected))])
    text = Path("out.xml").read_text()
    assert 'width="40" height="60">' in text
    assert [list(map(int, xy)) for xy in re.findall(r'x="(\d+)" y="(\d+)"', text)] == POINTS
    # ageflow 0.1 wrote upright coordinates.
    Path("old.xml").write_text(
        build_xml(f"<box>{PARTS}</box>").replace("<images>", "<name>ageflow</name><images>")
    )
    assert read_landmarks("old.xml", path)[0].tolist() == POINTS


@pytest.mark.parametrize("name", ["R&D/a&b.png", "R&amp;D/a&amp;b.png"])
def test_dlib_file_names_are_not_escaped(name):
    Path("R&D").mkdir()
    Image.new("L", (40, 60)).save(path := Path("R&D/a&b.png"))
    Path("in.xml").write_text(build_xml(f"<box>{PARTS}</box>").replace("a.png", name))
    assert read_landmarks("in.xml", path)[0].tolist() == POINTS
    write_landmarks("out.xml", [(path, torch.tensor(POINTS))])
    assert 'file="R&D/a&b.png"' in Path("out.xml").read_text()


@pytest.mark.parametrize("suffix", [".tps", ".xml"])
def test_write_landmarks_uses_absolute_path_across_drives(image_path, monkeypatch, suffix):
    with monkeypatch.context() as patch:
        patch.setattr("os.path.relpath", lambda a, b: ntpath.relpath(f"C:{a}", f"D:{b}"))
        write_landmarks(f"out/all{suffix}", [(image_path, torch.tensor(POINTS))])
    assert image_path.resolve().as_posix() in Path(f"out/all{suffix}").read_text()
    assert read_landmarks(f"out/all{suffix}", image_path)[0].tolist() == POINTS


def test_tps_rejects_landmarks_that_would_read_back_negated(image_path):
    with pytest.raises(AgeflowError, match="below the image"):
        write_landmarks("a.tps", [(image_path, torch.tensor(POINTS) + 60)])
