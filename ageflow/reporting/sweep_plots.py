"""The plots of a sweep: heat maps for a grid, and scatter plots for a search."""

import math
from collections.abc import Iterator
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from ageflow.errors import AgeflowError, add_error_context
from ageflow.metrics.scores import SCORES
from ageflow.reporting.plots import COLORS, Plot, create_axes, wrap_label
from ageflow.reporting.runs import Sweep, parse_number

_MAX_HEAT_MAPS, _MAX_LABELED_CELLS, _MAX_SCATTER_PLOTS = 6, 60, 12
_MAX_GRID_VALUES = 16
# An axis is logarithmic if its largest value is this many times its smallest.
_MIN_LOG_RATIO = 30


class _Score(NamedTuple):
    title: str
    spec: str
    is_maximized: bool
    values: NDArray[np.float64]  # One for each job; NaN if it failed.


def plot_sweep(sweep: Sweep) -> Iterator[Plot]:
    """Yield plots of the score that ranks the jobs of `sweep`, against its varied keys."""
    keys = [key for key in sweep.varied_keys if key != "seed"] or sweep.varied_keys
    if not keys or not (score := _read_score(sweep)):
        return
    counts = [len({job[key] for job in sweep.jobs}) for key in keys]
    if max(counts) <= _MAX_GRID_VALUES and math.prod(counts) <= len(sweep.jobs):
        pairs = islice(combinations(keys, 2), _MAX_HEAT_MAPS) if keys[1:] else [("", *keys)]
        yield from (_plot_heat_map(sweep, score, *pair) for pair in pairs)
    else:
        yield _plot_progress(score)
        yield from (_plot_scatter(sweep, score, key) for key in keys[:_MAX_SCATTER_PLOTS])


def _read_score(sweep: Sweep) -> _Score | None:
    for prefix, adjective in ("val_", "Validation: "), ("", ""):
        for name, (title, spec) in SCORES.items():
            with add_error_context(sweep.name):
                values = np.array([parse_number(job.get(prefix + name)) for job in sweep.jobs])
            if np.isfinite(values).any():
                return _Score(adjective + title, spec, name.endswith("_accuracy"), values)
    return None


def _plot_heat_map(sweep: Sweep, score: _Score, x_key: str, y_key: str) -> Plot:
    xs, ys = (list(dict.fromkeys(j.get(key, "") for j in sweep.jobs)) for key in (x_key, y_key))
    totals, counts = np.zeros((2, len(ys), len(xs)))
    for job, value in zip(sweep.jobs, score.values, strict=True):
        if math.isfinite(value):
            cell = ys.index(job[y_key]), xs.index(job.get(x_key, ""))
            totals[cell], counts[cell] = totals[cell] + value, counts[cell] + 1
    means = totals / np.where(counts, counts, np.nan)
    figure, axes = create_axes(wrap_label(x_key, 48) if x_key else "", wrap_label(y_key, 40))
    # Brighter is better.
    image = axes.imshow(means, "viridis" if score.is_maximized else "viridis_r", aspect="auto")
    figure.colorbar(image, label=score.title)
    axes.set_xticks(range(len(xs)), [wrap_label(x, 12) if x_key else "" for x in xs])
    axes.set_yticks(range(len(ys)), [wrap_label(y, 12) for y in ys])
    for row, column in np.argwhere(counts).tolist() if means.size <= _MAX_LABELED_CELLS else []:
        color = "black" if image.to_rgba(means)[row, column, 1] > 0.55 else "white"
        text = format(means[row, column], score.spec)
        axes.text(column, row, text, ha="center", va="center", c=color)
    pair = [key for key in (x_key, y_key) if key]
    suffix = ", averaged over the other settings" * (len(sweep.varied_keys) > len(pair))
    return Plot(f"sweep-{'-'.join(pair)}", f"{score.title} by {' and '.join(pair)}{suffix}", figure)


def _plot_progress(score: _Score) -> Plot:
    figure, axes = create_axes("Job", score.title)
    axes.plot(score.values, ".")
    best = (np.fmax if score.is_maximized else np.fmin).accumulate(score.values)
    axes.plot(best, drawstyle="steps-post")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return Plot("sweep-progress", f"{score.title} by job; the line is the best so far", figure)


def _plot_scatter(sweep: Sweep, score: _Score, key: str) -> Plot:
    figure, axes = create_axes(wrap_label(key, 48), score.title)
    cells = [job[key] for job in sweep.jobs]
    try:
        positions = np.array(list(map(parse_number, cells)))
    except AgeflowError:
        categories = sorted(set(cells))
        positions = np.array([categories.index(cell) for cell in cells], float)
        axes.set_xticks(range(len(categories)), [wrap_label(name, 12) for name in categories])
    else:
        if 0 < _MIN_LOG_RATIO * np.nanmin(positions) <= np.nanmax(positions):
            axes.set_xscale("log")
            # The default labels are formulas, which this style does not parse.
            axes.xaxis.set_major_formatter("{x:g}")
    axes.plot(positions, score.values, ".")
    best = (np.nanargmax if score.is_maximized else np.nanargmin)(score.values)
    axes.plot(positions[best], score.values[best], "o", color=COLORS[1], fillstyle="none")
    caption = f"{score.title} by {key}; the ring is the best job"
    if len(failed := positions[np.isnan(score.values)]):
        top_edge = axes.get_xaxis_transform()
        axes.plot(failed, np.ones(len(failed)), "kx", transform=top_edge, clip_on=False)
        caption += ", and the crosses failed"
    return Plot(f"sweep-{key}", caption, figure)
