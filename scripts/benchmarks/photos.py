"""Photos a second from file to answer, with no landmark files, through Python and the command."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import ageflow
from ageflow.data.photos import list_images

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fgnet", type=Path, help="FG-NET's directory")
parser.add_argument("london", type=Path, help="the London Set's directory, for the large photos")
parser.add_argument("models", nargs="+", help="model files with a landmarker, or the word shipped")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as large_directory:
    for path in list(list_images(options.london))[:20]:
        Image.open(path).resize((3000, 4000), box=(169, 0, 1181, 1350)).save(
            Path(large_directory, path.name)
        )
    for name in options.models:
        model = ageflow.load(name)
        for title, directory in {
            "FG-NET": options.fgnet,
            "12 megapixels": Path(large_directory),
        }.items():
            photos = list(list_images(directory))
            model.predict(photos[:2], find=True)
            start = time.perf_counter()
            rows = model.predict(photos, find=True)
            rate = len(photos) / (time.perf_counter() - start)
            answered = len({row["image"] for row in rows if row["status"] == "ok"})
            print(f"{name} {title}: {rate:.1f} a second, {answered} of {len(photos)} answered")
        start = time.perf_counter()
        command = ["predict", "--model", name, "--find", next(list_images(options.fgnet))]
        subprocess.run([sys.executable, "-m", "ageflow", *command], check=True, capture_output=True)
        print(
            f"{name}: the command takes {time.perf_counter() - start:.1f} s on one photo",
            flush=True,
        )
