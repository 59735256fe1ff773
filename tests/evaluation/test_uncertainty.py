from dataclasses import replace

import pytest
from scipy.stats import binomtest

from ageflow import AgeflowError
from ageflow.evaluation.evaluate import evaluate
from ageflow.metrics.access import compute_wilson_interval
from ageflow.training.adaptation import adapt
from ageflow.training.train import train


@pytest.mark.parametrize(("count", "trials"), [(0, 30), (4, 50), (9, 9)])
def test_wilson_interval_matches_scipy(count, trials):
    expected = binomtest(count, trials).proportion_ci(method="wilson")
    assert compute_wilson_interval(count / trials, trials) == pytest.approx(
        list(expected), abs=1e-6
    )


def test_paper_experiment_calibrates_on_request_with_same_mae(faces, config):
    default = evaluate(faces, config("experiment=sam")).metrics
    calibrated = evaluate(faces, config("experiment=sam", "calibration.in_evaluate=true")).metrics
    assert "coverage" not in default
    assert calibrated["mae"] == pytest.approx(default["mae"])
    assert 0.8 < calibrated["coverage"] < 0.99


@pytest.mark.parametrize("overrides", [[], ["experiment=detail", "appearance.components=20"]])
def test_interval_is_independent_of_own_subject_labels(faces, config, overrides):
    changed = [replace(f, age=f.age + 30) if f.subject == "001" else f for f in faces]
    settings = config(*overrides, "protocol=kfold")
    before, after = (evaluate(each, settings).predictions for each in (faces, changed))
    for old, new in zip(before, after, strict=True):
        same = [old[k] for k in ("age", "age_low", "age_high")] == pytest.approx(
            [new[k] for k in ("age", "age_low", "age_high")]
        )
        assert same == (old["fold"] == before[0]["fold"])


def test_group_and_access_metrics_match_predictions(faces, config):
    with_sites = [
        replace(face, others={"Site": "ab"[index % 2]}) for index, face in enumerate(faces)
    ]
    result = evaluate(with_sites, config("report.by=site", "report.challenge_age=12"))
    rows = [row for row in result.predictions if row["Site"] == "b"]
    group = result.metrics["by"]["site"]["b"]
    assert group["mae"] == pytest.approx(sum(abs(r["age"] - r["true_age"]) for r in rows) / 48)
    minors = [row["age"] >= 12 for row in rows if row["true_age"] < 18]
    passed = group["access"]["minors_passed"]
    assert (passed["count"], passed["n"]) == (sum(minors), len(minors))
    assert passed["interval"][0] < passed["rate"] < passed["interval"][1]
    with pytest.raises(AgeflowError, match=r"'town'.*gender, site, subject"):
        evaluate(with_sites, config("report.by=town"))


def test_adapt_corrects_shifted_ages(model, unseen_faces, config):
    older = [replace(face, age=face.age + 20, gender=None) for face in unseen_faces]
    test = older[45:]

    def score_model(candidate):
        rows = candidate.predict([face.photo for face in test], [face.landmarks for face in test])
        pairs = list(zip(rows, test, strict=True))
        covered_count = sum(row["age_low"] <= face.age <= row["age_high"] for row, face in pairs)
        return (
            covered_count / len(test),
            sum(abs(row["age"] - face.age) for row, face in pairs) / len(test),
            rows,
        )

    before, recalibrated = score_model(model), score_model(adapt(model, older[:45], config()))
    refitted = score_model(adapt(model, older[:45], config("trained.refit_heads=true")))
    assert before[0] < 0.3 < 0.75 < recalibrated[0]
    assert recalibrated[1] == pytest.approx(before[1])
    assert refitted[1] < before[1] / 2
    assert [row["p_male"] for row in refitted[2]] == [row["p_male"] for row in before[2]]


def test_failed_calibration_fold_is_reported_with_its_cause(faces, config):
    # 48 photos support 40 components, but the 32 of an inner fold do not.
    counts = ["shape_components=20", "texture_components=20", "components=40"]
    settings = config(
        "experiment=aam",
        "calibration.in_evaluate=true",
        "protocol=two_fold",
        *(f"appearance.{count}" for count in counts),
    )
    for notes in (
        train(faces[:48], settings).metadata["notes"],
        evaluate(faces, settings).metrics["notes"],
    ):
        assert "a calibration fold failed: learning age: 32 distinct" in " ".join(notes)
        assert "too few people" not in " ".join(notes)


def test_too_few_photos_to_calibrate_are_reported(faces, config):
    model = train(faces[::6], config("experiment=aam", "appearance.components=3"))
    assert "age is not calibrated: too few people" in " ".join(model.metadata["notes"])
