"""Each job on the GPU and on the CPUs, after imports and with no cache, with GPU utilization."""

import argparse
import io
import statistics
import tempfile
import threading
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import torch

from ageflow.cli.main import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a directory that holds fgnet/, london/ and utkface/")
parser.add_argument("--devices", nargs="+", default=["cuda", "cpu"])
parser.add_argument("--jobs", nargs="+", help="their names (default: all)")
options = parser.parse_args()

FGNET = ["--data", options.data / "fgnet", "cache.enabled=false"]
CROPS = options.data / "utkface/test"
JOBS = {
    "sam": ["evaluate", *FGNET, "experiment=sam"],
    "sam-again": ["evaluate", *FGNET, "experiment=sam"],
    "train": ["train", *FGNET, "experiment=sam"],
    "check": ["check", *FGNET],
    "mlp-grid": ["evaluate", *FGNET, "experiment=lanitis", "sweep=mlp"],
    "som-grid": ["evaluate", *FGNET, "experiment=lanitis", "sweep=som"],
    "detail": ["evaluate", *FGNET, "experiment=detail"],
    "best": ["evaluate", *FGNET, "experiment=best"],
    "landmarker": ["train", *FGNET, "landmarker=train"],
    "predict-london": ["predict", "--find", options.data / "london"],
    "predict-crops": ["predict", CROPS],
}


def time_job(arguments: list[object], device: str) -> str:
    """Run a command, and return its duration and the mean GPU utilization as a table cell."""
    samples, finished = [], threading.Event()

    def sample_utilization() -> None:
        while device != "cpu" and not finished.wait(0.1):
            samples.append(torch.cuda.utilization())

    with tempfile.TemporaryDirectory() as directory, io.StringIO() as log:
        output = Path(directory, "rows.csv" if arguments[0] == "predict" else "run")
        threading.Thread(target=sample_utilization, daemon=True).start()
        start = time.perf_counter()
        try:
            with redirect_stdout(log), redirect_stderr(log):
                code = run([*map(str, arguments), "--device", device, "--out", str(output)])
        finally:
            finished.set()
        if code:
            raise RuntimeError(log.getvalue())
    utilization = f" ({statistics.fmean(samples):.0f}%)" if samples else ""
    return f"{time.perf_counter() - start:.1f} s{utilization}"


# A run on the synthetic faces does the imports.
time_job(["evaluate", "texture.size=32", "cache.enabled=false"], "cpu")
print("| Job |", " | ".join(options.devices), "|\n" + "|---" * (1 + len(options.devices)) + "|")
for name in options.jobs or JOBS:
    cells = [time_job(JOBS[name], device) for device in options.devices]
    print(f"| {name} |", " | ".join(cells), "|", flush=True)
