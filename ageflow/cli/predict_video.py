"""The outputs of `ageflow predict` for videos: drawn copies and the summary of the tracks."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from ageflow.data.photos import list_files
from ageflow.data.readers.tables import format_csv
from ageflow.errors import AgeflowError, add_error_context, escape_control_characters
from ageflow.inference.prediction import ImageResult
from ageflow.inference.requests import ImageRequest
from ageflow.rendering.annotation import draw_annotations
from ageflow.utils.files import check_file, write_atomically
from ageflow.video.frames import is_video_path
from ageflow.video.summary import TrackSummary
from ageflow.video.writer import open_annotated_video

_TRACK_COLUMNS = list(TrackSummary.__annotations__)


def has_videos(names: Sequence[str]) -> bool:
    """Return whether any of `names` is a video file, or a directory with one."""
    for path in map(Path, names):
        with add_error_context(path):
            if any(map(is_video_path, list_files(path) if path.is_dir() else [path])):
                return True
    return False


def draw_videos(results: Iterable[ImageResult], directory: Path) -> Iterator[ImageResult]:
    """Pass `results` on, and write each video among them to `directory` with boxes and ages."""
    names_by_path: dict[Path, str] = {}

    def get_video(result: ImageResult) -> tuple[str, Path] | None:
        request = result.request
        return None if request.time is None else (request.name, request.relative_path)

    for video, group in groupby(results, get_video):
        if video is None:
            yield from group
            continue
        (name, relative_path), frames = video, iter(group)
        is_mp4 = relative_path.suffix.lower() == ".mp4"
        path = directory / (relative_path if is_mp4 else f"{relative_path}.mp4")
        try:
            if (other := names_by_path.setdefault(path, name)) != name:
                raise AgeflowError(f"would be drawn over {other}: give their directories instead")
            with open_annotated_video(Path(name), path) as set_overlay:
                for result in frames:
                    yield result._replace(image=None)
                    overlay = partial(draw_annotations, face_results=result.face_results)
                    set_overlay(result.request.time or 0, overlay)
        except AgeflowError as error:
            yield from (result._replace(image=None) for result in frames)
            yield ImageResult(ImageRequest(name, Path(name), relative_path), [], str(error))


def check_tracks_file(path: Path) -> None:
    """Raise if `path` exists and holds anything but an earlier summary of tracks."""
    with add_error_context(path):
        if path.exists() and check_file(path, limit_mb=2000):
            with path.open("rb") as file:
                if file.readline(1000) != format_csv([], _TRACK_COLUMNS).encode():
                    raise AgeflowError(
                        "exists, and is no summary of tracks: choose another --tracks"
                    )


def report_tracks(tracks: Sequence[TrackSummary], path: Path | None) -> None:
    """Write `tracks` to the CSV file `path`, or else a line for each to standard error."""
    if path:
        write_atomically(path, format_csv(tracks, _TRACK_COLUMNS))
    for track in [] if path else tracks:
        line = "{image}: track {track}, {start:.1f}-{end:.1f} s, {frames} frames:"
        line += " age {age:.1f}" * (track["age"] is not None)
        line += " ({age_low:.1f}-{age_high:.1f})" * (track["age_low"] is not None)
        line += " {gender}" * bool(track["gender"])
        print(escape_control_characters(line.format_map(track)), file=sys.stderr)
