"""`ageflow evaluate`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ageflow.cli.hydra_command import run_command
from ageflow.errors import escape_control_characters
from ageflow.evaluation.evaluate import Evaluation
from ageflow.metrics.scores import SCORES, format_metric, format_scores
from ageflow.metrics.types import AccessMetrics
from ageflow.utils.console import print_report_command, print_table

_GROUP_COLUMNS = {
    "mae": ("MAE (years)", ".2f"),
    "age_range_accuracy": ("in the labeled range", ".1%"),
    "gender_accuracy": ("gender right", ".1%"),
    "coverage": ("in the interval", ".1%"),
}


def run(options: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    return run_command(options, _print_evaluation)


def _print_evaluation(evaluation: Evaluation, output_directory: Path) -> None:
    metrics = evaluation.metrics
    _print_groups("age", {**{row["band"]: row for row in metrics["by_age_band"]}, "all": metrics})
    for column, groups in metrics.get("by", {}).items():
        print()
        _print_groups(column, groups)
    print()
    _print_scores(metrics)
    if validation := metrics.get("validation"):
        print(f"On the validation photos: {format_scores(validation)}")
    if (coverage := metrics.get("coverage")) is not None:
        print(f"Intervals hold {coverage:.1%} of the ages, mean width {metrics['mean_width']:.1f}")
    if metrics["answered"] != 1:
        print(f"Photos with an answer {metrics['answered']:.1%}")
    if (error := metrics.get("landmark_error")) is not None:
        print(f"Landmark error {error:.1%} of the distance between the pupils")
    if (mae := metrics.get("mae_with_marks")) is not None:
        print(f"MAE with the annotated landmarks {mae:.2f}")
    if scores := metrics["cumulative_score"]:
        print(f"Within 5 years {scores['5']:.1%}, within 10 years {scores['10']:.1%}")
    if access := metrics["access"]:
        _print_access(access)
    print(f"Tested people {metrics['people']}, folds {metrics['folds']}")
    for line in [*metrics["notes"], f"Results: {output_directory}"]:
        print(escape_control_characters(line))
    print_report_command(output_directory)


def _print_scores(metrics: Mapping[str, Any]) -> None:
    for key, (name, spec) in SCORES.items():
        if metrics.get(key) is not None:
            line = f"{name} {metrics[key]:{spec}}"
            if interval := metrics[f"{key}_interval"]:
                line += f", 95% interval {interval[0]:{spec}} to {interval[1]:{spec}}"
            if (spread := metrics.get(f"{key}_spread")) is not None:
                line += f", standard deviation over seeds {spread:{spec}}"
            print(line)


def _print_access(access: AccessMetrics) -> None:
    print(f"Legal age {access['legal_age']:g}, challenge age {access['challenge_age']:g}:")
    rates = {"minors passed": access["minors_passed"], "adults stopped": access["adults_stopped"]}
    for name, rate in rates.items():
        if interval := rate["interval"]:
            print(
                f"  {name} {rate['count']} of {rate['n']}, {rate['rate']:.1%},",
                f"95% interval {interval[0]:.1%} to {interval[1]:.1%}",
            )


def _print_groups(heading: str, groups: Mapping[str, Mapping[str, Any]]) -> None:
    columns = {
        key: column
        for key, column in _GROUP_COLUMNS.items()
        if any(row.get(key) is not None for row in groups.values())
    }
    print_table(
        [heading, "photos", *(title for title, _ in columns.values())],
        (
            [name, row["n"], *(format_metric(row.get(k), spec) for k, (_, spec) in columns.items())]
            for name, row in groups.items()
            if row["n"]
        ),
    )
