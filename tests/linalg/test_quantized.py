import errno
import os
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import decomposition
from sklearn.cross_decomposition import PLSRegression

from ageflow.errors import AgeflowError
from ageflow.linalg.disk_matrix import fits_in_memory
from ageflow.linalg.quantized import QuantizedMatrix
from ageflow.subspaces.pca import PCA
from ageflow.subspaces.pls import PLS

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """Use several tiles along each axis, of which the last are partial."""
    monkeypatch.setattr(
        "ageflow.linalg.quantized.get_working_set_size", lambda reference_tensor: 64 * 70
    )
    monkeypatch.setattr("ageflow.linalg.quantized._MIN_TILE_ROWS", 64)


@pytest.fixture
def samples():
    return (torch.randn(300, 40) / torch.arange(1, 41)) @ torch.randn(40, 500) + torch.randn(500)


def quantize_samples(samples, on_disk=False):
    matrix = QuantizedMatrix.zeros(*samples.shape, CPU, on_disk=on_disk)
    for row in torch.randperm(len(samples)).tolist():
        matrix[row] = samples[row]
    return matrix


def dequantize_matrix(matrix):
    return torch.cat(list(matrix.split(7)))


def assert_close_up_to_sign(actual, expected):
    signs = np.sign((expected * actual.numpy()).sum(axis=0))
    np.testing.assert_allclose(actual, expected * signs, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("on_disk", [False, True])
def test_quantization_error_is_at_most_half_a_level(samples, on_disk):
    samples[0], samples[1] = 3, samples[1] * 1000
    spans = samples.amax(dim=1) - samples.amin(dim=1)
    errors = (dequantize_matrix(quantize_samples(samples, on_disk)) - samples).abs().amax(dim=1)
    assert (errors <= spans / 507).all()


@pytest.mark.parametrize("on_disk", [False, True])
def test_products_match_dequantized_matrix(samples, on_disk):
    matrix = quantize_samples(samples, on_disk)
    for quantized, dense in [
        (matrix, dequantize_matrix(matrix)),
        (matrix.mT, dequantize_matrix(matrix).T),
    ]:
        factor = torch.randn(2, 3, len(dense))
        torch.testing.assert_close(factor @ quantized, factor @ dense, atol=1e-3, rtol=0)


def test_pca_matches_scikit_learn_in_each_fold(samples):
    dense, sample_mask = (
        dequantize_matrix(matrix := quantize_samples(samples)).double(),
        torch.rand(3, 300) < 0.7,
    )
    for mask, actual in zip(
        sample_mask, PCA(24).fit(matrix, sample_mask=sample_mask)(matrix), strict=True
    ):
        reference = decomposition.PCA(24, svd_solver="full").fit(dense[mask])
        assert_close_up_to_sign(actual, reference.transform(dense))


def test_pls_matches_scikit_learn_in_each_fold(samples):
    dense, sample_mask = (
        dequantize_matrix(matrix := quantize_samples(samples)).double(),
        torch.rand(3, 300) < 0.7,
    )
    targets = samples[:, 0] + torch.randn(300)
    for mask, actual in zip(
        sample_mask, PLS(6).fit(matrix, targets, sample_mask)(matrix), strict=True
    ):
        reference = PLSRegression(6, scale=False).fit(dense[mask], targets[mask])
        assert_close_up_to_sign(
            actual, reference.transform(dense) / np.linalg.norm(reference.x_scores_, axis=0)
        )


def test_pca_axes_past_rank_are_zero(samples):
    matrix = quantize_samples(samples[:4].repeat(10, 1))
    pca = PCA(50).fit(matrix)
    torch.testing.assert_close(
        pca.decode(pca(matrix)), dequantize_matrix(matrix), atol=1e-3, rtol=0
    )
    assert not pca.weights[3:].any()


def test_pca_ignores_samples_outside_mask(samples):
    sample_mask = torch.arange(300) % 3 > 0
    changed = samples.where(sample_mask[:, None], 50 * torch.randn(300, 500))
    first, second = (
        PCA(30).fit(quantize_samples(each), sample_mask=sample_mask).weights
        for each in (samples, changed)
    )
    assert first.equal(second)


@pytest.mark.skipif(os.name != "posix", reason="elsewhere the file has a name until it is closed")
def test_disk_matrix_file_is_private_unlinked_and_finalized(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    matrix = quantize_samples(samples, on_disk=True)
    status = os.fstat((file := matrix.levels._file).fileno())
    assert (status.st_size, status.st_nlink, status.st_mode & 0o077) == (samples.numel(), 0, 0)
    del matrix
    assert file.closed


def test_disk_matrix_rejects_insufficient_space():
    with pytest.raises(AgeflowError, match=r"1000000\.0 GB \(.* GB free\): set TMPDIR"):
        QuantizedMatrix.zeros(10**6, 10**9, CPU, on_disk=True)


def test_disk_matrix_reports_full_disk(samples):
    def write(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    matrix = quantize_samples(samples, on_disk=True)
    matrix.levels._file = SimpleNamespace(seek=int, write=write)
    with pytest.raises(AgeflowError, match="No space left on device"):
        matrix[0] = samples[0]


@pytest.mark.parametrize(
    ("byte_count", "available", "expected"),
    [(1.7e9, 8e9, True), (1.7e9, 3e9, False), (9e9, 1e12, False)],
)
def test_fits_in_memory_reserves_working_memory(monkeypatch, byte_count, available, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available))
    assert fits_in_memory(byte_count, CPU) == expected
