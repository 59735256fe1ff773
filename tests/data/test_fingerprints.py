import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.sparse.csgraph import connected_components

from ageflow.data.fingerprints import (
    check_train_test_overlap,
    compute_fingerprints,
    find_overlap,
    merge_fingerprints,
)
from ageflow.data.perceptual_hash import MAX_DISTANCE, group_similar_hashes
from ageflow.errors import AgeflowError

TRANSFORMS = {
    "reencoded": lambda image: image,
    "mirrored": ImageOps.mirror,
    "halved": lambda image: image.resize((image.width // 2, image.height // 2)),
    "enlarged": lambda image: image.resize((8 * image.width + 3, 8 * image.height + 3)),
    "grayscale": ImageOps.grayscale,
}


def save_copies(faces, transform=TRANSFORMS["reencoded"]):
    copies = [replace(face, photo=Path(face.name).with_suffix(".jpg")) for face in faces]
    for face, copy in zip(faces, copies, strict=True):
        transform(face.photo).save(copy.photo, comment="copy")
    return copies


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_find_overlap_matches_copies_only(faces, transform):
    overlap = find_overlap(save_copies(faces[:12], transform), compute_fingerprints(faces[4:]))
    assert overlap.tolist() == [False] * 4 + [True] * 8


def test_overlap_check_accepts_file_digests_of_earlier_releases(faces):
    copies = save_copies(faces[:3])
    digest = hashlib.sha256(copies[0].photo.read_bytes()).hexdigest()
    stored = torch.tensor([int(digest[-15:], 16)])
    with pytest.raises(AgeflowError, match="head was trained on 1 of these 3"):
        check_train_test_overlap(copies, {"empty": stored[:0], "head": stored}, "")
    merged = merge_fingerprints(stored, compute_fingerprints(faces[2:3]))
    assert find_overlap(copies, merged).tolist() == [True, False, True]


def test_fingerprint_is_recomputed_for_changed_file(faces):
    (copy,) = save_copies(faces[:1])
    before = compute_fingerprints([copy])
    faces[1].photo.save(copy.photo)
    assert not find_overlap([copy], before).any()


def test_uniform_images_are_not_copies(faces):
    blank = [replace(faces[0], photo=Image.new("L", (50, 50), level)) for level in (9, 200)]
    assert group_similar_hashes(compute_fingerprints(blank).numpy()).tolist() == [0, 1]


def test_group_similar_hashes_matches_exhaustive_search():
    generator = np.random.default_rng(0)
    bits = generator.random((300, 256)) < 0.5
    for rate in (0, 0.05, 0.1, 0.15):
        bits = np.concatenate([bits, bits[-100:] ^ (generator.random((100, 256)) < rate)])
    bits = generator.permutation(bits)
    signs = 2.0 * bits - 1
    labels = connected_components((256 - signs @ signs.T) / 2 <= MAX_DISTANCE)[1]
    expected = np.unique(labels, return_index=True)[1][labels]
    assert (group_similar_hashes(np.packbits(bits, axis=1).view(np.int64)) == expected).all()
