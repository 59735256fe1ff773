"""What `ageflow predict` and `ageflow landmarks` share."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ageflow.data.photos import is_image_path, list_files
from ageflow.errors import AgeflowError, add_error_context, escape_control_characters
from ageflow.locate.detector import Detector
from ageflow.video.frames import is_video_path


def create_detector(options: argparse.Namespace) -> Detector:
    """Return the detector that the command's `options` describe."""
    return Detector(
        weights=options.detector_weights,
        one_face=options.one_face,
        min_face_size=options.min_face_size,
    )


def check_inputs(names: Iterable[str], consequence: str) -> None:
    """Raise `AgeflowError`, ending in `consequence`, for a missing path or an empty directory."""
    for name in names:
        with add_error_context(name):
            if not (path := Path(name)).exists():
                raise AgeflowError(f"No such file or directory; {consequence}")
            if path.is_dir() and not any(
                is_image_path(p) or is_video_path(p) for p in list_files(path)
            ):
                raise AgeflowError(f"is a directory with no photos; {consequence}")


def print_error(name: str, message: str) -> None:
    """Print `message` about the photo `name` to standard error."""
    print(escape_control_characters(f"ageflow: {name}: {message}"), file=sys.stderr)


def print_skipped(skipped: Counter[str]) -> None:
    """Print one line that counts the `skipped` media files by suffix, if there are any."""
    if skipped:
        counts = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common())
        print(f"ageflow: media files not read: {skipped.total()} ({counts})", file=sys.stderr)
