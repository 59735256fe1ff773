"""Annotate the training data of several sources, and remove the near-copies of every test photo.

`ageflow train` finds resized and mirrored copies by itself. Data sets also share photos that they
crop differently, which only a comparison of the aligned faces finds.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from prepare_data import SOURCES
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

import ageflow
from ageflow.data.batches import ImageBatch, map_face_batches
from ageflow.data.faces import Face, FaceCollection
from ageflow.data.fingerprints import compute_fingerprints, find_overlap
from ageflow.data.photos import list_images
from ageflow.features.views import compute_anchor, compute_view_corners, sample_aligned_crops
from ageflow.training.landmark_annotation import LandmarkAnnotator
from ageflow.utils.device import select_device

PATTERN_SIZE = 32
# On FG-NET, 98% of cropped, rotated and recompressed copies pass this, and 3% of other photos.
MIN_COPY_CORRELATION = 0.8


def compute_patterns(faces: Sequence[Face], mean_shape: Tensor) -> Tensor:
    """Return the aligned, high-pass filtered `faces` as `(N, S, S)` patterns of unit norm."""
    anchor = compute_anchor(mean_shape, 1.0).to(select_device("auto"))

    def compute_batch(batch: ImageBatch) -> Tensor:
        images = batch.get_images(color=False)
        crops = avg_pool2d(sample_aligned_crops(images, batch.landmarks, anchor, 96), 3)
        detail = crops - avg_pool2d(crops, 13, 1, 6, count_include_pad=False)
        return normalize(detail.flatten(1), dim=1).view(-1, PATTERN_SIZE, PATTERN_SIZE)

    outlines = compute_view_corners(anchor.cpu(), torch.stack([face.landmarks for face in faces]))
    batches = map_face_batches(
        compute_batch, faces, device=anchor.device, description="Aligning faces", outlines=outlines
    )
    return torch.cat([patterns for _, patterns in batches])


def compute_max_correlations(patterns: Tensor, references: Tensor) -> Tensor:
    """Return each pattern's highest correlation with any reference or its mirror."""
    # Without the mean face, two frontal faces no longer correlate.
    mean = patterns.mean(dim=0)
    queries = normalize((patterns - mean).flatten(1), dim=1)
    candidates = normalize((torch.cat([references, references.flip(2)]) - mean).flatten(1), dim=1)
    return torch.cat([(block @ candidates.T).amax(dim=1) for block in queries.split(2048)]).cpu()


def find_near_copies(
    faces: Sequence[Face], patterns: Tensor, references: Sequence[Face], reference_patterns: Tensor
) -> Tensor:
    """Return the mask of the `faces` that match a reference's whole photo or its aligned face."""
    is_same_face = compute_max_correlations(patterns, reference_patterns) >= MIN_COPY_CORRELATION
    return is_same_face | find_overlap(faces, compute_fingerprints(references))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the --out of prepare_data.py")
    parser.add_argument("--test", type=Path, nargs="+", metavar="DIR", required=True)
    parser.add_argument("--landmarker", default="shipped", metavar="FILE")
    options = parser.parse_args()

    config = ageflow.make_config("experiment=student", "data.skip_bad_rows=true")
    config.data.weights = [2.5, 1, 0.7, 0.8, 0.4]  # In the order of SOURCES.
    config.landmarker.model = options.landmarker
    data = ageflow.load_data([options.data / source for source in SOURCES], config)
    annotator = LandmarkAnnotator(config)
    landmarker = annotator.resolve_landmarker(data)
    data = annotator.annotate_dataset(data, landmarker)
    patterns = compute_patterns(data.faces, landmarker.mean)

    is_copy = {}
    for directory in options.test:
        photos = [Face(path.name, path, torch.empty(0, 2)) for path in list_images(directory)]
        found = annotator.annotate_dataset(FaceCollection([], unannotated=photos), landmarker).faces
        test_patterns = compute_patterns(found, landmarker.mean)
        is_copy[directory] = find_near_copies(data.faces, patterns, photos, test_patterns)
    is_test_copy = torch.stack(list(is_copy.values())).any(dim=0)
    is_validation = torch.tensor([face.split == "val" for face in data.faces])
    validation = [face for face in data.faces if face.split == "val"]
    is_copy["validation"] = (
        find_near_copies(data.faces, patterns, validation, patterns[is_validation]) & ~is_validation
    )
    for name, mask in is_copy.items():
        print(name, dict(Counter(data.faces[index].dataset for index in mask.nonzero()[:, 0])))

    is_removed = is_test_copy | is_copy["validation"]
    data.left_out["near-copies of a test photo"] = int(is_test_copy.sum())
    data.left_out["near-copies of a validation photo"] = int((is_removed & ~is_test_copy).sum())
    faces = [face for face, removed in zip(data.faces, is_removed, strict=True) if not removed]
    print(Counter((face.dataset, face.split) for face in faces), dict(+data.left_out), sep="\n")
    # One tensor loads much faster than one for each face.
    landmarks = torch.stack([face.landmarks for face in faces])
    data = replace(data, faces=[replace(face, landmarks=None) for face in faces], undetected=[])
    torch.save((data, landmarks), options.data / "annotated.pt")
