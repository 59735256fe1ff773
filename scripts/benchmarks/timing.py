"""Timing programs side by side, each in a fresh process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).parent
PEER_PYTHON = BENCHMARK_DIRECTORY.parents[1] / ".venv-peers/bin/python"


class Timing(NamedTuple):
    total_seconds: float  # Seconds for the whole process.
    work_seconds: float  # Seconds once imports are done.
    gigabytes: float
    scores: dict[str, Any]


def time_process(command: Sequence[object], **environment: str) -> Timing:
    """Run a program whose last line is JSON: its scores, and `seconds` for its work."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [str(argument) for argument in command],
        stdout=subprocess.PIPE,
        env=os.environ | environment,
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    total_seconds = time.perf_counter() - start
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), process.args)
    scores = json.loads(output.splitlines()[-1])
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Timing(total_seconds, scores.pop("seconds"), peak / 1e9, scores)


def time_peer(script: str, *arguments: object) -> Timing:
    return time_process([PEER_PYTHON, BENCHMARK_DIRECTORY / "peers" / script, *arguments])


def time_command(command: str, *arguments: object) -> Timing:
    """Time `ageflow evaluate` or `ageflow train`, with an empty cache."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        out = Path(temporary_directory, "out")
        timing = time_process(
            [sys.executable, BENCHMARK_DIRECTORY / "command.py", command, "--out", out, *arguments],
            XDG_CACHE_HOME=temporary_directory,
        )
        metrics = out / "metrics.json"
        return timing._replace(scores=json.loads(metrics.read_text()) if metrics.exists() else {})


def measure_medians(benchmarks: dict[str, Callable[[], Timing]], rounds: int) -> dict[str, Timing]:
    """Let the benchmarks alternate, so that a change in the machine's load affects them equally."""
    runs = [{name: run() for name, run in benchmarks.items()} for _ in range(rounds)]
    return {
        name: Timing(
            total_seconds=statistics.median(run[name].total_seconds for run in runs),
            work_seconds=statistics.median(run[name].work_seconds for run in runs),
            gigabytes=max(run[name].gigabytes for run in runs),
            scores=runs[0][name].scores,
        )
        for name in benchmarks
    }
