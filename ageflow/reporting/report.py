"""The contents of the self-contained HTML report of runs and sweeps."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from PIL import Image

from ageflow.errors import AgeflowError
from ageflow.metrics.scores import SCORES, format_metric, get_ranking_key
from ageflow.reporting import plots
from ageflow.reporting.comparison import compare_runs
from ageflow.reporting.page import Page
from ageflow.reporting.runs import Document, Run, Sweep, find_runs
from ageflow.reporting.sweep_plots import plot_sweep

type PortraitSelector = Callable[[Run], dict[str, list[tuple[Image.Image, str]]]]

_MAX_DETAILED_RUNS, _MAX_COMPARISONS = 4, 10
_RANKED_ON_TEST = "The best run's score is optimistic: it was selected on the test set."
_RANKED_ON_VALIDATION = (
    "The runs are ranked on the validation set. These scores are on the test set."
)
_COLUMNS = SCORES | {"coverage": ("Interval coverage", ".1%"), "answered": ("Answered", ".1%")}


class ReportSummary(NamedTuple):
    """Where a report's plots are, and its paired differences as text."""

    plot_directory: Path
    comparison_lines: list[str]


def write_report(
    directories: Sequence[Path], path: Path, select_portraits: PortraitSelector | None = None
) -> ReportSummary:
    """Write the report of the runs in `directories` to `path`."""
    if path.suffix.lower() not in {".html", ".htm"}:
        raise AgeflowError(f"{path}: a report's name must end in .html")
    runs, sweeps = find_runs(directories)
    page = Page(path)
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        comparison_lines = _add_sections(page, runs, sweeps, select_portraits)
    page.write_files()
    return ReportSummary(page.plot_directory, comparison_lines)


def _add_sections(
    page: Page, runs: list[Run], sweeps: list[Sweep], select_portraits: PortraitSelector | None
) -> list[str]:
    has_validation = all("validation" in run.metrics for run in runs)
    ranked = sorted(
        runs,
        key=lambda r: get_ranking_key(r.metrics["validation"] if has_validation else r.metrics),
    )
    # Runs are compared with the one that was named first, but a sweep's jobs with the best.
    runs, compared_runs = ranked, ranked if sweeps else runs
    if len(runs) > 1:
        page.add_text("p", _RANKED_ON_VALIDATION if has_validation else _RANKED_ON_TEST)
    if runs:
        _add_metrics_table(page, "Run", [(run.name, run.metrics) for run in runs])
        page.add_text(
            "p", "Errors are in years. Brackets hold 95% intervals, resampled over subjects."
        )
    summary = []
    if len(runs) > 1:
        summary = _add_comparisons(page, compared_runs[0], compared_runs[1 : _MAX_COMPARISONS + 1])
        page.add_plots(plots.plot_cumulative_scores(runs[: plots.MAX_CURVES]), "all")
    for sweep in sweeps:
        _add_sweep(page, sweep)
    detailed_runs = runs[: 1 if sweeps else _MAX_DETAILED_RUNS]
    for run in detailed_runs:
        page.add_text("h2", run.name)
        _add_run_summary(page, run)
        curve = plots.plot_cumulative_scores([run] * (len(runs) == 1))
        page.add_plots([*curve, *plots.plot_run(run)], run.name if len(runs) > 1 else "")
        for title, portraits in (select_portraits(run) if select_portraits else {}).items():
            page.add_text("h3", title)
            page.add_portraits(portraits)
    if omitted_count := len(runs) - len(detailed_runs):
        page.add_text("p", f"Runs without plots here: {omitted_count}. Report on one's directory.")
    return summary


def _add_comparisons(page: Page, baseline: Run, runs: list[Run]) -> list[str]:
    """Add the paired differences of `runs` from `baseline`, and return them as lines of text."""
    page.add_text("h2", title := f"Paired differences from {baseline.name}")
    rows, notes = [], []
    for run in runs:
        if (differences := compare_runs(baseline, run)) is None:
            notes.append(f"{run.name} scored other photos or labels, so it cannot be paired.")
        rows += [
            (run.name, SCORES[each.metric][0], each.photo_count, each.format_value())
            for each in differences or []
        ]
    if rows:
        page.add_table(["Run", "Metric", "Photos", "Difference"], rows)
        page.add_text("p", "An interval that includes 0 does not show that the runs differ.")
    for note in notes:
        page.add_text("p", note)
    lines = [f"{name}: {metric} {value}" for name, metric, _, value in rows]
    return [f"{title}, with 95% intervals:", *(f"  {line}" for line in lines + notes)]


def _add_metrics_table(page: Page, heading: str, rows: list[tuple[str, Document]]) -> None:
    keys = [key for key in _COLUMNS if any(metrics.get(key) is not None for _, metrics in rows)]

    def format_cell(metrics: Document, key: str) -> str:
        spec, interval = _COLUMNS[key][1], metrics.get(f"{key}_interval")
        suffix = f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else ""
        return format_metric(metrics.get(key), spec) + suffix

    page.add_table(
        [heading, "Photos", "Subjects", *(_COLUMNS[key][0] for key in keys)],
        (
            [name, metrics["n"], metrics["people"], *(format_cell(metrics, key) for key in keys)]
            for name, metrics in rows
        ),
    )


def _add_sweep(page: Page, sweep: Sweep) -> None:
    page.add_text("h2", f"Sweep: {sweep.name}")
    page.add_plots(plot_sweep(sweep), sweep.name)
    if failed_jobs := [job for job in sweep.jobs if job["status"] != "ok"]:
        # A status may name an image file, and reports get shared.
        page.add_text("p", "These jobs failed or did not run. sweep.csv has the reasons.")
        columns = ["job", *sweep.varied_keys]
        page.add_table(columns, ([job[column] for column in columns] for job in failed_jobs))


def _add_run_summary(page: Page, run: Run) -> None:
    config = run.config
    if config["trained"]["model"]:
        page.add_text("p", "A trained model, scored without refitting.")
    else:
        groups = ("appearance", "estimator", "hierarchy", "protocol")
        choices = [
            f"{group}={config[group].get('_target_') or config[group].get('name')}"
            for group in groups
        ]
        choices += [f"features={','.join(config['features'])}"] * bool(config["features"])
        page.add_text("p", f"{', '.join(choices)}; folds: {run.metrics['folds']}.")
    for note in run.metrics["notes"]:
        page.add_text("p", note)
    if sources := run.metrics.get("by", {}).get("dataset"):
        _add_metrics_table(page, "Source", list(sources.items()))
    if validation := run.metrics.get("validation"):
        _add_metrics_table(page, "Split", [("validation", validation), ("test", run.metrics)])
    if access := run.metrics.get("access"):
        title = f"Legal age {access['legal_age']:g}, challenge age {access['challenge_age']:g}"
        page.add_table(
            [title, "Photos", "Rate"],
            (
                [
                    key.replace("_", " ").capitalize(),
                    f"{rate['count']} of {rate['n']}",
                    "{:.1%} ({:.1%} to {:.1%})".format(rate["rate"], *rate["interval"]),
                ]
                for key in ("minors_passed", "adults_stopped")
                if (rate := access[key])["n"]
            ),
        )
