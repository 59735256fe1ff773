"""Time MLP sweeps against a single run, each as a whole command with an empty cache."""

import argparse
from functools import partial

from timing import measure_medians, time_command

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fgnet", help="FG-NET's directory")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

time_evaluate = partial(time_command, "evaluate", "--data", options.fgnet, "experiment=lanitis")
benchmarks = {
    "one run": partial(time_evaluate, "estimator=mlp"),
    "24 jobs": partial(time_evaluate, "sweep=mlp", "-m"),
    "50 Optuna trials": partial(time_evaluate, "sweep=mlp_optuna"),
    "nested selection": partial(time_evaluate, "sweep=mlp"),
}
timings = measure_medians(benchmarks, options.rounds)
for name, timing in timings.items():
    ratio = timing.total_seconds / timings["one run"].total_seconds
    print(f"{name:17} {timing.total_seconds:6.2f} s {ratio:4.1f} x")
