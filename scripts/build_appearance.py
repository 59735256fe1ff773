"""Rebuild the shipped age prototypes. It takes about 5 minutes on one core."""

import argparse
import csv
import random
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ageflow.appearance.prototype_fitting import fit_age_prototypes
from ageflow.data.faces import Face, Gender
from ageflow.inference.face_results import OK
from ageflow.inference.prediction import iterate_predictions
from ageflow.model.storage import load_model
from ageflow.rendering.portrait_editor import SHIPPED_PROTOTYPES

AGE_BAND_ENDS = (3, 6, 9, 13, 18, 24, 31, 40, 50, 58, 66, 74, 82, 96)
# For each age band and gender. APPA-REAL has no gender labels.
SAMPLE_COUNTS = {"UTKFace": 150, "All-Age-Faces": 60, "APPA-REAL": 60}
# Smaller files are upsampled or blurred crops, with no skin texture.
MIN_FILE_BYTES = {"UTKFace": 5000, "All-Age-Faces": 0, "APPA-REAL": 15_000}
MIN_FACE_SIZE = 140
FIRST_MALE_SERIAL = 7381


def list_faces(utkface: Path, all_age_faces: Path, appa_real: Path) -> list[Face]:
    """List the training splits of the three data sets, without landmarks."""
    rows: list[tuple[str, Path, str, Gender | None]] = []
    for path in sorted((utkface / "train").glob("*_[01]_[0-4]_*.jpg")):
        age, gender_code, _ = path.name.split("_", 2)
        rows.append(("UTKFace", path, age, "male" if gender_code == "0" else "female"))
    for name in (all_age_faces / "image sets/train.txt").read_text().split()[::2]:
        gender: Gender = "male" if int(name[:5]) >= FIRST_MALE_SERIAL else "female"
        rows.append(("All-Age-Faces", all_age_faces / "original images" / name, name[6:8], gender))
    for row in csv.DictReader((appa_real / "gt_avg_train.csv").read_text().splitlines()):
        path = appa_real / "train" / f"{row['file_name']}_face.jpg"
        rows.append(("APPA-REAL", path, row["real_age"], None))
    return [
        Face(path.name, path, torch.empty(0), None, float(age), gender, {"source": source})
        for source, path, age, gender in rows
        if path.stat().st_size >= MIN_FILE_BYTES[source] and float(age) < AGE_BAND_ENDS[-1]
    ]


def sample_strata(faces: list[Face]) -> list[Face]:
    """Draw a seeded sample from each combination of source, gender and age band."""
    strata = defaultdict(list)
    for face in random.Random(0).sample(faces, len(faces)):
        band = sum(end <= (face.age or 0) for end in AGE_BAND_ENDS)
        strata[face.others["source"], face.gender, band].append(face)
    return [face for key, members in strata.items() for face in members[: SAMPLE_COUNTS[key[0]]]]


def get_stratum(face: Face) -> str:
    """Return the face's source and, in UTKFace, its ethnicity code."""
    source = face.others["source"]
    return f"{source} {face.name.split('_')[2]}" if source == "UTKFace" else source


def annotate_faces(faces: list[Face], cache_path: Path) -> list[Face]:
    """Return the faces that the shipped landmarker can annotate, with their landmarks."""
    if not cache_path.exists():
        model, paths = load_model("shipped", networks=False), [face.photo for face in faces]
        results = iterate_predictions(model, paths, find=True, estimate=False)
        landmarks = {
            face.name: first.landmarks.clone()
            for face, result in zip(faces, results, strict=True)
            for first in result.face_results[:1]
            if first.status == OK and first.landmarks is not None
        }
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        save_file(landmarks, cache_path)
    landmarks = load_file(cache_path)
    return [replace(f, landmarks=landmarks[f.name]) for f in faces if f.name in landmarks]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("utkface", "all_age_faces", "appa_real"):
        parser.add_argument(name, type=Path, help="the data set's directory")
    parser.add_argument("--work", type=Path, default=Path("outputs/appearance"), help="for caches")
    parser.add_argument("--out", type=Path, default=SHIPPED_PROTOTYPES)
    options = parser.parse_args()
    sample = sample_strata(list_faces(options.utkface, options.all_age_faces, options.appa_real))
    faces = annotate_faces(sample, options.work / "landmarks.safetensors")
    faces = [
        face for face in faces if np.ptp(face.landmarks.numpy(), axis=0).max() >= MIN_FACE_SIZE
    ]
    prototypes, weights = fit_age_prototypes(faces, [get_stratum(face) for face in faces])
    prototypes.save_file(options.out)
    print(f"Faces: {len(sample)} sampled, {int(weights.sum(dim=(0, 1)).count_nonzero())} used")
    print(f"Smallest effective sample size: {1 / weights.square().sum(dim=-1).max():.0f}")
    print(f"Largest weight of one face: {weights.max():.1%}")
