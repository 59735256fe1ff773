"""`render aged` on the London Set at three ages, beside the same warps in menpo."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from sys import executable

from timing import BENCHMARK_DIRECTORY, measure_medians, time_peer, time_process

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("london", type=Path, help="the London Set's directory")
parser.add_argument("--rounds", type=int, default=1)
options = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary_directory:
    sources, stimuli, warps = (Path(temporary_directory, name) for name in ("a", "b", "c"))
    command = [executable, BENCHMARK_DIRECTORY / "command.py"]
    # menpo gets the landmarks before and after from ageflow, so it only decodes, warps and encodes.
    time_process([*command, "landmarks", "--out", sources, options.london])
    command += ["render", "aged", "--to", "10,45,70", "--out", stimuli, options.london]
    benchmarks = {
        "ageflow": partial(time_process, command),
        "menpo": partial(time_peer, "aged.py", sources, stimuli, warps),
    }
    for name, (total, work, gigabytes, _) in measure_medians(benchmarks, options.rounds).items():
        print(f"{name:8} {work:6.1f} s after imports {total:6.1f} s total {gigabytes:5.2f} GB")
