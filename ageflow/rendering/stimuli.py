"""Writing rendered faces with their landmarks, and a table of their settings."""

from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from ageflow.data.landmarks import write_landmarks
from ageflow.data.readers.paths import normalize_name
from ageflow.data.readers.tables import ROLES, format_csv, read_table
from ageflow.errors import AgeflowError, add_error_context
from ageflow.rendering.continuum import StimulusSettings
from ageflow.rendering.images import check_output_path, save
from ageflow.rendering.located_face import LocatedFace
from ageflow.utils.files import write_atomically
from ageflow.utils.threads import prefetch_results

TABLE_NAME, LANDMARK_DIRECTORY = "stimuli.csv", "landmarks"
_MAX_PENDING_IMAGES = 4
# Any other column of an earlier table is the user's.
_SETTING_COLUMNS = {
    *("image", "landmarks", "command", "source_image", "face", "model", "from", "to", "group"),
    *("age", "source_age", "p_male", "percent", "shape_percent", "color_percent"),
    *("texture_percent", "face_count"),
}


class Stimulus(NamedTuple):
    """A rendered `face`, its relative path without a suffix, and its row of the table."""

    name: str
    face: LocatedFace
    settings: StimulusSettings


def save_with_landmarks(
    face: LocatedFace, image_path: Path, landmark_stem: Path, landmark_format: str | None
) -> Path:
    """Save `face` to `image_path`, and its landmarks to `landmark_stem` plus a suffix.

    Only an earlier output is replaced. Without a `landmark_format`, a face with a template's lines
    gets a `.tem` file and any other a `.pts` file. Return the landmarks' path.
    """
    suffix = landmark_format or ("tem" if face.lines else "pts")
    landmark_path = landmark_stem.with_name(f"{landmark_stem.name}.{suffix}")
    check_output_path(image_path)
    if landmark_path.exists() and not image_path.exists():
        raise AgeflowError(f"{landmark_path}: exists without an image from `render`; not replaced")
    save(face.photo, image_path)
    write_landmarks(landmark_path, [(image_path, face.landmarks)], face.lines)
    return landmark_path


class StimulusDirectory:
    """The directory `path`. Its table keeps the rows of earlier runs, and any added columns."""

    def __init__(self, path: Path, landmark_format: str | None = None) -> None:
        self.path, self.table_path, self._landmark_format = path, path / TABLE_NAME, landmark_format
        self._rows: dict[str, StimulusSettings] = {}
        with add_error_context(path):
            if path.exists() and not path.is_dir():
                raise AgeflowError("is a file; the output must be a directory, or an image's name")
            has_table = self.table_path.exists()
        if has_table:
            table = read_table(self.table_path, dict.fromkeys(ROLES, False) | {"id": "image"})
            rows = [record.others for record in table.records]
            if not all(row.get("image") and "command" in row for row in rows):
                raise AgeflowError(f"{self.table_path}: was not written by `render`; not replaced")
            self._rows = {row["image"]: dict(row) for row in rows}

    def list_images(self) -> set[Path]:
        """Return the resolved paths of the images that earlier runs wrote."""
        return {(self.path / name).resolve() for name in self._rows}

    def write_stimuli(self, stimuli: Iterable[Stimulus]) -> Iterator[str | None]:
        """Encode `stimuli` in worker threads. Yield for each None, or why it was not written."""
        new_rows: dict[str, StimulusSettings] = {}

        def write_stimulus(stimulus: Stimulus) -> str | None:
            name, stem = f"{stimulus.name}.png", self.path / LANDMARK_DIRECTORY / stimulus.name
            try:
                path = save_with_landmarks(
                    stimulus.face, self.path / name, stem, self._landmark_format
                )
            except AgeflowError as error:
                return str(error)
            landmarks = path.relative_to(self.path).as_posix()
            earlier = {
                k: v for k, v in self._rows.get(name, {}).items() if k not in _SETTING_COLUMNS
            }
            new_rows[name] = {"image": name, "landmarks": landmarks} | stimulus.settings | earlier
            return None

        try:
            yield from prefetch_results(write_stimulus, stimuli, _MAX_PENDING_IMAGES)
        finally:
            if new_rows:
                self._rows |= new_rows
                rows = [self._rows[name] for name in sorted(self._rows)]
                write_atomically(self.table_path, format_csv(rows))


def reserve_name(relative_path: Path, used_names: set[str]) -> str:
    """Return `relative_path` without its suffix, numbered if `used_names` has it in any case."""
    stem = relative_path.with_suffix("").as_posix()
    candidates = chain([stem], (f"{stem}_{number}" for number in count(2)))
    name = next(each for each in candidates if normalize_name(each) not in used_names)
    used_names.add(normalize_name(name))
    return name
