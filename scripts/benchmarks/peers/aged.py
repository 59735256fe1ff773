"""The warps of a directory from `render aged`, as menpo's piecewise-affine warps.

Usage: aged.py SOURCE_LANDMARK_DIRECTORY STIMULUS_DIRECTORY OUTPUT_DIRECTORY
"""

import csv
import json
import sys
import time
from itertools import groupby
from pathlib import Path

import menpo.io
import numpy as np
import PIL.Image
from menpo.shape import PointCloud
from menpo.transform import PiecewiseAffine

ANCHOR_RADIUS = 1.4

start = time.perf_counter()
source_directory, stimulus_directory, output_directory = map(Path, sys.argv[1:])
output_directory.mkdir(exist_ok=True)
rows = csv.DictReader((stimulus_directory / "stimuli.csv").read_text().splitlines())
for image_path, stimuli in groupby(rows, lambda row: Path(row["source_image"])):
    image = menpo.io.import_image(image_path, landmark_resolver=None)
    source = menpo.io.import_landmark_file(source_directory / f"{image_path.stem}.pts")["PTS"]
    # The region that ageflow warps. Its corners stay in place.
    margin = ANCHOR_RADIUS * source.range().max()
    low = np.maximum(source.centre_of_bounds() - margin, 0).astype(int)
    high = np.minimum(source.centre_of_bounds() + margin, image.shape).astype(int)
    corners = low - 1 + np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * (high - low + 1)
    pixels = np.indices(high - low).reshape(2, -1).T + low.astype(float)
    for row in stimuli:
        target = menpo.io.import_landmark_file(stimulus_directory / row["landmarks"])["PTS"]
        warp = PiecewiseAffine(
            *(PointCloud(np.vstack([x.points, corners])) for x in (target, source))
        )
        # menpo tests every pixel against every triangle, which needs batches to fit in memory.
        samples = image.sample(warp.apply(pixels, batch_size=4096), mode="nearest")
        result = image.pixels.copy()
        result[:, low[0] : high[0], low[1] : high[1]] = samples.reshape(3, *(high - low))
        levels = (255 * result).round().astype(np.uint8).transpose(1, 2, 0)
        PIL.Image.fromarray(levels).save(output_directory / row["image"], compress_level=1)
print(json.dumps({"seconds": time.perf_counter() - start}))
