from dataclasses import replace

import pytest
import scipy.ndimage
import torch

from ageflow.appearance.congealing import congeal_images
from ageflow.appearance.filters import blur_images, build_pyramid, collapse_pyramid
from ageflow.appearance.frame import FRAME_RADIUS, create_grid, map_points
from ageflow.appearance.prototype_fitting import fit_age_prototypes
from ageflow.data.faces import Face
from ageflow.rendering.images import convert_to_image
from ageflow.rendering.portrait_editor import load_shipped_prototypes


def test_blur_matches_scipy_away_from_edges():
    image = torch.rand(50, 60)
    expected = torch.from_numpy(scipy.ndimage.gaussian_filter(image.numpy(), 2.5))
    assert (blur_images(image, 2.5) - expected)[10:-10, 10:-10].abs().max() < 1e-3


@pytest.mark.parametrize(("period", "expected_band"), [(3, 0), (6, 1), (12, 2)])
def test_pyramid_separates_frequencies(period, expected_band):
    image = (torch.arange(96.0) * 2 * torch.pi / period).sin().expand(1, 1, 45, 96)
    bands = build_pyramid(image, 5)
    assert int(torch.stack([band.std() for band in bands]).argmax()) == expected_band
    assert (collapse_pyramid(bands) - image).abs().mean() < 0.05


def test_spline_interpolates_landmarks_and_fixes_background():
    source = 100 * torch.cartesian_prod(*[torch.arange(3.0)] * 2)
    target = source + 5 * torch.randn(9, 2)
    points = torch.cat([source, torch.tensor([[500.0, 90]])])
    actual = map_points(points[None], source, target, fixed_background=True)[0]
    assert (actual - torch.cat([target, points[-1:]])).abs().max() < 0.5


def test_congealing_aligns_jittered_line():
    rows, offsets = torch.arange(48.0)[:, None], torch.linspace(-3, 3, 12).view(-1, 1, 1, 1)
    images = -(-(rows - 24 - offsets).square() / 2).exp().expand(-1, 1, 48, 48)
    mean = congeal_images(images, torch.ones_like(images))[0, 0, :, 24]
    assert images.mean(dim=0).min() > -0.45
    assert (int(mean.argmin()), mean.min() < -0.8) == (24, True)


def draw_face(reference, age, gender):
    """A flat face whose mark on one cheek darkens with age, and whose jaw depends on gender."""
    landmarks = reference.clone()
    landmarks[:15, 0] *= 1.06 if gender == "male" else 0.94
    points = create_grid(-torch.ones(2), torch.ones(2), 97)
    mark = (points - torch.tensor([0.2, 0.3])).norm(dim=2) < 0.08
    pixels = torch.tensor([0.8, 0.62, 0.52])[:, None, None] * (1 - mark * age / 200)
    return Face("", convert_to_image(pixels), 48 * (landmarks + 1), age=age, gender=gender)


def test_fit_age_prototypes_recovers_trends_and_excludes_unusable_faces(monkeypatch):
    monkeypatch.setattr("ageflow.appearance.prototype_fitting._AGE_FRAME_SIZE", 160)
    reference = load_shipped_prototypes(torch.device("cpu")).reference
    ages = [1.5, 5, 9, 16, 27, 45, 63, 80]
    faces = [draw_face(reference, age, gender) for gender in ("female", "male") for age in ages]
    open_mouth = faces[4].landmarks.clone()
    open_mouth[61, 1] += 8
    faces += [
        replace(faces[4], photo=faces[4].photo.convert("L")),
        replace(faces[4], landmarks=open_mouth),
    ]
    prototypes, weights = fit_age_prototypes(faces, ["source"] * len(faces))

    assert not weights[..., 16:].any()
    assert not weights[0, :, 8:].any()
    torch.testing.assert_close(weights.sum(dim=-1), torch.ones(2, 8))
    assert prototypes.ages.tolist() == pytest.approx(ages, rel=0.1)
    female, male = (prototypes(27, p_male).shape[:15, 0].std() for p_male in (0, 1))
    assert male / female > 1.03
    # Symmetrizing halves the mark, whose log intensity falls by about 0.3 from 9 to 63 years.
    row, column = (round(80 + 80 * value / FRAME_RADIUS) for value in (0.3, 0.2))
    change = (prototypes(63).colors - prototypes(9).colors)[0].mean(dim=0)
    assert change[row, column] == pytest.approx(-0.15, abs=0.05)
    torch.testing.assert_close(change, change.flip(1), atol=1e-5, rtol=0)
