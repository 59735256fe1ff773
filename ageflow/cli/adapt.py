"""`ageflow adapt`."""

import argparse
from pathlib import Path

from ageflow.cli.hydra_command import run_command
from ageflow.errors import AgeflowError
from ageflow.experiments.output_directory import MODEL_FILE
from ageflow.model.face_model import FaceModel


def run(options: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    if not options.data:
        raise AgeflowError("adapt needs --data: labeled photos of the kind that the model will see")
    options.model = options.model or Path("shipped")
    return run_command(options, _print_summary)


def _print_summary(model: FaceModel, output_directory: Path) -> None:
    summary = model.metadata["adaptations"][-1]
    action = "Refitted and recalibrated" if summary["heads"] else "Recalibrated"
    print(f"{action} {' and '.join(summary['labels'])} on {summary['photos']} photos.")
    print(*summary["notes"], f"Model: {output_directory / MODEL_FILE}", sep="\n")
