"""Time and peak memory of training the sAM and the AAM on ever more photos."""

import argparse
import random
import tempfile
from pathlib import Path

from timing import time_command

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "directory", type=Path, help="photos with UTKFace's names, and a .pts beside each"
)
parser.add_argument("--photos", nargs="+", type=int, default=[1000, 10_000, 19_000])
parser.add_argument("--settings", nargs="+", default=[], help="overrides, such as estimator=mlp")
options = parser.parse_args()

photos = sorted(
    p for p in options.directory.resolve().glob("*.jpg") if p.with_suffix(".pts").exists()
)
if len(photos) < max(options.photos):
    parser.error(f"{options.directory} has {len(photos)} photos with a .pts file: lower --photos")
# The names start with the age, so the first thousand would all be of a few ages.
random.Random(0).shuffle(photos)

for count in options.photos:
    with tempfile.TemporaryDirectory() as temporary_directory:
        for photo in photos[:count]:
            for path in (photo, photo.with_suffix(".pts")):
                Path(temporary_directory, path.name).symlink_to(path)
        for model in ("sam", "aam"):
            timing = time_command(
                "train", "--data", temporary_directory, f"experiment={model}", *options.settings
            )
            print(
                f"{model} {count:6} photos {timing.total_seconds:6.1f} s "
                f"{timing.gigabytes:5.2f} GB",
                flush=True,
            )
