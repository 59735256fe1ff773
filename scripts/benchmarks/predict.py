"""The throughput of `predict` without start-up, optionally beside another installed version."""

import argparse
import json
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image
from timing import time_process

LARGE_SIZE, MIN_FACE_SIZE = (3000, 4000), 96


def measure_jobs(model_name: str, device: str, jobs_path: str) -> None:
    """Print the photos per second of each job. Only the oldest public API is used."""
    import ageflow
    from ageflow.locate.detector import Detector

    model, scores = ageflow.load(model_name).to(device), {}
    for name, (photos, detector_options) in json.loads(Path(jobs_path).read_text()).items():
        options = {"find": True, "detector": Detector(**detector_options)}
        model.predict(photos[: max(len(photos) // 20, 1)], **options)
        start = time.perf_counter()
        rows = model.predict(photos, **options)
        rate = len(photos) / (time.perf_counter() - start)
        scores[name] = rate, sum(row["status"] == "ok" for row in rows), len(photos)
    print(json.dumps({"seconds": 0, **scores}))


def create_large_photos(london: Path, directory: Path, count: int) -> list[str]:
    """Save 12-megapixel photos with sensor-like noise: close-ups and distant faces in turn."""
    noise = np.random.default_rng(0).normal(0, 3, (*LARGE_SIZE[::-1], 1)).astype(np.int16)
    for index, path in enumerate(sorted(london.rglob("*.jpg"))[:count]):
        photo = Image.open(path).resize(LARGE_SIZE, box=(169, 0, 1181, 1350))
        if index % 2:
            distant, photo = photo.reduce(4), Image.new("RGB", LARGE_SIZE, "gray")
            photo.paste(distant, (1100, 900))
        pixels = (np.asarray(photo) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / path.name, quality=90)
    return sorted(map(str, directory.glob("*.jpg")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path, help="a directory of small JPEG crops, as UTKFace's")
    parser.add_argument("london", type=Path, help="the London Set's directory")
    parser.add_argument("--model", default="shipped", help="an absolute path, or a shipped model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--crop-count", type=int, default=500)
    parser.add_argument("--large-count", type=int, default=12)
    parser.add_argument("--baseline", help="the Python of another version, without min_face_size")
    options = parser.parse_args()

    paths = sorted(map(str, options.crops.resolve().rglob("*.jpg")))
    crops = list(
        islice(cycle(paths[:: max(len(paths) // options.crop_count, 1)]), options.crop_count)
    )
    versions = {"this": (sys.executable, {"min_face_size": MIN_FACE_SIZE})}
    if options.baseline:
        versions["baseline"] = options.baseline, {}
    with tempfile.TemporaryDirectory() as directory:
        large = create_large_photos(options.london, Path(directory), options.large_count)
        jobs_path = Path(directory, "jobs.json")
        for version, (python, large_options) in versions.items():
            jobs = {"crops": (crops, {}), "12 megapixels": (large, large_options)}
            jobs_path.write_text(json.dumps(jobs))
            command = [python, __file__, "--measure", options.model, options.device, jobs_path]
            timing = time_process(command)
            for name, (rate, face_count, count) in timing.scores.items():
                print(f"{version:8} {name:13} {rate:7.1f} photos/s, {face_count} ages in {count}")
            print(f"{version:8} peak memory {timing.gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_jobs(*sys.argv[2:])
    else:
        main()
