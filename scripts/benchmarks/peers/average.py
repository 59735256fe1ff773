"""The mean of a directory of WebMorph faces, with menpo. Usage: average.py DIRECTORY OUT"""

import json
import sys
import time
from pathlib import Path

import menpo.io
import numpy as np
import PIL.Image
from menpo.shape import PointCloud, TriMesh
from menpo.transform import PiecewiseAffine

start = time.perf_counter()
image_paths = sorted(Path(sys.argv[1]).glob("*.jpg"))
shapes = []
for image_path in image_paths:
    count, *lines = image_path.with_suffix(".tem").read_text().splitlines()
    shapes.append(np.loadtxt(lines[: int(count)])[:, ::-1])
size = menpo.io.import_image(image_paths[0], landmark_resolver=None).shape
corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * (np.array(size) + 1) - 1
mesh = TriMesh(np.vstack([np.mean(shapes, axis=0), corners]))
pixels = np.indices(size).reshape(2, -1).T.astype(float)
# menpo tests every pixel against every triangle, so the pixels go in chunks, to fit in memory.
# Each chunk keeps its transform for all faces, so that menpo looks its triangles up once.
chunks = [(p, PiecewiseAffine(mesh, PointCloud(mesh.points))) for p in np.array_split(pixels, 32)]
total = np.zeros((3, len(pixels)))
for image_path, shape in zip(image_paths, shapes, strict=True):
    image, coordinates = menpo.io.import_image(image_path, landmark_resolver=None), []
    for chunk, warp in chunks:
        warp.set_target(PointCloud(np.vstack([shape, corners])))
        coordinates.append(warp.apply(chunk))
    total += image.sample(np.vstack(coordinates), mode="nearest")
# menpo's own conversion to bytes fails on NumPy 2.
mean = (255 * total / len(image_paths)).reshape(3, *size).round().astype(np.uint8)
PIL.Image.fromarray(mean.transpose(1, 2, 0)).save(sys.argv[2], compress_level=1)
print(json.dumps({"seconds": time.perf_counter() - start}))
