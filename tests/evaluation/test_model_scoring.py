"""Scoring a saved model from file to estimate."""

import pytest
import torch
from PIL import Image

from ageflow import AgeflowError
from ageflow.data.faces import Face, FaceCollection
from ageflow.evaluation.evaluate import evaluate
from ageflow.inference.face_results import AMBIGUOUS_FACE
from ageflow.model.face_model import FaceModel
from ageflow.training.adaptation import adapt
from ageflow.training.train import train

NO_LANDMARKS = torch.empty(0, 2)


def concatenate_photos(*photos):
    image = Image.new("RGB", (sum(p.width for p in photos), max(p.height for p in photos)), "gray")
    for index, photo in enumerate(photos):
        image.paste(photo, (sum(p.width for p in photos[:index]), 0))
    return image


def get_ages(result):
    return [row["age"] for row in result.predictions]


def test_scores_match_predict_at_any_batch_size(model, model_file, unseen_faces, config):
    faces = unseen_faces[:10]
    rows = model.predict([face.photo for face in faces], [face.landmarks for face in faces])
    for size in (1, 7):
        settings = config(f"trained.model={model_file}", f"trainer.batch_size={size}")
        assert get_ages(evaluate(faces, settings)) == pytest.approx(
            [row["age"] for row in rows], abs=0.02
        )


def test_adapt_uses_configured_batch_size(model, unseen_faces, config, monkeypatch):
    sizes, encode_faces = [], FaceModel.encode_faces

    def record_size(self, images, landmarks):
        sizes.append(len(images))
        return encode_faces(self, images, landmarks)

    monkeypatch.setattr(FaceModel, "encode_faces", record_size)
    adapt(model, unseen_faces, config("trainer.batch_size=25"))
    assert sizes == [25, 25, 10]


def test_adapt_gives_each_face_its_own_interval(faces, unseen_faces, config):
    model = train(faces, config("appearance=aam", "estimator=distribution", "gender=none"))
    adapted = adapt(model, unseen_faces, config())
    # A calibration on the faces' own distributions has no table of spreads.
    assert len(model.calibration.spreads) > 0 == len(adapted.calibration.spreads)
    rows = adapted.predict([f.photo for f in unseen_faces], [f.landmarks for f in unseen_faces])
    covered = [
        r["age_low"] <= f.age <= r["age_high"] for r, f in zip(rows, unseen_faces, strict=True)
    ]
    assert 0.85 <= sum(covered) / 60 < 1


def test_labels_go_to_boxed_or_dominant_face(real_data, detector_weights, config):
    paths = [min((real_data / "utkface/test").glob(f"{age}_*")) for age in (4, 60)]
    child, adult = (Image.open(path).convert("RGB") for path in paths)
    pair = concatenate_photos(child, adult)
    photos = {
        "child": (child, None),
        "adult": (adult, None),
        "left": (pair, (10, 10, 190, 190)),
        "right": (pair, (210, 10, 390, 190)),
        "dominant": (concatenate_photos(child.resize((90, 90)), adult), None),
        "ambiguous": (pair, None),
    }
    faces = [
        Face(name, photo, NO_LANDMARKS, age=20, box=box) for name, (photo, box) in photos.items()
    ]
    settings = config("trained.model=shipped", f"detector.weights={detector_weights}")
    result = evaluate(FaceCollection([], unannotated=faces), settings)
    ages = {row["image"]: row["age"] for row in result.predictions}
    assert ages["adult"] > ages["child"] + 15
    expected = {"left": ages["child"], "right": ages["adult"], "dominant": ages["adult"]}
    assert {name: ages[name] for name in expected} == pytest.approx(expected, abs=6)
    assert "ambiguous" not in ages
    assert result.metrics["left_out"][AMBIGUOUS_FACE] == 1
    assert "went to the dominant face: 1." in " ".join(result.metrics["notes"])
    with pytest.raises(AgeflowError, match="x_min"):
        evaluate(FaceCollection([], unannotated=faces[-1:]), settings)
