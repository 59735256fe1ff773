import csv
import io
import re

import pytest
from PIL import Image


def rewrite_text(transform):
    return lambda path: path.write_text(transform(path.read_text()))


def replace_points(replacement):
    return rewrite_text(lambda text: re.sub(r"(?m)^([-\d.]+) ([-\d.]+)$", replacement, text))


def drop_last_point(text):
    return re.sub(r".*\n}", "}", text)


INVALID_IMAGES = {
    "is empty": lambda path: path.write_bytes(b""),
    "not an image": lambda path: path.write_text("hello"),
    "damaged image": lambda path: path.write_bytes(path.read_bytes()[:2000]),
    "does not match its landmarks": lambda path: Image.open(path).reduce(5).save(path),
}
INVALID_LANDMARKS = {
    "has no landmarks": lambda path: path.unlink(),
    "36 points, but says n_points: 37": rewrite_text(drop_last_point),
    "36 points, against 37": rewrite_text(lambda t: drop_last_point(t).replace(": 37", ": 36")),
    "has 0 points": rewrite_text(lambda text: "version: 1\nn_points: 37\n{\n}\n"),
    "not a position": replace_points(r"nan \2"),
    "all its points are equal": replace_points("5 5"),
    "(y, x)": replace_points(r"\2 \1"),
    "binary": lambda path: path.write_bytes(b"\x56\0\0\0" + b"\x9a\x99\xc9\x42" * 172),
}


@pytest.fixture(params=[*INVALID_IMAGES, *INVALID_LANDMARKS])
def corrupted_sample(request, fgnet):
    """The stem of a corrupted sample, and the expected fragment of its error message."""
    image_path = sorted((fgnet / "images").iterdir())[5]
    if request.param in INVALID_IMAGES:
        INVALID_IMAGES[request.param](image_path)
    else:
        INVALID_LANDMARKS[request.param](fgnet / "points" / f"{image_path.stem.lower()}.pts")
    return image_path.stem.lower(), request.param


def test_train_reports_file_name_and_cause(cli, fgnet, corrupted_sample):
    stem, cause = corrupted_sample
    result = cli("train", "--data", fgnet)
    assert result.code == 2
    assert stem in result.err.lower()
    assert cause in result.err


def test_predict_reports_invalid_sample_and_continues(cli, fgnet, model_file, corrupted_sample):
    stem, cause = corrupted_sample
    result = cli("predict", "--model", model_file, fgnet / "images")
    rows = list(csv.DictReader(io.StringIO(result.out)))
    (failed,) = (row for row in rows if row["status"] != "ok")
    assert (result.code, len(rows), failed["age"]) == (1, 96, "")
    assert stem in failed["image"].lower()
    assert cause in failed["status"]


def test_commands_name_missing_image(cli, fgnet, model_file):
    (image_path := next((fgnet / "images").iterdir())).unlink()
    assert f"{image_path.stem.lower()}.pts: has no photo" in cli("train", "--data", fgnet).err
    assert f"{image_path}: No such file" in cli("predict", "--model", model_file, image_path).err
