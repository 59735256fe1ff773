import pytest
import torch
from torch.nn.functional import pad

from ageflow.estimators import kohonen
from ageflow.estimators.som import SOM, compute_age_ranges, compute_range_error


def test_separable_neighborhood_matches_full_gaussian():
    values, unit_indices = torch.randn(2, 30, 3), torch.randint(25, (2, 30))
    grid = torch.cartesian_prod(torch.arange(5.0), torch.arange(5.0))
    full = (-torch.cdist(grid, grid).square() / (2 * 1.3**2)).exp()
    actual = kohonen.sum_over_neighborhoods(
        values, unit_indices, kohonen.compute_neighborhood(5, torch.tensor(1.3))
    )
    torch.testing.assert_close(actual, full[unit_indices].mT @ values)


def test_best_matching_units_are_nearest():
    samples, units = torch.randn(2, 3000, 4), torch.randn(2, 400, 4)
    actual = kohonen.find_best_matching_units(
        torch.cat([samples, torch.ones(2, 3000, 1)], dim=-1), units
    )
    distances = torch.cdist(samples, units)
    torch.testing.assert_close(
        distances.gather(2, actual[..., None])[..., 0], distances.amin(dim=2)
    )


def test_unlabeled_som_orders_plane_and_gives_nan_ages():
    plane = torch.rand(600, 2) * torch.tensor([1.5, 1])
    codes = plane @ torch.linalg.qr(torch.randn(6, 2)).Q.T
    som = SOM(grid_size=8).fit(codes)
    assert som(codes).isnan().all()
    positions = som.compute_map_position(codes)
    correlations = torch.corrcoef(torch.cat([plane, positions], dim=1).T)[:2, 2:]
    assert (correlations.abs().amax(dim=1) > 0.95).all()


def test_lvq_step_follows_autograd_gradient():
    samples, units, costs = torch.randn(1, 40, 3), torch.randn(1, 9, 3), torch.rand(1, 40, 9)
    leaf = units.clone().requires_grad_()
    ((-torch.cdist(samples, leaf).square() / 2).softmax(dim=-1) * costs).sum().backward()
    step = kohonen.refine_units(units, pad(samples, (0, 1), value=1), costs, 2, 1)[0] - units
    assert (torch.cosine_similarity(step, -leaf.grad, dim=-1) > 0.999).all()


def test_som_predicts_age_ranges():
    ages = torch.arange(36.0).repeat(10)
    codes = torch.stack([ages, torch.randn(360)], dim=1)
    actual = SOM(grid_size=12, age_ranges=7).fit(codes, ages).compute_details(codes)
    assert compute_range_error(ages, actual["range_low"], actual["range_high"]).mean() < 0.3


@pytest.mark.parametrize(
    ("count", "second", "last"), [(7, [5, 9], [30, 35]), (12, [3, 5], [33, 35])]
)
def test_age_ranges_match_paper(count, second, last):
    ranges = compute_age_ranges(torch.tensor([0.0]), torch.tensor([35.0]), count).tolist()
    assert (len(ranges), ranges[1], ranges[-1]) == (count, second, last)


@pytest.mark.parametrize(("min_age", "max_age"), [(0, 69), (18, 54), (20, 24), (7, 7)])
def test_age_ranges_cover_training_ages(min_age, max_age):
    first, last = compute_age_ranges(torch.tensor([min_age]).float(), torch.tensor([max_age]), 12).T
    covered = {year for a, b in zip(first, last, strict=True) for year in range(int(a), int(b) + 1)}
    assert covered == set(range(min_age, max_age + 1))


def test_range_error_is_distance_to_nearer_bound():
    ages = torch.tensor([2, 5, 9.9, 12])
    assert compute_range_error(ages, torch.tensor(5), torch.tensor(9)).tolist() == [3, 0, 0, 3]
