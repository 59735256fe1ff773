"""The landmarker beside dlib's shape predictor, on the same training faces and detections."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from timing import BENCHMARK_DIRECTORY, time_process

from ageflow.data.batches import BatchRunner
from ageflow.data.splits import encode_subject_ids, get_subject_names
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.detector import Detector
from ageflow.locate.landmark_fitting import LandmarkFitter
from ageflow.locate.pyramid import DEFAULT_MIN_FACE_SIZE, Pyramid
from ageflow.training.config import make_config
from ageflow.training.landmarker import LandmarkerFitting
from ageflow.training.loading import load_data
from ageflow.training.trainer import run_fit
from ageflow.utils.device import CPU

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fgnet", type=Path, help="FG-NET's directory")
parser.add_argument("python", nargs="?", help="a Python with dlib and Pillow (default: no dlib)")
parser.add_argument("--fold", type=int, default=1, help="the quarter of the subjects to test on")
options = parser.parse_args()

config, detector, runner = make_config("trainer.accelerator=cpu"), Detector(), BatchRunner(CPU)
faces, records = load_data(options.fgnet, config).faces, []
subject_ids = encode_subject_ids(get_subject_names(faces), seed=0).tolist()
all_detections = runner.map_chunks(
    lambda pyramids: detector.detect_faces(pyramids, runner),
    faces,
    lambda face: Pyramid.from_image(DecodedImage(face.photo), DEFAULT_MIN_FACE_SIZE),
    "Detecting",
)
for face, subject_id, rows in zip(faces, subject_ids, all_detections, strict=True):
    center = face.landmarks.mean(dim=0).numpy()
    matches = rows[((rows[:, :2] <= center) & (center <= rows[:, 2:4])).all(axis=1)]
    if len(matches):
        records.append((face, matches[0], subject_id % 4 == options.fold))

start = time.perf_counter()
fitting = LandmarkerFitting([face for face, _, is_test in records if not is_test], detector, seed=0)
run_fit(fitting, config.trainer)
training_seconds = time.perf_counter() - start
test_faces, detections = zip(*[record[:2] for record in records if record[2]], strict=True)
images = [DecodedImage(face.photo) for face in test_faces]
torch.set_num_threads(1)
# CPU time, so that the thread that cuts the crops counts too.
start = time.process_time()
fitter = LandmarkFitter(fitting.landmarker, runner)
fits = fitter.fit_detections(images, torch.from_numpy(np.stack(detections)))
results = {"ageflow": (training_seconds, time.process_time() - start, fits.landmarks)}

if options.python:
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            (str(face.photo), face.landmarks.tolist(), detection[:4].tolist(), is_test)
            for face, detection, is_test in records
        ]
        (listing := Path(directory, "faces.json")).write_text(json.dumps(rows))
        peer = time_process([options.python, BENCHMARK_DIRECTORY / "peers/landmarker.py", listing])
    points = torch.tensor(peer.scores["points"])
    results["dlib"] = peer.scores["training"], peer.work_seconds, points

expected = torch.stack([face.landmarks for face in test_faces])
pupil_distances = expected[:, fitting.landmarker.get_pupil_indices()].diff(dim=1).norm(dim=2)
for name, (training_seconds, seconds, points) in results.items():
    errors = ((points - expected).norm(dim=2) / pupil_distances).mean(dim=1)
    print(
        f"{name:8} training {training_seconds:5.0f} s, "
        f"{1000 * seconds / len(images):4.1f} ms a face, "
        f"error {errors.mean():.2%} (median {errors.median():.2%}) on {len(images)} faces"
    )
