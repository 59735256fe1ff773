"""Train the teacher, and distill both students from it. A stopped run resumes.

Other arguments are overrides for every model.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

import ageflow
from ageflow.data.faces import FaceCollection
from ageflow.model.storage import save_model


def load_annotated_data(directory: Path) -> FaceCollection:
    """Read the pickle that `annotate_data.py` wrote into `directory`."""
    data, landmarks = torch.load(directory / "annotated.pt", weights_only=False)
    pairs = zip(data.faces, landmarks, strict=True)
    return replace(data, faces=[replace(face, landmarks=points) for face, points in pairs])


def train_model(
    name: str, data: FaceCollection, landmarker: str, output_directory: Path, *overrides: str
) -> None:
    """Train `experiment=name`, and save it as `name.safetensors` in `output_directory`."""
    config = ageflow.make_config(f"experiment={name}", "protocol=predefined", *overrides)
    config.landmarker.model = landmarker
    config.tuning.folder = str(output_directory / name)
    if name != "teacher":
        config.tuning.teacher = str(output_directory / "teacher.safetensors")
    model = ageflow.train(data, config)
    save_model(model, output_directory / f"{name}.safetensors")
    print(name, model.metadata["tuning"], model.metadata["notes"], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that annotate_data.py read")
    parser.add_argument("--landmarker", default="shipped", metavar="FILE")
    parser.add_argument("--models", nargs="+", default=["teacher", "student", "small_student"])
    parser.add_argument("--out", type=Path, metavar="DIR", required=True)
    options, overrides = parser.parse_known_args()
    data = load_annotated_data(options.data)
    for name in options.models:
        train_model(name, data, options.landmarker, options.out, *overrides)
