"""`ageflow predict`."""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ageflow.cli.predict_common import check_inputs, create_detector, print_error, print_skipped
from ageflow.cli.predict_output import open_result_file, print_rows, write_rows
from ageflow.cli.predict_video import check_tracks_file, draw_videos, has_videos, report_tracks
from ageflow.errors import AgeflowError
from ageflow.inference.prediction import ImageResult, iterate_predictions
from ageflow.inference.rows import Prediction, RowLayout
from ageflow.model.storage import load_model
from ageflow.rendering.annotation import draw_annotations, save_drawing
from ageflow.utils.device import select_device
from ageflow.utils.threads import prefetch_results
from ageflow.video.summary import TrackSummarizer

type AgeFilter = Callable[[float | None], bool]


def run(options: argparse.Namespace) -> int:
    """Write a row for each face. Return 1 if any photo failed, and else 0."""
    output_path, age_filter = options.out, _create_age_filter(options.min_age, options.max_age)
    if output_path and output_path.suffix.lower() not in {".csv", ".json"}:
        raise AgeflowError(f"{output_path}: --out must end in .csv or .json")
    replaces_output = bool(output_path and output_path.exists())
    if replaces_output:
        check_inputs(options.photos, f"{output_path} is left unchanged")
    device, detector = select_device(options.device), create_detector(options)
    model = load_model(options.model, allow_import=options.allow_import).to(device)
    layout, errors, skipped = RowLayout(model, options.threshold), [], Counter[str]()
    summarizer = TrackSummarizer()
    if has_videos(options.photos):
        layout.columns += ["time", "track"]
    if options.tracks:
        check_tracks_file(options.tracks)
    results = iterate_predictions(
        model,
        options.photos,
        options.landmarks,
        detector=detector,
        find=options.find,
        threshold=options.threshold,
        batch_size=options.batch_size,
        keep_images=bool(options.draw),
        skipped=skipped,
        fps=options.fps,
    )
    if options.draw:
        results = _save_drawings(draw_videos(results, options.draw), options.draw, age_filter)

    def iterate_rows() -> Iterator[Prediction]:
        has_succeeded = False
        for result in results:
            if result.error:
                errors.append((result.request.name, result.error))
            has_succeeded |= not result.error
            rows = layout.create_rows(result)
            for row in rows:
                summarizer.add_row(row)
            yield from (row for row in rows if age_filter is None or age_filter(row["age"]))
        if replaces_output and errors and not has_succeeded:
            raise AgeflowError(f"is left unchanged, as every photo failed: {': '.join(errors[0])}")

    on_terminal = not output_path and sys.stdout.isatty()
    if on_terminal:
        print_rows(iterate_rows(), layout.columns)
    elif output_path:
        with open_result_file(output_path) as file:
            as_json = output_path.suffix.lower() == ".json"
            write_rows(iterate_rows(), layout.columns, file, as_json=as_json)
        print(f"Results: {output_path}")
    else:
        write_rows(iterate_rows(), layout.columns, sys.stdout.buffer)
    if age_filter or not on_terminal:
        for name, error in errors:
            print_error(name, error)
    tracks = summarizer.summarize_tracks()
    report_tracks([t for t in tracks if age_filter is None or age_filter(t["age"])], options.tracks)
    print_skipped(skipped)
    return int(bool(errors))


def _create_age_filter(min_age: float | None, max_age: float | None) -> AgeFilter | None:
    if min_age is None and max_age is None:
        return None
    low, high = min_age or 0, math.inf if max_age is None else max_age
    if not low <= high:
        raise AgeflowError("--min-age must not be above --max-age")
    # In completed years, so that 12.7 is within a --max-age of 12.
    return lambda age: age is not None and low <= age and age // 1 <= high


def _save_drawings(
    results: Iterable[ImageResult], directory: Path, age_filter: AgeFilter | None
) -> Iterator[ImageResult]:
    """Draw the photos that pass `age_filter` in worker threads. A failure becomes their error."""
    names_by_path: dict[Path, str] = {}

    def save_result(result: ImageResult) -> ImageResult:
        request, faces = result.request, result.face_results
        if result.image and (age_filter is None or any(age_filter(face.age) for face in faces)):
            name = request.relative_path
            path = directory / (name if name.suffix.lower() in {".jpg", ".jpeg"} else f"{name}.jpg")
            if (other := names_by_path.setdefault(path, request.name)) != request.name:
                message = f"would be drawn over {other}: give their directories instead"
                return ImageResult(request, [], message)
            try:
                save_drawing(draw_annotations(result.image, faces), path)
            except AgeflowError as error:
                return ImageResult(request, [], str(error))
        return result._replace(image=None)

    return prefetch_results(save_result, results, 8)
