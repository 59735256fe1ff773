"""Every feature on a small and a large input, every export format, and then the peers."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HOME
from timing import BENCHMARK_DIRECTORY, time_process

import ageflow
from ageflow.data.photos import list_images
from ageflow.exporting.export import import_backend
from ageflow.exporting.verification import create_example_inputs

IMAGE_COUNT = 300
SUFFIXES = {"torchscript": "pt", "pt2": "pt2", "onnx": "onnx"}


def time_commands(data: Path, temporary_directory: Path) -> None:
    london, utkface = data / "london", data / "utkface"
    portrait, crops = next(list_images(london)), list(list_images(utkface / "test"))[:IMAGE_COUNT]
    listed = f"data.landmarks={utkface / 'landmark_list_part3.txt'}", "data.skip_bad_rows=true"
    datasets = {
        "London Set": ["--data", london],
        "listed UTKFace crops": ["--data", utkface / "train", *listed],
    }
    sam = "--model", temporary_directory / "train, London Set/model.safetensors"
    jobs: dict[str, tuple[list[object], str]] = {}
    for name, source in datasets.items():
        jobs[f"check, {name}"] = ["check", *source], ""
        jobs[f"evaluate, {name}"] = ["evaluate", *source], ""
        jobs[f"train, {name}"] = ["train", *source], ""
        grid = "appearance.components=5,7,9,11", "estimator=linear,quadratic"
        jobs[f"sweep of 8 jobs, {name}"] = ["evaluate", *source, "-m", *grid], ""
        jobs[f"render average, {name}"] = ["render", "average", *source], ".png"
    jobs["predict by a sAM, 1 annotated portrait"] = ["predict", *sam, portrait], ".csv"
    jobs["predict by a sAM, London Set"] = ["predict", *sam, london], ".csv"
    for name, photos in {"1 portrait": [portrait], f"{IMAGE_COUNT} crops": crops}.items():
        jobs[f"predict, {name}"] = ["predict", *photos], ".csv"
        jobs[f"landmarks, {name}"] = ["landmarks", *photos], ""
    for name, ages in {"1 age": "60", "6 ages": "5,15,30,45,60,69"}.items():
        jobs[f"render aged, {name}"] = ["render", "aged", "--to", ages, portrait], ".jpg"
    for name, suffix in SUFFIXES.items():
        jobs[f"export as {name}, a sAM"] = ["export", *sam], f".{suffix}"
        jobs[f"export as {name}, shipped"] = ["export"], f".{suffix}"

    print("| Job | Command (s) | After imports (s) | Memory (GB) |\n|---|---|---|---|")
    for name, (arguments, suffix) in jobs.items():
        command = [sys.executable, BENCHMARK_DIRECTORY / "command.py", *arguments]
        with tempfile.TemporaryDirectory() as cache:
            total_seconds, work_seconds, gigabytes, _ = time_process(
                [*command, "--out", temporary_directory / f"{name}{suffix}"],
                XDG_CACHE_HOME=cache,
                HF_HOME=HF_HOME,
            )
        print(
            f"| {name} | {total_seconds:.1f} | {work_seconds:.1f} | {gigabytes:.1f} |", flush=True
        )


def measure_milliseconds(run: Callable[..., object], inputs: list[torch.Tensor]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        run(*inputs)
        times.append(time.perf_counter() - start)
    # TorchScript optimises itself over its first calls.
    return 1000 * statistics.median(times[3:]) / len(inputs[0])


@torch.no_grad()
def time_exports(temporary_directory: Path) -> None:
    print(f"\n| Milliseconds a face | Python | {' | '.join(SUFFIXES)} |\n|---|---|---|---|---|")
    sources = {
        "a sAM": temporary_directory / "train, London Set/model.safetensors",
        "shipped": None,
    }
    for name, source in sources.items():
        runners = [model := ageflow.load(source)] + [
            import_backend(kind).load_runner(
                (temporary_directory / f"export as {kind}, {name}.{suffix}").read_bytes()
            )
            for kind, suffix in SUFFIXES.items()
        ]
        for batch in (1, 32):
            inputs = list(
                create_example_inputs(
                    model.front_end.reference, batch, 480, 400, boxes=False
                ).values()
            )
            cells = " | ".join(f"{measure_milliseconds(runner, inputs):.1f}" for runner in runners)
            print(f"| {name}, batch of {batch} | {cells} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a directory that holds fgnet/, london/ and utkface/")
parser.add_argument("--no-peers", action="store_true")
options = parser.parse_args()

ageflow.load()  # Fetches the backbone, which is not part of any timing.
with tempfile.TemporaryDirectory() as directory:
    time_commands(options.data, Path(directory))
    time_exports(Path(directory))
for script, subdirectory in {"lopo": "fgnet", "estimators": "fgnet", "average": "london"}.items():
    if not options.no_peers:
        print(f"\n{script}", flush=True)
        subprocess.run(
            [sys.executable, BENCHMARK_DIRECTORY / f"{script}.py", options.data / subdirectory],
            check=True,
        )
