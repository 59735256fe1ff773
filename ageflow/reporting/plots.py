"""The plots of a report. Each is as wide as a journal column."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ageflow.config.limits import MAX_AGE
from ageflow.errors import escape_control_characters
from ageflow.reporting.comparison import describe_differences
from ageflow.reporting.runs import Document, Run

# Okabe and Ito's colorblind-safe palette.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
STYLE = {
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 8,
    "legend.frameon": False,
    # Journals reject Type 3 fonts.
    "pdf.fonttype": 42,
    "savefig.dpi": 300,
    # Users' labels may contain dollar signs.
    "text.parse_math": False,
}
MAX_CURVES = len(COLORS)
_MAX_GROUPS, _MAX_GROUP_NAME_LENGTH = 30, 48
_LEGEND_WIDTH, _LEGEND_LINE_INCHES = 60, 0.115
_AXIS_TITLES = {
    "mae": "MAE (years)",
    "age_range_accuracy": "In the labeled range",
    "gender_accuracy": "Gender accuracy",
    "coverage": "Coverage",
}


class Plot(NamedTuple):
    """A figure, the stem of its file name, and its caption."""

    name: str
    caption: str
    figure: Figure


def create_axes(x_label: str, y_label: str, height: float = 2.8) -> tuple[Figure, Axes]:
    """Create a figure `height` inches high, with one pair of labeled axes."""
    axes = (figure := Figure((3.5, height), layout="constrained")).subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def wrap_label(text: str, width: int = 24) -> str:
    """Break `text` into lines of at most `width` characters."""
    return textwrap.fill(escape_control_characters(text), width) or "(none)"


def plot_cumulative_scores(runs: Sequence[Run]) -> Iterator[Plot]:
    """Yield one plot with a curve for each of `runs`, or none if they have no age errors."""
    if not (runs := [run for run in runs if run.metrics["cumulative_score"]]):
        return
    labels = [wrap_label(label, _LEGEND_WIDTH) for label in describe_differences(runs)]
    line_count = sum(label.count("\n") + 1.5 for label in labels) * (len(runs) > 1)
    height = 2.8 + _LEGEND_LINE_INCHES * line_count
    figure, axes = create_axes("Error of at most (years)", "Share of photos", height)
    curves = [run.metrics["cumulative_score"] for run in runs]
    lines = [axes.plot(list(map(int, curve)), list(curve.values()))[0] for curve in curves]
    axes.set(xlim=(0, None), ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(runs) > 1:
        figure.legend(lines, labels, loc="outside lower left", fontsize=6)
    yield Plot("cumulative-score", "Cumulative score", figure)


def plot_run(run: Run) -> Iterator[Plot]:
    """Yield the plots that the metrics and predictions of `run` support."""
    if run.metrics.get("mae") is not None:
        yield _plot_estimates(run)
    if run.metrics.get("age_range_accuracy") is not None:
        yield _plot_labeled_ranges(run)
    bands = {row["band"]: row for row in run.metrics["by_age_band"] if row["n"]}
    for column, groups in ({"age": bands} | run.metrics.get("by", {})).items():
        for metric in _AXIS_TITLES:
            if any(row.get(metric) is not None for row in groups.values()):
                yield _plot_groups(run, metric, column, groups)
    if "map_x" in run.rows[0] and run.metrics.get("mae") is not None:
        yield _plot_som_map(run)


def _plot_estimates(run: Run) -> Plot:
    true_ages, estimates = run.get_column("true_age"), run.get_column("age")
    figure, axes = create_axes("True age (years)", "Estimated age (years)", 3.3)
    limit = 1.04 * np.nanmax([true_ages, estimates]) + 1
    axes.axline((0, 0), slope=1, color="gray", linewidth=0.7)
    alpha = float(np.clip(12 / math.sqrt(len(true_ages)), 0.05, 0.8))
    axes.scatter(true_ages, estimates, 7, alpha=alpha, linewidths=0, rasterized=True, clip_on=False)
    axes.set(xlim=(0, limit), ylim=(0, limit), aspect="equal")
    return Plot("estimates", "Estimated against true age", figure)


def _plot_labeled_ranges(run: Run) -> Plot:
    lows, highs, estimates = map(run.get_column, ("true_age_low", "true_age_high", "age"))
    is_scored = ~np.isnan(lows + estimates)
    counts = Counter(zip(lows[is_scored].tolist(), highs[is_scored].tolist(), strict=True))
    ranges = sorted(ends for ends, _ in counts.most_common(_MAX_GROUPS))
    figure, axes = create_axes("Estimated age (years)", "Label", max(0.8 + 0.22 * len(ranges), 2))
    samples = [estimates[is_scored & (lows == low) & (highs == high)] for low, high in ranges]
    axes.boxplot(samples, orientation="horizontal", whis=(5, 95), showfliers=False)
    limit = 1.05 * max(axes.get_xlim()[1], ranges[-1][0] + 5)
    for position, (low, high) in enumerate(ranges, 1):
        axes.barh(position, high + 1 - low, left=low, color=COLORS[5], alpha=0.4)
    labels = [f"{low:g}+" if high >= MAX_AGE else f"{low:g}-{high:g}" for low, high in ranges]
    axes.set_yticks(range(1, len(ranges) + 1), labels)
    axes.set_xlim(0, limit)
    caption = "Estimates for each labeled range (shaded): quartiles, and 5% to 95%"
    return Plot("labeled-ranges", caption, figure)


def _plot_groups(run: Run, metric: str, column: str, groups: dict[str, Document]) -> Plot:
    scored = [name for name, row in groups.items() if row.get(metric) is not None]
    largest = set(sorted(scored, key=lambda name: -groups[name]["n"])[:_MAX_GROUPS])
    names, title = [name for name in scored if name in largest], _AXIS_TITLES[metric]
    figure, axes = create_axes(title, wrap_label(column), max(0.8 + 0.18 * len(names), 2))
    for index, row in enumerate(groups[name] for name in names):
        axes.barh(index, row[metric], color=COLORS[0])
        if interval := row.get(f"{metric}_interval"):
            axes.plot(interval, [index, index], color="black", linewidth=1)
    labels = [
        f"{wrap_label(name[-_MAX_GROUP_NAME_LENGTH:])} (n={groups[name]['n']})" for name in names
    ]
    axes.set_yticks(range(len(names)), labels)
    axes.invert_yaxis()
    caption = f"{title.removesuffix(' (years)')} by {column}"
    if metric != "mae":
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    # A trained model's target coverage is in its file, not in the run's config.
    if metric == "coverage" and not run.config["trained"]["model"]:
        axes.axvline(run.config["calibration"]["coverage"], color=COLORS[1], linewidth=1)
        caption += "; the line is the target"
    if len(names) < len(scored):
        caption += f", for the {len(names)} largest of {len(scored)} groups"
    return Plot(f"{metric}-by-{column}", caption, figure)


def _plot_som_map(run: Run) -> Plot:
    x, y, ages, folds, seeds = map(run.get_column, ("map_x", "map_y", "true_age", "fold", "seed"))
    # Each fold fits its own map, so only one is plotted.
    is_valid = ~np.isnan(x + ages)
    mask = is_valid & (folds == folds[is_valid].min()) & (seeds == seeds[is_valid].min())
    edges = np.arange(round(np.nanmax([x, y])) + 2) - 0.5
    totals, counts = (
        np.histogram2d(y[mask], x[mask], edges, weights=weights)[0]
        for weights in (ages[mask], None)
    )
    figure, axes = create_axes("Column", "Row")
    image = axes.imshow(totals / np.where(counts, counts, np.nan))
    figure.colorbar(image, label="Mean true age (years)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))
    return Plot("som-map", "The SOM's best matching units for the first fold's test set", figure)
