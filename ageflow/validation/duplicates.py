"""Duplicate detection, which keeps the copies of a photo on one side of every split."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ageflow.data.faces import Face
from ageflow.data.fingerprints import compute_fingerprints
from ageflow.data.perceptual_hash import group_similar_hashes
from ageflow.data.splits import get_subject_names
from ageflow.linalg.batched import get_working_set_size

# In FG-NET, different photos stay below 0.97, and copies saved again at half size pass 0.99.
_MIN_CORRELATION = 0.985
# Past this many faces, each is compared only with the others in its leaf of several random trees.
_MAX_COMPARED, _LEAF_SIZE, _TREE_COUNT = 4000, 256, 12


def find_copies(faces: Sequence[Face]) -> list[int]:
    """Return the lowest index among the copies of each face's photo, by perceptual hash."""
    roots: list[int] = group_similar_hashes(compute_fingerprints(faces).numpy()).tolist()
    return roots


def find_near_duplicates(thumbnails: Tensor) -> Tensor:
    """Return the `(N,)` index of the first near-duplicate of each zero-mean texture thumbnail."""
    vectors = normalize(thumbnails.flatten(1), dim=1, eps=1.0)
    if len(vectors) > _MAX_COMPARED:
        return _search_projection_trees(vectors)
    matches = [
        (block @ vectors.T > _MIN_CORRELATION).byte().max(dim=1) for block in vectors.split(1024)
    ]
    has_match, first = map(torch.cat, zip(*matches, strict=True))
    return first.where(has_match.bool(), torch.arange(len(first), device=first.device))


def _search_projection_trees(vectors: Tensor) -> Tensor:
    """Compare `(N, D)` unit vectors within the leaves of random projection trees."""
    count, device = len(vectors), vectors.device
    depth = ((count - 1) // _LEAF_SIZE).bit_length()
    # A few indices repeat, so that all leaves have the same size.
    indices = torch.arange(count + -count % 2**depth, device=device) % count
    endpoints = torch.randint(
        count, (_TREE_COUNT, 2, depth), generator=torch.Generator().manual_seed(0)
    )
    first = torch.arange(count, device=device)
    for starts, ends in endpoints.to(device):
        leaves = indices[None]
        # Along the line between two faces, faces differ much and copies little.
        for projections in (vectors[starts] - vectors[ends]) @ vectors.T:
            leaves = leaves.gather(1, projections[leaves].argsort(stable=True)).view(
                2 * len(leaves), -1
            )
        for members in leaves.split(
            max(get_working_set_size(vectors) // vectors[:_LEAF_SIZE].numel(), 1)
        ):
            leaf_vectors = vectors[members]
            matches = (
                members.unsqueeze(1)
                .where(leaf_vectors @ leaf_vectors.mT > _MIN_CORRELATION, count)
                .amin(dim=-1)
            )
            first.scatter_reduce_(0, members.flatten(), matches.flatten(), "amin")
    return first


def find_connected_components(*keys: Sequence[Hashable]) -> list[int]:
    """Return the lowest index in each item's component. An equal key in any sequence is an edge."""
    roots = list(range(len(keys[0])))

    def find_root(item: int) -> int:
        while roots[item] != item:
            roots[item] = roots[roots[item]]
            item = roots[item]
        return item

    for sequence in keys:
        first_indices: dict[Hashable, int] = {}
        for item, key in enumerate(sequence):
            low, high = sorted((find_root(item), find_root(first_indices.setdefault(key, item))))
            roots[high] = low
    return [find_root(item) for item in range(len(roots))]


def list_duplicate_groups(faces: Sequence[Face], roots: Sequence[int]) -> list[list[str]]:
    """List the names in each group of equal `roots`. Faces in one photo are not duplicates."""
    groups: dict[int, dict[str, str]] = {}
    for face, root in zip(faces, roots, strict=True):
        groups.setdefault(root, {})[face.source] = face.name
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def merge_subjects_by_duplicates(
    faces: Sequence[Face], digests: Sequence[str], duplicate_indices: Sequence[int]
) -> tuple[list[str], list[list[str]]]:
    """Merge the subjects who share a photo.

    Args:
        faces: The faces.
        digests: The file digest of each face.
        duplicate_indices: The index of each face's first near-duplicate.

    Returns:
        The merged subject name of each face, and the names in each group of duplicates.
    """
    photo_roots, names = (
        find_connected_components(digests, duplicate_indices),
        get_subject_names(faces),
    )
    subjects = [names[root] for root in find_connected_components(names, photo_roots)]
    return subjects, list_duplicate_groups(faces, photo_roots)
