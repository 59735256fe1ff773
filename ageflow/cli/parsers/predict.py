"""The options of `ageflow predict` and `ageflow landmarks`."""

import argparse
from pathlib import Path

from ageflow.cli.parsers.common import (
    Commands,
    add_command,
    add_device_options,
    add_path,
    add_photo_options,
)


def add_commands(commands: Commands) -> None:
    """Add `predict` and `landmarks`."""
    predict = add_command(
        commands, "predict", "estimate the age and gender of each face in photos and videos"
    )
    _add_search_options(predict)
    predict.add_argument("--out", type=Path, metavar="FILE", help="a .csv or .json file")
    help_text = "save the photos and videos with boxes and ages"
    predict.add_argument("--draw", type=Path, metavar="DIR", help=help_text)
    for option, help_text in {
        "--min-age": "list only faces this old or older",
        "--max-age": "list only faces up to this age",
        "--threshold": "add the probability that the age is at least this",
    }.items():
        predict.add_argument(option, type=float, metavar="YEARS", help=help_text)
    add_path(predict, "--landmarks")
    predict.add_argument("--find", action="store_true", help="ignore landmark files")
    help_text = "the video frames to sample per second (default: 5)"
    predict.add_argument("--fps", type=float, default=5.0, metavar="N", help=help_text)
    help_text = "a CSV file for the summary of each face track in videos (default: print it)"
    predict.add_argument("--tracks", type=Path, metavar="FILE", help=help_text)

    summary = "find the landmarks in photos, and write them as files"
    landmarks = add_command(commands, "landmarks", summary)
    _add_search_options(landmarks)
    help_text = "find a shipped scheme instead of the model's own: WebMorph's 189 points"
    landmarks.add_argument("--scheme", choices=["webmorph"], help=help_text)
    landmarks.add_argument("--format", choices=["pts", "tem", "ljson", "tps", "xml"], default="pts")
    landmarks.add_argument("--out", type=Path, metavar="DIR", required=True)


def _add_search_options(command: argparse.ArgumentParser) -> None:
    add_photo_options(command)
    help_text = "ignore narrower faces, which makes large photos much faster (default: 24)"
    command.add_argument("--min-face-size", type=int, metavar="PIXELS", help=help_text)
    add_device_options(command)
