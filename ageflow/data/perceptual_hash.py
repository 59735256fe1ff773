"""A 256-bit perceptual image hash, and a near-linear search for similar hashes.

A bit records whether the magnitude of one DCT coefficient is above the median of its group. Signs
are discarded: this makes the hash invariant to mirroring, and leaves no phase from which to
reconstruct a face.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

type Hashes = NDArray[np.int64]
type Indices = NDArray[np.intp]

WORD_COUNT = 4
MAX_DISTANCE = 40

_THUMBNAIL_SIZE = 64
# Aligned faces share their lowest frequencies.
_FREQUENCIES = np.arange(2, 18)
_DCT_BASIS = np.cos(
    np.pi * _FREQUENCIES[:, None] * (np.arange(_THUMBNAIL_SIZE) + 0.5) / _THUMBNAIL_SIZE
)
# Flattens the spectrum of a typical photo, so that each bit is set about half the time.
_WHITENING = np.hypot(_FREQUENCIES, _FREQUENCIES[:, None]) ** 1.5
# Each permutation yields 16 keys. A pair at `MAX_DISTANCE` shares one with probability 0.9998.
_PERMUTATION_COUNT = 8


def compute_perceptual_hash(image: Image.Image) -> Hashes:
    """Hash an `L` or `RGB` image to `(WORD_COUNT,)` integers, which are 0 for a uniform image."""
    size = _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
    gray = image if image.mode == "L" else image.convert("L")
    thumbnail = np.asarray(gray.resize(size, Image.Resampling.BILINEAR, reducing_gap=2), np.float64)
    magnitudes = np.abs(_DCT_BASIS @ (thumbnail - thumbnail.mean()).T @ _DCT_BASIS.T) * _WHITENING
    # A group has one horizontal frequency, since a symmetric face has small odd coefficients.
    medians = np.sort(magnitudes)[:, len(_FREQUENCIES) // 2 - 1, None]
    return np.packbits(magnitudes > medians + 1e-6).view("<i8")


def compute_hash_distances(first: Hashes, second: Hashes) -> NDArray[np.int64]:
    """Count the differing bits of `(..., WORD_COUNT)` hashes, with broadcasting."""
    distances: NDArray[np.int64] = np.bitwise_count((first ^ second).view(np.uint64)).sum(
        axis=-1, dtype=np.int64
    )
    return distances


def group_similar_hashes(hashes: Hashes) -> Indices:
    """Group `(N, WORD_COUNT)` hashes by chains of distances up to `MAX_DISTANCE`.

    Returns:
        The `(N,)` lowest index in each hash's group. A zero hash is similar to no other.
    """
    _, first_indices, inverse = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
    pairs = np.concatenate([np.empty((2, 0), np.intp), *_search_pairs(hashes[first_indices])], 1)
    roots = first_indices.copy()
    while (roots[pairs[0]] != roots[pairs[1]]).any():
        np.minimum.at(roots, pairs.ravel(), roots[pairs[::-1]].ravel())
        roots = roots[inverse[roots]]
    return np.where(hashes.any(axis=1), roots[inverse], np.arange(len(hashes)))


def _search_pairs(hashes: Hashes) -> Iterator[Indices]:
    """Yield `(2, M)` index pairs of similar hashes, by locality-sensitive hashing on 16 bits."""
    bits, generator = np.unpackbits(hashes.view(np.uint8), axis=1), np.random.default_rng(0)
    for _ in range(_PERMUTATION_COUNT):
        permuted = bits.take(generator.permutation(bits.shape[1]), axis=1)
        for keys in np.packbits(permuted, axis=1).view(np.uint16).T:
            order = keys.argsort(kind="stable")
            sorted_keys, starts, offset = keys[order], np.arange(len(keys)), 1
            # Pair each hash with those at increasing offsets in its run of equal keys.
            while len(starts := starts[starts + offset < len(keys)]):
                starts = starts[sorted_keys[starts] == sorted_keys[starts + offset]]
                pairs = order[[starts, starts + offset]]
                yield pairs[:, compute_hash_distances(*hashes.take(pairs, 0)) <= MAX_DISTANCE]
                offset += 1
