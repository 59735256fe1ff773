"""`ageflow render`, except `average`."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from ageflow import render
from ageflow.cli.render_inputs import FaceLocator, list_faces
from ageflow.config.limits import MAX_AGE
from ageflow.data.faces import Face
from ageflow.data.groups import group_by_column
from ageflow.errors import (
    AgeflowError,
    ErrorCollector,
    add_error_context,
    escape_control_characters,
)
from ageflow.rendering.ageing import AgeContinuum
from ageflow.rendering.continuum import MAX_STEPS, Continuum, Step, StimulusSettings
from ageflow.rendering.images import check_output_path, has_image_suffix
from ageflow.rendering.located_face import LocatedFace
from ageflow.rendering.morph import Morph
from ageflow.rendering.stimuli import Stimulus, StimulusDirectory, reserve_name
from ageflow.rendering.transform import P_MALE_BY_GENDER, GenderTransform, GroupTransform
from ageflow.training.loading import read_dataset

type Job = tuple[Continuum, list[Face], StimulusSettings]


def run(options: argparse.Namespace) -> int:
    """Write the requested images, and return the exit code."""
    prepare_job = _JOBS.get(options.picture)
    if prepare_job and not has_image_suffix(options.out):
        if options.animate:
            raise AgeflowError("--animate needs an --out that ends in .gif, .webp or .png")
        directory, locator = StimulusDirectory(options.out, options.format), FaceLocator(options)
        faces = list_faces(options.photos, directory.list_images())
        return _write_directory(options, directory, locator, prepare_job(options, locator, faces))
    check_output_path(options.out)
    locator = FaceLocator(options)
    if prepare_job:
        continuum, faces, _ = prepare_job(options, locator, list_faces(options.photos))
        if len(faces) > 1:
            raise AgeflowError(f"{len(faces)} photos need a directory as --out, got {options.out}")
        face = _override_estimates(options, locator.locate_face(faces[0], options.face))
        if options.animate or options.out.suffix.lower() == ".gif":
            render.save(continuum.render_frames(face), options.out)
        elif len(continuum.steps) > 1:
            render.save(continuum.render_strip(face), options.out)
        else:
            render.save(continuum.render_image(face), options.out)
    elif options.picture == "modes":
        render.save(render.modes(locator.model, options.count), options.out)
    elif options.photo.is_dir():
        raise AgeflowError(f"{options.photo}: is a directory, but one image is required")
    else:
        face = locator.locate_face(list_faces([options.photo])[0], options.face)
        render.save(getattr(render, options.picture)(locator.model, face), options.out)
    print(escape_control_characters(f"Picture: {options.out}"))
    return 0


def _write_directory(
    options: argparse.Namespace, directory: StimulusDirectory, locator: FaceLocator, job: Job
) -> int:
    continuum, faces, settings = job
    labels = {continuum.format_step(step): step for step in continuum.steps}
    if locator.uses_model:
        settings = settings | {"face": options.face, "model": str(options.model or "shipped")}
    errors: list[str] = []

    def iterate_stimuli() -> Iterator[Stimulus]:
        used_names: set[str] = set()
        for source, face in zip(faces, locator.iterate_faces(faces, options.face), strict=True):
            name = reserve_name(Path(source.name), used_names)
            try:
                if isinstance(face, AgeflowError):
                    raise face
                with add_error_context(source.source):
                    render_step = continuum.create_renderer(
                        face := _override_estimates(options, face)
                    )
            except AgeflowError as error:
                errors.append(str(error))
                continue
            for label, step in labels.items():
                row: StimulusSettings = {"command": options.picture, "source_image": source.source}
                row |= continuum.describe_step(face, step) | settings
                yield Stimulus(f"{name}-{label}", render_step(step), row)

    outcomes = list(directory.write_stimuli(iterate_stimuli()))
    for message in filter(None, errors + outcomes):
        print(escape_control_characters(f"ageflow: {message}"), file=sys.stderr)
    if image_count := outcomes.count(None):
        print(
            escape_control_characters(f"Pictures: {image_count}, listed in {directory.table_path}")
        )
    return 1 if errors or any(outcomes) else 0


def _override_estimates(options: argparse.Namespace, face: LocatedFace) -> LocatedFace:
    if gender := getattr(options, "gender", None):
        face = face._replace(p_male=P_MALE_BY_GENDER[gender])
    if (age := getattr(options, "source_age", None)) is not None:
        face = face._replace(age=age)
    return face


def _prepare_aged(options: argparse.Namespace, locator: FaceLocator, faces: list[Face]) -> Job:
    if options.source_age is not None and not 0 <= options.source_age <= MAX_AGE:
        raise AgeflowError(
            f"--from must be an age from 0 to {MAX_AGE:g}, got {options.source_age:g}"
        )
    continuum = AgeContinuum(locator.model, options.to)
    continuum.check_ages(options.source_age)
    return continuum, faces, {}


def _prepare_transform(options: argparse.Namespace, locator: FaceLocator, faces: list[Face]) -> Job:
    steps, names = _get_transform_steps(options), (options.source, options.target)
    settings: StimulusSettings = {"from": options.source, "to": options.target}
    if not options.data and all(name in P_MALE_BY_GENDER for name in names):
        if ambiguous := [name for name in names if Path(name).is_dir()]:
            print(f"Using the model's prototypes. For the directory, write ./{ambiguous[0]}.")
        return GenderTransform(locator.model, *names, steps), faces, settings
    faces, *groups = locator.read_landmarks(faces, *_list_groups(options, names))
    source, target = map(locator.annotate_group, groups)
    print(f"Prototypes: {len(source)} and {len(target)} faces.")
    return (
        GroupTransform(source, target, steps, locator.device, options.batch_size),
        faces,
        settings,
    )


def _get_transform_steps(options: argparse.Namespace) -> list[Step]:
    columns = [options.shape, options.color, options.texture]
    # A component that is not named stays unchanged, unless none is.
    default = options.percent or ([0.0] if any(columns) else [50.0])
    columns = [column or default for column in columns]
    step_count = max(lengths := [len(column) for column in columns])
    if not set(lengths) <= {1, step_count}:
        raise AgeflowError(
            f"shape, color and texture need 1 or {step_count} values each, got {lengths}"
        )
    return list(zip(*(column * (step_count // len(column)) for column in columns), strict=True))


def _list_groups(options: argparse.Namespace, names: tuple[str, str]) -> list[list[Face]]:
    if not options.data:
        if missing := [name for name in names if not Path(name).exists()]:
            raise AgeflowError(
                f"{missing[0]}: no such directory. --from and --to are female and male, two "
                "directories of photos, or with --data two values of the --by column"
            )
        return [list_faces([Path(name)]) for name in names]
    from ageflow.training.config import make_config  # Hydra is slow to import.

    data = read_dataset(options.data, make_config().data, can_annotate=True)
    with ErrorCollector() as errors:
        errors.messages += data.problems
    with add_error_context("--by"):
        groups = group_by_column(faces := data.faces + data.unannotated, options.by)
        if missing := [name for name in names if name not in groups]:
            raise AgeflowError(f"{options.by} has {', '.join(list(groups)[:20])}, not {missing[0]}")
    return [[faces[index] for index in groups[name]] for name in names]


def _prepare_morph(options: argparse.Namespace, locator: FaceLocator, faces: list[Face]) -> Job:
    if options.target:
        targets = list_faces([options.target])
    elif len(faces) == 2:
        faces, targets = faces[:1], faces[1:]
    else:
        raise AgeflowError(f"give two photos, or name the final face with --to; got {len(faces)}")
    if len(targets) > 1:
        raise AgeflowError(f"--to must be one photo, got the directory {options.target}")
    if not 2 <= (count := options.steps) <= MAX_STEPS:
        raise AgeflowError(f"--steps must be from 2 to {MAX_STEPS}, got {count}")
    percents = options.percent or [round(100 * index / (count - 1), 2) for index in range(count)]
    faces, [target] = locator.read_landmarks(faces, targets)
    return (
        Morph(locator.locate_face(target, 0), percents, locator.device),
        faces,
        {"to": target.source},
    )


_JOBS = {"aged": _prepare_aged, "transform": _prepare_transform, "morph": _prepare_morph}
