"""Time and peak memory of training on 200 photos of 24 megapixels, made from the London Set."""

import argparse
import tempfile
from pathlib import Path

from PIL import Image
from timing import time_command

from ageflow.data.landmarks import write_landmarks
from ageflow.training.config import make_config
from ageflow.training.loading import load_data

IMAGE_COUNT, SIZE = 200, (4000, 6000)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("london", help="the London Set's directory")
faces = load_data(parser.parse_args().london, make_config()).faces[:20]

with tempfile.TemporaryDirectory() as temporary_directory:
    exif = Image.Exif()
    exif[274] = 8
    for index in range(IMAGE_COUNT):
        face, path = (
            faces[index % len(faces)],
            Path(temporary_directory, f"{index:03}A{20 + index % 20}.jpg"),
        )
        if index < len(faces):
            # The head fills the frame, and the photo is stored sideways: the slowest case.
            upright = Image.open(face.photo).resize(SIZE, box=(225, 0, 1125, 1350))
            upright.transpose(Image.Transpose.ROTATE_270).save(path, exif=exif)
        else:
            path.hardlink_to(next(Path(temporary_directory).glob(f"{index % len(faces):03}A*.jpg")))
        points = (face.landmarks - face.landmarks.new_tensor([225, 0])) * SIZE[1] / 1350
        write_landmarks(path.with_suffix(".tem"), [(None, points)])
    for colour in ("false", "true"):
        timing = time_command("train", "--data", temporary_directory, f"texture.colour={colour}")
        print(
            f"colour={colour:5} {timing.total_seconds:6.1f} s {timing.gigabytes:5.2f} GB",
            flush=True,
        )
