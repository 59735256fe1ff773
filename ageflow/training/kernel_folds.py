"""Cross-validating kernel ridge from distances, without a copy of whole features for each fold."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ageflow.appearance.encoder import Block, Encoder
from ageflow.estimators.fold_kernels import FeatureDistances, FoldKernels
from ageflow.estimators.kernel_ridge import KernelRidge, compute_squared_distances
from ageflow.model.spec import PipelineSpec

# Folds times squared photos in one batch of decompositions, which takes 32 bytes for each.
_MAX_CPU_BATCH_SIZE, _MAX_GPU_BATCH_SIZE = 2**21, 2**25


def can_share_kernels(spec: PipelineSpec, photo_count: int) -> bool:
    """Return whether `spec` is a kernel ridge that is exact on `photo_count` photos."""
    estimator = spec.build_estimator()
    return type(estimator) is KernelRidge and photo_count <= estimator.max_centers


def iterate_fold_kernels(
    encoder: Encoder,
    appearance_codes: Tensor | None,
    features: Sequence[Tensor],
    targets: Tensor | None,
    encoder_mask: Tensor,
    sample_mask: Tensor,
) -> Iterator[FoldKernels]:
    """Yield the decomposed kernels of `P` folds, in consecutive batches.

    Args:
        encoder: Its blocks are fitted here, except those that only scale a whole feature.
        appearance_codes: `(P, N, K)`, if there is an appearance model.
        features: One `(N, F)` tensor per block.
        targets: `(N,)`, for a supervised encoder.
        encoder_mask: `(P, N)` the photos that the encoder is fitted on.
        sample_mask: `(P, N)` the photos that the estimator is fitted on.
    """
    parts, whole_features, weights = [], [], []
    for block, vectors in [
        (encoder.own_block, appearance_codes),
        *zip(encoder.blocks, features, strict=True),
    ]:
        if vectors is None:
            continue
        if not isinstance(block, Block):
            parts.append(vectors)
        elif block.subspace is None and vectors.ndim == 2:
            whole_features.append(vectors)
            weights.append(block.weight)
        else:
            parts.append(block.fit(vectors.double(), targets, encoder_mask)(vectors.double()))
    shared = FeatureDistances(whole_features, weights) if whole_features else None
    limit = _MAX_CPU_BATCH_SIZE if sample_mask.is_cpu else _MAX_GPU_BATCH_SIZE
    batch_size = max(limit // sample_mask.shape[1] ** 2, 1)
    for start in range(0, len(sample_mask), batch_size):
        batch = slice(start, start + batch_size)
        codes = torch.cat([part[batch] for part in parts], dim=-1) if parts else None
        if shared is not None:
            distances = shared.combine_distances(codes, encoder_mask[batch])
        else:
            assert codes is not None
            distances = compute_squared_distances(codes, codes)
        yield FoldKernels(distances, sample_mask[batch])
