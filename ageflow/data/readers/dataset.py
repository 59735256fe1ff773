"""Reading one data source into faces, collecting every error and counting every exclusion."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ageflow.config.data import DataConfig
from ageflow.data.faces import MAX_PHOTOS, Box, Face, FaceCollection
from ageflow.data.landmarks import WRITABLE_FORMATS
from ageflow.data.readers.directory import read_directory
from ageflow.data.readers.label_join import join_labels
from ageflow.data.readers.labels import build_gender_codes
from ageflow.data.readers.landmark_finder import LandmarkFileRecord, LandmarkFinder
from ageflow.data.readers.manifest import read_landmark_listing, read_manifest
from ageflow.data.readers.paths import normalize_name
from ageflow.data.readers.rows import Listing, Row
from ageflow.data.readers.tables import read_table
from ageflow.errors import AgeflowError
from ageflow.utils.files import is_hidden

# A landmark record and its `(L, 2)` landmarks.
type Annotation = tuple[LandmarkFileRecord, Tensor]

_LISTING_FORMATS = {".tps", ".xml"}
_MAX_FORMAT_DISAGREEMENT = 1.5  # Pixels; formats differ in their origin and rounding.


def read_source(
    path: Path, config: DataConfig, *, can_annotate: bool = False, has_landmarker: bool = False
) -> FaceCollection:
    """Read the names, labels and landmarks of a data source, without decoding its images.

    Args:
        path: A directory, a manifest or a multi-image landmark file.
        config: The `data` section.
        can_annotate: Whether landmarks can be predicted, so that missing ones are no error.
        has_landmarker: Whether a trained landmarker overrides a data set's bundled landmarks.
    """
    listing = _read_listing(path, config)
    finder = _create_finder(listing, config)
    data = FaceCollection([], notes=listing.notes, kind=listing.kind)
    has_subjects = any(row.subject for row in listing.rows)
    images_by_record: dict[str, Path] = {}
    unannotated = []
    for row in listing.rows:
        if not (row.problems or config.includes_age(row.age_range or row.age)):
            data.left_out["outside the age limits"] += 1
            continue
        annotations = None
        with row.collect_errors(row.source):
            if not row.image_path.is_file():
                raise AgeflowError("No such file")
            annotations = [] if config.landmarks is False else _read_annotations(row, finder)
            if not (annotations or has_landmarker or config.landmarks is not None) and (
                entry := row.bundled_landmarks
            ):
                annotations = [(entry, entry.resolve_landmarks(row.image_path))]
            if annotations and finder.file:
                source = annotations[0][0].source
                first_image = images_by_record.setdefault(source, row.image_path)
                if first_image.parent != row.image_path.parent:
                    raise AgeflowError(f"{source} also matches {first_image}")
        faces = [_build_face(row, annotation, config) for annotation in annotations or []]
        if annotations and not data.lines:
            data.lines = annotations[0][0].record.lines
        if has_subjects and row.is_labeled and not (row.subject or row.problems):
            row.problems.append(f"{row.source}: has no subject, as other rows do: give it one")
        if annotations == []:
            unannotated.append(row)
        else:
            _add_faces(data, row, faces, config)

    errors = [problem for row in unannotated for problem in row.problems]
    if can_annotate or len(unannotated) == len(listing.rows) - data.left_out.total():
        data.left_out["bad rows"] += sum(bool(row.problems) for row in unannotated)
        data.problems += errors
        data.unannotated = [_build_face(r, None, config) for r in unannotated if not r.problems]
    elif finder.file:
        # A multi-image landmark file may cover a subset of the images.
        data.left_out["not in the landmark list"] += len(unannotated)
        data.remarks += errors
    else:
        for row in unannotated:
            row.problems.append(
                f"{row.source}: has no landmarks: "
                f"no {row.image_path.stem}.pts, .tem, .ljson, .tps or .xml beside it"
            )
            _add_faces(data, row, [], config)
    if listing.directory and config.landmarks is None and not finder.file:
        data.problems += _find_orphan_files(listing.rows, finder)
    return data


def _read_listing(path: Path, config: DataConfig) -> Listing:
    if path.is_dir():
        return read_directory(path, config)
    if path.suffix.lower() in _LISTING_FORMATS:
        listing = read_landmark_listing(path)
    else:
        # Age limits may select a subset that is within `MAX_PHOTOS`.
        has_age_limits = (config.min_age, config.max_age) != (None, None)
        max_rows = MAX_PHOTOS * (10 if has_age_limits else 1)
        # With a label table, `data.columns` refers to that.
        manifest_config = replace(config, columns={}) if config.labels_path else config
        table = read_table(path, manifest_config.column_overrides, max_rows=max_rows)
        listing = read_manifest(table, manifest_config)
    if config.labels_path:
        join_labels(listing, read_table(config.labels_path, config.column_overrides), config)
    return listing


def _create_finder(listing: Listing, config: DataConfig) -> LandmarkFinder:
    """If no image has its own landmark file, use the directory's single multi-image file."""
    finder = LandmarkFinder(config.landmarks_path, config.landmark_suffix)
    if listing.directory and config.landmarks is None:
        paths = (path for path in listing.directory.iterdir() if not is_hidden(path))
        files = [path for path in paths if path.suffix.lower() in _LISTING_FORMATS]
        if len(files) == 1 and not any(finder.find_files(row.image_path) for row in listing.rows):
            return LandmarkFinder(files[0], config.landmark_suffix)
    return finder


def _read_annotations(row: Row, finder: LandmarkFinder) -> list[Annotation]:
    """Read the landmarks of each annotated face in the image of `row`."""
    path = row.image_path
    if isinstance(row.landmarks, LandmarkFileRecord):
        return [(row.landmarks, row.landmarks.resolve_landmarks(path))]
    if not (files := [row.landmarks] if row.landmarks else finder.find_files(path)):
        return []
    annotations, *alternatives = (
        [(entry, entry.resolve_landmarks(path)) for entry in finder.find_records(file, path)]
        for file in files
    )
    for file, alternative in zip(files[1:], alternatives, strict=True):
        first, second = (torch.cat([p for _, p in each]) for each in (annotations, alternative))
        if first.shape != second.shape or (first - second).abs().max() > _MAX_FORMAT_DISAGREEMENT:
            raise AgeflowError(f"{files[0].name} and {file.name} differ: set data.landmark_format")
    if row.landmarks and not annotations:
        raise AgeflowError(f"{row.landmarks}: has no record of this image")
    if annotations and row.box:
        return _select_annotations(annotations, row.box)
    if len(annotations) > 1 and (row.is_labeled or row.subject):
        raise AgeflowError(
            f"{files[0]}: annotates {len(annotations)} faces in it, and its labels are for one: "
            "add box columns"
        )
    return annotations


def _select_annotations(annotations: list[Annotation], box: Box) -> list[Annotation]:
    """Return the annotation whose centroid is in `box` and nearest to its center."""
    corners = torch.tensor(box).view(2, 2)
    centroids = torch.stack([landmarks.mean(dim=0) for _, landmarks in annotations])
    offsets = ((centroids - corners.mean(dim=0)) / corners.diff(dim=0)).abs().amax(dim=1)
    if offsets.min() > 0.5:
        raise AgeflowError(
            f"its landmarks in {annotations[0][0].source} are outside its box {box}: "
            "correct either, or set data.columns.box=false"
        )
    return [annotations[int(offsets.argmin())]]


def _build_face(row: Row, annotation: Annotation | None, config: DataConfig) -> Face:
    entry, landmarks = annotation or (None, torch.empty(0, 2))
    embedded = Row(row.name, row.image_path, problems=row.problems)
    if entry and entry.record.labels:
        embedded.set_labels(entry.record.labels, entry.source, build_gender_codes(config.genders))
    return Face(
        name=row.name,
        photo=row.image_path,
        landmarks=landmarks,
        subject=row.subject,
        age=embedded.age if row.age is None and not row.age_range else row.age,
        gender=row.gender or embedded.gender,
        others=row.others,
        origin=row.origin,
        landmark_source=entry.source if entry else None,
        box=row.box,
        age_range=row.age_range,
        split=row.split,
    )


def _add_faces(data: FaceCollection, row: Row, faces: list[Face], config: DataConfig) -> None:
    if row.problems:
        data.problems += row.problems
        data.left_out["bad rows"] += 1
        data.invalid += faces
        return
    included = [face for face in faces if config.includes_age(face.age_range or face.age)]
    data.faces += included
    data.left_out["outside the age limits"] += len(faces) - len(included)


def _find_orphan_files(rows: list[Row], finder: LandmarkFinder) -> list[str]:
    """Return an error for each landmark file that has no image."""
    paths = [row.image_path for row in rows]
    names = {normalize_name(name) for path in paths for name in (path.stem, path.name)}
    samples = {path.parent: path for path in paths}.values()
    directories = {files[0].parent for path in samples if (files := finder.find_files(path))}
    return [
        f"{file}: has no photo"
        for directory in sorted(directories)
        for stem, files in finder.resolver.list_by_stem(directory).items()
        for file in files
        if file.suffix.lower() in WRITABLE_FORMATS.keys() - _LISTING_FORMATS
        and re.sub(r"\.face\d+$", "", stem) not in names
    ]
