"""Bukar's leave-one-person-out run on FG-NET, built from menpo, ikpls and scikit-learn.

Usage: lopo.py FGNET_DIRECTORY sam|aam age|both. Prints one line of JSON.
"""

import csv
import json
import sys
import time
from pathlib import Path

import menpo.io
import numpy as np
from ikpls.numpy import PLS
from menpo.image import BooleanImage
from menpo.shape import PointCloud, TriMesh
from menpo.transform import GeneralizedProcrustesAnalysis, PiecewiseAffine
from sklearn.decomposition import PCA
from sklearn.svm import SVC

FRAME_SIZE = 340


def read_faces(photos, directory):
    points = [
        PointCloud(menpo.io.import_landmark_file(file)["PTS"].points)
        for file in (directory / "points" / f"{photo.stem.lower()}.pts" for photo in photos)
    ]
    procrustes = GeneralizedProcrustesAnalysis(points)
    aligned = [transform.aligned_source().points for transform in procrustes.transforms]
    mean = np.mean(aligned, axis=0)
    mesh = TriMesh((mean - mean.min(axis=0)) * (FRAME_SIZE - 1) / np.ptp(mean, axis=0).max())
    mask = BooleanImage.init_blank((FRAME_SIZE, FRAME_SIZE)).constrain_to_pointcloud(mesh)
    pixels = mask.true_indices()
    # One transform for all faces, so that menpo looks each pixel's triangle up once.
    warp = PiecewiseAffine(mesh, PointCloud(mesh.points))
    textures = np.empty((len(photos), len(pixels)), dtype=np.float32)
    for row, (photo, shape) in enumerate(zip(photos, points, strict=True)):
        image = menpo.io.import_image(photo, landmark_resolver=None)
        del image.path  # menpo cannot copy a path on Python 3.14.
        gray = image.as_greyscale() if image.n_channels == 3 else image
        warp.set_target(shape)
        texture = gray.sample(warp.apply(pixels), mode="nearest")[0]
        textures[row] = (texture - texture.mean()) / texture.std()
    return np.reshape(aligned, (len(photos), -1)), textures


def compute_pls_scores(samples, labels, train, count):
    pls = PLS(algorithm=1, scale_X=False, scale_Y=False, copy=False, dtype=samples.dtype.type)
    pls.fit(samples[train], labels[train].astype(samples.dtype), count)
    scores = np.empty((len(samples), count))
    scores[train], scores[~train] = pls.T, pls.transform(samples[~train])
    return scores / np.linalg.norm(scores[train], axis=0)


def compute_pca_scores(samples, train, count):
    pca = PCA(count, copy=False, random_state=0)
    scores = np.empty((len(samples), count))
    scores[train] = pca.fit_transform(samples[train])
    scores[~train] = pca.transform(samples[~train])
    return scores


def compute_sam_codes(shapes, textures, labels, train):
    parts = [compute_pls_scores(part, labels, train, 8) for part in (shapes, textures)]
    return compute_pls_scores(np.hstack(parts), labels, train, 13)


def compute_aam_codes(shapes, textures, train):
    shape, texture = compute_pca_scores(shapes, train, 30), compute_pca_scores(textures, train, 60)
    weight = np.linalg.norm(texture[train]) / np.linalg.norm(shape[train])
    return compute_pca_scores(np.hstack([weight * shape, texture]), train, 22)


def run_lopo(directory, model, with_gender):
    photos = sorted((directory / "images").iterdir())
    subjects = np.array([photo.name[:3] for photo in photos])
    ages = np.array([float(photo.name[4:6]) for photo in photos])
    with (directory / "gender.csv").open() as file:
        gender_by_subject = dict(csv.reader(file))
    genders = np.array(
        [1.0 if gender_by_subject[subject] == "male" else -1.0 for subject in subjects]
    )
    shapes, textures = read_faces(photos, directory)
    estimates, gender_estimates = np.empty(len(photos)), np.empty(len(photos))
    for subject in np.unique(subjects):
        train = subjects != subject
        sam = model == "sam"
        codes = (
            compute_sam_codes(shapes, textures, ages, train)
            if sam
            else compute_aam_codes(shapes, textures, train)
        )
        terms = np.column_stack([np.ones(len(codes)), codes, codes[:, : 7 if sam else None] ** 2])
        estimates[~train] = terms[~train] @ np.linalg.lstsq(terms[train], ages[train])[0]
        if with_gender:
            codes = compute_sam_codes(shapes, textures, genders, train) if sam else codes
            codes = codes / codes[train].std(axis=0)
            svm = SVC(kernel="linear").fit(codes[train], genders[train])
            gender_estimates[~train] = svm.predict(codes[~train])
    return {
        "mae": np.abs(estimates.clip(0) - ages).mean(),
        "gender_accuracy": (gender_estimates == genders).mean() if with_gender else None,
    }


if __name__ == "__main__":
    start = time.perf_counter()
    scores = run_lopo(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "both")
    print(json.dumps(scores | {"seconds": time.perf_counter() - start}))
