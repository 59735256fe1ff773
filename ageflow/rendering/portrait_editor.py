"""Changing the age and gender of a face with the shipped prototypes."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ageflow.appearance import regions
from ageflow.appearance.filters import apply_smoothstep, blur_images, blur_masked, resize_to_photo
from ageflow.appearance.prototypes import AgePrototypes, Prototype
from ageflow.geometry.landmark_checks import find_scheme_mismatches
from ageflow.model.storage import SHIPPED
from ageflow.rendering.canvas import Amounts, FaceCanvas, FaceChange
from ageflow.rendering.hair import HairToner, compute_texture_energy, segment_hair
from ageflow.rendering.located_face import LocatedFace
from ageflow.utils.device import CPU

SHIPPED_PROTOTYPES = SHIPPED.with_stem("shipped_appearance_prototypes")
# Luminance, red minus green and green minus blue, and the least contrast of a feature in each.
_OPPONENT_AXES = ((1 / 3, 1 / 3, 1 / 3), (1, -1, 0), (0, 1, -1))
_FEATURE_CONTRASTS = (0.2, 0.04, 0.04)
# More texture comes from the wrinkles. A larger gain would only sharpen pores and noise.
_MIN_GAIN, _MAX_GAIN, _MAX_NECK_GAIN = 0.35, 1.1, 1.3
_MAX_NECK_WRINKLE = 0.04
# The ages at which each change starts, and at which it is complete.
_GRAYING_AGES, _BEARD_LOSS_AGES, _CHILDHOOD_AGES = (35, 75), (20, 12), (24, 6)
_CHILD_SMOOTHING, _CHILD_NECK_NARROWING, _JAW_SHADOW = 0.4, 0.16, 0.2


class Traits(NamedTuple):
    """A point on the age trajectory."""

    age: float
    p_male: float


@cache
def load_shipped_prototypes(device: torch.device) -> AgePrototypes:
    """Return the prototypes that come with ageflow, on `device`."""
    return AgePrototypes.load_file(SHIPPED_PROTOTYPES).to(device)


def has_shipped_scheme(shape: Tensor) -> bool:
    """Return whether the `(L, 2)` `shape` has the landmarks of the shipped prototypes."""
    reference = load_shipped_prototypes(CPU).reference
    return not find_scheme_mismatches([shape.float().cpu()], reference, "")


class PortraitEditor:
    """Changes the age and gender of `face`, with the shipped prototypes on `device`.

    Attributes:
        skin_mask: `(1, 1, h, w)` inner face, and the skin of the forehead, jaw and neck.
    """

    def __init__(self, face: LocatedFace, device: torch.device) -> None:
        self.prototypes = prototypes = load_shipped_prototypes(device)
        self.canvas = canvas = FaceCanvas(face, prototypes.reference, prototypes.wrinkles.shape[-1])
        points = canvas.points
        skin_color = regions.compute_skin_color(canvas.colors, points)
        self._colors = canvas.colors - skin_color
        self._energy = compute_texture_energy(self._colors)
        hair_mask, skin_mask = segment_hair(self._colors, self._energy, points)
        self._toner = HairToner(canvas.colors, hair_mask, skin_color)
        self._hair_mask = hair_mask * self._toner.plausibility
        self._inner_mask = regions.compute_feature_mask(points)
        self._opening_mask = regions.compute_opening_mask(points)
        self._beard_zone = regions.compute_beard_mask(points)
        self._face_mask = regions.compute_face_mask(points)
        outline = self._face_mask.maximum(regions.compute_neck_mask(points))
        # The prototypes' mouths are closed, so their line between the lips must not cover teeth.
        mouth = regions.compute_ellipse_distance(points, (0, 0.165), (0.15, 0.025))
        self.skin_mask = (outline * skin_mask).maximum(self._inner_mask) * apply_smoothstep(
            mouth, 0.9, 1.4
        )
        chroma_spread = self._colors.diff(dim=1).std(dim=(2, 3)).amax()
        self._colorfulness = apply_smoothstep(chroma_spread, 0.01, 0.03)

    def render_traits(self, source: Traits, target: Traits, amounts: Amounts) -> LocatedFace:
        """Return the face moved by `amounts` of the difference from `source` to `target`."""
        canvas, start, end = self.canvas, self.prototypes(*source), self.prototypes(*target)
        start_colors = canvas.project_frames(start.colors)
        residuals = self._colors - start_colors
        childhood = _compute_progress(source.age, target.age, _CHILDHOOD_AGES)

        # Unlike eyes, brows and lips, open skin is about as bright as the cheeks.
        is_open_skin = apply_smoothstep(start_colors.mean(dim=1, keepdim=True), -0.6, -0.25)
        is_open_skin = is_open_skin * (1 - self._opening_mask)
        gains = self._compute_gains(start, end, amounts.texture, childhood * is_open_skin)
        difference = amounts.color * (
            (end_colors := canvas.project_frames(end.colors)) - start_colors
        )
        # Hair and collars hide most foreheads and necks, so the face's change is continued there.
        continued = blur_masked(difference, self.skin_mask * self._face_mask, 14)
        difference = continued.lerp(difference, self._inner_mask)
        wrinkles = amounts.texture * is_open_skin * self._compute_wrinkles(source, target)
        color = self.skin_mask * (self._fit_to_features(difference, start_colors) + wrinkles)
        color = color + canvas.scale_bands(residuals, gains)
        detail_gain = gains[:, :1]

        beard_loss = _compute_progress(source.age, target.age, _BEARD_LOSS_AGES)
        beard_loss = (beard_loss + source.p_male - target.p_male) * amounts.texture
        if beard_loss := min(max(beard_loss, 0), 1) * canvas.face.p_male:
            shaving, mask = self._compute_shaving(end_colors, residuals)
            color = color.lerp(shaving, beard_loss * mask)
            detail_gain = detail_gain * (1 - 0.8 * beard_loss * mask)

        # A monochrome photo stays monochrome.
        color = color.mean(dim=1, keepdim=True).lerp(color, self._colorfulness)
        shape = amounts.shape * (end.shape - start.shape)
        change = FaceChange(shape, color, detail_gain, _CHILD_NECK_NARROWING * childhood)
        if graying := _compute_progress(source.age, target.age, _GRAYING_AGES):
            beard = 0.6 * canvas.face.p_male * self._find_beard()
            hair = graying * (self._hair_mask * is_open_skin.maximum(1 - self._inner_mask)).maximum(
                beard
            )
            change = change._replace(
                # Inside the outline only, where sharper strands leave no halo.
                detail_gain=detail_gain
                + 0.4 * hair * apply_smoothstep(blur_images(hair, 3) / graying, 0.6, 0.95),
                recolor=lambda x: self._toner.gray_hair(
                    x, resize_to_photo(hair, x.shape[2:]).clamp(0, 1)
                ),
            )
        return canvas.render_change(change)

    def _compute_gains(
        self, start: Prototype, end: Prototype, amount: float, childhood: Tensor
    ) -> Tensor:
        """Return the `(1, K, h, w)` factors for the bands of the face's own texture."""
        ratios = self.canvas.project_frames(amount * (end.magnitudes - start.magnitudes)).exp()
        # Children's snapshots are noisy, so their magnitudes overstate the texture of their skin.
        smoothing = 1 - _CHILD_SMOOTHING * childhood
        limits = _MAX_NECK_GAIN + (_MAX_GAIN - _MAX_NECK_GAIN) * self._face_mask
        return 1 + ((ratios * smoothing).clamp(min=_MIN_GAIN).minimum(limits) - 1) * self.skin_mask

    def _fit_to_features(self, difference: Tensor, start_colors: Tensor) -> Tensor:
        """Scale the fading of brows, eyes and lips by the contrast that this face has there.

        The plain `difference` would draw a pale outline around thin brows, and on dark skin.
        """
        axes = difference.new_tensor(_OPPONENT_AXES)
        own, usual, change = (
            torch.einsum("ij,bjhw->bihw", axes, each)
            for each in (blur_images(self._colors, 1), start_colors, difference)
        )
        floor = difference.new_tensor(_FEATURE_CONTRASTS)[:, None, None].square()
        ratios = ((own * usual + floor) / (usual.square() + floor)).clamp(0, 1.2)
        return torch.einsum(
            "ij,bjhw->bihw", axes.inverse(), change * ratios.where(change * usual < 0, 1)
        )

    def _compute_wrinkles(self, source: Traits, target: Traits) -> Tensor:
        frame = self.prototypes.compute_wrinkles(source.age, target.age, target.p_male)
        # Collars hide most old necks, and their edges must not show in the pattern.
        wrinkles = self.canvas.project_frames(frame)
        wrinkles = (_MAX_NECK_WRINKLE * (wrinkles / _MAX_NECK_WRINKLE).tanh()).lerp(
            wrinkles, self._face_mask
        )
        # Wrinkles are shadows; their bright flanks would look like sharpening.
        return wrinkles.where(wrinkles < 0, wrinkles / 2)

    def _find_beard(self) -> Tensor:
        """Return a `(1, 1, h, w)` mask of the dark, textured parts of the beard zone."""
        is_dark = apply_smoothstep(
            blur_images(self._colors.mean(dim=1, keepdim=True), 3), -0.1, -0.45
        )
        return self._beard_zone * is_dark * apply_smoothstep(self._energy, 0.012, 0.03)

    def _compute_shaving(self, end_colors: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the change that removes facial hair, and a mask of where to apply it."""
        canvas, zone, inner = self.canvas, self._beard_zone, self._inner_mask
        below_eyes = apply_smoothstep(canvas.points[..., 1], -0.27, -0.2)
        bare_skin = inner * below_eyes * (1 - zone) * (1 - self._opening_mask)
        lighting = blur_masked(residuals, bare_skin, 0.2 * canvas.resolution)
        # The prototypes average lit skin, so they lack the shadow that outlines the jaw.
        shadow = _JAW_SHADOW * (is_outside := 1 - self._face_mask)
        replacement = end_colors + lighting - shadow - self._colors
        darkness = blur_images(replacement.mean(dim=1, keepdim=True), 1)
        cheek_energy = (self._energy * bare_skin).sum() / bare_skin.sum().clamp(min=1)
        is_stubble = apply_smoothstep(self._energy / cheek_energy.clamp(min=1e-3), 1.1, 1.8)
        evidence = is_stubble * apply_smoothstep(darkness.abs(), 0.1, 0.3) * zone * inner
        is_bearded = apply_smoothstep(evidence.sum() / (zone * inner).sum().clamp(min=1), 0.04, 0.2)
        # Beyond the jaw, only stubble is replaced; not a collar or the background.
        throat = apply_smoothstep(canvas.points[..., 0].abs(), 0.36, 0.2)
        is_outer_beard = apply_smoothstep(darkness + 0.7 * throat, -0.25, 0.05)
        is_outer_beard = is_outer_beard * apply_smoothstep(blur_images(is_stubble, 4), 0.1, 0.5)
        # A neck that is lighter than the prototype's keeps its brightness.
        replacement = replacement - is_outside * blur_images(darkness, 3).clamp(max=0)
        # A little of the original remains, as skin texture.
        return replacement, zone * (0.4 * inner).maximum(
            0.88 * is_bearded * is_outer_beard.maximum(inner)
        )


def _compute_progress(source_age: float, target_age: float, ages: tuple[float, float]) -> float:
    """Return the part of a change between `ages` that lies between the source and the target."""
    source, target = apply_smoothstep(torch.tensor([source_age, target_age]), *ages).tolist()
    return float(max(target - source, 0))
