"""Writing a copy of a video with drawings on its frames."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path

from PIL import Image, ImageOps

from ageflow.errors import AgeflowError
from ageflow.utils.files import check_file_signature, replace_atomically
from ageflow.video.frames import TIME_TOLERANCE, import_av, iterate_frames

type Overlay = Callable[[Image.Image], Image.Image]

_SIGNATURE = "drawn by ageflow"
_TIME_BASE = Fraction(1, 90_000)


@contextmanager
def open_annotated_video(source: Path, path: Path) -> Iterator[Callable[[float, Overlay], None]]:
    """Copy every frame of `source`, upright and without audio, to the H.264 MP4 file `path`.

    Only an earlier output of this function is overwritten.

    Yields:
        A function `set_overlay(time, overlay)`, to call with increasing times in seconds. The
        overlay draws on the frames from that time on.
    """
    check_file_signature(path, _SIGNATURE.encode(), "drawing")
    with (
        replace_atomically(path) as temporary_path,
        import_av() as av,
        temporary_path.open("wb") as file,
        av.open(file, "w", format="mp4") as container,
        closing(_iterate_images(source)) as images,
    ):
        if (pending := next(images, None)) is None:
            raise AgeflowError(f"{source} has no frames")
        container.metadata["comment"] = _SIGNATURE
        options = {"preset": "veryfast", "crf": "20"}
        stream = container.add_stream("libx264", rate=30, options=options, time_base=_TIME_BASE)
        # Chroma subsampling needs even sizes.
        width, height = (side + side % 2 for side in pending[1].size)
        size = stream.cctx.width, stream.cctx.height = width, height
        current: Overlay = Image.Image.copy

        def set_overlay(time: float, overlay: Overlay) -> None:
            nonlocal pending, current
            while pending and pending[0] < time - TIME_TOLERANCE:
                image = current(pending[1])
                image = image if image.size == size else ImageOps.pad(image, size)
                frame = av.VideoFrame.from_image(image)
                frame.pts, frame.time_base = round(pending[0] / _TIME_BASE), _TIME_BASE
                container.mux(stream.encode(frame))
                pending = next(images, None)
            current = overlay

        yield set_overlay
        set_overlay(math.inf, current)
        container.mux(stream.encode())


def _iterate_images(path: Path) -> Generator[tuple[float, Image.Image]]:
    # The prediction of a damaged video reports the error, and the copy ends where its rows do.
    with suppress(AgeflowError):
        for frame in iterate_frames(path):
            yield frame.time, frame.to_image()
