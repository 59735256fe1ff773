"""The cold leave-one-person-out run, photos to metrics, beside menpo with ikpls or scikit-learn."""

import argparse
from functools import partial

from timing import measure_medians, time_command, time_peer

JOBS = {
    "sam-age": ("sam", "age"),
    "sam-both": ("sam", "both"),
    "aam-both": ("aam", "both"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fgnet", help="FG-NET's directory, with gender.csv")
parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

for job in options.jobs:
    model, labels = JOBS[job]
    settings = [f"experiment={model}", f"gender={'svm' if labels == 'both' else 'none'}"]
    benchmarks = {
        "ageflow": partial(time_command, "evaluate", "--data", options.fgnet, *settings),
        "peers": partial(time_peer, "lopo.py", options.fgnet, model, labels),
    }
    timings = measure_medians(benchmarks, options.rounds)
    for name, (total_seconds, work_seconds, gigabytes, scores) in timings.items():
        print(
            f"{job} {name:8} {work_seconds:6.2f} s after imports {total_seconds:6.2f} s total"
            f" {gigabytes:5.2f} GB  MAE {scores['mae']:.2f}"
            f"  gender {scores['gender_accuracy'] or float('nan'):.1%}"
        )
    ours, peer = timings.values()
    print(
        f"{job} speed-up {peer.work_seconds / ours.work_seconds:6.1f} x after imports "
        f"{peer.total_seconds / ours.total_seconds:6.1f} x total",
        flush=True,
    )
