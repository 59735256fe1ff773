"""From file to age on APPA-REAL's test crops: `predict`, each export, and face-api.js."""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from exports import export_formats, sample_evenly, time_runner
from timing import BENCHMARK_DIRECTORY, time_process

import ageflow
from ageflow.exporting.export import FORMATS, import_backend
from ageflow.training.loading import read_dataset

PACKAGES = ["@vladmandic/face-api", "@tensorflow/tfjs", "@tensorflow/tfjs-backend-wasm", "sharp"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("appa_real", type=Path, help="APPA-REAL's directory")
parser.add_argument("model", nargs="?", default="shipped")
parser.add_argument("--photos", type=int, default=400)
parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
parser.add_argument("--keep", type=Path, help="a directory that keeps the exports and npm packages")
options = parser.parse_args()

data = read_dataset(options.appa_real / "test", ageflow.make_config().data, can_annotate=True)
true_ages = {face.photo: face.age for face in data.unannotated}
paths = sample_evenly(list(true_ages), options.photos)
# By program: the age of each photo's largest face or None, and the milliseconds a photo.
results: dict[str, tuple[list[float | None], float]] = {}

with tempfile.TemporaryDirectory() as temporary_directory:
    directory = options.keep or Path(temporary_directory)
    files = export_formats(options.model, directory, options.formats)
    if not (directory / "node_modules").exists():
        command = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", directory]
        subprocess.run([*command, *PACKAGES], check=True)
    script = shutil.copy(BENCHMARK_DIRECTORY / "peers/face_api.cjs", directory)
    (listing := directory / "photos.json").write_text(json.dumps(list(map(str, paths))))
    for mode in ("box", "aligned"):
        timing = time_process(["node", script, listing, mode])
        milliseconds = 1000 * timing.work_seconds / len(paths)
        results[f"face-api.js, {mode}"] = timing.scores["ages"], milliseconds

    model = ageflow.load(options.model)
    model.predict(paths[:16])
    start = time.perf_counter()
    rows = model.predict(paths)
    milliseconds = 1000 * (time.perf_counter() - start) / len(paths)
    ages = {row["image"]: row["age"] for row in reversed(rows) if row["status"] == "ok"}
    results["predict"] = [ages.get(str(path)) for path in paths], milliseconds
    for format, file in files.items():
        run = import_backend(format).load_runner(file.read_bytes())
        outputs, milliseconds = time_runner(run, paths)
        results[format] = [next(iter(output[0].tolist()), None) for output in outputs], milliseconds

shared = [i for i in range(len(paths)) if all(ages[i] is not None for ages, _ in results.values())]
print(f"| | ms a photo | Answered of {len(paths)} | MAE on the {len(shared)} that all answer |")
print("|---|---|---|---|")
for name, (estimates, milliseconds) in results.items():
    mae = statistics.fmean(abs(estimates[i] - true_ages[paths[i]]) for i in shared)
    answered_count = len(estimates) - estimates.count(None)
    print(f"| {name} | {milliseconds:.1f} | {answered_count} | {mae:.2f} |")
