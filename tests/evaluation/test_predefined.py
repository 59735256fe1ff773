"""`protocol=predefined`, and several sources."""

import csv
import json
from dataclasses import replace

import pytest
import torch
from PIL import ImageOps

from ageflow import AgeflowError
from ageflow.evaluation.evaluate import evaluate
from ageflow.training.adaptation import adapt
from ageflow.training.data_module import FaceDataModule
from ageflow.training.train import train

CANDIDATES = ["appearance=aam", "appearance.components=[1,12]", "gender=none"]


@pytest.fixture(scope="module")
def split_faces(faces):
    """56 training, 24 validation and 16 test photos, split by subject."""
    splits = ["train"] * 56 + ["val"] * 24 + ["test"] * 16
    return [replace(face, split=split) for face, split in zip(faces, splits, strict=True)]


@pytest.fixture(scope="module")
def predefined(config):
    return lambda *overrides: config("protocol=predefined", *overrides)


def shift_ages(faces, split):
    return [replace(f, age=f.age + 20) if f.split == split else f for f in faces]


def get_column(result, name):
    return [row[name] for row in result.predictions]


def predict_faces(model, faces):
    return model.predict([face.photo for face in faces], [face.landmarks for face in faces])


def test_metrics_and_predictions_hold_test_rows_alone(split_faces, predefined):
    result = evaluate(split_faces, predefined())
    assert get_column(result, "image") == [face.name for face in split_faces[80:]]
    errors = [abs(row["age"] - row["true_age"]) for row in result.predictions]
    assert (result.metrics["n"], result.metrics["mae"]) == (16, pytest.approx(sum(errors) / 16))
    assert result.metrics["validation"]["n"] == 24
    assert result.metrics["split_overlap"] == {"subjects": [], "copies": []}


def test_validation_rows_calibrate_and_test_rows_do_nothing(split_faces, predefined):
    base, validation, test = (
        evaluate(shift_ages(split_faces, split), predefined()) for split in (None, "val", "test")
    )
    assert get_column(base, "age") == get_column(validation, "age") == get_column(test, "age")
    assert get_column(base, "age_high") == get_column(test, "age_high")
    assert validation.metrics["mean_width"] > base.metrics["mean_width"] + 5
    assert test.metrics["validation"] == base.metrics["validation"]


def test_validation_rows_select_settings(split_faces, predefined):
    # Validation labels that equal the poor candidate's estimates make it win.
    poor = train(split_faces, predefined(*CANDIDATES, "appearance.components=1"))
    rows = predict_faces(poor, split_faces)
    misled = [
        replace(face, age=row["age"]) if face.split == "val" else face
        for face, row in zip(split_faces, rows, strict=True)
    ]
    for faces, expected in (split_faces, 12), (misled, 1):
        assert train(faces, predefined(*CANDIDATES)).recipes[0].appearance["components"] == expected


def test_train_never_sees_test_rows(split_faces, predefined):
    model, expected = train(split_faces, predefined()), train(split_faces[:80], predefined())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    rows = predict_faces(model, split_faces[56:80])
    errors = [abs(row["age"] - f.age) for row, f in zip(rows, split_faces[56:80], strict=True)]
    assert model.metadata["validation"]["mae"] == pytest.approx(sum(errors) / 24, abs=0.01)
    sources = model.metadata["trained_on"]
    assert (sources["heads"][0]["photos"], sources["calibration"][0]["photos"]) == (56, 24)


def test_other_protocols_train_on_every_split(split_faces, config):
    metadata = train(split_faces, config("calibration.enabled=false")).metadata
    assert metadata["photos"] == 96
    assert "set protocol=predefined" in " ".join(metadata["notes"])


def test_adapt_leaves_out_test_rows(model, unseen_faces, predefined):
    faces = [replace(f, split="val" if i < 40 else "test") for i, f in enumerate(unseen_faces)]
    assert adapt(model, faces, predefined()).metadata["adaptations"][0]["photos"] == 40


def test_overlap_is_reported_and_copies_are_not_trained_on(split_faces, predefined):
    original = split_faces[-1]
    copy = replace(
        original,
        name="copy",
        subject="other",
        split="train",
        photo=ImageOps.scale(original.photo, 2),
        landmarks=2 * original.landmarks + 0.5,
    )
    renamed = replace(split_faces[0], subject=split_faces[80].subject)
    result = evaluate([renamed, *split_faces[1:], copy], predefined())
    assert result.metrics["split_overlap"] == {
        "subjects": [renamed.subject],
        "copies": [[original.name, "copy"]],
    }
    assert "Subjects in more than one split: 1." in " ".join(result.metrics["notes"])
    assert get_column(result, "age") == get_column(evaluate(split_faces, predefined()), "age")


@pytest.mark.parametrize(
    ("split", "message"), [(None, "needs a split column"), ("train", "needs test photos.*96 train")]
)
def test_missing_split_is_named(faces, predefined, split, message):
    with pytest.raises(AgeflowError, match=message):
        evaluate([replace(face, split=split) for face in faces], predefined())


def test_commands_train_and_score_on_split_column(cli, fgnet, split_faces, tmp_path):
    names = {"train": "Training", "val": "valid", "test": "TEST"}
    rows = [
        f"images/{f.name},points/{f.name[:-4].lower()}.pts,{f.age},{f.subject},{names[f.split]}\n"
        for f in split_faces
    ]
    (fgnet / "faces.csv").write_text("image,landmarks,age,subject,split\n" + "".join(rows))
    options = ["--data", fgnet / "faces.csv", "protocol=predefined"]
    assert "24 photos: MAE" in cli("train", "--out", "model", *options).out
    result = cli("evaluate", "--model", "model/model.safetensors", "--out", "run", *options)
    assert result.code == 0, result.err
    assert json.loads((tmp_path / "run/metrics.json").read_text())["n"] == 16
    with (tmp_path / "run/predictions.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 16
    result = cli("evaluate", "--model", "model/model.safetensors", *options[:2])
    assert "set protocol=predefined" in result.err


def test_results_and_metadata_list_each_source(split_faces, predefined):
    faces = [replace(face, dataset="ab"[index % 2]) for index, face in enumerate(split_faces)]
    result = evaluate(faces, predefined())
    errors = [abs(r["age"] - r["true_age"]) for r in result.predictions if r["dataset"] == "b"]
    assert result.metrics["by"]["dataset"]["b"]["mae"] == pytest.approx(sum(errors) / 8)
    metadata = train(faces, predefined()).metadata
    assert metadata["trained_on"]["heads"] == [{"data": name, "photos": 28} for name in "ab"]
    assert metadata["validation"]["by"]["dataset"]["a"]["n"] == 12


def test_weights_set_each_source_share_of_fit(faces, config):
    def weigh_sources(weight):
        shifted = [replace(f, age=f.age + 40, weight=weight, dataset="b") for f in faces[1::2]]
        return [replace(face, dataset="a") for face in faces[::2]] + shifted

    data = FaceDataModule(weigh_sources(0.25), config())
    data.setup("fit")
    assert data.sample_mask.view(2, 48).sum(dim=1).tolist() == [48, 12]
    means = []
    for weight in (0.25, 4):
        settings = config(
            "experiment=aam",
            "estimator=linear",
            "appearance.components=3",
            "calibration.enabled=false",
        )
        rows = predict_faces(train(weigh_sources(weight), settings), faces[::4])
        means.append(sum(row["age"] for row in rows) / len(rows))
    # The shifted source's share of the sample goes from 1/5 to 4/5.
    assert means[1] - means[0] == pytest.approx(40 * 3 / 5, abs=5)


@pytest.mark.parametrize("overrides", [[], ["tuning=end_to_end", "tuning.epochs=1"]], ids=str)
def test_cropped_copy_of_test_photo_is_not_trained_on(split_faces, predefined, overrides):
    original = split_faces[-1]
    photo, landmarks = (
        ImageOps.expand(original.photo, (60, 0, 0, 0)),
        original.landmarks + torch.tensor([60, 0]),
    )
    copy = replace(
        original, name="copy", subject="other", split="train", photo=photo, landmarks=landmarks
    )
    first, second = (
        evaluate([*split_faces, replace(copy, age=age)], predefined("gender=none", *overrides))
        for age in (1, 90)
    )
    assert first.metrics["split_overlap"]["copies"] == [[original.name, "copy"]]
    assert get_column(first, "age") == pytest.approx(get_column(second, "age"))
    assert (first.metrics["n"], first.metrics["validation"]["n"]) == (16, 24)
