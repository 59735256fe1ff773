import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

from ageflow.data.readers.tables import format_csv
from ageflow.reporting.comparison import compare_runs, describe_differences
from ageflow.reporting.plots import plot_cumulative_scores
from ageflow.reporting.runs import find_runs


def test_report_escapes_user_text(cli, fgnet):
    rows = [f"{number:03},<b>$x^{number % 2}$\n" for number in range(1, 13)]
    Path("sites.csv").write_text("subject,site\n" + "".join(rows))
    settings = ["estimator=som", "estimator.grid_size=4", "report.by=site", "protocol=two_fold"]
    result = cli("evaluate", "--data", fgnet, "--labels", "sites.csv", "--out", "<i> a", *settings)
    assert result.out.endswith("ageflow report '<i> a'\n")
    assert not list(Path().rglob("*.svg"))

    assert cli("report", "<i> a").code == 0
    page = Path("<i> a/report.html").read_text("utf-8")
    metrics = json.loads(Path("<i> a/metrics.json").read_text())
    assert "{:.2f} ({:.2f} to {:.2f})".format(metrics["mae"], *metrics["mae_interval"]) in page
    assert "&lt;i&gt; a" in page
    assert not any(
        fragment in page for fragment in ("<i>", "<b>", "<script", "http:", "jpeg", "001A")
    )
    plots = {path.stem for path in Path("<i> a/report-plots").glob("*.pdf")}
    assert plots >= {"estimates", "cumulative-score", "coverage-by-age", "mae-by-site", "som-map"}

    assert cli("report", "<i> a", "--faces", fgnet).code == 0
    assert Path("<i> a/report.html").read_text("utf-8").count("image/jpeg") == 16


def test_report_lists_failed_sweep_job(cli):
    grid = ["appearance.components=4,6,999", "estimator=linear,distance", "gender=none"]
    assert cli("evaluate", "--out", "runs/sweep", "-m", "experiment=sam", *grid).code == 1
    assert cli("report", "runs", "--out", "page.html").code == 0
    page = Path("page.html").read_text("utf-8")
    tables = page.split("Paired differences")
    assert [table.count("<td>runs/sweep ") for table in tables] == [4, 3]
    assert all(fragment in page for fragment in ("optimistic", "synthetic", "<td>999</td>"))
    assert len(list(Path("page-plots").glob("*components*estimator*.svg"))) >= 1


def test_report_rejects_invalid_directories_and_foreign_files(cli):
    assert "holds no results" in cli("report", ".").err
    assert "missing" in cli("report", "missing").err
    cli("evaluate", "--out", "run", "experiment=sam", "protocol=holdout")
    Path("run/report.html").write_text("mine")
    assert cli("report", "run").code == 2
    assert Path("run/report.html").read_text() == "mine"
    Path("run/metrics.json").write_text("{")
    assert "metrics.json: is damaged" in cli("report", "run").err


def write_run(directory, rows, config=None, **metrics):
    """Write a run directory with only the keys that the first release wrote."""
    (directory := Path(directory)).mkdir(parents=True)
    groups = {
        name: {"name": "none"} for name in ("appearance", "estimator", "hierarchy", "protocol")
    }
    defaults = groups | {"trained": {"model": None}, "features": {}, "tuning": {}}
    (directory / "config.yaml").write_text(json.dumps(defaults | (config or {})))
    required = {"n": len(rows), "people": 2, "folds": 1, "by_age_band": [], "notes": []}
    curve = {"cumulative_score": {"0": 0.1, "1": 0.5}, "mae": 1.0}
    (directory / "metrics.json").write_text(json.dumps(required | curve | metrics))
    defaults = {"seed": 0, "fold": 0, "true_age": None}
    (directory / "predictions.csv").write_text(format_csv([defaults | row for row in rows]))
    return find_runs([directory])[0][0]


def create_rows(errors, subject_ids):
    pairs = enumerate(zip(errors.tolist(), subject_ids.tolist(), strict=True))
    return [
        {"image": f"{i}.jpg", "subject": s, "true_age": 30, "age": 30 + e} for i, (e, s) in pairs
    ]


def test_paired_difference_resamples_subjects(cli):
    subject_ids = torch.arange(600) // 20
    errors, differences = 5 + 20 * torch.rand(600), (1 + torch.randn(30))[subject_ids].double()
    baseline = write_run("a", create_rows(errors, subject_ids))
    run = write_run("b", create_rows(errors + differences, subject_ids)[::-1], mae=0.5)
    [actual] = compare_runs(baseline, run)
    expected = scipy.stats.bootstrap(
        [differences[::20].numpy()], np.mean, method="percentile", rng=0
    )
    assert actual.mean == pytest.approx(float(differences.mean()))
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval), abs=0.04)
    assert f"b: MAE {actual.format_value()}" in cli("report", "a", "b").out
    assert f"<td>{actual.format_value()}</td>" in Path("a/report.html").read_text("utf-8")


def test_paired_difference_averages_repeats_and_skips_unanswered_photos():
    def create_run(name, estimates):
        rows = [{"image": image, "true_age": 10, "age": age} for image, age in estimates]
        return write_run(name, rows, duplicates=[["x", "y"]])

    baseline = create_run("a", [("x", 11), ("y", 12), ("z", 50)])
    run = create_run("b", [("x", 12), ("x", 16), ("y", 14), ("z", None)])
    # The duplicates are one subject, which is too few for an interval.
    assert compare_runs(baseline, run) == [("mae", 2, 2.5, None)]
    assert compare_runs(baseline, create_run("c", [("x", 11), ("y", 12)])) is None


def test_legend_lists_only_differing_settings_uncut():
    target, rows = "my_package." * 9 + "Model", [{"image": "x", "true_age": 1, "age": 2}]
    estimators = [{"name": "mlp", "units": 10, "rate": 1}, {"name": "mlp", "units": 20, "rate": 1}]
    runs = [write_run(f"{i}", rows, {"estimator": each}) for i, each in enumerate(estimators)]
    assert describe_differences(runs) == ["estimator.units=10", "estimator.units=20"]
    runs.append(write_run("2", rows, {"estimator": {"name": target}}))
    [plot] = plot_cumulative_scores(runs)
    assert "".join(plot.figure.legends[0].texts[2].get_text().split()) == f"estimator={target}"
    assert describe_differences([runs[0], write_run("other", rows, runs[0].config)]) == [
        "0",
        "other",
    ]


def test_report_plots_search_and_ranks_on_validation(cli):
    jobs = [
        {"job": job, "rate": 0.1**job, "units": 7 + job, "status": "ok", "mae": 9 - job}
        | {"val_mae": 1 + job, "objective_value": 1 + job}
        for job in range(3)
    ]
    for job in jobs:
        validation = {"n": 1, "people": 1, "mae": job["val_mae"]}
        rows = [{"image": "x", "true_age": 1, "age": 2}]
        write_run(f"search/{job['job']}", rows, mae=job["mae"], validation=validation)
    jobs.append({"job": 3, "rate": 55.5, "units": 3, "status": "diverged"})
    Path("search/sweep.csv").write_text(format_csv(jobs))
    assert "differences from search rate=1.0 units=7," in cli("report", "search").out
    page = Path("search/report.html").read_text("utf-8")
    assert "Validation: MAE by rate; the ring is the best job, and the crosses failed" in page
    assert "<td>55.5</td>" in page
    assert "optimistic" not in page


def test_report_shows_sources_and_age_ranges(cli):
    def create_run(name, ages):
        labels = {"dataset": "survey", "true_age_low": 20, "true_age_high": 29}
        rows = [labels | {"image": f"{i}", "age": age} for i, age in enumerate(ages)]
        scores = {"mae": None, "age_range_accuracy": 0.75, "cumulative_score": None}
        return write_run(
            name, rows, by={"dataset": {"survey": scores | {"n": 4, "people": 4}}}, **scores
        )

    runs = create_run("a", [19.9, 20, 29.9, 25]), create_run("b", [19.9, 20, 30, 25])
    assert compare_runs(*runs)[0][:3] == ("age_range_accuracy", 4, -0.25)
    assert cli("report", "a").code == 0
    page = Path("a/report.html").read_text("utf-8")
    assert "<td>survey</td><td>4</td><td>4</td><td>75.0%</td>" in page
    assert Path("a/report-plots/labeled-ranges.svg").exists()
