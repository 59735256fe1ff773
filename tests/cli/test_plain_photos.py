import copy
import csv
import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image

from ageflow.data.landmarks import read_template_lines
from ageflow.model.storage import save_model


@pytest.fixture
def predict(cli, landmarker_model_file):
    def run_predict(*arguments):
        result = cli("predict", "--model", landmarker_model_file, "--one-face", *arguments)
        result.rows = list(csv.DictReader(io.StringIO(result.out)))
        return result

    return run_predict


@pytest.fixture
def small_album(image_directory):
    """Every fourth photo of `image_directory`: 15 of them."""
    for index, path in enumerate(sorted(image_directory.iterdir())):
        if index % 4:
            path.unlink()
    return image_directory


def test_predict_reports_bad_file_in_directory_tree(predict, small_album):
    (small_album / "año 1").mkdir()
    next(small_album.glob("001*")).rename(small_album / "año 1/顔é.png")
    (small_album / "empty.jpg").touch()
    result = predict(small_album)
    assert result.code == 1
    statuses = {Path(row["image"]).name: row["status"] for row in result.rows}
    assert (len(statuses), statuses["顔é.png"], statuses["empty.jpg"]) == (16, "ok", "is empty")


def test_predict_succeeds_on_photo_without_face(predict):
    Image.new("L", (99, 99), 90).save("gray.png")
    result = predict("gray.png")
    assert (result.code, result.rows[0]["age"]) == (0, "")


def test_predict_age_filter_limits_rows_and_drawings(predict, small_album):
    expected = [row for row in predict(small_album).rows if 20 <= float(row["age"]) < 41]
    assert (
        predict(small_album, "--min-age", 20, "--max-age", 40, "--draw", "drawn").rows == expected
    )
    assert 0 < len(expected) == len(list(Path("drawn").iterdir())) < 15


def test_predict_draw_keeps_existing_photo(predict, unseen_faces):
    unseen_faces[0].photo.save("a.jpg")
    before = Path("a.jpg").read_bytes()
    assert predict("a.jpg", "--draw", ".").code == 1
    assert Path("a.jpg").read_bytes() == before


def test_predict_out_keeps_foreign_table(predict, image_directory):
    Path("labels.csv").write_text("image,age\n")
    assert predict(image_directory, "--out", "labels.csv").code == 2
    assert Path("labels.csv").read_text() == "image,age\n"


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_predict_out_replaces_only_unedited_results_after_success(predict, unseen_faces, name):
    unseen_faces[0].photo.save("a.png")
    Path("broken.png").write_text("not an image")
    Path("empty").mkdir()
    assert predict("a.png", "--out", name, "--threshold", 18).code == 0
    original = Path(name).read_text()
    for inputs in (["typo"], ["a.png", "typo.png"], ["empty"], ["broken.png"]):
        result = predict(*inputs, "--out", name)
        assert (result.code, Path(name).read_text()) == (2, original)
        assert "left unchanged" in result.err
    assert predict("a.png", "broken.png", "--out", name).code == 1
    assert "broken.png" in Path(name).read_text()
    if name == "out.csv":
        header, row = original.splitlines()
        edits = [f"{header},note\n{row},mine\n", f"{header}\n{row},mine\n"]
    else:
        edits = [original.replace("}", ', "note": "mine"}')]
    for edited in edits:
        Path(name).write_text(edited)
        assert (predict("a.png", "--out", name).code, Path(name).read_text()) == (2, edited)


def test_predict_counts_unread_media_in_one_line(predict, unseen_faces):
    Path("trip").mkdir()
    unseen_faces[0].photo.save("trip/a.png")
    for name in ("b.CR2", "c.cr2", "d.nef", "notes.txt"):
        Path("trip", name).write_text("data")
    result = predict("trip", "--device", "cpu", "--batch-size", 2)
    assert (result.code, len(result.rows)) == (0, 1)
    assert result.err == "ageflow: media files not read: 3 (2 .cr2, 1 .nef)\n"


def test_landmarks_writes_template_lines(cli, landmarker_model, unseen_faces):
    model, lines = copy.deepcopy(landmarker_model), [[0, 1, 2], [5, 4]]
    model.landmarker.set_lines(lines)
    save_model(model, Path("model.safetensors"))
    unseen_faces[0].photo.save("a.png")
    options = "--model", "model.safetensors", "--one-face", "--format", "tem", "--out", "out"
    assert cli("landmarks", *options, "a.png").code == 0
    assert read_template_lines(Path("out/a.tem")) == lines


def test_predict_json_has_intervals_and_threshold_probability(predict, small_album):
    assert predict(small_album, "--out", "out.json", "--threshold", 30).code == 0
    rows = json.loads(Path("out.json").read_text())
    assert all(row["age_low"] <= row["age"] <= row["age_high"] for row in rows)
    assert all(row["p_at_least"] > 0.9 for row in rows if row["age_low"] > 30)
    assert all(row["p_at_least"] < 0.1 for row in rows if row["age_high"] < 29)
    assert all((row["p_male"] >= 0.5) == (row["gender"] == "male") for row in rows)


@pytest.mark.parametrize("file_format", ["pts", "tem", "ljson", "tps", "xml"])
def test_landmarks_round_trip_and_are_not_overwritten(
    cli, predict, landmarker_model_file, image_directory, file_format
):
    (image_directory / "more").mkdir()
    for index, photo in enumerate(sorted(image_directory.glob("*.png"))):
        photo.unlink() if index > 3 else photo.rename(image_directory / "more" / photo.name)
    command = (
        "landmarks",
        "--model",
        landmarker_model_file,
        "--one-face",
        "--format",
        file_format,
        "--out",
        "annotations",
        image_directory,
    )
    assert cli(*command).code == 0
    written = (
        f"annotations/landmarks.{file_format}" if file_format in {"tps", "xml"} else "annotations"
    )
    given, found = (
        predict(image_directory, "--landmarks", written).rows,
        predict(image_directory).rows,
    )
    assert {row["landmarks"] for row in given} == {"given"}
    # dlib's XML has whole pixels.
    ages = pytest.approx(
        [float(row["age"]) for row in found], abs=8 if file_format == "xml" else 0.05
    )
    assert [float(row["age"]) for row in given] == ages
    assert cli(*command).code != 0


def test_predict_reports_missing_landmarker(cli, model_file, image_directory):
    assert "landmarker=train" in cli("predict", "--model", model_file, image_directory).out


def test_evaluate_rejects_images_used_for_adaptation(
    cli, landmarker_model_file, image_directory, fgnet
):
    given = "--model", landmarker_model_file, "detector.one_face=true"
    assert cli("evaluate", "--data", image_directory, "--out", "scored", *given).code == 0
    assert json.loads(Path("scored/metrics.json").read_text())["n"] == 60
    assert cli("adapt", "--data", image_directory, "--out", "adapted", *given).code == 0
    refused = cli("evaluate", "--data", image_directory, "--model", "adapted/model.safetensors")
    assert refused.code == 2
    assert re.search(r"60 of (these )?60", refused.err)
