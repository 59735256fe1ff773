"""`ageflow train`."""

import argparse
from pathlib import Path

from ageflow.cli.hydra_command import run_command
from ageflow.config.validation import Settings
from ageflow.errors import escape_control_characters
from ageflow.experiments.output_directory import MODEL_FILE
from ageflow.metrics.scores import format_scores
from ageflow.model.face_model import FaceModel
from ageflow.utils.console import print_table


def run(options: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    return run_command(options, _print_summary)


def _print_summary(model: FaceModel, output_directory: Path) -> None:
    summary = model.metadata
    rows: list[tuple[str, object]] = [
        (key, summary.get(key)) for key in ("photos", "people", "landmarks")
    ]
    if ages := summary["age_range"]:
        rows.append(("ages", f"{ages[0]:g} to {ages[1]:g}"))
    for spec in model.recipes:
        rows.append((f"{spec.label} codes", _format_settings(spec.appearance)))
        rows.append((f"{spec.label} estimator", _format_settings(spec.estimator)))
        if spec.hierarchy["name"] != "none":
            rows.append(("hierarchy", _format_settings(spec.hierarchy)))
    if features := summary["config"]["features"]:
        rows.append(("features", ", ".join(features)))
    if tuning := summary.get("tuning"):
        errors, epoch_count = tuning["held_out_errors"], tuning["epochs_kept"]
        change = f"{errors[0]:.2f} to {errors[epoch_count]:.2f}"
        rows.append(("tuning", f"held-out error {change} in {epoch_count} epochs"))
    if validation := summary.get("validation"):
        rows.append(("validation", f"{validation['n']} photos: {format_scores(validation)}"))
        for name, scores in validation.get("by", {}).get("dataset", {}).items():
            rows.append((f"  {name}", f"{scores['n']} photos: {format_scores(scores)}"))
    print_table(["", ""], rows)
    for line in ["", *summary["notes"], f"Model: {output_directory / MODEL_FILE}"]:
        print(escape_control_characters(line))


def _format_settings(settings: Settings) -> str:
    return " ".join(
        str(value) if key == "name" else f"{key}={value}" for key, value in settings.items()
    )
