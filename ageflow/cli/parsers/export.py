"""The options of `ageflow export` and `ageflow download`."""

from pathlib import Path

from ageflow.cli.parsers.common import Commands, add_command, add_detector_weights, add_model


def add_commands(commands: Commands) -> None:
    """Add `export` and `download` to the subparsers `commands`."""
    export = add_command(commands, "export", "write a model as a file that runs without ageflow")
    add_model(export)
    help_text = "(default: pt2 or onnx if --out ends so, and otherwise torchscript)"
    export.add_argument("--format", choices=["torchscript", "pt2", "onnx"], help=help_text)
    inputs = export.add_mutually_exclusive_group()
    help_text = "include the detector and the landmarker, and take a whole photo"
    inputs.add_argument("--photos", action="store_true", help=help_text)
    help_text = "include the landmarker, and take each face's box instead of its landmarks"
    inputs.add_argument("--boxes", action="store_true", help=help_text)
    add_detector_weights(export)
    help_text = "with --photos, ignore narrower faces, which is faster on large photos"
    export.add_argument("--min-face-size", type=int, metavar="PIXELS", help=help_text)
    export.add_argument("--out", type=Path, metavar="FILE", required=True)

    download = add_command(commands, "download", "fetch the weights that the shipped model needs")
    help_text = "fetch this model's backbone instead of the shipped model's"
    download.add_argument("--model", type=Path, metavar="FILE", help=help_text)
