"""Expanding the arguments of `predict` into one request per photo."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice, repeat
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from ageflow.data.batches import Coordinates
from ageflow.data.landmarks import Landmarks
from ageflow.data.photos import Photo, list_files, list_images, read_encoded_bytes, read_photo
from ageflow.errors import AgeflowError, add_error_context
from ageflow.video.frames import VIDEO_SUFFIXES, is_video_path

type Photos = Photo | Iterable[Photo]
type Boxes = ArrayLike | Tensor
type GivenBoxes = Iterable[Boxes | None] | None

_END = object()


class ImageRequest(NamedTuple):
    """One photo, with what the caller gave for it."""

    name: str
    photo: Photo
    relative_path: Path  # Under the requested directory, or else the name of the file.
    landmarks: Landmarks | None = None
    boxes: Boxes | None = None
    error: str | None = None  # Why it cannot be read, if that is already known.
    time: float | None = None  # In seconds, if `photo` is a frame of the video `name`.


def expand_requests(
    photos: Photos,
    landmarks: Iterable[Landmarks | None] | None = None,
    boxes: GivenBoxes = None,
    skipped: Counter[str] | None = None,
    *,
    include_videos: bool = False,
) -> Iterable[ImageRequest]:
    """Return a request per photo: as a list if that takes no reading, and else lazily.

    Args:
        photos: One photo or directory, a batch with four dimensions, or an iterable of these.
        landmarks: One entry per photo.
        boxes: One entry per photo. If `photos` is a single photo, they may be its entry itself.
        skipped: Receives the count of media files in directories that are not photos, by suffix.
        include_videos: Also request the video files in directories.
    """
    items: Any = photos
    if _is_batch(items):
        items = list(_split_batch(items))
    elif _is_single_photo(items):
        items, boxes = [items], None if boxes is None else [boxes]  # type: ignore[list-item]
    is_lazy = not isinstance(items, list | tuple)
    # Directories are told apart by their own names, unless there is only one.
    prefix_directories = is_lazy or len(items) > 1
    items = chain.from_iterable(_split_batch(i) if _is_batch(i) else [i] for i in items)
    if not is_lazy:
        items = list(items)
    entries = _pair_entries(_pair_entries(items, landmarks, "landmark sets"), boxes, "box sets")

    def iterate_requests() -> Iterator[ImageRequest]:
        for index, ((photo, points), photo_boxes) in enumerate(entries):
            if not isinstance(photo, str | PathLike):
                request = _capture_photo(photo, f"image {index}", copy=is_lazy)
                yield request._replace(landmarks=points, boxes=photo_boxes)
                continue
            path = Path(photo)
            request = ImageRequest(fspath(photo), path, Path(path.name), points, photo_boxes)
            if not path.is_dir():
                yield request
            elif points is not None or photo_boxes is not None:
                yield request._replace(
                    error="is a directory, but landmarks and boxes are per photo"
                )
            else:
                with add_error_context(photo):
                    children = _list_media(path, skipped, include_videos)
                prefix = path.resolve().name if prefix_directories else ""
                for child in children:
                    relative_path = Path(prefix, *child.parts[len(path.parts) :])
                    yield ImageRequest(fspath(child), child, relative_path)
                if not children:
                    yield request._replace(error="is a directory with no photos")

    # File objects are read as their turn comes, which bounds the memory.
    if is_lazy or any(hasattr(photo, "read") for photo in items):
        return iterate_requests()
    return list(iterate_requests())


def _list_media(directory: Path, skipped: Counter[str] | None, include_videos: bool) -> list[Path]:
    others = Counter[str]()
    paths = list(list_images(directory, others))
    if include_videos and others.keys() & VIDEO_SUFFIXES:
        paths = sorted([*paths, *filter(is_video_path, list_files(directory))])
        others = Counter({key: n for key, n in others.items() if key not in VIDEO_SUFFIXES})
    if skipped is not None:
        skipped.update(others)
    return paths


def validate_boxes(boxes: Boxes) -> Coordinates:
    """Return `(4,)` or `(F, 4)` boxes as an `(F, 4)` array, or raise `AgeflowError`."""
    try:
        if isinstance(boxes, list | tuple):
            boxes = [each.tolist() if isinstance(each, Tensor) else each for each in boxes]
        array = np.array(boxes.tolist() if isinstance(boxes, Tensor) else boxes, np.float32)
    except (TypeError, ValueError) as error:
        raise AgeflowError("boxes must be numbers of shape (4,) or (F, 4)") from error
    if array.size and array.shape[-1:] != (4,):
        raise AgeflowError(f"boxes must have shape (4,) or (F, 4), got {array.shape}")
    array = array.reshape(-1, 4)
    is_valid = (array[:, 2:] > array[:, :2]).all(axis=1) & (abs(array) < 1e6).all(axis=1)
    if not is_valid.all():
        raise AgeflowError(
            "a box must be left, top, right, bottom in pixels, with left < right and top < bottom, "
            f"got {array[~is_valid][0].tolist()}"
        )
    return array


def _is_batch(value: object) -> bool:
    return isinstance(value, np.ndarray | Tensor) and value.ndim == 4


def _split_batch(batch: Any) -> Iterator[Any]:
    yield from (batch.detach().cpu() if isinstance(batch, Tensor) else batch)


def _is_single_photo(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OU"  # An array of paths is an iterable of photos.
    is_iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    is_buffer = isinstance(value, str | bytes | bytearray | memoryview | Tensor)
    return is_buffer or hasattr(value, "read") or not is_iterable


def _pair_entries(items: Iterable[Any], entries: Iterable[Any] | None, kind: str) -> Iterable[Any]:
    """Zip `items` with as many `entries`. The result is a list if `items` is one."""

    def iterate_pairs() -> Iterator[Any]:
        remaining = repeat(None) if entries is None else iter(entries)
        for index, item in enumerate(items):
            if (entry := next(remaining, _END)) is _END:
                raise AgeflowError(f"there are more photos than the {index} {kind}")
            yield item, entry
        if entries is not None and list(islice(remaining, 1)):
            raise AgeflowError(f"there are more {kind} than photos")

    if isinstance(items, list) and isinstance(entries, Sized) and len(entries) != len(items):
        raise AgeflowError(f"{len(items)} photos need as many {kind}, got {len(entries)}")
    return list(iterate_pairs()) if isinstance(items, list) else iterate_pairs()


def _capture_photo(photo: Any, name: str, *, copy: bool) -> ImageRequest:
    """Take a photo in memory. `copy` is for an iterator, which may close or overwrite it."""
    try:
        if hasattr(photo, "read"):
            file_name = getattr(photo, "name", None)
            name = file_name if isinstance(file_name, str) else name
            photo = read_encoded_bytes(photo)
        elif copy and isinstance(photo, Image.Image):
            photo = read_photo(photo)
        elif copy and isinstance(photo, np.ndarray):
            photo = photo.copy()
        elif copy and isinstance(photo, Tensor):
            photo = photo.detach().to("cpu", copy=True)
        elif isinstance(photo, bytearray | memoryview):
            photo = bytes(photo)
    except AgeflowError as error:
        return ImageRequest(name, b"", Path(Path(name).name), error=str(error))
    return ImageRequest(name, photo, Path(Path(name).name))
