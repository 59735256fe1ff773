from pathlib import Path

import pytest

from ageflow.data.landmarks import write_landmarks
from ageflow.training.loading import load_data


@pytest.fixture
def save_faces(faces):
    """Returns a function that saves the first faces under given names, with landmark files."""

    def save_images(*names, suffix=".pts"):
        for face, path in zip(faces, map(Path, names), strict=False):
            path.parent.mkdir(parents=True, exist_ok=True)
            face.photo.save(path, "PNG")
            if suffix:
                write_landmarks(path.with_suffix(suffix), [(path, face.landmarks)])

    return save_images


@pytest.fixture
def load_dataset(config):
    return lambda path, *overrides: load_data(path, config(*overrides))


@pytest.fixture
def load_labels(load_dataset):
    """Returns a function that loads each face's name, subject, age and gender."""
    return lambda *arguments: [
        (f.name, f.subject, f.age, f.gender) for f in load_dataset(*arguments).faces
    ]
