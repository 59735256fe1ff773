"""dlib's shape predictor, with its default settings, on the faces that a JSON file lists."""

import json
import os
import sys
import time
from pathlib import Path

import dlib
import numpy as np
from PIL import Image

training, test = [], []
for photo, points, box, is_test in json.loads(Path(sys.argv[1]).read_text()):
    pixels, rectangle = np.array(Image.open(photo).convert("L")), dlib.rectangle(*map(round, box))
    parts = [dlib.point(round(x), round(y)) for x, y in points]
    (test if is_test else training).append((pixels, dlib.full_object_detection(rectangle, parts)))

settings = dlib.shape_predictor_training_options()
settings.num_threads = os.cpu_count()
start = time.perf_counter()
predictor = dlib.train_shape_predictor(
    [pixels for pixels, _ in training], [[face] for _, face in training], settings
)
training_end = time.perf_counter()
shapes = [predictor(pixels, face.rect) for pixels, face in test]
seconds = time.perf_counter() - training_end
points = [[(part.x, part.y) for part in shape.parts()] for shape in shapes]
print(json.dumps({"seconds": seconds, "training": training_end - start, "points": points}))
