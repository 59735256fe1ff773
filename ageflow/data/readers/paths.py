"""Resolving file names as users type them, on any operating system."""

import os
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ageflow.errors import AgeflowError
from ageflow.utils.files import is_hidden


def normalize_name(name: str) -> str:
    """Strip, case-fold and NFC-normalize `name`."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def get_relative_name(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, with forward slashes.

    On Windows, a path on another drive has no relative form, and is returned as absolute.
    """
    try:
        return Path(os.path.relpath(path, directory)).as_posix()
    except ValueError:
        return path.absolute().as_posix()


class PathResolver:
    """Resolves names case-insensitively. It lists each directory once."""

    def __init__(self) -> None:
        self.list_by_stem = cache(self._list_by_stem)

    @staticmethod
    def _list_by_stem(directory: Path) -> dict[str, list[Path]]:
        """Return the visible entries of `directory` by normalized stem."""
        entries: dict[str, list[Path]] = {}
        with suppress(OSError, ValueError):
            for path in sorted(directory.iterdir(), key=lambda path: path.name):
                if not is_hidden(path):
                    entries.setdefault(normalize_name(path.stem), []).append(path)
        return entries

    def resolve_path(self, directory: Path, name: str, is_expected: Callable[[Path], bool]) -> Path:
        """Return the file that `name` refers to, or the literal path if there is none.

        Args:
            directory: The base of a relative `name`.
            name: A path with either kind of slash, in any letter case, with or without a suffix.
            is_expected: Selects among the candidates for a `name` without a suffix.
        """
        if os.path.isfile(path := directory / name):  # noqa: PTH113  (Path raises on long names.)
            return path
        relative_path, path = Path(name.replace("\\", "/")), directory
        if os.path.isfile(directory / relative_path):  # noqa: PTH113
            return directory / relative_path
        for depth, part in enumerate(relative_path.parts, start=1):
            is_last = depth == len(relative_path.parts)
            if not is_last and os.path.isdir(path / part):  # noqa: PTH112
                path /= part
                continue
            entries, key = self.list_by_stem(path), normalize_name(part)
            candidates = entries.get(normalize_name(Path(part).stem), [])
            matches = [entry for entry in candidates if normalize_name(entry.name) == key]
            if not matches and is_last:
                matches = list(filter(is_expected, entries.get(key, [])))
            if len(matches) > 1:
                raise AgeflowError(f"{name!r} could be {' or '.join(p.name for p in matches)}")
            if not matches:
                return directory / relative_path
            path = matches[0]
        return path
