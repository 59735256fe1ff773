"""PCA of large matrices by randomized block Krylov iteration (Musco and Musco, 2015)."""

import torch
from torch import Tensor

from ageflow.linalg.batched import MatrixLike, center_masked

# Many narrow blocks need less arithmetic than a few wide ones, but each dequantizes the samples.
_ITERATIONS, _MIN_BLOCK_SIZE = 10, 8


def compute_krylov_axes(samples: MatrixLike, sample_mask: Tensor, count: int) -> Tensor:
    """Approximate the `(..., count, D)` principal axes of each problem's `(N, D)` samples.

    The Krylov basis holds coefficients of the samples. These are short, so all are kept in
    float64, and the Gram matrix is only applied, never formed.
    """

    def combine_samples(coefficients: Tensor) -> Tensor:
        # Centering the coefficients is equivalent to centering the samples.
        return center_masked(sample_mask, coefficients).mT.to(samples.dtype) @ samples

    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(samples.shape[0], max(count // 3, _MIN_BLOCK_SIZE), generator=generator)
    product = center_masked(sample_mask, noise.to(samples.device, torch.float64))
    basis = products = product[..., :0]
    for _ in range(_ITERATIONS):
        # Unlike Gram-Schmidt, this stays orthogonal past the rank of the samples.
        block = torch.linalg.qr(torch.cat([basis, product], dim=-1)).Q[..., basis.shape[-1] :]
        product = center_masked(sample_mask, (combine_samples(block) @ samples.mT).mT.double())
        basis, products = torch.cat([basis, block], dim=-1), torch.cat([products, product], dim=-1)
    ritz_vectors = torch.linalg.eigh(basis.mT @ products).eigenvectors.flip(-1)[..., :count]
    axes: Tensor = torch.linalg.qr(combine_samples(basis @ ritz_vectors).mT).Q.mT
    return axes
