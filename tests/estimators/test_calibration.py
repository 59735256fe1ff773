import pytest
import torch

from ageflow.estimators.calibration import Calibration


def draw_samples(count):
    """Return estimates, and ages whose errors grow with the estimate and are skewed upward."""
    estimates = 5 + 60 * torch.rand(count).double()
    noise = torch.randn(count).double()
    return estimates, (estimates * (1 + 0.1 * noise + 0.03 * noise**2)).round()


@pytest.mark.parametrize("coverage", [0.8, 0.9])
def test_interval_covers_every_estimate_and_widens_with_errors(coverage):
    calibration = Calibration(coverage=coverage).fit_age(*draw_samples(4000))
    estimates, ages = draw_samples(30_000)
    low, high = calibration.compute_interval(estimates).T
    covered = ((low <= ages) & (ages <= high)).double()
    assert covered.mean() == pytest.approx(coverage, abs=0.02)
    young, old = estimates < 20, estimates > 50
    assert [covered[young].mean(), covered[old].mean()] == pytest.approx([coverage] * 2, abs=0.04)
    assert (high - low)[old].mean() > 3 * (high - low)[young].mean()


def test_interval_covers_rare_ages_beside_common_ones():
    ages = torch.cat([torch.randint(24, 33, (3000,)), torch.randint(1, 60, (1500,))]).double()
    # Like a real estimator, this one regresses toward the mode.
    estimates = ages + 3 * torch.randn(4500) + 0.4 * (28 - ages) * ((ages - 28).abs() < 16)
    estimates = estimates.clamp(min=0)
    low, high = Calibration().fit_age(estimates, ages).compute_interval(estimates).T
    covered = ((low <= ages) & (ages <= high)).double()
    assert covered[(ages > 10) & (ages <= 20)].mean() > 0.75  # Unweighted, it is 0.62.


def test_small_calibration_set_covers_on_average():
    estimates, ages = draw_samples(2000)
    coverages = []
    for _ in range(100):
        low, high = Calibration().fit_age(*draw_samples(40)).compute_interval(estimates).T
        coverages.append(((low <= ages) & (ages <= high)).double().mean())
    assert torch.stack(coverages).mean() > 0.88


def test_probability_at_least_is_calibrated():
    calibration = Calibration().fit_age(*draw_samples(4000))
    estimates, ages = draw_samples(60_000)
    probabilities = calibration.compute_probability_at_least(estimates, 18)
    for low in (0.1, 0.4, 0.7):
        in_bin = (low < probabilities) & (probabilities < low + 0.2)
        assert (ages[in_bin] >= 18).double().mean().item() == pytest.approx(
            probabilities[in_bin].mean().item(), abs=0.06
        )


def test_gender_slope_matches_true_log_odds():
    signs = torch.randint(2, (20_000,)) * 2.0 - 1
    calibration = Calibration().fit_gender(signs + torch.randn(20_000), signs)
    assert float(calibration.slope) == pytest.approx(2, rel=0.06)


def test_interval_is_nan_below_min_sample_count():
    assert Calibration().fit_age(*draw_samples(18)).compute_interval(torch.ones(2)).isnan().all()
    assert (
        Calibration()
        .fit_age(*draw_samples(19))
        .compute_interval(torch.ones(2).double())
        .isfinite()
        .all()
    )


def draw_distributions(count, error_scale=1.0):
    """Return medians, ages and Gaussian distributions, whose deviations vary from 1 to 8 years."""
    medians, deviations = 40 + 20 * torch.rand(count), 1 + 7 * torch.rand(count)
    distances = (torch.arange(126) - medians[:, None]) / deviations[:, None]
    ages = (medians + error_scale * deviations * torch.randn(count)).round().clamp(0, 125)
    return medians, ages, (-distances.square() / 2).softmax(dim=1), deviations


def compute_coverage(calibration, estimates, ages, distributions):
    low, high = calibration.compute_interval(estimates, distributions).T
    return float(((low <= ages) & (ages <= high)).double().mean())


@pytest.mark.parametrize("error_scale", [0.6, 2.0])
def test_interval_follows_each_distribution_and_corrects_its_scale(error_scale):
    calibration = Calibration().fit_age(*draw_distributions(4000, error_scale)[:3])
    estimates, ages, distributions, deviations = draw_distributions(10_000, error_scale)
    for mask in (deviations < 3, deviations > 6):
        coverage = compute_coverage(calibration, estimates[mask], ages[mask], distributions[mask])
        assert coverage == pytest.approx(0.9, abs=0.04)
    widths = calibration.compute_interval(estimates, distributions).diff()[:, 0]
    torch.testing.assert_close(widths.float(), 3.29 * error_scale * deviations, atol=0, rtol=0.12)


def test_probability_at_least_reads_the_distribution_of_the_interval():
    calibration = Calibration().fit_age(*draw_distributions(4000, 1.5)[:3])
    estimates, _, distributions, deviations = draw_distributions(50)
    actual = calibration.compute_probability_at_least(estimates, 50, distributions)
    expected = torch.special.ndtr((estimates - 49.5) / (1.5 * deviations))
    torch.testing.assert_close(actual, expected, atol=0.04, rtol=0)
    low, high = calibration.compute_interval(estimates, distributions)[0].tolist()
    for bound, probability in [(low, 0.95), (high, 0.05)]:
        actual = calibration.compute_probability_at_least(estimates, bound + 0.5, distributions)
        assert float(actual[0]) == pytest.approx(probability, abs=0.005)


@pytest.mark.parametrize("use_distributions", [False, True])
def test_sources_have_equal_weight_whatever_their_size(use_distributions):
    def draw_sources(first_count, second_count):
        parts = draw_distributions(first_count, 0.5), draw_distributions(second_count, 2.0)
        estimates, ages, distributions, _ = map(torch.cat, zip(*parts, strict=True))
        return estimates, ages, distributions if use_distributions else distributions[:, :0]

    imbalanced, balanced = draw_sources(6000, 600), draw_sources(4000, 4000)
    weighted = Calibration().fit_age(*imbalanced, sources=(torch.arange(6600) >= 6000).long())
    assert compute_coverage(weighted, *balanced) == pytest.approx(0.9, abs=0.02)
    assert compute_coverage(Calibration().fit_age(*imbalanced), *balanced) < 0.75


def test_tiny_source_does_not_set_the_interval():
    estimates, ages, distributions, _ = draw_distributions(2005)
    ages[-5:] += 40
    sources = (torch.arange(2005) >= 2000).long()
    assert Calibration().fit_age(estimates, ages, distributions, sources).ends[1] < 1.3


def test_calibration_fitted_without_distributions_ignores_them():
    estimates, ages, distributions, _ = draw_distributions(100)
    calibration = Calibration().fit_age(estimates, ages)
    expected = calibration.compute_interval(estimates)
    assert calibration.compute_interval(estimates, distributions).equal(expected)
