"""Draw the London Set's faces at 10 and 70, and print a judging model's estimates for them.

Each face starts from its self-reported age and gender, so no estimator takes part in drawing.
"""

import argparse
import statistics
from pathlib import Path

import torch

import ageflow
from ageflow import render
from ageflow.rendering.ageing import AgeContinuum

AGES = (10, 70)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("london", type=Path, help="the London Set's directory")
parser.add_argument("--judge", default="shipped", help="the model that estimates the drawn ages")
parser.add_argument("--model", default="shipped", help="the model that draws, with a landmarker")
options = parser.parse_args()

model, judge = ageflow.load(options.model), ageflow.load(options.judge)
faces = ageflow.load_data(options.london, ageflow.make_config()).faces
median_age = statistics.median(face.age for face in faces if face.age is not None)
continuum, estimates = AgeContinuum(model, AGES), []
for face in faces:
    located = render.find_sitter(model, face.photo)
    located = located._replace(age=face.age or median_age, p_male=float(face.gender == "male"))
    render_step = continuum.create_renderer(located)
    rows = judge.predict([render_step(step).photo for step in continuum.steps])
    estimates.append([row["age"] for row in rows if row["face"] == 0])
for age, values in zip(AGES, torch.tensor(estimates).T, strict=True):
    low, median, high = values.quantile(torch.tensor([0.1, 0.5, 0.9])).tolist()
    print(
        f"{len(values)} faces drawn at {age}: mean {values.mean():.1f}, median {median:.1f}, "
        f"80% from {low:.1f} to {high:.1f}, all from {values.min():.1f} to {values.max():.1f}"
    )
