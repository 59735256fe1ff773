"""The shipped prototypes, on a head that is drawn from them."""

import numpy as np
import pytest
import torch

from ageflow.appearance import regions
from ageflow.appearance.frame import (
    FRAME_RADIUS,
    convert_from_log,
    convert_to_log,
    create_grid,
    sample_images,
)
from ageflow.rendering.canvas import Amounts
from ageflow.rendering.images import convert_to_image
from ageflow.rendering.located_face import LocatedFace
from ageflow.rendering.portrait_editor import PortraitEditor, Traits, load_shipped_prototypes
from ageflow.utils.device import CPU

FACE_SIZE, RADIUS = 100, 1.6
HAIR, BACKGROUND, CHIN, CHEEK = (0, -0.98), (0.75, -0.9), (0.1, 0.36), (0.3, -0.1)


def draw_head(hair_color=(0.22, 0.16, 0.12), *, beard=False):
    prototypes, size = load_shipped_prototypes(CPU), round(2 * RADIUS * FACE_SIZE) + 1
    points = create_grid(-(corner := torch.full((2,), RADIUS)), corner, size)
    frame = (
        prototypes(27, 1).colors + convert_to_log(torch.tensor([0.8, 0.62, 0.52]))[:, None, None]
    )
    grid = (points[None] / FRAME_RADIUS + 1) * frame.shape[-1] / 2
    skin = convert_from_log(sample_images(frame, grid, size))[0]
    noise = 1 + 0.35 * torch.randn(size, size, generator=torch.Generator().manual_seed(0))
    hair = torch.tensor(hair_color)[:, None, None] * noise
    is_scalp = regions.compute_ellipse_distance(points, (0, -0.55), (0.56, 0.58)) < 1
    pixels = hair.where(is_scalp, 0.85).lerp(skin, regions.compute_neck_mask(points))
    pixels = pixels.lerp(skin, (face_mask := regions.compute_face_mask(points)))
    pixels = pixels.lerp(hair, 0.7 * beard * face_mask * regions.compute_beard_mask(points))
    return LocatedFace(convert_to_image(pixels), (prototypes.reference + RADIUS) * FACE_SIZE, 27, 1)


def get_patch(face, position):
    x, y = (round((value + RADIUS) * FACE_SIZE) for value in position)
    return np.asarray(face.photo)[y - 4 : y + 5, x - 4 : x + 5].astype(float)


def render_age(face, age):
    return PortraitEditor(face, CPU).render_traits(Traits(27, 1), Traits(age, 1), Amounts(shape=0))


def test_zero_change_returns_photo():
    editor = PortraitEditor(face := draw_head(beard=True), CPU)
    for target, amounts in (Traits(27, 1), Amounts()), (Traits(27, 0), Amounts(0, 0, 0)):
        assert np.array_equal(
            editor.render_traits(Traits(27, 1), target, amounts).photo, face.photo
        )


def test_old_age_grays_hair_and_adds_wrinkles_but_keeps_background():
    old = render_age(face := draw_head(), 75)
    red, _, blue = get_patch(old, HAIR).mean(axis=(0, 1))
    assert blue > 85
    assert red - blue < 12
    assert get_patch(old, HAIR).std() > 5
    assert (
        get_patch(old, CHEEK).std(axis=(0, 1)).mean()
        > get_patch(face, CHEEK).std(axis=(0, 1)).mean()
    )
    is_background = (np.asarray(face.photo) == 217).all(axis=-1)
    assert np.quantile(np.abs(np.asarray(old.photo)[is_background] - 217.0), 0.999) <= 6


def test_old_age_keeps_blue_hat():
    face = draw_head((0.1, 0.2, 0.6))
    assert np.abs(get_patch(render_age(face, 75), HAIR) - get_patch(face, HAIR)).max() <= 2


@pytest.mark.parametrize("age", [5, 75])
def test_monochrome_photo_stays_monochrome(age):
    face = draw_head()
    face = face._replace(photo=face.photo.convert("L").convert("RGB"))
    assert np.ptp(np.asarray(render_age(face, age).photo), axis=-1).max() <= 1


def test_childhood_removes_beard():
    bearded, shaved = get_patch(face := draw_head(beard=True), CHIN), get_patch(draw_head(), CHIN)
    actual = get_patch(render_age(face, 8), CHIN)
    assert abs(actual.mean() - shaved.mean()) < 0.35 * abs(bearded.mean() - shaved.mean())
    assert actual[..., 0].std() < 0.6 * bearded[..., 0].std()


@pytest.mark.parametrize("age", [0.0, 12.0, 70.0])
def test_prototype_gradient_matches_finite_difference(age):
    prototypes, variable = load_shipped_prototypes(CPU), torch.tensor(age, requires_grad=True)

    def compute_chin_height(value):
        return prototypes(value, 0.5).shape[7, 1]

    compute_chin_height(variable).backward()
    expected = (compute_chin_height(age + 0.05) - compute_chin_height(age - 0.05)) / 0.1
    assert float(variable.grad) == pytest.approx(float(expected), rel=0.03)
