import torch

from ageflow.appearance.front_end import ShapeTexture
from ageflow.appearance.trajectory import AgeTrajectory


def fit_trajectory(ages, genders, shapes):
    labels = {"age": ages.double(), "gender": genders.double()}
    return AgeTrajectory().fit(shapes, ShapeTexture(shapes, 2 * shapes), labels)


def test_trajectory_recovers_and_extrapolates_linear_trend():
    ages, direction = 60 * torch.rand(200), torch.randn(1, 6)
    shapes = (ages[:, None] + 1).sqrt() * direction
    ages[::7] = torch.nan
    means = fit_trajectory(ages, torch.full((200,), torch.nan), shapes)(torch.tensor([3.0, 24, 63]))
    expected = torch.tensor([[3.0], [3]]) * direction
    torch.testing.assert_close(means.shapes.diff(dim=0), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(means.textures, 2 * means.shapes)


def test_trajectory_is_nonlinear_and_gender_specific():
    ages, genders = 70 * torch.rand(3000), torch.arange(3000) % 2 * 2 - 1
    growth, beard = ages.clamp(max=18), (ages - 18).clamp(min=0) * (genders > 0)
    trajectory = fit_trajectory(ages, genders, torch.stack([growth, beard], dim=1))
    woman, man = (trajectory(torch.tensor([2.0, 12, 40, 60]), p).shapes.diff(dim=0) for p in (0, 1))
    assert man[0, 0] > 8 > 0.5 > man[2, 0].abs()
    assert man[2, 1] > 16 > 3 > woman[2, 1]


def test_trajectory_is_empty_for_constant_age():
    assert not len(fit_trajectory(torch.full((9,), 30), torch.ones(9), torch.randn(9, 4)).ages)
