import numpy as np
import pytest
import torch
from scipy.interpolate import LinearNDInterpolator
from scipy.ndimage import map_coordinates

from ageflow.errors import AgeflowError
from ageflow.geometry import PiecewiseAffineWarp, triangulate_shape


@pytest.mark.parametrize("count", [3, 12, 189])
def test_warp_matches_scipy_inside_and_outside_image(count):
    shape = torch.randn(count, 2).double()
    mesh = triangulate_shape(shape, 40)
    images = torch.rand(2, 3, 23, 31).double()
    landmarks = 9 * shape + 14 + torch.randn(2, count, 2)
    warped = PiecewiseAffineWarp().fit(mesh)(images, landmarks)
    pixels = mesh.inside.nonzero().flip(1)
    for image, points, actual in zip(images, landmarks, warped, strict=True):
        x, y = LinearNDInterpolator(mesh.vertices, points)(pixels.numpy()).T
        expected = [map_coordinates(plane, [y, x], order=1, mode="nearest") for plane in image]
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_warp_is_identity_on_mesh_vertices():
    mesh = triangulate_shape(torch.randn(12, 2), 30)
    warp, image = PiecewiseAffineWarp().fit(mesh), torch.rand(1, 1, 30, 30).double()
    torch.testing.assert_close(warp.to_frame(warp(image, mesh.vertices[None])), image * mesh.inside)


def test_warp_is_finite_for_coincident_landmarks():
    shape = torch.randn(10, 2).double()
    shape[1] = shape[0]
    landmarks = 5 * shape[None] + 15
    landmarks[0, 3] = landmarks[0, 2]
    warp = PiecewiseAffineWarp().fit(triangulate_shape(shape, 30))
    pixels = warp(torch.rand(1, 1, 30, 30).double(), landmarks.requires_grad_())
    pixels.sum().backward()
    assert pixels.isfinite().all()
    assert landmarks.grad.isfinite().all()


def test_triangulate_shape_rejects_collinear_points():
    with pytest.raises(AgeflowError, match="one line"):
        triangulate_shape(torch.arange(10.0).view(5, 2), 30)


def test_warp_fits_shape_and_loads_into_fresh_instance():
    shape, images = torch.randn(12, 2), torch.rand(1, 3, 30, 30)
    warp, loaded = PiecewiseAffineWarp().fit(shape, 20), PiecewiseAffineWarp()
    loaded.load_state_dict(warp.state_dict())
    pixels = loaded(images, 5 * shape[None] + 15)
    assert loaded.to_frame(pixels).shape == (1, 3, 20, 20)
    assert pixels.equal(warp(images, 5 * shape[None] + 15))


SQUARE = torch.tensor([[0.0, 0], [1, 0], [0, 1], [1, 1]])


def test_warp_filters_only_large_faces_in_a_batch():
    warp, noise = PiecewiseAffineWarp().fit(SQUARE, 40), torch.randn(1, 1, 2100, 2100)
    landmarks = torch.stack([2000 * SQUARE + 20, 770 * SQUARE + 1])
    large, small = warp(noise.expand(2, -1, -1, -1), landmarks)
    # Bilinear interpolation alone leaves 2/3 of the noise, and a 6 x 6 box filter leaves 1/6.
    assert large.std() == pytest.approx(1 / 6, abs=0.03)
    torch.testing.assert_close(
        small, warp(noise[..., :772, :772], landmarks[1:])[0], atol=2e-3, rtol=0
    )
    assert small.std() > 0.6


def test_warp_filter_preserves_linear_gradient():
    warp, ramp = PiecewiseAffineWarp().fit(SQUARE, 5), torch.arange(1100.0).expand(1, 1, 1100, -1)
    frame = warp.to_frame(warp(ramp, 1000 * SQUARE[None] + 20))
    torch.testing.assert_close(frame[0, 0, 2], torch.linspace(20, 1020, 5))
