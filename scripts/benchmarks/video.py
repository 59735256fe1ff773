"""Frames a second, memory and steadiness of `predict` on a 720p video of two drifting faces."""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
from PIL import Image
from timing import BENCHMARK_DIRECTORY, time_process

RATE = 25

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("london", type=Path, help="the London Set's directory")
parser.add_argument("model", nargs="?", default="shipped")
parser.add_argument("--seconds", type=int, nargs="+", default=[8, 32], help="the videos' lengths")
parser.add_argument("--keep", type=Path, help="a directory that keeps the videos between runs")
options = parser.parse_args()


def write_video(path: Path, seconds: int) -> None:
    """Move, roll and relight two portraits slightly, and add sensor noise."""
    portraits = [Image.open(options.london / f"{n}_03.jpg").reduce(2) for n in ("001", "005")]
    noise = np.random.default_rng(0).integers(-4, 5, (720 + RATE, 1280, 3), np.int16)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=RATE, options={"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = 1280, 720
        for index in range(seconds * RATE):
            canvas = Image.new("RGB", (1280, 720), "gray")
            for position, portrait in enumerate(portraits):
                phase = index / RATE + position
                translation = 30 * math.sin(phase), 15 * math.cos(1.3 * phase)
                moved = portrait.rotate(
                    4 * math.sin(0.7 * phase), Image.Resampling.BILINEAR, translate=translation
                )
                canvas.paste(moved, (620 * position, 20))
            gain = np.float32(1 + 0.05 * math.sin(index / RATE))
            pixels = (np.asarray(canvas) * gain + noise[index % RATE :][:720]).clip(0, 255)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8))))
        container.mux(stream.encode())


with tempfile.TemporaryDirectory() as temporary_directory:
    for seconds in options.seconds:
        video = (options.keep or Path(temporary_directory)) / f"{seconds}.mp4"
        if not video.exists():
            write_video(video, seconds)
        output = Path(temporary_directory, f"{seconds}.json")
        command = ["predict", video, "--model", options.model, "--min-face-size", 64, "--fps", RATE]
        timing = time_process(
            [sys.executable, BENCHMARK_DIRECTORY / "command.py", *command, "--out", output]
        )
        rows = [row for row in json.loads(output.read_text()) if row["status"] == "ok"]
        rate = seconds * RATE / timing.work_seconds
        print(f"{seconds} s: {rate:.1f} frames a second, {timing.gigabytes:.2f} GB")
        for track in sorted({row["track"] for row in rows}):
            ages = [row["age"] for row in rows if row["track"] == track]
            print(f"  track {track}: {len(ages)} frames, ages {min(ages):.1f} to {max(ages):.1f}")
