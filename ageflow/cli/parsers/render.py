"""The options of `ageflow render`."""

import argparse
from pathlib import Path

from ageflow.cli.parsers.common import (
    Commands,
    add_command,
    add_device_options,
    add_inference_options,
    add_landmarker,
    add_model,
    add_path,
)


def add_commands(commands: Commands) -> None:
    """Add `render` and its subcommands to `commands`."""
    summary = "draw faces at other ages, transforms, morphs, averages, and what a model sees"
    render = add_command(commands, "render", summary)
    pictures = render.add_subparsers(dest="picture", required=True, metavar="PICTURE")

    aged = _add_continuum(pictures, "aged", "a person's photo at another age")
    _add_numbers(aged, "--to", "an age, or several: 10,30,60", metavar="AGE", required=True)
    help_text = "the age in the photo, if you know it (default: the model's estimate)"
    aged.add_argument("--from", dest="source_age", type=float, metavar="AGE", help=help_text)
    help_text = "whose trajectory to follow (default: the model's estimate)"
    aged.add_argument("--gender", choices=["female", "male"], help=help_text)

    summary = "a face moved along the difference between two prototypes"
    transform = _add_continuum(pictures, "transform", summary)
    help_text = "female or male, a directory of photos, or a value of the --by column"
    transform.add_argument("--from", dest="source", required=True, metavar="GROUP", help=help_text)
    transform.add_argument("--to", dest="target", required=True, metavar="GROUP", help="likewise")
    _add_numbers(transform, "--percent", "of the difference, or several: -50,0,50 (default: 50)")
    for component in ("shape", "color", "texture"):
        _add_numbers(
            transform, f"--{component}", f"for {component} alone (default: --percent, or 0)"
        )
    transform.add_argument("--data", type=Path, metavar="PATH", help="labeled photos to group")
    help_text = "the column of --data that holds the groups (default: gender)"
    transform.add_argument("--by", default="gender", metavar="COLUMN", help=help_text)

    morph = _add_continuum(pictures, "morph", "a continuum between two faces")
    help_text = "the final face (default: the second of two photos)"
    morph.add_argument("--to", dest="target", type=Path, metavar="PHOTO", help=help_text)
    steps = morph.add_mutually_exclusive_group()
    help_text = "evenly spaced steps, with both ends (default: 11)"
    steps.add_argument("--steps", type=int, default=11, metavar="N", help=help_text)
    _add_numbers(steps, "--percent", "the final face's share, or several: 25,50,75")

    summary = "the mean face of a group of photos"
    average = _add_picture(pictures, "average", summary, writes_stimuli=True)
    for option in ("--data", "--landmarks", "--labels"):
        add_path(average, option)
    add_landmarker(average)
    help_text = "a picture for each age band (age), each gender, or each value of a column"
    average.add_argument("--by", metavar="COLUMN", help=help_text)
    average.set_defaults(module="average", takes_overrides=True)

    modes = _add_picture(pictures, "modes", "each parameter, swept over 3 standard deviations")
    add_model(modes)
    modes.add_argument("--count", type=int, default=5, metavar="N", help="parameters (default: 5)")

    for name, summary in {
        "reconstruction": "a photo, its mesh, its patch and its decoded face",
        "evidence": "what pushes a face's estimate up or down",
    }.items():
        figure = _add_picture(pictures, name, summary)
        figure.add_argument("photo", type=Path, metavar="PHOTO")
        _add_face_options(figure)


def _add_picture(
    pictures: Commands, name: str, summary: str, *, writes_stimuli: bool = False
) -> argparse.ArgumentParser:
    command = pictures.add_parser(
        name, help=summary, description=f"Draw {summary}.", allow_abbrev=False
    )
    help_text = "a .png, .jpg, .webp or .gif file"
    help_text += ", or a directory for full-size files and their landmarks" * writes_stimuli
    command.add_argument("--out", type=Path, metavar="PATH", required=True, help=help_text)
    if writes_stimuli:
        help_text = "of the landmarks (default: tem if the template has lines, or else pts)"
        command.add_argument("--format", choices=["pts", "tem", "ljson"], help=help_text)
    add_device_options(command)
    return command


def _add_continuum(pictures: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    command = _add_picture(pictures, name, summary, writes_stimuli=True)
    command.add_argument("photos", nargs="+", type=Path, metavar="PHOTO_OR_DIRECTORY")
    help_text = "pass through the steps in an animation, as a .gif always does"
    command.add_argument("--animate", action="store_true", help=help_text)
    _add_face_options(command)
    return command


def _add_face_options(command: argparse.ArgumentParser) -> None:
    add_inference_options(command)
    add_path(command, "--landmarks")
    help_text = "the face's index, as `predict` gives it (default: 0, the largest)"
    command.add_argument("--face", type=int, default=0, metavar="N", help=help_text)


def _add_numbers(
    command: argparse._ActionsContainer,
    option: str,
    help_text: str,
    *,
    metavar: str = "PERCENT",
    required: bool = False,
) -> None:
    command.add_argument(
        option, type=_parse_numbers, metavar=metavar, required=required, help=help_text
    )


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be numbers such as 10,30,60, got {text!r}"
        ) from None
