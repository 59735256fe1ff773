"""Videos in `predict`: one request per sampled frame, and a track for each face."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ageflow.errors import AgeflowError, add_error_context
from ageflow.inference.requests import ImageRequest
from ageflow.video.frames import is_video_path, iterate_frames


def expand_videos(requests: Iterable[ImageRequest], fps: float) -> Iterable[ImageRequest]:
    """Replace each video among `requests` by its frames, lazily, at `fps` frames a second."""
    if isinstance(requests, list) and not any(map(_get_video_path, requests)):
        return requests
    return (frame for request in requests for frame in _iterate_frame_requests(request, fps))


def _get_video_path(request: ImageRequest) -> Path | None:
    path = request.photo
    return path if isinstance(path, Path) and is_video_path(path) and not request.error else None


def _iterate_frame_requests(request: ImageRequest, fps: float) -> Iterator[ImageRequest]:
    if (path := _get_video_path(request)) is None:
        yield request
        return
    try:
        with add_error_context(request.name):
            if request.landmarks is not None or request.boxes is not None:
                raise AgeflowError("is a video, but landmarks and boxes are per photo")
            for frame in iterate_frames(path, fps):
                yield request._replace(photo=frame.to_image(), time=round(frame.time, 3))
    except AgeflowError as error:
        yield request._replace(error=str(error).removeprefix(f"{request.name}: "))
