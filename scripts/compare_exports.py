"""Export a model's box form, and compare each format with the model and with `predict`."""

import argparse
import tempfile
from pathlib import Path

import torch

import ageflow
from ageflow.data.photos import list_images, open_image
from ageflow.exporting.export import FORMATS, import_backend
from ageflow.exporting.wrappers import build_export_module
from ageflow.features.cropping import convert_to_tensor
from ageflow.locate.face_check import MIN_LIKENESS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directories", nargs="+", type=Path)
parser.add_argument("--model", type=Path)
parser.add_argument("--photos", type=int, default=100, help="the maximum per directory")
options = parser.parse_args()

torch.set_grad_enabled(False)
model = ageflow.load(options.model)
runners = {"eager": build_export_module(model, boxes=True)}
with tempfile.TemporaryDirectory() as temporary_directory:
    for format in FORMATS:
        ageflow.export(model, path := Path(temporary_directory, format), format, boxes=True)
        runners[format] = import_backend(format).load_runner(path.read_bytes())

for directory in options.directories:
    paths = list(list_images(directory))
    paths = paths[:: max(len(paths) // options.photos, 1)][: options.photos]
    rows = [row for row in model.predict(paths, find=True) if row["age"] is not None]
    ages, rejected_count = {name: [] for name in runners}, 0
    for row in rows:
        with open_image(Path(row["image"])) as image:
            images = convert_to_tensor(image.convert("RGB"), color=True)
        boxes = torch.tensor([[float(row[side]) for side in ("left", "top", "right", "bottom")]])
        for name, run in runners.items():
            age, *_, likeness = run(images, boxes)
            ages[name].append(age.item())
        rejected_count += likeness.item() < MIN_LIKENESS
    eager = torch.tensor(ages.pop("eager"))
    differences = (eager - torch.tensor([row["age"] for row in rows])).abs()
    print(f"{directory}: {len(rows)} faces, of which {rejected_count} fail the face check")
    print(
        f"  from predict: median {differences.median():.2f}, mean {differences.mean():.2f}, "
        f"largest {differences.max():.2f}"
    )
    for name, actual in ages.items():
        print(f"  {name} from the eager model: {(torch.tensor(actual) - eager).abs().max():.4f}")
