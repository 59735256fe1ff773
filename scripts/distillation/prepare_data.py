"""Select and downscale the training images of five public sources, with a manifest for each.

Images are only resized, never cropped, so that their perceptual hashes match the originals'.
"""

import argparse
import csv
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from scipy.io import loadmat

VALIDATION_FRACTION = 0.05
# WIKI is mostly young men, who would otherwise dominate it.
WIKI_IMAGES_PER_AGE = 400
FAIRFACE_IMAGE_COUNT = 30_000
LAST_FEMALE_SERIAL = 7380


class Sample(NamedTuple):
    path: Path
    age: int | None
    gender: str | None
    split: str


def hash_name(path: Path) -> float:
    """Map the file name of `path` to a reproducible pseudo-random number in [0, 1)."""
    return int.from_bytes(hashlib.sha256(path.name.encode()).digest()[:4]) / 2**32


def assign_split(path: Path) -> str:
    return "val" if hash_name(path) < VALIDATION_FRACTION else "train"


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def list_appa_real(directory: Path) -> Iterator[Sample]:
    for name, split in {"train": "train", "valid": "val"}.items():
        for row in read_csv(directory / f"gt_avg_{name}.csv"):
            path = directory / name / f"{row['file_name']}_face.jpg"
            yield Sample(path, int(row["real_age"]), None, split)


def list_utkface(directory: Path) -> Iterator[Sample]:
    for path in sorted(directory.iterdir()):
        if match := re.match(r"(\d+)_([01])_\d_\d+", path.name):
            gender = "female" if match[2] == "1" else "male"
            yield Sample(path, int(match[1]), gender, assign_split(path))


def list_all_age_faces(directory: Path) -> Iterator[Sample]:
    for path in sorted((directory / "original images").glob("*.jpg")):
        serial, age = map(int, path.stem.split("A"))
        gender = "female" if serial <= LAST_FEMALE_SERIAL else "male"
        yield Sample(path, age, gender, assign_split(path))


def list_wiki(directory: Path) -> Iterator[Sample]:
    """Yield crops of one confident face. Their ages are too noisy for validation."""
    table = loadmat(directory / "wiki.mat", simplify_cells=True)["wiki"]
    columns = ("full_path", "dob", "photo_taken", "gender", "face_score", "second_face_score")
    rows = sorted(zip(*map(table.get, columns), strict=True), key=lambda r: hash_name(Path(r[0])))
    age_counts = Counter()
    for name, birth_day, year, gender, score, second_score in rows:
        # MATLAB counts days from the year 0. Only the photo's year is known: assume its middle.
        age = int((date(max(year, 1), 7, 1).toordinal() + 366 - int(birth_day)) / 365.2425)
        if 14 <= age <= 95 and score > 1.5 and not second_score > 0:
            age_counts[age] += 1
            if age_counts[age] <= WIKI_IMAGES_PER_AGE:
                yield Sample(directory / name, age, {0: "female", 1: "male"}.get(gender), "train")


def list_fairface(directory: Path) -> Iterator[Sample]:
    """Yield genders alone: FairFace's ages are its annotators' guesses of a range."""
    for row in read_csv(directory / "train_labels.csv")[:FAIRFACE_IMAGE_COUNT]:
        yield Sample(directory / row["file"], None, row["gender"].lower(), "train")


def write_source(samples: Iterable[Sample], directory: Path, max_side: int | None) -> None:
    """Copy each image to `directory`, as WebP of at most `max_side` pixels if that is given."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    with (directory / "manifest.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "age", "gender", "split"])
        for path, *labels in samples:
            name = f"images/{path.stem}.webp" if max_side else f"images/{path.name}"
            if max_side:
                image = Image.open(path).convert("RGB")
                image.thumbnail((max_side, max_side))
                image.save(directory / name, quality=82, method=2)
            else:
                path.copy(directory / name)
            writer.writerow([name, *labels])


SOURCES = {
    "appa-real": (list_appa_real, None),
    "utkface": (list_utkface, None),
    "all-age-faces": (list_all_age_faces, 256),
    "wiki": (list_wiki, 224),
    "fairface": (list_fairface, 144),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for source in SOURCES:
        parser.add_argument(f"--{source}", dest=source, type=Path, metavar="DIR", required=True)
    parser.add_argument("--out", type=Path, metavar="DIR", required=True)
    options = vars(parser.parse_args())
    for source, (list_samples, max_side) in SOURCES.items():
        write_source(list_samples(options[source]), options["out"] / source, max_side)
