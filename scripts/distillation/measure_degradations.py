"""Print how each image degradation changes a model's estimates on a split of APPA-REAL."""

import argparse
import csv
import io
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageDraw, ImageFilter

import ageflow
from ageflow.utils.device import select_device

type Box = tuple[int, int, int, int]


def compress_jpeg(image: Image.Image, box: Box) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return Image.open(file).convert("RGB")


def blur_image(image: Image.Image, box: Box) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(0.025 * (box[2] - box[0])))


def downscale_image(image: Image.Image, box: Box) -> Image.Image:
    scale = min(40 / (box[2] - box[0]), 1)
    return image.resize([round(scale * side) for side in image.size])


def draw_polygon(
    image: Image.Image, box: Box, vertices: list[tuple[float, float]], color: str
) -> Image.Image:
    """Return a copy of `image` with a polygon whose `vertices` are fractions of `box`."""
    left, top, right, bottom = box
    points = [(left + x * (right - left), top + y * (bottom - top)) for x, y in vertices]
    ImageDraw.Draw(covered := image.copy()).polygon(points, color)
    return covered


def draw_mask(image: Image.Image, box: Box) -> Image.Image:
    vertices = [(0.02, 0.58), (0.5, 0.5), (0.98, 0.58), (0.85, 0.9), (0.5, 1.02), (0.15, 0.9)]
    return draw_polygon(image, box, vertices, "#a9cde6")


def draw_sunglasses(image: Image.Image, box: Box) -> Image.Image:
    lower_edge = [(0.88, 0.5), (0.6, 0.5), (0.5, 0.37), (0.4, 0.5), (0.12, 0.5)]
    return draw_polygon(image, box, [(0.04, 0.31), (0.96, 0.31), *lower_edge], "#141418")


DEGRADATIONS = {
    "None": lambda image, box: image,
    "JPEG quality 30": compress_jpeg,
    "35% brightness": lambda image, box: image.point(lambda value: round(0.35 * value)),
    "Crop to the detected box": lambda image, box: image.crop(box),
    "Blur of 2.5% of the face width": blur_image,
    "Face 40 pixels wide": downscale_image,
    "Drawn mask": draw_mask,
    "Drawn sunglasses": draw_sunglasses,
}


def predict_largest_faces(model: ageflow.FaceModel, images: list[Image.Image]) -> dict[int, dict]:
    """Return the row of the largest face by image index, for the images that get an age."""
    rows = [row for row in model.predict(images) if not row["face"]]
    return {index: row for index, row in enumerate(rows) if row["age"] is not None}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("appa_real", type=Path, help="APPA-REAL's directory")
parser.add_argument("--model", default="shipped")
parser.add_argument("--split", default="test", choices=["valid", "test"])
parser.add_argument("--device", default="auto")
options = parser.parse_args()

with (options.appa_real / f"gt_avg_{options.split}.csv").open(newline="") as file:
    labels = list(csv.DictReader(file))
paths = [options.appa_real / options.split / f"{row['file_name']}_face.jpg" for row in labels]
images = [Image.open(path).convert("RGB") for path in paths]
model = ageflow.load(options.model).to(select_device(options.device))
clean_rows = predict_largest_faces(model, images)
samples = [
    (images[index], row, int(labels[index]["real_age"])) for index, row in clean_rows.items()
]

print("| Degradation | Answered | Mean change | MAE | Coverage | Mean width |\n" + "|---" * 6 + "|")
for name, degrade in DEGRADATIONS.items():
    degraded = [
        degrade(image, (row["left"], row["top"], row["right"], row["bottom"]))
        for image, row, _ in samples
    ]
    results = [
        (row, *samples[index][1:]) for index, row in predict_largest_faces(model, degraded).items()
    ]
    print(
        f"| {name} | {len(results) / len(images):.1%}",
        f"{fmean(abs(row['age'] - clean['age']) for row, clean, _ in results):.2f}",
        f"{fmean(abs(row['age'] - age) for row, _, age in results):.2f}",
        f"{fmean(row['age_low'] <= age <= row['age_high'] for row, _, age in results):.1%}",
        f"{fmean(row['age_high'] - row['age_low'] for row, _, _ in results):.1f} |",
        sep=" | ",
        flush=True,
    )
