"""Add a classifier to the face check of a model's landmarker. It takes 4 minutes on one core.

Positives are the faces that the detector finds in APPA-REAL's train and valid crops, also blurred
and occluded. Negatives are the Oxford-IIIT Pet Dataset's trainval photos (heads and backgrounds),
rotated faces, and generated line drawings. The threshold is set on held-out training faces.
"""

import argparse
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch import nn

from ageflow.data.batches import BatchRunner
from ageflow.data.photos import list_images, read_photo
from ageflow.geometry.procrustes import align_to_targets
from ageflow.locate.crops import CROP_SIDE, compute_crop_transform, crop_image
from ageflow.locate.detector import Detector
from ageflow.locate.landmarker import FACE_SIDE
from ageflow.locate.locator import FaceLocator
from ageflow.model.storage import load_model, save_model
from ageflow.utils.device import CPU

DRAWING_COUNT, HIDDEN_COUNT, EPOCH_COUNT = 1200, 32, 12
FALSE_REJECTION_RATE = 0.004
CENTER = CROP_SIDE / 2
random = np.random.default_rng(0)


def crop_square(image, center, face_side):
    scale = face_side / FACE_SIDE
    left, top = (np.asarray(center) - scale * CENTER).tolist()
    return Image.fromarray(crop_image(image, left, top, scale))


def iterate_faces(paths, landmarker, detector):
    """Yield an upright-sized crop of each photo's largest face, and its shape in the crop."""
    locator = FaceLocator(landmarker, detector, BatchRunner(CPU))
    for start in range(0, len(paths), 64):
        inputs = [locator.load_input(path) for path in paths[start : start + 64]]
        for search_input, faces in zip(inputs, locator.locate_faces(inputs), strict=True):
            if faces and (points := faces[0].landmarks) is not None:
                corner, scale = compute_crop_transform(points, landmarker.mean, torch.float32)
                pixels = crop_image(search_input.image.image, *corner[0].tolist(), scale.item())
                yield Image.fromarray(pixels), (points + 0.5 - corner) / scale - 0.5


def degrade_image(image):
    """Occlude the mouth or the eyes, and lower the resolution and brightness, at random."""
    image = image.copy()
    x, y = CENTER + random.normal(0, 4, 2)
    if (choice := random.random()) < 0.35:
        box = [x - 56, y + random.uniform(-20, 8), x + 56, y + 68]
        ImageDraw.Draw(image).rounded_rectangle(
            box, random.uniform(5, 30), int(random.integers(256))
        )
    elif choice < 0.55:
        for left in (x - 50, x + 4):
            box = [left, y - 48, left + 46, y - 14]
            ImageDraw.Draw(image).rounded_rectangle(box, 12, int(random.integers(50)))
    if random.random() < 0.5:
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(1, 4)))
    gain = min(random.uniform(0.15, 2), 1)
    return image.point(lambda level: level * gain)


def draw_cartoon():
    """Draw an animal or a smiley from flat shapes."""
    image = Image.new("L", (CROP_SIDE, CROP_SIDE), int(random.integers(100, 256)))
    draw_context, width = ImageDraw.Draw(image), int(random.integers(1, 5))
    ink, fur = int(random.integers(70)), int(random.integers(60, 256))
    head, eye = random.uniform(55, 90, 2), random.uniform([20, -38, 5, 5], [34, -15, 17, 17])

    def draw_ellipse(x, y, radius_x, radius_y, fill):
        box = CENTER + np.array([x - radius_x, y - radius_y, x + radius_x, y + radius_y])
        draw_context.ellipse(box.tolist(), fill, ink, width)

    def draw_polygon(points, fill):
        draw_context.polygon((CENTER + np.array(points)).ravel().tolist(), fill, ink, width)

    has_pointed_ears, has_whiskers, has_snout, has_pupils = random.random(4) < 0.55
    nose_y, nose, mouth = random.uniform([-5, 4, 10], [20, 13, 32])
    for side in (-1, 1):
        if has_pointed_ears:
            draw_polygon(np.array([(0.3, -0.8), (0.9, -1.4), (0.9, -0.3)]) * head * (side, 1), fur)
        else:
            draw_ellipse(side * head[0], -30, 20, random.uniform(18, 50), fur // 2)
    draw_ellipse(0, 0, *head, fur)
    if has_snout:
        draw_ellipse(0, nose_y + 14, *random.uniform(18, 34, 2), 235)
        draw_ellipse(0, nose_y, nose, 0.7 * nose, ink)
    else:
        draw_polygon([(-nose, nose_y), (nose, nose_y), (0, nose_y + nose)], fur // 2)
    is_mouth_split = random.random() < 0.5
    for side in (-1, 1):
        draw_ellipse(side * eye[0], eye[1], *eye[2:], 250 if has_pupils else ink)
        draw_ellipse(side * eye[0], eye[1], *(eye[2:] * random.uniform(0.3, 0.7)), ink)
        x, radius = (side * mouth / 2, mouth / 2) if is_mouth_split else (0, mouth)
        box = CENTER + np.array([x - radius, nose_y + 10, x + radius, nose_y + 10 + mouth])
        draw_context.arc(box.tolist(), 10, 170, ink, width)
        for slope in (-1, 0, 1) * int(has_whiskers):
            ends = CENTER + np.array([side * 22, nose_y + 10, side * 90, nose_y + 10 + 16 * slope])
            draw_context.line(ends.tolist(), ink, max(width // 2, 1))
    image = crop_square(image, CENTER + random.normal(0, 5, 2), random.uniform(95, 150))
    return image.rotate(random.normal(0, 6), Image.Resampling.BILINEAR, fillcolor=fur)


def iterate_pets(directory):
    """Yield two crops of each annotated head, and at times one of any part of the photo."""
    for path in sorted((directory / "annotations/xmls").glob("*.xml")):
        if not (photo := directory / "images" / f"{path.stem}.jpg").exists():
            continue
        image, box = read_photo(photo).convert("L"), ElementTree.parse(path).find("*/bndbox")
        low, high = np.reshape([float(edge.text) for edge in box], (2, 2))
        for _ in range(2):
            side = (high - low).min() * random.uniform(0.45, 0.95)
            center = (low + high) / 2 + side * random.normal([0, 0.1], 0.08)
            yield crop_square(image, center, side)
        if random.random() < 0.3:
            yield crop_square(image, random.random(2) * image.size, random.uniform(40, 200))


@torch.no_grad()
def compute_patterns(landmarker, images, shapes=None, *, refit=True):
    """Return the descriptors of crops, after fitting the landmarker from near `shapes`."""
    if shapes is None:
        shapes = (landmarker.mean + CENTER - 0.5).expand(len(images), -1, -1)
    elif refit:
        shapes = align_to_targets(landmarker.mean, shapes) + 4 * torch.randn(len(shapes), 1, 2)
    patterns = []
    for start in range(0, len(images), 8):
        pixels = torch.from_numpy(np.stack(images[start : start + 8])).unsqueeze(1) / 255
        batch_shapes = shapes[start : start + 8].unsqueeze(1)
        fitted = landmarker(pixels, batch_shapes) if refit else batch_shapes
        patterns.append(landmarker.compute_patterns(pixels, fitted)[:, 0])
    return torch.cat(patterns).nan_to_num()


def train_classifier(positives, negatives):
    """Return the hidden and the output layer of a classifier."""
    patterns = torch.cat([positives, negatives])
    targets = (torch.arange(len(patterns)) < len(positives)).float()
    mean, deviation = patterns.mean(dim=0), patterns.std()
    patterns = (patterns - mean) / deviation
    hidden, output = nn.Linear(patterns.shape[1], HIDDEN_COUNT), nn.Linear(HIDDEN_COUNT, 1)
    network = nn.Sequential(hidden, nn.ReLU(), nn.Dropout(0.2), output, nn.Flatten(0))
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, weight_decay=0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT)
    for _ in range(EPOCH_COUNT):
        for indices in torch.randperm(len(patterns)).split(128):
            # Dropping whole descriptors imitates occlusion and misplaced landmarks.
            descriptors = patterns[indices].unflatten(1, (-1, 72))
            logits = network(nn.functional.dropout1d(descriptors, 0.4).flatten(1))
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, targets[indices]).backward()
            optimizer.step()
        schedule.step()
    network.requires_grad_(False)
    hidden.weight /= deviation
    hidden.bias -= hidden.weight @ mean
    return hidden, output


def create_examples(landmarker, options):
    """Return training positives, negatives, and held-out positives."""
    paths = [path for directory in options.faces for path in list_images(directory)]
    paths = [paths[index] for index in random.permutation(len(paths))[: options.max_faces]]
    with torch.no_grad():
        faces = iterate_faces(paths, landmarker, Detector(weights=options.detector_weights))
        images, shapes = zip(*faces, strict=True)
    shapes = torch.stack(shapes)
    clean = compute_patterns(landmarker, images, shapes, refit=False)
    count = len(images) * 3 // 4
    images, shapes = images[:count], shapes[:count]
    positives = [clean[:count], compute_patterns(landmarker, [*map(degrade_image, images)], shapes)]
    # Hard faces, mostly profiles, are rare, so each is fitted again several times, also mirrored.
    hard = landmarker.check(clean[:count]).argsort()[: count // 8]
    for _ in range(3):
        hard_images = [images[index] for index in hard]
        positives.append(compute_patterns(landmarker, hard_images, shapes[hard]))
        positives.append(compute_patterns(landmarker, list(map(ImageOps.mirror, hard_images))))
    negatives = [
        *iterate_pets(options.pets),
        *(image.rotate(90 * int(random.integers(1, 4))) for image in images[::4]),
        *(draw_cartoon() for _ in range(DRAWING_COUNT)),
    ]
    negatives = [degrade_image(image) if random.random() < 0.15 else image for image in negatives]
    return torch.cat(positives), compute_patterns(landmarker, negatives), clean[count:]


def add_classifier(model, positives, negatives, held_out):
    hidden, output = train_classifier(positives, negatives)
    check = model.landmarker.check
    # Half precision halves the stored size.
    hidden.weight.copy_(hidden.weight.half())
    threshold = output(hidden(held_out).relu()).quantile(FALSE_REJECTION_RATE)
    check.hidden_weights, check.hidden_offsets = hidden.weight.data, hidden.bias.data
    check.output_weights, check.output_offset = output.weight.data, output.bias.data - threshold
    print(f"threshold {threshold:.2f}, from {len(held_out)} held-out faces")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a model with a landmarker")
    parser.add_argument("--faces", type=Path, nargs="+", required=True, help="APPA-REAL's splits")
    parser.add_argument("--max-faces", type=int, default=4000)
    parser.add_argument("--pets", type=Path, required=True, help="with images/ and annotations/")
    parser.add_argument("--detector-weights", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    torch.manual_seed(0)
    model = load_model(options.model, networks=False)
    add_classifier(model, *create_examples(model.landmarker, options))
    model.metadata["trained_on"]["face check"] += [
        {"data": "APPA-REAL", "photos": options.max_faces},
        {"data": "Oxford-IIIT Pet", "photos": len([*options.pets.glob("annotations/xmls/*.xml")])},
    ]
    save_model(model, options.out)


if __name__ == "__main__":
    main()
