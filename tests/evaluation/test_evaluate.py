import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from ageflow.appearance.model import APPEARANCES
from ageflow.config.validation import build_component
from ageflow.data.synthetic import synthetic_faces
from ageflow.estimators.quadratic import Quadratic
from ageflow.estimators.svm import LinearSVM
from ageflow.evaluation.evaluate import evaluate
from ageflow.training.data_module import FaceDataModule
from ageflow.training.train import train

CANDIDATES = ["appearance.components=[2,6,13]", "gender.estimator.cost=[0.001,1]"]


def get_estimates(result, predicate=lambda row: True):
    return [(row["age"], row["gender_score"]) for row in result.predictions if predicate(row)]


@pytest.mark.parametrize(
    "overrides",
    [
        ["experiment=sam"],
        ["experiment=aam"],
        ["protocol=kfold", *CANDIDATES],
        ["protocol=two_fold", "estimator=distance", "hierarchy=both"],
        ["protocol=two_fold", "estimator=som"],
        ["protocol=two_fold", "estimator=mlp"],
    ],
    ids=" ".join,
)
def test_evaluate_keeps_subject_labels_out_of_own_estimates(faces, config, overrides):
    def is_changed(row):
        return row["subject"] == "003"

    relabeled = [
        replace(face, age=99 - face.age, gender="female") if face.subject == "003" else face
        for face in faces
    ]
    before, after = (evaluate(data, config(*overrides)) for data in (faces, relabeled))
    assert len(get_estimates(before, is_changed)) == 8
    torch.testing.assert_close(
        get_estimates(after, is_changed), get_estimates(before, is_changed), atol=1e-6, rtol=0
    )
    assert get_estimates(after) != get_estimates(before)


@pytest.mark.parametrize("kind", ["sam", "aam"])
def test_cross_validation_matches_refitting_each_fold(faces, config, kind):
    settings = config(f"experiment={kind}")
    result = evaluate(faces, settings)
    data = FaceDataModule(faces, settings)
    data.setup("fit")
    folds = torch.tensor([row["fold"] for row in result.predictions])
    heads = {"age": Quadratic(squared_terms=7 if kind == "sam" else None), "gender": LinearSVM()}
    for fold in folds.unique():
        training, test = (
            data.features._make(part[mask].double() for part in data.features)
            for mask in (folds != fold, folds == fold)
        )
        batched = torch.tensor(get_estimates(result))[folds == fold].double().T
        for (label, head), actual in zip(heads.items(), batched, strict=True):
            labels = data.labels[label][folds != fold]
            appearance = build_component("appearance", settings.appearance, APPEARANCES).fit(
                training, labels
            )
            expected = head.fit(appearance(training), labels)(appearance(test))
            torch.testing.assert_close(actual, expected, atol=0.005, rtol=0)


def test_selection_rejects_poor_setting(faces, config):
    result = evaluate(faces, config("appearance=aam", "appearance.components=[1,12]"))
    assert {fold["appearance"]["components"] for fold in result.metrics["chosen"]["age"]} == {12}
    fixed = evaluate(faces, config("appearance=aam", "appearance.components=12"))
    assert result.metrics["mae"] == pytest.approx(fixed.metrics["mae"])


def test_evaluate_learns_synthetic_faces(config):
    metrics = evaluate(synthetic_faces(people=24), config()).metrics
    assert metrics["mae"] < 6
    assert metrics["gender_accuracy"] > 0.9


def test_evaluate_omits_gender_and_notes_cause_with_one_gender(faces, config):
    metrics = evaluate([face for face in faces if face.gender == "male"], config()).metrics
    assert metrics["mae"] > 0
    assert metrics["gender_accuracy"] is None
    assert "only one gender" in " ".join(metrics["notes"])


@pytest.mark.parametrize("experiment", ["sam", "aam"])
def test_train_matches_cross_validation_fold(faces, config, experiment):
    settings = config(
        f"experiment={experiment}", "protocol=holdout", "calibration.in_evaluate=true"
    )
    expected = evaluate(faces, settings).predictions
    tested = [face for face in faces if face.name in {row["image"] for row in expected}]
    model = train(
        [face for face in faces if face.subject not in {f.subject for f in tested}], settings
    )
    actual = model.predict([face.photo for face in tested], [face.landmarks for face in tested])
    # Only the reference mesh differs: cross-validation fits it to the landmarks of all photos.
    errors = [abs(a["age"] - e["age"]) for a, e in zip(actual, expected, strict=True)]
    assert sum(errors) / len(errors) < 1


def test_data_module_setup_merges_subjects_of_copies(faces, config):
    data = FaceDataModule([*faces, replace(faces[0], name="copy", subject="other")], config())
    data.setup("fit")
    assert data.subjects[-1] == data.subjects[0]
    assert data.duplicates == [[faces[0].name, "copy"]]


def test_evaluate_records_protocol_that_ran(cli, image_directory, landmarker_model_file, tmp_path):
    options = ["--data", image_directory, "--landmarker", landmarker_model_file, "--out", "run"]
    result = cli("evaluate", *options, "experiment=sam", "detector.one_face=true")
    assert result.code == 0, result.err
    assert json.loads((tmp_path / "run/metrics.json").read_text())["folds"] == 4
    recorded = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert recorded["protocol"] == {"name": "kfold", "folds": 4}


@pytest.mark.parametrize(("function", "metric"), [(evaluate, "mae"), (train, "photos")])
def test_run_logs_to_objects_from_python(faces, config, tmp_path, function, metric):
    steps, logger = [], CSVLogger(tmp_path)
    callback = LambdaCallback(on_train_batch_end=lambda *arguments: steps.append(arguments[-1]))
    settings = config("estimator=mlp", "estimator.epochs=20", "protocol=two_fold", "gender=none")
    function(faces, settings, logger=logger, callbacks=[callback])
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len([row for row in rows if row["mlp/loss"]]) == 20
    assert float(rows[-1][metric]) > 0
    assert "epochs: 20" in Path(logger.log_dir, "hparams.yaml").read_text()
    assert steps == [0]
