import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import ageflow
from ageflow.data.faces import FaceCollection
from ageflow.evaluation.evaluate import evaluate
from ageflow.geometry.procrustes import align_shapes, estimate_similarity_transform
from ageflow.inference.face_results import REJECTED_FACE, TOO_SMALL
from ageflow.inference.prediction import iterate_predictions
from ageflow.locate.cascade import find_mirror_permutation
from ageflow.locate.crops import crop_around_shape
from ageflow.locate.detector import Detector
from ageflow.model.storage import save_model
from ageflow.training.train import train

ONE_FACE = Detector(one_face=True)


def remove_landmarks(faces):
    return FaceCollection(
        [], unannotated=[replace(face, landmarks=torch.empty(0, 2)) for face in faces]
    )


def test_similarity_transform_matches_alignment():
    source, targets = torch.randn(9, 2), torch.randn(4, 9, 2)
    rotation_scale, translation = estimate_similarity_transform(source, targets)
    expected = torch.stack([align_shapes(source, target) for target in targets])
    torch.testing.assert_close(source @ rotation_scale + translation, expected)


def test_crop_around_shape_keeps_points_on_their_pixels(landmarker_model, faces):
    photo, points = Image.new("L", (900, 700)), 3 * faces[0].landmarks
    photo.paste(255, (200, 260, 210, 270))
    pixels, crop_points = crop_around_shape(photo, points, landmarker_model.landmarker.mean)
    weights = torch.from_numpy(pixels / pixels.sum()).float()
    rotation_scale, translation = estimate_similarity_transform(
        torch.from_numpy(crop_points), points
    )
    steps = torch.arange(len(weights)).float()
    centroid = torch.stack([weights.sum(0) @ steps, weights.sum(1) @ steps])
    assert (centroid @ rotation_scale + translation)[0].tolist() == pytest.approx(
        [204.5, 264.5], abs=0.3
    )


def test_mirror_permutation_requires_symmetric_scheme(landmarker_model):
    mean = landmarker_model.landmarker.mean
    assert find_mirror_permutation(mean)[:11].tolist() == list(range(10, -1, -1))
    assert find_mirror_permutation(mean[[0, 1, 2, 3, 11, 17, 21, 36]]) is None


def test_landmarker_generalizes_to_unseen_subjects(landmarker_model, unseen_faces):
    results = iterate_predictions(
        landmarker_model, [face.photo for face in unseen_faces], detector=ONE_FACE
    )
    actual = torch.stack([result.face_results[0].landmarks for result in results])
    expected = torch.stack([face.landmarks for face in unseen_faces])
    rotation_scale, translation = estimate_similarity_transform(
        landmarker_model.landmarker.mean, expected
    )
    rigid_error = (
        (landmarker_model.landmarker.mean @ rotation_scale + translation - expected)
        .norm(dim=2)
        .mean()
    )
    assert (actual - expected).norm(dim=2).mean() < 0.7 * rigid_error


def test_face_check_rejects_uniform_image_and_noise(landmarker_model):
    noise = np.random.default_rng(0).integers(0, 256, (150, 150, 3), dtype=np.uint8)
    rows = landmarker_model.predict([Image.new("L", (150, 150), 128), noise], detector=ONE_FACE)
    assert [(row["status"], row["age"], row["gender"]) for row in rows] == [
        (REJECTED_FACE, None, None)
    ] * 2


def test_min_face_width_is_stored_and_applied(landmarker_model, unseen_faces, tmp_path):
    model, photo = copy.deepcopy(landmarker_model), unseen_faces[0].photo.resize((28, 28))
    assert model.predict(photo, detector=ONE_FACE)[0]["status"] == TOO_SMALL
    model.landmarker.min_face_width.fill_(20)
    save_model(model, path := tmp_path / "model.safetensors")
    assert ageflow.load(path).predict(photo, detector=ONE_FACE)[0]["landmarks"] == "found"


def test_loaded_landmarker_reproduces_rows(landmarker_model, landmarker_model_file, unseen_faces):
    photos = [face.photo for face in unseen_faces[:3]]
    rows = ageflow.load(landmarker_model_file).predict(photos, detector=ONE_FACE)
    assert rows == landmarker_model.predict(photos, detector=ONE_FACE)
    assert {row["landmarks"] for row in rows} == {"found"}


def test_train_and_evaluate_annotate_missing_landmarks(landmarker_model_file, unseen_faces, config):
    settings = config(
        f"landmarker.model='{landmarker_model_file}'", "detector.one_face=true", "experiment=sam"
    )
    blank = replace(unseen_faces[0], photo=Image.new("L", (150, 150), 128), age=40.0)
    data = remove_landmarks([*unseen_faces, blank])
    model = train(data, settings)
    assert model.metadata["left_out"]["no usable face"] == 1
    assert str(landmarker_model_file) not in str(model.metadata)
    assert model.metadata["trained_on"]["landmarker"][0]["photos"] == 96
    result = evaluate(data, settings)
    assert (result.metrics["n"], result.metrics["folds"]) == (60, 4)
    assert result.metrics["answered"] == pytest.approx(60 / 61)
    rejected = [
        row for row in result.predictions if row["true_age"] >= 18 and (row["age"] or 0) < 25
    ]
    assert result.metrics["access"]["adults_stopped"]["count"] == len(rejected)
    assert rejected[-1]["age"] is None


def test_evaluate_rejects_landmarker_training_images(landmarker_model_file, faces, config):
    with pytest.raises(ageflow.AgeflowError, match=r"96 of (these )?96"):
        evaluate(faces, config(f"landmarker.model='{landmarker_model_file}'"))


@pytest.mark.usefixtures("_small_landmarkers")
def test_evaluate_trains_landmarker_without_test_subjects(faces, config, monkeypatch):
    monkeypatch.setattr("ageflow.locate.cascade._SAMPLES", 350)
    training_subjects = []

    def record_subjects(data, settings):
        training_subjects.append({face.subject for face in data.faces})
        return train(data, settings)

    monkeypatch.setattr("ageflow.evaluation.model_scoring.train", record_subjects)
    result = evaluate(
        faces[::2], config("experiment=sam", "landmarker=train", "detector.one_face=true")
    )
    assert len(training_subjects) == result.metrics["folds"] == 4
    assert all(row["subject"] not in training_subjects[row["fold"]] for row in result.predictions)
    assert result.metrics["mae"] == pytest.approx(result.metrics["mae_with_marks"], abs=3)
