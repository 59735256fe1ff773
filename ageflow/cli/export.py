"""`ageflow export`."""

import argparse

from ageflow.errors import AgeflowError, escape_control_characters
from ageflow.exporting.export import export_model, import_backend, infer_format
from ageflow.locate.detector import Detector
from ageflow.model.storage import load_model

_FORMAT_TITLES = {"torchscript": "TorchScript", "pt2": "torch.export program", "onnx": "ONNX"}


def run(options: argparse.Namespace) -> int:
    """Export `options.model` to `options.out`, and return the exit code."""
    format, detector = options.format or infer_format(options.out), None
    if options.photos:
        detector = Detector(weights=options.detector_weights, min_face_size=options.min_face_size)
    elif options.detector_weights or options.min_face_size:
        raise AgeflowError("--detector-weights and --min-face-size apply only with --photos")
    difference = export_model(
        load_model(options.model, allow_import=options.allow_import),
        options.out,
        format,
        boxes=options.boxes,
        photos=options.photos,
        detector=detector,
    )
    print(f"Verified against the model at several input sizes: at most {difference:.4f} apart.")
    print(escape_control_characters(f"{_FORMAT_TITLES[format]}: {options.out}"))
    print(import_backend(format).format_load_example(str(options.out)))
    return 0
