"""Soft masks of facial regions, in the face coordinates of FG-NET's 68-point mean shape.

Each function takes `(..., 2)` coordinates and returns `(...)` weights in [0, 1].
"""

import torch
from torch import Tensor

from ageflow.appearance.filters import apply_smoothstep, blur_images


def compute_ellipse_distance(
    points: Tensor, center: tuple[float, float], radii: tuple[float, float]
) -> Tensor:
    """Return the distance in `radii` from `center` or its mirror image, whichever is nearer."""
    x, y = points.unbind(-1)
    return ((x.abs() - center[0]) / radii[0]).hypot((y - center[1]) / radii[1])


def compute_cheek_mask(points: Tensor) -> Tensor:
    """The cheeks and the nose, which hair seldom covers."""
    return apply_smoothstep(compute_ellipse_distance(points, (0, -0.13), (0.34, 0.08)), 1.1, 0.9)


def compute_feature_mask(points: Tensor) -> Tensor:
    """The eyes, eyebrows, nose, mouth and chin: the face apart from its outline and forehead."""
    lower = apply_smoothstep(compute_ellipse_distance(points, (0, -0.1), (0.42, 0.55)), 1.05, 0.85)
    eyes = apply_smoothstep(
        compute_ellipse_distance(points, (0.23, -0.35), (0.2, 0.14)), 1.15, 0.85
    )
    return (lower * apply_smoothstep(points[..., 1], -0.48, -0.38)).maximum(eyes)


def compute_face_mask(points: Tensor) -> Tensor:
    """The face within the jaw line, and the forehead up to a high hairline."""
    x, y = points.unbind(-1)
    radius_y = torch.where(y > -0.25, 0.72, 0.68)
    distances = (x.abs() / 0.5).pow(2.2) + ((y + 0.25).abs() / radius_y).pow(2.2)
    return apply_smoothstep(distances.pow(1 / 2.2), 1.02, 0.88)


def compute_neck_mask(points: Tensor) -> Tensor:
    """The neck, and the jaw above it."""
    x, y = points.unbind(-1)
    return (
        apply_smoothstep(x.abs(), 0.42, 0.28)
        * apply_smoothstep(y, 0, 0.2)
        * apply_smoothstep(y, 0.92, 0.65)
    )


def compute_opening_mask(points: Tensor) -> Tensor:
    """The eyes, the nostrils and the lips."""
    ellipses = [
        ((0.23, -0.31), (0.1, 0.042)),
        ((0, -0.035), (0.15, 0.048)),
        ((0, 0.18), (0.2, 0.075)),
    ]
    distances = torch.stack([compute_ellipse_distance(points, *each) for each in ellipses])
    return apply_smoothstep(distances.amin(dim=0), 1.2, 0.9)


def compute_beard_mask(points: Tensor) -> Tensor:
    """The upper lip, the chin, the jaw and the throat."""
    x, y = points.unbind(-1)
    below_cheeks = apply_smoothstep(y + 1.1 * (x.abs() - 0.27).clamp(min=0), -0.08, 0.01)
    outline = apply_smoothstep(
        compute_ellipse_distance(points, (0, -0.05), (0.54, 0.85)), 1.05, 0.85
    )
    return below_cheeks * outline * (1 - compute_opening_mask(points))


def compute_skin_color(log_colors: Tensor, points: Tensor) -> Tensor:
    """Return the `(B, 3, 1, 1)` cheek colors of `(B, 3, H, W)` `log_colors` at `points`."""
    mask = compute_cheek_mask(points) + 1e-8
    return (log_colors * mask).sum(dim=(2, 3), keepdim=True) / mask.sum()


def compute_skin_likelihood(relative_colors: Tensor, shading: Tensor | float) -> Tensor:
    """Return `(B, 1, H, W)` similarities to skin.

    Args:
        relative_colors: `(B, 3, H, W)` log colors less the skin color.
        shading: Up to 1 where skin may be darker and more saturated, as under the chin.
    """
    smoothed = blur_images(relative_colors, 2)
    red, green, blue = smoothed.split(1, dim=1)
    brightness = smoothed.mean(dim=1, keepdim=True)
    chroma_distances = (red - green).hypot(green - blue) / (1 + 0.6 * shading)
    in_range = apply_smoothstep(brightness + 0.4 * shading, -1.1, -0.7) * apply_smoothstep(
        brightness, 0.7, 0.4
    )
    return apply_smoothstep(chroma_distances, 0.23, 0.13) * in_range
