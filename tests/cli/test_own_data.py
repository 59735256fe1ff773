import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import ageflow
from ageflow.data.landmarks import write_landmarks
from ageflow.evaluation.check import check_dataset
from ageflow.evaluation.evaluate import evaluate
from ageflow.experiments.output_directory import create_output_path


@pytest.fixture
def write_manifest(fgnet, faces):
    """Returns a function that writes `columns` of the synthetic faces, modified by `edit`."""

    def write_file(columns, edit=lambda rows: None):
        rows = [
            {"image": f"images/{f.name}", "subject": f.subject, "age": f.age, "gender": f.gender}
            for f in faces
        ]
        edit(rows)
        with (fgnet / "m.csv").open("w") as file:
            writer = csv.DictWriter(file, ["image", *columns], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        return fgnet / "m.csv"

    return write_file


@pytest.fixture
def run_evaluation(cli):
    def evaluate_data(data, *overrides):
        assert cli("evaluate", "--data", data, "--out", "e", *overrides).code == 0
        rows = list(csv.DictReader(Path("e/predictions.csv").read_text().splitlines()))
        return json.loads(Path("e/metrics.json").read_text()), rows

    return evaluate_data


@pytest.mark.parametrize(("label", "score"), [("age", "mae"), ("gender", "gender_accuracy")])
def test_training_accepts_single_label(cli, write_manifest, run_evaluation, label, score):
    metrics, _ = run_evaluation(path := write_manifest(["subject", label]))
    assert [key for key in ("mae", "gender_accuracy") if metrics[key] is not None] == [score]
    assert cli("train", "--data", path, "--out", "run").code == 0
    row = ageflow.load("run/model.safetensors").predict(path.parent / "images")[0]
    assert [key for key in ("age", "gender") if row[key] is not None] == [label]


def test_evaluate_counts_rows_without_age(write_manifest, run_evaluation):
    metrics, _ = run_evaluation(
        write_manifest(["subject", "age", "gender"], lambda rows: rows[0].update(age="NA"))
    )
    assert (metrics["n"], metrics["n_gender"], metrics["left_out"]["no age"]) == (95, 96, 1)


def test_predictions_keep_other_columns_as_text(write_manifest, run_evaluation):
    def edit(rows):
        rows[0].update(site="=SUM(A1)", fold="x", subject="@home")

    _, rows = run_evaluation(write_manifest(["subject", "age", "site", "fold"], edit))
    assert (rows[0]["site"], rows[0]["data_fold"], rows[0]["subject"]) == (
        "'=SUM(A1)",
        "x",
        "'@home",
    )


def test_evaluate_notes_missing_subjects(write_manifest, run_evaluation):
    assert "both sides of a split" in " ".join(run_evaluation(write_manifest(["age"]))[0]["notes"])


@pytest.mark.parametrize("resaved", [False, True])
def test_duplicates_are_reported_and_share_fold(
    write_manifest, run_evaluation, fgnet, faces, resaved
):
    def add_copies(rows):
        for index, face in enumerate(faces[:40:8]):
            copy = fgnet / f"copy{index}.jpg"
            face.photo.save(copy, quality=90) if resaved else shutil.copy(
                fgnet / "images" / face.name, copy
            )
            write_landmarks(copy.with_suffix(".pts"), [(None, face.landmarks)])
            rows.append({"image": copy.name, "subject": f"other {index}", "age": 30})

    metrics, rows = run_evaluation(write_manifest(["subject", "age"], add_copies), "protocol=lopo")
    folds = {row["image"]: row["fold"] for row in rows}
    assert (len(metrics["duplicates"]), metrics["folds"]) == (5, 12)
    assert all(folds[first] == folds[second] for first, second in metrics["duplicates"])


@pytest.fixture
def invalid_manifest(write_manifest, fgnet, faces):
    """A manifest with errors on lines 2 to 6, each detected by a different stage."""
    paths = [fgnet / "images" / face.name for face in faces]
    paths[1].write_bytes(paths[1].read_bytes()[:3000])
    write_landmarks(paths[2].with_suffix(".pts"), [(None, faces[2].landmarks.flip(1))])
    paths[3].with_suffix(".pts").write_text("version: 1")
    faces[4].photo.resize([3 * side for side in faces[4].photo.size]).save(paths[4])
    return write_manifest(["subject", "age"], lambda rows: rows[0].update(age=250))


CAUSES = ["line 2: age 250", "damaged image", "(y, x)", "is not a .pts file", "scaled by"]


def test_train_lists_or_skips_invalid_rows(cli, invalid_manifest):
    result = cli("train", "--data", invalid_manifest, "--out", "run")
    assert result.code == 2
    assert all(cause in result.err for cause in [*CAUSES, "5 problems", "data.skip_bad_rows"])
    assert (
        cli("train", "--data", invalid_manifest, "--out", "run", "data.skip_bad_rows=true").code
        == 0
    )
    metadata = ageflow.load("run/model.safetensors").metadata
    assert (metadata["photos"], metadata["left_out"]["bad rows"]) == (91, 5)


def test_check_lists_every_problem_with_line(cli, invalid_manifest):
    result = cli("check", "--data", invalid_manifest, "--out", "c")
    assert result.code == 1
    assert all(cause in result.out for cause in CAUSES)
    report = json.loads(Path("c/check.json").read_text())
    assert (report["photos"], sum(report["by_decade"].values())) == (91, 91)
    assert sorted(text.split("line ")[1][0] for text in report["problems"]) == list("23456")
    assert Image.open("c/contact-sheet.png").width == 1800


def test_check_ranks_swapped_landmarks_first(cli, fgnet, faces, config):
    assert cli("check", "--data", fgnet).code == 0
    points = faces[50].landmarks.clone()
    points[[31, 36]] = points[[36, 31]]
    write_landmarks((fgnet / "images" / faces[50].name).with_suffix(".pts"), [(None, points)])
    assert check_dataset(fgnet, config().data).ranking[0][0].name.endswith(faces[50].name)


@pytest.mark.parametrize("name", ["año 1/顔é.jpg", "a=1,b/2024_01/c.png", "<b>x.png"])
def test_predict_preserves_file_name(cli, model_file, faces, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    faces[0].photo.save(name)
    write_landmarks(Path(name).with_suffix(".ljson"), [(None, faces[0].landmarks)])
    assert cli("predict", "--model", model_file, "--out", "r.json", name).code == 0
    assert json.loads(Path("r.json").read_text())[0]["image"] == name


def test_predict_reports_other_scheme_of_same_size(model, faces):
    (row,) = model.predict([faces[0].photo], [faces[0].landmarks.roll(11, dims=0)])
    assert "another scheme" in row["status"]


def test_color_model_uses_hue(faces, config):
    def apply_tint(face):
        # These two tints have the same gray.
        tint = (
            (0.587, 0, 0)
            if face.subject in {"001", "002", "005", "006", "009", "010"}
            else (0, 0.299, 0)
        )
        bands = [face.photo.convert("L").point(lambda v, t=t: v * (0.5 + t / 2)) for t in tint]
        return replace(
            face, photo=Image.merge("RGB", bands), gender="male" if tint[0] else "female"
        )

    tinted_faces = list(map(apply_tint, faces))
    gray, color = (
        evaluate(tinted_faces, config(f"texture.colour={value}")).metrics["gender_accuracy"]
        for value in ("false", "true")
    )
    assert gray < 0.8 < 0.95 < color


def test_model_file_contains_no_path(cli, fgnet):
    assert cli("train", "--data", fgnet, "--out", "run", "--labels", fgnet / "gender.csv").code == 0
    assert b"gender.csv" not in Path("run/model.safetensors").read_bytes()


def test_output_paths_are_unique_within_one_second():
    assert len({create_output_path("train") for _ in range(3)}) == 3
