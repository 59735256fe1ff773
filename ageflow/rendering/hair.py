"""Segmenting scalp hair by color, texture and position, and graying it."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from ageflow.appearance import regions
from ageflow.appearance.filters import (
    apply_guided_filter,
    apply_smoothstep,
    blur_images,
    resize_images,
)
from ageflow.appearance.frame import convert_from_log

# The skull's outline in face coordinates.
_SKULL_CENTER, _SKULL_RADII = (0, -0.42), (0.54, 0.66)
# The histograms' axes are luminance, two chroma differences and texture energy, in log units.
_BIN_COUNT, _BIN_WIDTHS = 16, (0.22, 0.04, 0.04, 0.45)
_ITERATION_COUNT = 4
_MATTE_SIGMA, _MATTE_REGULARIZATION = 14, 0.004
# Gray hair's median and highlight intensities, as fractions of the image's white.
_GRAY_LEVEL, _HIGHLIGHT_LEVEL = 0.52, 0.8
# A steeper curve would flatten black hair, and amplify its noise.
_MAX_ODDS_RATIO = 6
# Skin's usual log(red / green) and log(green / blue). Redder skin means warm light.
_SKIN_CHROMA, _CHROMA_TOLERANCE = (0.25, 0.15), 0.1


def compute_texture_energy(log_colors: Tensor) -> Tensor:
    """Return the `(1, 1, h, w)` fine contrast of `log_colors`. Isolated edges do not count."""
    luminance = log_colors.mean(dim=1, keepdim=True)
    energy = blur_images((luminance - blur_images(luminance, 1)).abs(), 1.5)
    return blur_images(-max_pool2d(-energy, 7, 1, 3), 2)


def segment_hair(colors: Tensor, energy: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(1, 1, h, w)` masks of hair and of skin.

    Hair, skin and background each have a histogram of color and texture. They start from the
    positions where that class is usual, and are refined by expectation maximization.

    Args:
        colors: `(1, 3, h, w)` log colors less the skin color.
        energy: From `compute_texture_energy`.
        points: `(h, w, 2)` face coordinates.
    """
    size = [(length + 1) // 2 for length in colors.shape[2:]]
    maps = resize_images(torch.cat([colors, energy, points.permute(2, 0, 1)[None]], dim=1), size)
    (red, green, blue, texture), points = maps[0, :4], maps[0, 4:].permute(1, 2, 0)
    luminance, texture = (red + green + blue) / 3, (texture + 0.002).log() + 4
    features = torch.stack([luminance + 0.5, red - green, green - blue, texture])
    bins = features / features.new_tensor(_BIN_WIDTHS)[:, None, None] + _BIN_COUNT / 2
    bins = bins.long().clamp(0, _BIN_COUNT - 1)
    indices = ((bins[0] * _BIN_COUNT + bins[1]) * _BIN_COUNT + bins[2]) * _BIN_COUNT + bins[3]

    priors, seeds = _compute_priors(points)
    # A bald scalp or a high forehead lies where hair is usual, but looks like the cheeks.
    cheek_texture = (texture * seeds[1]).sum() / seeds[1].sum()
    is_smooth = apply_smoothstep(texture - cheek_texture, 0.9, 0.4)
    is_bare = is_smooth * (is_skin := regions.compute_skin_likelihood(maps[:, :3], 0.3)[0, 0])
    priors[0] *= 1 - 0.98 * is_bare
    seeds[0] *= 1 - is_bare
    # Eyebrows, a beard or a fringe must not teach the skin's histogram the color of hair.
    is_typical = torch.stack([torch.ones_like(is_skin), is_skin + 0.01, torch.ones_like(is_skin)])
    weights, posteriors = seeds, priors
    for _ in range(_ITERATION_COUNT):
        context = (blur_images(posteriors, 2) + 0.02) / (priors + 0.02)
        densities = _estimate_densities(indices, weights * is_typical)
        posteriors = priors * densities * context.sqrt()
        posteriors = posteriors / posteriors.sum(dim=0)
        weights = posteriors * (seeds + 0.1)
        # Big hair reaches into the background's samples. Below the chin, that may be clothing.
        is_hair_colored = densities[0] / (densities[0] + densities[2])
        weights[2] *= 1 - is_hair_colored * apply_smoothstep(points[..., 1], 0.8, 0.5)
    hair = _keep_connected(blur_images(posteriors[0], 1), seeds[0])
    hair = apply_smoothstep(hair, 0.25, 0.75)[None, None]
    confidence = _compute_edge_agreement(hair, posteriors[2], maps[:, :3])
    # An uncertain outline may include background, so it shrinks to the scalp and fades.
    skull = regions.compute_ellipse_distance(points, _SKULL_CENTER, _SKULL_RADII)
    hair = hair * apply_smoothstep(skull, 1.1, 0.85).maximum(confidence)
    matte = apply_guided_filter(hair, colors, _MATTE_SIGMA, _MATTE_REGULARIZATION)
    skin = blur_images(resize_images(posteriors[None, 1:2], colors.shape[2:]), 4)
    matte = apply_smoothstep(matte, 0.12, 0.9)
    matte = matte * (1 - _estimate_skin_fraction(colors, matte, skin))
    return matte * (0.45 + 0.55 * confidence), apply_smoothstep(skin, 0.5, 0.95)


def _estimate_skin_fraction(colors: Tensor, hair: Tensor, skin: Tensor) -> Tensor:
    """Return the `(1, 1, h, w)` fraction of skin in the pixels along the hairline.

    Graying skin that shows through thin hair, or lies in its shadow, would leave a gray band.
    """
    red = colors[:, :1].exp()  # 1 on the cheeks.
    hair_red = (red * hair).sum() / hair.sum().clamp(min=1e-3)
    fraction = apply_smoothstep((red - hair_red) / (1 - hair_red).clamp(min=0.1), 0.05, 0.5)
    is_near_skin = apply_smoothstep(blur_images(skin, 8), 0.01, 0.15)
    # The red channel cannot tell fair hair from skin.
    return fraction * is_near_skin * apply_smoothstep(hair_red, 0.65, 0.45)


def _compute_edge_agreement(hair: Tensor, background: Tensor, colors: Tensor) -> Tensor:
    """Return a scalar up to 1: how well the outer outline of `hair` follows edges in `colors`."""

    def compute_edges(images: Tensor) -> Tensor:
        edges: Tensor = torch.stack(torch.gradient(blur_images(images, 1.5), dim=(2, 3))).norm(
            dim=(0, 2)
        )
        return edges

    outline = compute_edges(hair) * blur_images(background, 2)
    is_edge = apply_smoothstep(max_pool2d(compute_edges(colors), 9, 1, 4), 0.08, 0.2)
    return apply_smoothstep((outline * is_edge).sum() / outline.sum().clamp(min=1e-3), 0.5, 0.8)


def _compute_priors(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(3, h, w)` prior probabilities and sampling weights: hair, skin, background."""
    x, y = points[..., 0].abs(), points[..., 1]
    skull = regions.compute_ellipse_distance(points, _SKULL_CENTER, _SKULL_RADII)
    inner = regions.compute_feature_mask(points)
    face, neck = regions.compute_face_mask(points), regions.compute_neck_mask(points)
    ears = apply_smoothstep(
        regions.compute_ellipse_distance(points, (0.54, -0.18), (0.1, 0.2)), 1.3, 0.8
    )
    forehead = apply_smoothstep(
        regions.compute_ellipse_distance(points, (0, -0.5), (0.4, 0.3)), 1.1, 0.7
    )
    scalp = apply_smoothstep(skull, 1.25, 0.95) * apply_smoothstep(y, -0.1, -0.5)
    surroundings = apply_smoothstep(x, 1.5, 0.7) * apply_smoothstep(y.abs(), 1.9, 1.0)
    priors = 1e-6 + torch.stack(
        [
            (scalp * (1 - 0.8 * forehead) + 0.15 * surroundings * (1 - face.maximum(neck)))
            * (1 - inner),
            face.maximum(neck).maximum(ears) + 0.5 * scalp + 0.1 * apply_smoothstep(y, 0.2, 0.5),
            apply_smoothstep(skull, 0.85, 1.15) * (1 - face) * (1 - 0.7 * neck),
        ]
    )
    # Long hair hangs beside the neck, so the background is sampled farther out there.
    clearance = skull - (0.9 - x).clamp(min=0) * apply_smoothstep(y, -0.2, 0.2)
    seeds = [
        apply_smoothstep(skull, 1.02, 0.95)
        * apply_smoothstep(skull, 0.7, 0.85)
        * apply_smoothstep(y, -0.5, -0.7),
        regions.compute_cheek_mask(points) + 0.3 * (inner + neck) + 0.1 * forehead + 1e-6,
        apply_smoothstep(clearance, 1.3, 1.7) * (1 - neck),
    ]
    return priors / priors.sum(dim=0), torch.stack(seeds)


def _estimate_densities(indices: Tensor, weights: Tensor) -> Tensor:
    """Return each class's smoothed histogram density at the `(h, w)` bin `indices`."""
    counts = weights.new_zeros(len(weights), _BIN_COUNT**4)
    counts = counts.index_add(1, indices.flatten(), weights.flatten(1)).view(-1, *[_BIN_COUNT] * 4)
    for _ in range(2):
        counts = blur_images(counts, 0.7).permute(0, 3, 4, 1, 2)
    counts = counts.flatten(1)
    return (counts / counts.sum(dim=1, keepdim=True).clamp(min=1) + 1e-6)[:, indices]


def _keep_connected(mask: Tensor, seeds: Tensor) -> Tensor:
    """Keep the parts of the `(h, w)` `mask` that are connected to `seeds`."""
    # The dilation bridges an ear.
    limit = max_pool2d(max_pool2d(mask[None], 4, ceil_mode=True), 5, 1, 2)
    reached = limit * (max_pool2d(seeds[None], 4, ceil_mode=True) > 0.5)
    for _ in range(max(limit.shape) // 2):
        reached = max_pool2d(reached, 3, 1, 1).minimum(limit)
    return mask.minimum(1.5 * resize_images(reached[None], mask.shape)[0, 0])


class HairToner:
    """A tone curve that maps a face's hair color to gray.

    Black and the highlights are fixed points. Strands therefore keep their relief, and a light
    background between them does not change.

    Args:
        log_colors: `(1, 3, h, w)` surroundings of the face.
        mask: `(1, 1, h, w)` hair mask.
        skin_color: `(1, 3, 1, 1)` log color of the cheeks.

    Attributes:
        plausibility: 0 if the masked color is not one of natural hair, as on a blue hat; else 1.
    """

    def __init__(self, log_colors: Tensor, mask: Tensor, skin_color: Tensor) -> None:
        weights = mask.square() + 1e-8
        hair_color = (log_colors * weights).sum(dim=(0, 2, 3)) / weights.sum()
        deviations = -skin_color.flatten().diff() - skin_color.new_tensor(_SKIN_CHROMA)
        cast = (deviations - _CHROMA_TOLERANCE).clamp(min=0)
        self._tint = (torch.stack([cast[0], 0 * cast[0], -cast[1]]) * 0.8).exp()[:, None, None]
        self._tint /= self._tint.mean()
        self.plausibility = apply_smoothstep((-hair_color.diff()).amin(), -0.25, -0.12)
        white = convert_from_log(log_colors.mean(dim=1).flatten()[::7].quantile(0.98))
        hair_level = convert_from_log(hair_color.mean()).clamp(min=0.07)
        self._highlight = (_HIGHLIGHT_LEVEL * white).maximum(1.4 * hair_level)
        gray_level = (_GRAY_LEVEL * white).maximum(hair_level)
        odds_ratio = (self._highlight / hair_level - 1) / (self._highlight / gray_level - 1)
        self._odds_ratio = odds_ratio.clamp(max=_MAX_ODDS_RATIO)

    def gray_hair(self, pixels: Tensor, amounts: Tensor) -> Tensor:
        """Gray `(1, 3, H, W)` `pixels` in [0, 1] by `(1, 1, H, W)` `amounts`."""
        intensity = pixels.mean(dim=1, keepdim=True)
        fraction = (intensity / self._highlight).clamp(0, 1)
        lifted = self._odds_ratio * fraction / (1 + (self._odds_ratio - 1) * fraction)
        gray = (intensity + (lifted - fraction) * self._highlight) * self._tint
        return pixels.lerp(gray + 0.15 * (pixels - intensity), amounts)
