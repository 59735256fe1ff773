"""Finding the landmark files and records of an image."""

import html
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ageflow.data.formats.record import LandmarkRecord
from ageflow.data.landmarks import (
    MULTI_IMAGE_FORMATS,
    WRITABLE_FORMATS,
    read_landmark_records,
    resolve_landmarks,
)
from ageflow.data.photos import Photo, is_image_path
from ageflow.data.readers.paths import PathResolver, normalize_name
from ageflow.errors import AgeflowError, add_error_context

_SUBDIRECTORIES = ("points", "landmarks")
# UTKFace lists `a.jpg` for the crop `a.jpg.chip.jpg`; some names lack the dot or add a space.
_CROP_SUFFIX = re.compile(r"(\s?\.?jpg)?\.chip$|\s?\.?jpg$")


class LandmarkFileRecord(NamedTuple):
    """A landmark `record` and the `file` that it was read from."""

    file: Path
    record: LandmarkRecord

    @property
    def source(self) -> str:
        """The record's identifier in error messages."""
        return f"{self.file}: {self.record.location}" if self.record.location else str(self.file)

    def resolve_landmarks(self, image: Photo) -> Tensor:
        """Return the validated `(L, 2)` landmarks in the pixels of the upright `image`."""
        with add_error_context(self.source):
            return resolve_landmarks(self.record, image)


class LandmarkFinder:
    """Finds the landmarks of images.

    Args:
        path: A multi-image landmark file, or a directory of landmark files. By default the finder
            searches the image's directory, and `points` or `landmarks` in it or beside it.
        suffix: Restricts the search to one format.
    """

    def __init__(self, path: Path | None = None, suffix: str | None = None) -> None:
        self.resolver, self._get_index = PathResolver(), cache(self._read_index)
        self._get_search_path = cache(self._build_search_path)
        self._suffixes = {suffix} if suffix else set(WRITABLE_FORMATS)
        self.directory = path if path and path.is_dir() else None
        self.file = None if self.directory else path
        if self.file:
            self._get_index(self.file)  # Report an invalid file once, not for each image.

    def find_files(self, image_path: Path) -> list[Path]:
        """Return the files that may hold the landmarks of `image_path`."""
        if self.file:
            return [self.file]
        stem, name = normalize_name(image_path.stem), normalize_name(image_path.name)
        for entries in self._get_search_path(image_path.parent):
            candidates = (*entries.get(stem, []), *entries.get(name, []))
            if matches := [path for path in candidates if path.suffix.lower() in self._suffixes]:
                matches = [path for path in matches if path.stem == image_path.stem] or matches
                # Many programs write unrelated XML sidecar files.
                return [path for path in matches if path.suffix.lower() != ".xml"] or matches
        return []

    def find_records(self, file: Path, image: Photo) -> list[LandmarkFileRecord]:
        """Return the records of `image` in `file`. A single-image file need not name its image."""
        if file.suffix.lower() not in MULTI_IMAGE_FORMATS:
            return [LandmarkFileRecord(file, record) for record in read_landmark_records(file)]
        index = self._get_index(file)
        if isinstance(image, Path):
            if matches := index.get(image.resolve()) or index.get(_get_name_key(image.name)):
                if len(names := {match.record.image or "" for match in matches}) > 1:
                    raise AgeflowError(f"{file}: {' and '.join(sorted(names))} could be this image")
                return matches
            if file == self.file or _get_name_key(file.stem) != _get_name_key(image.name):
                return []
        if len(index) > 1:
            raise AgeflowError(f"{file}: covers several images, and none has this one's name")
        return list(self.iterate_records(file))

    def iterate_records(self, file: Path) -> Iterator[LandmarkFileRecord]:
        """Yield the records of a multi-image `file`, grouped by image."""
        return (entry for entries in self._get_index(file).values() for entry in entries)

    def resolve_image_path(self, entry: LandmarkFileRecord) -> Path:
        """Return the path of the image that `entry` names. It may not exist."""
        name, directory = entry.record.image or "", entry.file.parent
        path = self.resolver.resolve_path(directory, name, is_image_path)
        if "&" in name and not path.is_file():
            # Unlike dlib, other writers of its format escape the name.
            return self.resolver.resolve_path(directory, html.unescape(name), is_image_path)
        return path

    def _build_search_path(self, image_directory: Path) -> list[dict[str, list[Path]]]:
        """List the directories that may hold landmarks for `image_directory`, in search order."""
        if self.directory:
            # `ageflow landmarks` mirrors the images' subdirectories.
            parts = image_directory.resolve().parts[1:]
            paths = [self.directory.joinpath(*parts[start:]) for start in range(len(parts) + 1)]
        else:
            has_name = image_directory.name not in {"", ".."}
            bases = image_directory.parent if has_name else image_directory / "..", image_directory
            paths = [image_directory, *(base / name for base in bases for name in _SUBDIRECTORIES)]
        return list(map(self.resolver.list_by_stem, paths))

    def _read_index(self, file: Path) -> dict[Path | str, list[LandmarkFileRecord]]:
        """Index the records of `file` by image path or, if that does not exist, by image name."""
        index: dict[Path | str, list[LandmarkFileRecord]] = {}
        for record in read_landmark_records(file):
            path = self.resolve_image_path(entry := LandmarkFileRecord(file, record))
            name = path.name if record.image else file.stem
            key = path.resolve() if path.is_file() else _get_name_key(name)
            index.setdefault(key, []).append(entry)
        return index


def _get_name_key(name: str) -> str:
    stem = Path(name).stem if is_image_path(Path(name)) else name
    return _CROP_SUFFIX.sub("", normalize_name(stem))
