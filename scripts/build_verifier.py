"""Train the shipped landmark verifier. It takes about 5 minutes on one core.

The shipped file was trained on 3,000 crops of APPA-REAL's train and valid splits with the points
of `ageflow landmarks`, UTKFace's training crops with its landmark list, and the London Set:

    python scripts/build_verifier.py --source appa --source utkface/train LIST --source london

Every fourth face of each source is held out.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageFilter, ImageOps

from ageflow.data.photos import read_photo
from ageflow.data.synthetic import synthetic_faces
from ageflow.locate.verifier import VERIFIER_WEIGHTS, LandmarkVerifier, crop_verification_patch
from ageflow.training.config import make_config
from ageflow.training.loading import read_dataset

VIEW_COUNT, PAIRS_PER_VIEW, EPOCH_COUNT, BATCH_SIZE = 14_000, 4, 4, 128
# The mean landmark displacement of a negative example, relative to the face size.
MIN_DISPLACEMENT = 0.13
random = np.random.default_rng(0)


def load_face(face):
    """Return a grayscale image in which the face spans about 80 pixels, and its landmarks."""
    image, points = read_photo(face.photo).convert("L"), face.landmarks.numpy() + 0.5
    scale = 80 / np.ptp(points, axis=0).max()
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, Image.Resampling.BILINEAR), points * size / image.size


def augment_view(image, points):
    """Mirror, rotate, crop, blur and relight an image, and transform its points alike."""
    if random.random() < 0.5:
        image, points = ImageOps.mirror(image), points * (-1, 1) + (image.width, 0)
    angle = random.choice([0, random.normal(0, 0.15), random.uniform(-0.8, 0.8)], p=[0.4, 0.5, 0.1])
    center = points.mean(axis=0)
    image = image.rotate(math.degrees(angle), Image.Resampling.BILINEAR, center=center.tolist())
    cosine, sine = math.cos(angle), math.sin(angle)
    points = (points - center) @ [[cosine, -sine], [sine, cosine]] + center
    if random.random() < 0.3:
        low = np.maximum(points.min(axis=0) - random.integers(-12, 30, 2), 0).astype(int)
        high = np.minimum(points.max(axis=0) + random.integers(-12, 30, 2), image.size).astype(int)
        image, points = image.crop(np.r_[low, np.maximum(high, low + 8)].tolist()), points - low
    if random.random() < 0.25:
        image = image.filter(ImageFilter.GaussianBlur(random.uniform(0.5, 2.2)))
    pixels = (np.asarray(image, np.float32) / 255) ** math.exp(random.normal(0, 0.4))
    if random.random() < 0.15:  # An occlusion, such as a mask or a hand.
        x, y = (points.mean(axis=0) + random.uniform(-45, 20, 2)).clip(0).astype(int)
        pixels[y : y + random.integers(12, 40), x : x + random.integers(20, 70)] = random.random()
    pixels *= 1 + random.normal(0, 0.2) * np.linspace(-1, 1, image.width)
    pixels = pixels * random.uniform(0.15, 1.3) + random.uniform(-0.05, 0.2)
    pixels += random.normal(0, random.exponential(0.01), pixels.shape)
    return Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8)), points


def sample_scheme(points):
    """Derive another landmark scheme: interior only, with hairline, denser, or sparser."""
    if random.random() < 0.4:
        return points
    center, size = np.median(points, axis=0), np.ptp(points, axis=0).max()
    radii = np.linalg.norm(points - center, axis=1)
    if (choice := random.random()) < 0.35:
        points = points[radii <= np.quantile(radii, random.uniform(0.55, 0.8))]
    elif choice < 0.65:
        angles = np.linspace(0.2, random.choice([1, 2]) * np.pi - 0.2, random.integers(3, 25))
        axes = size * random.uniform([0.4, 0.5], [0.75, 1.0])
        points = np.concatenate([points, center - axes * np.c_[np.cos(angles), np.sin(angles)]])
    if random.random() < 0.25:
        is_neighbor = np.linalg.norm(np.diff(points, axis=0), axis=1) < 0.2 * size
        return np.concatenate([points, ((points[1:] + points[:-1]) / 2)[is_neighbor]])
    if random.random() < 0.6:  # Farthest-point sampling covers the face, as sparse schemes do.
        gaps, indices = np.linalg.norm(points - points[:, None], axis=2), [radii.argmin() % 9]
        for _ in range(int(math.exp(random.uniform(1.1, 3.7)))):
            indices.append((gaps[indices].min(axis=0) * random.uniform(0.7, 1, len(gaps))).argmax())
        points = points[np.unique(indices)]
    return points


def sample_mismatch(image, points):
    """Return an image and landmarks that do not belong together."""
    center, size = points.mean(axis=0), np.ptp(points, axis=0).max()
    if (choice := random.random()) < 0.08:
        resolution = int(math.exp(random.uniform(0, 5)))
        noise = random.normal(128, math.exp(random.uniform(0, 4.5)), (resolution, resolution))
        noise = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
        return noise.resize(image.size, Image.Resampling.BICUBIC), points
    if choice < 0.16:
        return image.rotate(90 * int(random.integers(1, 4)), center=center.tolist()), points
    for _ in range(100):
        if choice < 0.65:
            origin = random.uniform(-40, 0, 2) * random.integers(2)
            moved = (points - origin) * math.exp(random.uniform(-1.3, 0.7)) + origin
        else:
            moved = (points - center) * math.exp(random.normal(0, 0.3)) + center
            moved += random.normal(0, random.uniform(0.1, 0.5) * size, 2)
        is_inside = ((moved >= 0) & (moved <= image.size)).all(axis=1).mean() >= 0.5
        if is_inside and np.linalg.norm(moved - points, axis=1).mean() > MIN_DISPLACEMENT * size:
            return image, moved
    return Image.new("L", image.size, int(random.integers(256))), points


def create_patches(sources):
    """Return alternating positive and negative patches. Large sources are sampled more often."""
    weights, patches = np.sqrt([len(faces) for faces in sources]), []
    for source in random.choice(len(sources), VIEW_COUNT, p=weights / weights.sum()):
        image, landmarks = augment_view(*sources[source][random.integers(len(sources[source]))])
        for _ in range(PAIRS_PER_VIEW):
            points = sample_scheme(landmarks)
            noise = random.normal(0, 1.2, 2) + random.normal(0, random.random(), points.shape)
            for pixels, example in (
                (image, points + noise),
                sample_mismatch(image, points + noise),
            ):
                patches.append(crop_verification_patch(pixels, torch.from_numpy(example - 0.5)))
    return torch.stack(patches)


def train_verifier(patches):
    torch.manual_seed(0)
    verifier, step_count = LandmarkVerifier(), EPOCH_COUNT * math.ceil(len(patches) / BATCH_SIZE)
    optimizer = torch.optim.AdamW(verifier.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, step_count, pct_start=0.1)
    for epoch in range(EPOCH_COUNT):
        losses = []
        for indices in torch.randperm(len(patches)).split(BATCH_SIZE):
            logits = verifier(patches[indices].flip(3) if epoch % 2 else patches[indices])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, 1.0 - indices % 2)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}", flush=True)
    return verifier


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source", nargs="+", action="append", required=True, help="photos, and their landmarks"
    )
    parser.add_argument("--out", type=Path, default=VERIFIER_WEIGHTS)
    options, sources = parser.parse_args(), [synthetic_faces(people=30, seed=100)]
    for path, *landmarks in options.source:
        config = make_config().data
        config.landmarks = next(iter(landmarks), None)
        faces = read_dataset(path, config).faces
        sources.append([face for index, face in enumerate(faces) if index % 4])
    print("faces:", *map(len, sources), flush=True)
    verifier = train_verifier(create_patches([list(map(load_face, faces)) for faces in sources]))
    state = {name: tensor.contiguous() for name, tensor in verifier.half().state_dict().items()}
    safetensors.torch.save_file(state, options.out)


if __name__ == "__main__":
    main()
