"""Compare each `export --photos` file with `predict`: faces, ages, speed and memory."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import ageflow
from ageflow.data.photos import list_images, read_photo
from ageflow.exporting.export import FORMATS, import_backend
from ageflow.exporting.interface import Runner

# Each runs one 12-megapixel photo in a process without ageflow, and prints its peak memory.
LOADERS = {
    "torchscript": "import torch; torch.set_grad_enabled(False); image = torch.tensor(image); "
    "torch._C.import_ir_module(torch._C.CompilationUnit(), path, None, {}, False).forward(image)",
    "pt2": "import torch; torch.set_grad_enabled(False); "
    "torch.export.load(open(path, 'rb')).module()(torch.tensor(image))",
    "onnx": "import onnxruntime; onnxruntime.InferenceSession(path).run(None, {'image': image})",
}
MEMORY_PROGRAM = """
import re, sys, numpy, PIL.Image
path = sys.argv[1]
image = numpy.array(PIL.Image.open(sys.argv[2]).convert("RGB").resize((4000, 3000)))
{}
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def export_formats(model_name: str, directory: Path, formats: Sequence[str]) -> dict[str, Path]:
    """Export `model_name` to `directory` in each format that is not there yet."""
    paths = {format: directory / f"{Path(model_name).stem}.{format}" for format in formats}
    for format, path in paths.items():
        if not path.exists():
            ageflow.export(ageflow.load(model_name), path, format, photos=True)
    return paths


def sample_evenly(paths: Sequence[Path], count: int) -> list[Path]:
    return list(paths[:: max(len(paths) // count, 1)][:count])


@torch.no_grad()
def time_runner(run: Runner, paths: Sequence[Path]) -> tuple[list[Sequence[torch.Tensor]], float]:
    """Return the outputs for each file, and the mean milliseconds from file to outputs."""

    def run_file(path: Path) -> Sequence[torch.Tensor]:
        return run(torch.from_numpy(np.array(read_photo(path).convert("RGB"))))

    for path in [paths[0]] * 3:  # TorchScript optimizes itself during its first calls.
        run_file(path)
    start = time.perf_counter()
    outputs = list(map(run_file, paths))
    return outputs, 1000 * (time.perf_counter() - start) / len(paths)


def compare_faces(outputs: Sequence[Sequence[torch.Tensor]], expected: list[list[dict]]) -> dict:
    """Match each face of `predict` with the exported face whose box center lies in its box."""
    differences, extra_count = [], 0
    for (ages, *_, boxes, _), rows in zip(outputs, expected, strict=True):
        centers, matched = boxes.view(-1, 2, 2).mean(dim=1).tolist(), set()
        for row in rows:
            for index, (x, y) in enumerate(centers):
                is_inside = row["left"] < x < row["right"] and row["top"] < y < row["bottom"]
                if is_inside and index not in matched:
                    matched.add(index)
                    differences.append(abs(float(ages[index]) - row["age"]))
                    break
        extra_count += len(centers) - len(matched)
    return {
        "faces": sum(map(len, expected)),
        "found": len(differences),
        "extra": extra_count,
        "mean difference": round(statistics.fmean(differences or [0]), 3),
        "largest": round(max(differences, default=0), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file, or the name of a shipped model")
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--photos", type=int, default=100, help="the maximum per directory")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--keep", type=Path, help="a directory that keeps the exports between runs")
    options = parser.parse_args()
    model = ageflow.load(options.model)
    with tempfile.TemporaryDirectory() as temporary_directory:
        files = export_formats(
            options.model, options.keep or Path(temporary_directory), options.formats
        )
        runners = {f: import_backend(f).load_runner(file.read_bytes()) for f, file in files.items()}
        for directory in options.directories:
            # APPA-REAL keeps its crops beside the uncropped photos.
            paths = list(list_images(directory))
            paths = [path for path in paths if not path.name.endswith("_face.jpg")] or paths
            paths = sample_evenly(paths, options.photos)
            rows = [row for row in model.predict(paths, find=True) if row["status"] == "ok"]
            expected = [[row for row in rows if row["image"] == str(path)] for path in paths]
            for format, run in runners.items():
                outputs, milliseconds = time_runner(run, paths)
                result = compare_faces(outputs, expected) | {"ms a photo": round(milliseconds, 1)}
                print(directory, format, json.dumps(result), flush=True)
        for format, file in files.items() if sys.platform == "linux" else ():
            program = MEMORY_PROGRAM.format(LOADERS[format])
            kilobytes = subprocess.check_output([sys.executable, "-c", program, file, paths[0]])
            print(f"{format} at 12 megapixels: {int(kilobytes) * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
