import pytest
import torch

from ageflow.geometry.procrustes import (
    align_shapes,
    compute_mean_shape,
    compute_procrustes_distance,
    normalize_shapes,
)


def apply_random_similarity(shapes):
    rotation_scale = torch.randn(len(shapes), 1, dtype=torch.complex128)
    translation = 50 * torch.randn(len(shapes), 1, dtype=torch.complex128)
    return torch.view_as_real(
        torch.view_as_complex(shapes.contiguous()) * rotation_scale + translation
    )


def test_align_shapes_inverts_similarity_transform():
    reference = torch.randn(9, 2).double()
    copies = reference.expand(20, 9, 2)
    torch.testing.assert_close(align_shapes(apply_random_similarity(copies), reference), copies)


def test_align_shapes_matches_complex_least_squares():
    shape, reference = torch.randn(2, 9, 2).double()
    design = torch.stack([torch.view_as_complex(shape), torch.ones(9)], dim=1)
    fit = design @ torch.linalg.lstsq(design, torch.view_as_complex(reference)).solution
    torch.testing.assert_close(align_shapes(shape, reference), torch.view_as_real(fit))


def test_align_shapes_excludes_reflection():
    shape = torch.tensor([[0.0, 0], [4, 0], [0, 1], [1, 3]])
    assert compute_procrustes_distance(shape * torch.tensor([-1, 1]), shape) > 0.5


def test_mean_shape_matches_leading_eigenvector():
    shapes = apply_random_similarity(
        torch.randn(9, 2).double() + 0.1 * torch.randn(30, 9, 2).double()
    )
    unit = torch.view_as_complex(normalize_shapes(shapes))
    leading = torch.linalg.eigh(unit.T @ unit.conj()).eigenvectors[:, -1]
    assert compute_procrustes_distance(
        compute_mean_shape(shapes), torch.view_as_real(leading)
    ) == pytest.approx(0, abs=1e-9)
