"""Awkward labels, photos and data sets in `evaluate`, `train` and `adapt`."""

import json
import math
from dataclasses import replace

import pytest
import torch
from PIL import ImageOps

from ageflow import AgeflowError
from ageflow.evaluation.evaluate import evaluate
from ageflow.locate.cascade import find_mirror_permutation
from ageflow.metrics.errors import compute_scores
from ageflow.training.adaptation import adapt
from ageflow.training.train import train


def to_decade(face):
    low = face.age // 10 * 10
    return replace(face, age=None, age_range=(low, low + 9))


def test_age_range_holds_estimates_in_completed_years(faces):
    ranged = [replace(faces[0], age=None, age_range=(20, 29))] * 5 + [faces[0]]
    ages = torch.tensor([19.9, 20, 29.9, 30, math.nan, faces[0].age])
    scores = compute_scores(ranged, {"age": ages, "gender_score": torch.zeros(6)})
    assert scores["age_range_accuracy"].nan_to_num(-1).tolist() == [0, 1, 1, 0, -1, -1]
    assert scores["mae"].isnan().tolist() == [True] * 5 + [False]


def test_saved_model_is_scored_on_age_ranges_without_mae(model_file, unseen_faces, config):
    ranged = [replace(to_decade(face), gender=None) for face in unseen_faces]
    result = evaluate(ranged, config(f"trained.model={model_file}", "report.legal_age=15"))
    rows, metrics = result.predictions, result.metrics
    inside = [row["true_age_low"] <= row["age"] < row["true_age_high"] + 1 for row in rows]
    assert 0 < metrics["age_range_accuracy"] == pytest.approx(sum(inside) / 60)
    assert (metrics["mae"], metrics["n"], metrics["n_age_range"]) == (None, 60, 60)
    assert metrics["access"]["minors_passed"]["n"] == sum(face.age < 10 for face in unseen_faces)
    assert metrics["access"]["adults_stopped"]["n"] == sum(face.age >= 20 for face in unseen_faces)


def test_age_ranges_are_scored_but_not_trained_on(faces, config):
    def evaluate_with(transform):
        mixed = [transform(face) if index % 4 == 0 else face for index, face in enumerate(faces)]
        return evaluate(mixed, config("protocol=two_fold", "calibration.enabled=false"))

    ranged, unlabeled = evaluate_with(to_decade), evaluate_with(lambda f: replace(f, age=None))
    assert [r["age"] for r in ranged.predictions] == [r["age"] for r in unlabeled.predictions]
    assert (ranged.metrics["n_age"], ranged.metrics["n_age_range"]) == (72, 24)
    model = train(list(map(to_decade, faces)), config("calibration.enabled=false"))
    assert model.age is None
    assert "only age ranges" in " ".join(model.metadata["notes"])


def test_too_few_photos_name_usable_component_count(faces, config):
    with pytest.raises(AgeflowError, match="support at most 5 components"):
        train(faces[::16], config())


def test_copies_do_not_count_as_usable_components(faces, config):
    copies = [replace(faces[index % 2 * 9], name=f"{index}.png") for index in range(20)]
    with pytest.raises(AgeflowError, match="at most 1 component"):
        train(copies, config("experiment=aam", "appearance.components=5"))


def test_one_gender_gives_model_without_gender_head(faces, config):
    model = train([face for face in faces if face.gender == "female"], config())
    assert model.gender is None
    assert "only one gender" in " ".join(model.metadata["notes"])
    assert math.isfinite(model.predict([faces[0].photo], [faces[0].landmarks])[0]["age"])


def test_empty_age_band_is_null_in_json(cli, tmp_path):
    assert cli("evaluate", "--out", "run", "data.max_age=30", "protocol=two_fold").code == 0
    text = (tmp_path / "run/metrics.json").read_text()
    assert "NaN" not in text
    assert json.loads(text)["by_age_band"][5] == {
        "band": "51-60",
        "n": 0,
        "mae": None,
        "gender_accuracy": None,
        "coverage": None,
    }


def test_formula_subject_is_exact_in_python(faces, config):
    named = [replace(face, subject=f"=SUM({face.subject})") for face in faces]
    result = evaluate(named, config("experiment=lanitis", "report.by=subject"))
    assert result.predictions[0]["subject"] == "=SUM(001)"
    assert "=SUM(001)" in result.metrics["by"]["subject"]


@pytest.fixture(params=["evaluate", "adapt"])
def use_saved_model(request, model, model_file, config):
    """Return a function that scores or adapts the shared model on some faces."""
    if request.param == "adapt":
        return lambda faces: adapt(model, faces, config())
    return lambda faces: evaluate(faces, config(f"trained.model={model_file}"))


def test_saved_model_rejects_copy_of_training_photo(use_saved_model, faces, unseen_faces, tmp_path):
    ImageOps.mirror(faces[3].photo).save(tmp_path / "copy.jpg", quality=80)
    with pytest.raises(AgeflowError, match="trained on 1 of these 61 photos"):
        use_saved_model([*unseen_faces, replace(faces[3], photo=tmp_path / "copy.jpg")])


def test_scheme_mismatch_names_remedy(use_saved_model, unseen_faces):
    with pytest.raises(AgeflowError, match=r"no landmarker.*--landmarker shipped"):
        use_saved_model([replace(face, landmarks=face.landmarks[:20]) for face in unseen_faces])


def test_teacher_that_saw_test_photos_is_rejected(faces, model_file, config):
    with pytest.raises(AgeflowError, match="train the teacher without the test photos"):
        evaluate(faces, config("tuning=end_to_end", f"tuning.teacher={model_file}"))


def test_saved_model_rejects_landmarks_of_resized_copy(use_saved_model, unseen_faces):
    resized = replace(unseen_faces[0], photo=ImageOps.scale(unseen_faces[0].photo, 2))
    with pytest.raises(AgeflowError, match=f"{resized.name}: does not match its landmarks"):
        use_saved_model([resized, *unseen_faces[1:]])


@pytest.mark.parametrize("protocol", ["kfold", "lopo"])
def test_mirrored_copies_share_fold_with_originals(faces, config, protocol):
    originals = [replace(face, subject=None) for face in faces[::3]]
    permutation = find_mirror_permutation(faces[0].landmarks)
    copies = [
        replace(
            face,
            name=f"mirrored {face.name}",
            photo=ImageOps.mirror(face.photo),
            landmarks=face.landmarks[permutation] * torch.tensor([-1, 1])
            + torch.tensor([face.photo.width - 1, 0]),
        )
        for face in originals
    ]
    result = evaluate(originals + copies, config("experiment=aam", f"protocol={protocol}"))
    folds = [row["fold"] for row in result.predictions]
    assert folds[:32] == folds[32:]
    assert len(result.metrics["duplicates"]) == 32
