"""Image hashes: exact digests for cache keys, and perceptual fingerprints that identify copies.

A model component stores the `(N, 4)` fingerprints of its training photos. Format 1 files of earlier
releases store `(N,)` truncated file digests instead; when merged, these become rows `[d, 0, 0, 0]`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from ageflow.data.faces import Face
from ageflow.data.perceptual_hash import (
    WORD_COUNT,
    Hashes,
    compute_perceptual_hash,
    group_similar_hashes,
)
from ageflow.data.photos import compute_file_digest, open_image
from ageflow.errors import AgeflowError, ErrorCollector, add_error_context
from ageflow.utils.threads import map_in_threads

# A JPEG of at least twice this size is hashed from a reduced decode.
MIN_DECODED_SIDE = 512
_MAX_CACHE_SIZE = 1_000_000
# By path and file status, since one run needs each fingerprint several times.
_fingerprint_cache: dict[tuple[Path, int, int, int], bytes] = {}


def compute_file_digests(faces: Sequence[Face]) -> list[str]:
    """Hash the photo of each face exactly. One `AgeflowError` lists all unreadable files."""
    digests = []
    with ErrorCollector() as errors:
        for face in faces:
            with errors.catch(), add_error_context(face.source):
                digests.append(compute_file_digest(face.photo))
    return digests


def compute_fingerprint(photo: Path | Image.Image, image: Image.Image | None = None) -> Hashes:
    """Return the perceptual hash of `photo`. Passing its decoded `image` can save a decode."""

    def compute_hash() -> Hashes:
        if image is not None and min(image.size) < 2 * MIN_DECODED_SIDE:
            return compute_perceptual_hash(image)
        with open_image(photo, min_side=MIN_DECODED_SIDE) as reduced:
            return compute_perceptual_hash(reduced)

    if not isinstance(photo, Path):
        return compute_hash()
    status = photo.stat()
    key = photo, status.st_ino, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)
    if (content := _fingerprint_cache.get(key)) is None:
        if len(_fingerprint_cache) >= _MAX_CACHE_SIZE:
            _fingerprint_cache.clear()
        content = _fingerprint_cache[key] = compute_hash().tobytes()
    return np.frombuffer(content, "<i8")


def compute_fingerprints(faces: Sequence[Face]) -> Tensor:
    """Return the `(N, 4)` perceptual hashes of the photos of `faces`, in order.

    One `AgeflowError` lists all unreadable photos.
    """

    def compute_row(index: int) -> None:
        with errors.catch(), add_error_context(faces[index].source):
            fingerprints[index] = compute_fingerprint(faces[index].photo)

    fingerprints = np.zeros((len(faces), WORD_COUNT), np.int64)
    with ErrorCollector() as errors:
        list(map_in_threads(compute_row, range(len(faces)), "Hashing photos"))
        errors.messages.sort()
    return torch.from_numpy(fingerprints)


def merge_fingerprints(*fingerprints: Tensor) -> Tensor:
    """Return the sorted `(N, 4)` union of stored or new `fingerprints`, on the CPU."""
    rows = [
        pad(part.view(-1, 1), (0, WORD_COUNT - 1)) if part.dim() < 2 else part
        for part in fingerprints
    ]
    return torch.from_numpy(np.unique(torch.cat([part.cpu() for part in rows]).numpy(), axis=0))


def check_train_test_overlap(
    faces: Sequence[Face], components: Mapping[str, Tensor], advice: str
) -> None:
    """Raise `AgeflowError` if a model component was trained on any of `faces`, or on a copy.

    Args:
        faces: The faces to score.
        components: The stored fingerprints of each component, by its name in the message.
        advice: The end of the message.
    """
    for component, trained_on in components.items():
        if overlap_count := int(find_overlap(faces, trained_on).sum()):
            raise AgeflowError(
                f"train/test overlap: {component} was trained on {overlap_count} of these "
                f"{len(faces)} photos, or on copies of them: {advice}"
            )


def find_overlap(faces: Sequence[Face], fingerprints: Tensor) -> Tensor:
    """Return the `(N,)` mask of the `faces` whose photos match any of `fingerprints`."""
    rows = merge_fingerprints(fingerprints).numpy()
    is_hash, overlap = rows[:, 1:].any(axis=1), np.zeros(len(faces), bool)
    if not is_hash.all():
        digests = [int(digest[-15:], 16) for digest in compute_file_digests(faces)]
        overlap |= np.isin(digests, rows[~is_hash, 0])
    if hash_count := is_hash.sum():
        hashes = np.concatenate([rows[is_hash], compute_fingerprints(faces).numpy()])
        overlap |= group_similar_hashes(hashes)[hash_count:] < hash_count
    return torch.from_numpy(overlap)
