"""Seeded synthetic faces. They exercise the code, and are no measure of accuracy."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from ageflow.config.validation import validate_integer
from ageflow.data.faces import Face, Gender

type Points = NDArray[Any]

# The indices of each facial part among the 37 landmarks.
_JAW, _MOUTH, _NOSE = slice(0, 11), slice(11, 17), slice(17, 21)
_BROWS, _EYES = (slice(21, 24), slice(24, 27)), (slice(27, 32), slice(32, 37))
_MAX_AGE = 69


def synthetic_faces(*, people: int = 40, photos_per_person: int = 8, seed: int = 0) -> list[Face]:
    """Generate cartoon faces in images of varied size, pose and lighting.

    Args:
        people: The number of subjects.
        photos_per_person: The number of images of each subject, each at another age.
        seed: The random seed.
    """
    validate_integer("people", people, maximum=1000)
    validate_integer("photos_per_person", photos_per_person, maximum=_MAX_AGE)
    validate_integer("seed", seed, minimum=0, maximum=2**32)
    faces = []
    for subject in range(1, people + 1):
        generator = np.random.default_rng([seed, subject])
        gender: Gender = "male" if subject % 2 else "female"
        identity_offsets = generator.normal(0, 0.012, (37, 2))
        skin = np.array([235, 190, 160]) * generator.uniform(0.55, 1)
        aging_rate = generator.uniform(0.88, 1.12)
        for age in sorted(
            generator.choice(_MAX_AGE + 1, photos_per_person, replace=False).tolist()
        ):
            shape = _generate_shape(age * aging_rate, gender) + identity_offsets
            shape += generator.normal(0, 0.006, (37, 2))
            image, landmarks = _render_face(shape, age * aging_rate, gender, skin, generator)
            name = f"{subject:03}A{age:02}.png"
            faces.append(Face(name, image, torch.tensor(landmarks).float(), name[:-7], age, gender))
    return faces


def _generate_shape(age: float, gender: Gender) -> Points:
    """Return `(37, 2)` landmarks of width 2, which lengthen in childhood and then sag."""
    growth, sag = 1 - np.exp(-age / 9), age / _MAX_AGE
    male = (0.3 + 0.7 * growth) * (gender == "male")
    angles = np.linspace(np.pi, 0, 11)
    jaw = np.stack([np.cos(angles), np.sin(angles) * (0.95 + 0.35 * growth) - 0.2], axis=1)
    jaw[:, 0] *= 0.9 + (0.12 * male + 0.08 * sag) * np.sin(angles)
    lip_height = 0.09 - 0.04 * sag
    mouth = np.array([(-2, 0), (-1, -1), (1, -1), (2, 0), (1, 1), (-1, 1)])
    mouth = mouth * (0.12 + 0.04 * growth, lip_height) + (0, 0.4 + 0.25 * growth)
    nose = np.array([(0, -1), (-1, 0.8), (0, 1), (1, 0.8)]) * (
        0.12 + 0.06 * sag,
        0.17 + 0.1 * growth,
    )
    brow = np.array([(0.18, 0), (0.42, -0.08), (0.68, 0)]) - (0, 0.52 - 0.07 * male)
    eye = np.array([(-1, 0), (0, -0.5), (1, 0), (0, 0.5), (0, 0)]) * (0.2 - 0.05 * growth)
    eye += (0.4, -0.25)
    return np.concatenate([jaw, mouth, nose, brow * (-1, 1), brow, eye * (-1, 1), eye])


def _render_face(
    shape: Points, age: float, gender: Gender, skin: Points, generator: np.random.Generator
) -> tuple[Image.Image, Points]:
    width, height = generator.integers(128, 176, 2).tolist()
    scale, rotation = generator.uniform(36, 44), generator.normal(0, 0.12)
    pose = scale * np.array(
        [[np.cos(rotation), np.sin(rotation)], [-np.sin(rotation), np.cos(rotation)]]
    )
    center = np.array([width, height]) / 2 + generator.normal(0, 3, 2)
    image = Image.new("RGB", (width, height), tuple(generator.integers(60, 200, 3).tolist()))
    draw_context = ImageDraw.Draw(image)

    def draw_part(points: Points, shade: float | Points, thickness: int = 0) -> None:
        path = (points @ pose + center).round().ravel().tolist()
        color = tuple((skin * shade).astype(int).tolist())
        if thickness:
            draw_context.line(path, color, thickness)
        else:
            draw_context.polygon(path, color)

    male, relative_age = gender == "male", age / _MAX_AGE
    crown = shape[_JAW][::-1] * (1, -0.75) - (0, 0.35)
    draw_part(np.concatenate([shape[_JAW], crown]), 1)
    draw_part(shape[_JAW][2:9], 1 - 0.3 * male * min(age / 25, 1))
    draw_part(shape[_MOUTH], np.array([0.85, 0.5, 0.55]))
    draw_part(shape[_NOSE], 0.85)
    for side, brow, eye in zip((-1, 1), _BROWS, _EYES, strict=True):
        draw_part(shape[brow], 0.2 + 0.5 * relative_age, 2 + 2 * male)
        draw_part(shape[eye][:4], 255 / skin)
        draw_part(shape[eye][4] + 0.07 * np.array([(-1, 0), (0, -1), (1, 0), (0, 1)]), 0.15)
        draw_part(shape[eye][[0, 3, 2]] + (0, 0.13), 1 - 0.35 * relative_age, 2)
        fold = np.stack([shape[_NOSE][2 + side], shape[_MOUTH][0 if side < 0 else 3]])
        draw_part(fold + np.array([0.09 * side, 0]), 1 - 0.45 * relative_age, 2)

    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.8)), dtype=np.float32)
    illumination = (
        generator.uniform(0.7, 1) + generator.normal(0, 0.1) * np.linspace(-1, 1, width)[:, None]
    )
    noise = 4 * generator.standard_normal((height, width, 1), dtype=np.float32)
    shaded = (pixels * illumination + noise).clip(0, 255).astype(np.uint8)
    return Image.fromarray(shaded), shape @ pose + center
