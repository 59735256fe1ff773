import torch
from scipy.interpolate import RBFInterpolator

from ageflow.geometry.spline import interpolate_thin_plate


def test_thin_plate_spline_matches_scipy():
    points, values, queries = (torch.randn(n, 2, dtype=torch.float64) for n in (20, 20, 50))
    # SciPy's kernel is r^2 log r, which is half of ours.
    expected = RBFInterpolator(points.numpy(), values.numpy(), smoothing=0.05)(queries.numpy())
    torch.testing.assert_close(
        interpolate_thin_plate(points, values, queries, 0.1), torch.from_numpy(expected)
    )
