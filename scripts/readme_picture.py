"""Draw the README's picture, from a photo of the London Set."""

import argparse
from pathlib import Path

import ageflow
from ageflow import render
from ageflow.rendering.images import tile_images

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photo")
options = parser.parse_args()

model = ageflow.load()
[row] = model.predict(options.photo)
face = render.find_sitter(model, options.photo)
ages = (8, 50, 75)
images = [face.photo, *(render.aged(model, face, age) for age in ages)]
# One crop for all ages, with room for the hair.
(x, y), size = face.landmarks.mean(dim=0).tolist(), face.compute_size()
box = (x - size, y - 1.2 * size, x + size, y + 0.8 * size)
tiles = [image.resize((360, 360), box=box) for image in images]
heat_map = render.evidence(model, face).crop((520, 0, 1032, 512)).resize((360, 360))
estimate = "photo: {age:.0f} ({age_low:.0f} to {age_high:.0f}), {gender}".format(**row)
captions = [estimate, "what reads as older (red)", *(f"drawn at {age}" for age in ages)]
strip = tile_images([[tiles[0], heat_map, *tiles[1:]]], captions)
render.save(strip, Path(__file__).parents[1] / "docs/ageflow.jpg")
