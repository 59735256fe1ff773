"""Rebuild the shipped model. On 2 cores it takes 2 to 4 hours, and resumes if it is stopped."""

import argparse
from pathlib import Path

from ageflow.config.paths import with_paths
from ageflow.model.storage import SHIPPED, SHIPPED_APPEARANCE, save_model
from ageflow.training.config import make_config
from ageflow.training.loading import load_data
from ageflow.training.train import train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fgnet", help="FG-NET's directory, for the landmarker and for drawing")
parser.add_argument("utkface", help="UTKFace's training crops, for all else")
parser.add_argument("--work", type=Path, default=Path("outputs/shipped"), help="for checkpoints")
parser.add_argument("--out", type=Path, default=SHIPPED)
options, overrides = parser.parse_known_args()

config = make_config("landmarker=train", "data.name=FG-NET")
landmarker_model = train(load_data(options.fgnet, config), config)
# Half precision moves no point by more than a hundredth of a pixel, and halves the file.
landmarker_model.landmarker.weights = landmarker_model.landmarker.weights.half().float()
save_model(landmarker_model, options.work / "landmarker.safetensors")

config = make_config(
    "experiment=sam",
    "gender=none",
    "calibration.enabled=false",
    "texture.size=200",
    "data.name=FG-NET",
)
appearance_model = train(load_data(options.fgnet, config), config)
appearance_model.population.textures = appearance_model.population.textures.half().float()
save_model(appearance_model, options.out.with_name(SHIPPED_APPEARANCE.name))

# The first round is cheaper, on a smaller view. The second continues from its backbone.
first = options.work / "first_round.safetensors"
first_round_overrides = [
    "features.backbone.size=98",
    "tuning.epochs=3",
    "tuning.frozen_share=0.34",
    "tuning.jitter=0.04",
    "tuning.rank=64",
    "tuning.rates.backbone=0.00005",
]
paths = {
    ("landmarker", "model"): str(options.work / "landmarker.safetensors"),
    ("tuning", "folder"): str(options.work),
}
for out, settings in {first: first_round_overrides, options.out: overrides}.items():
    config = make_config(
        "experiment=shipped", "data.name=UTKFace", "data.skip_bad_rows=true", *settings
    )
    if out != first:
        config.features["backbone"]["model"] = str(first)
    config = with_paths(config, paths)
    model = train(load_data(options.utkface, config), config)
    save_model(model, out)
    print(model.metadata["tuning"], out, sep="\n")
