"""Decoding a video file as a stream of upright frames."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from ageflow.errors import AgeflowError
from ageflow.utils.files import check_file, is_hidden

if TYPE_CHECKING:
    from av import VideoFrame

DEFAULT_FPS = 5.0
VIDEO_SUFFIXES = frozenset(
    ".3gp .avi .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .webm .wmv".split()  # noqa: SIM905
)

# FFmpeg's other demuxers include playlists, which would open further files or URLs.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf"
_LIMIT_MB = 1_000_000
_MAX_PIXELS = 8192 * 8192
# Containers round timestamps, typically to a millisecond.
TIME_TOLERANCE = 0.002


class Frame(NamedTuple):
    """A decoded frame, `time` seconds after the first. Its pixels are converted on demand."""

    time: float
    source: VideoFrame
    pixel_aspect_ratio: Fraction

    def to_image(self) -> Image.Image:
        """Return the frame in RGB, with square pixels and its display matrix applied."""
        width = round(self.source.width * self.pixel_aspect_ratio)
        image = Image.fromarray(self.source.to_ndarray(format="rgb24", width=width))
        if (side_data := self.source.side_data.get("DISPLAYMATRIX")) is None:
            return image
        # The matrix maps (x, y) to (a x + c y, b x + d y).
        (a, b), (c, d) = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].tolist()
        if abs(b) > abs(a):
            image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if a < 0 else image
        return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if d < 0 else image


def is_video_path(path: Path) -> bool:
    """Return whether `path` is a visible file name with a video suffix."""
    return path.suffix.lower() in VIDEO_SUFFIXES and not is_hidden(path)


@contextmanager
def import_av() -> Iterator[Any]:
    """Yield the `av` module, and convert its errors to `AgeflowError`."""
    try:
        import av
    except ImportError as error:
        raise AgeflowError("is a video, which needs PyAV: pip install 'ageflow[video]'") from error
    try:
        yield av
    except av.FFmpegError as error:
        raise AgeflowError(f"is a damaged or unsupported video: {error.strerror}") from error


def iterate_frames(path: Path, fps: float = math.inf) -> Iterator[Frame]:
    """Yield the first frame of every `1 / fps` seconds. Call it in `add_error_context(path)`."""
    if check_file(path, limit_mb=_LIMIT_MB) == 0:
        raise AgeflowError("is empty")
    options = {"format_whitelist": _DEMUXERS}
    with (
        import_av() as av,
        path.open("rb") as file,
        av.open(file, container_options=options) as container,
    ):
        if (stream := container.streams.best("video")) is None or stream.cctx is None:
            raise AgeflowError("has no video stream that can be decoded")
        if stream.cctx.width * stream.cctx.height > _MAX_PIXELS:
            raise AgeflowError(
                f"is {stream.cctx.width} x {stream.cctx.height}, and the limit is 8192 x 8192"
            )
        aspect_ratio = stream.sample_aspect_ratio or Fraction(1)
        aspect_ratio = aspect_ratio if 1 / 4 <= aspect_ratio <= 4 else Fraction(1)
        period, time, next_time = 1 / float(stream.guessed_rate or 25), -1.0, 0.0
        previous = None
        for frame in container.decode(stream):
            # Timestamps can be missing, or restart where recordings were concatenated.
            step = 0.0 if None in {frame.time, previous} else frame.time - previous
            time, previous = 0.0 if time < 0 else time + (step if step > 0 else period), frame.time
            if time + TIME_TOLERANCE >= next_time:
                if fps < math.inf:
                    next_time = (math.floor((time + TIME_TOLERANCE) * fps) + 1) / fps
                yield Frame(time, frame, aspect_ratio)
        if time < 0:
            raise AgeflowError("has no frames")
        # A file whose index comes first can end early without a decoding error.
        duration = float((stream.duration or 0) * stream.time_base)
        if stream.frames and duration - time > max(1, 0.1 * duration):
            raise AgeflowError(f"is truncated: it ends after {time:.1f} of {duration:.1f} seconds")
