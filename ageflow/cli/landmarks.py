"""`ageflow landmarks`."""

import argparse
from collections import Counter
from pathlib import Path

from torch import Tensor

from ageflow.cli.predict_common import create_detector, print_error, print_skipped
from ageflow.data.landmarks import MULTI_IMAGE_FORMATS, write_landmarks
from ageflow.errors import AgeflowError, escape_control_characters
from ageflow.inference.face_results import NO_FACE, OK, get_landmarker
from ageflow.inference.prediction import iterate_predictions
from ageflow.locate.face_check import CONFIDENT_LIKENESS
from ageflow.locate.scheme import load_scheme
from ageflow.model.storage import load_model
from ageflow.utils.device import select_device


def run(options: argparse.Namespace) -> int:
    """Write the landmarks of each face. Return 1 if any photo failed, and else 0."""
    suffix, device = f".{options.format}", select_device(options.device)
    collection_path = options.out / f"landmarks{suffix}" if suffix in MULTI_IMAGE_FORMATS else None
    if collection_path:
        _check_absent(collection_path)
    if options.scheme and str(options.model or "shipped") != "shipped":
        raise AgeflowError("--scheme builds on the shipped landmarker, so it excludes --model")
    model = load_model(options.model, networks=False, allow_import=options.allow_import)
    if options.scheme:
        model.landmarker = load_scheme(options.scheme, get_landmarker(model))
    model.to(device)
    lines, skipped = get_landmarker(model).get_lines(), Counter[str]()
    results = iterate_predictions(
        model,
        options.photos,
        detector=create_detector(options),
        find=True,
        batch_size=options.batch_size,
        estimate=False,
        skipped=skipped,
    )
    written: list[tuple[Path | None, Tensor]] = []
    doubtful: list[tuple[float, str]] = []
    has_failed = False
    for request, faces, error, *_ in results:
        # Landmarks that fail the face check need correction most, so they are written too.
        fits = [(face.landmarks, face.likeness) for face in faces if face.landmarks is not None]
        messages = (
            [face.status for face in faces if face.status != OK] if faces else [error or NO_FACE]
        )
        has_failed |= error is not None
        try:
            for index, (shape, likeness) in enumerate(fits):
                if not collection_path:
                    ending = f".face{index}{suffix}" if index else suffix
                    name = request.relative_path.with_name(request.relative_path.stem + ending)
                    _check_absent(options.out / name)
                    write_landmarks(options.out / name, [(Path(request.name), shape)], lines)
                written.append((Path(request.name), shape))
                if likeness < CONFIDENT_LIKENESS:
                    doubtful.append((likeness, request.name + (f", face {index}" if index else "")))
        except AgeflowError as write_error:
            messages, has_failed = [str(write_error)], True
        for message in messages:
            print_error(request.name, message)
    if collection_path and written:
        write_landmarks(collection_path, written)
    print_skipped(skipped)
    if doubtful:
        print(f"Doubtful fits, worst first (likeness below {CONFIDENT_LIKENESS}): {len(doubtful)}")
        for likeness, label in sorted(doubtful):
            print(f"  {likeness:5.2f}  {escape_control_characters(label)}")
    print(f"Faces: {len(written)}\nLandmarks: {collection_path or options.out}")
    return int(has_failed)


def _check_absent(path: Path) -> None:
    if path.exists():
        raise AgeflowError(f"{path}: exists, and may hold corrections: it is left as it is")
