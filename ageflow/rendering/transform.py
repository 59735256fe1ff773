"""Moving a face along the difference between two prototypes."""

import math
from collections.abc import Sequence
from typing import override

import torch
from PIL import Image
from torch import Tensor

from ageflow.appearance.filters import apply_smoothstep, blur_images, blur_masked
from ageflow.appearance.frame import normalize_shape
from ageflow.appearance.prototype_fitting import fit_group_prototype
from ageflow.appearance.regions import compute_skin_likelihood
from ageflow.data.faces import Face, Gender
from ageflow.data.photos import Photo
from ageflow.errors import AgeflowError, ErrorCollector
from ageflow.geometry.landmark_checks import check_scheme
from ageflow.geometry.procrustes import compute_mean_shape
from ageflow.model.face_model import FaceModel
from ageflow.rendering.canvas import Amounts, FaceCanvas, FaceChange
from ageflow.rendering.continuum import Continuum, Step, StepRenderer, StimulusSettings
from ageflow.rendering.located_face import LocatedFace, find_sitter, verify_faces
from ageflow.rendering.portrait_editor import Traits
from ageflow.rendering.trajectory_editor import TrajectoryEditor
from ageflow.validation.images import find_scheme_errors

P_MALE_BY_GENDER = {"female": 0.0, "male": 1.0}
MAX_PERCENT = 500
# For a model without an age estimator.
_DEFAULT_AGE = 30
_MAX_GAIN = 3


class _Transform(Continuum):
    """Its `steps` are percentages of shape, color and texture."""

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__(steps)
        for percent in (value for step in steps for value in step):
            if not abs(percent) <= MAX_PERCENT:
                raise AgeflowError(
                    f"a percentage must be from {-MAX_PERCENT} to {MAX_PERCENT}, got {percent:g}"
                )

    @override
    def describe_step(self, face: LocatedFace, step: Step) -> StimulusSettings:
        return {f"{name}_percent": value for name, value in zip(Amounts._fields, step, strict=True)}


class GenderTransform(_Transform):
    """From the `source` gender's prototype to the `target`'s, at each face's own age."""

    def __init__(self, model: FaceModel, source: str, target: str, steps: Sequence[Step]) -> None:
        super().__init__(steps)
        if {source, target} != P_MALE_BY_GENDER.keys():
            raise AgeflowError(f"the prototypes must be female and male, got {source} and {target}")
        self._editor, self._genders = TrajectoryEditor(model, "gender"), (source, target)

    @override
    def create_renderer(self, face: LocatedFace) -> StepRenderer:
        render, age = self._editor.create_renderer(face), self._get_age(face)
        source, target = (Traits(age, P_MALE_BY_GENDER[gender]) for gender in self._genders)
        return lambda step: render(source, target, _convert_to_amounts(step))

    @override
    def describe_step(self, face: LocatedFace, step: Step) -> StimulusSettings:
        return super().describe_step(face, step) | {"source_age": round(self._get_age(face), 2)}

    @staticmethod
    def _get_age(face: LocatedFace) -> float:
        return _DEFAULT_AGE if math.isnan(face.age) else face.age


class GroupTransform(_Transform):
    """From the prototype of the `source` faces to that of the `target` faces, in any scheme."""

    def __init__(
        self,
        source: Sequence[Face],
        target: Sequence[Face],
        steps: Sequence[Step],
        device: torch.device,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(steps)
        if not source or not target:
            raise AgeflowError("each prototype needs at least one face")
        with ErrorCollector() as errors:
            errors.messages += find_scheme_errors(faces := [*source, *target]).values()
        mean_shape = compute_mean_shape(torch.stack([face.landmarks for face in faces]))
        self._reference = normalize_shape(mean_shape).float().to(device)
        self._start, self._end = (
            fit_group_prototype(group, self._reference, batch_size) for group in (source, target)
        )

    @override
    def create_renderer(self, face: LocatedFace) -> StepRenderer:
        check_scheme(face.landmarks, self._reference.cpu(), "the prototypes")
        canvas = FaceCanvas(face, self._reference, self._start.colors.shape[-1])
        start, end = (
            canvas.project_frames(self._start.colors),
            canvas.project_frames(self._end.colors),
        )
        mask, start_mask, end_mask = (_find_face(canvas, c) for c in (canvas.colors, start, end))
        # Where a group has hair or clothes, its difference is continued from the skin nearby.
        is_shared = apply_smoothstep(blur_images(start_mask * end_mask, 4), 0.6, 1)
        continued = blur_masked(end - start, is_shared + 1e-3, 0.1 * canvas.resolution)
        difference = mask * continued.lerp(end - start, is_shared)
        # Scaling the bands across the face's outline would leave a halo.
        interior = apply_smoothstep(blur_images(mask * is_shared, 0.02 * canvas.resolution), 0.8, 1)
        log_ratios = interior * canvas.project_frames(self._end.magnitudes - self._start.magnitudes)

        def render_step(step: Step) -> LocatedFace:
            amounts = _convert_to_amounts(step)
            gains = (amounts.texture * log_ratios).exp().clamp(max=_MAX_GAIN)
            color = amounts.color * difference + canvas.scale_bands(canvas.colors - start, gains)
            shape = amounts.shape * (self._end.shape - self._start.shape)
            return canvas.render_change(FaceChange(shape, color, gains[:, :1]))

        return render_step


def _convert_to_amounts(step: Step) -> Amounts:
    return Amounts(*(percent / 100 for percent in step))


def _find_face(canvas: FaceCanvas, log_colors: Tensor) -> Tensor:
    """Return a `(1, 1, h, w)` mask of the skin in `log_colors`, and the features within it."""
    # Unlike their bounding box, the landmarks' median and spread are alike in all schemes.
    center = canvas.reference.median(dim=0).values
    radius = float((canvas.reference - center).norm(dim=1).median())
    distances = (canvas.points - center).norm(dim=-1) / radius
    inner = apply_smoothstep(distances, 1.2, 0.9)
    skin_color = (log_colors * inner).sum(dim=(2, 3), keepdim=True) / inner.sum().clamp(min=1e-6)
    skin = compute_skin_likelihood(colors := log_colors - skin_color, 0.3)
    # A pale background is within the tolerance of pale skin, but closer to its own color.
    above = (distances > 3.5) & (canvas.points[..., 1] < center[1])
    if above.any():
        background = colors[..., above].median(dim=-1).values[..., None, None]
        colors = blur_images(colors, 1)
        margin = _compute_color_distance(colors - background) - _compute_color_distance(colors)
        skin = skin * apply_smoothstep(margin, -0.05, 0.05)
    skin = skin.maximum(inner)
    enclosed = apply_smoothstep(blur_images(skin, 0.4 * radius * canvas.resolution), 0.6, 0.8)
    eroded = apply_smoothstep(blur_images(skin.maximum(enclosed), 2), 0.4, 0.95)
    return eroded * apply_smoothstep(distances, 4.5, 3)


def _compute_color_distance(differences: Tensor) -> Tensor:
    """Return `(1, 1, h, w)` norms of log color `differences`, in which shading counts little."""
    brightness = differences.mean(dim=1, keepdim=True)
    return (differences - 0.9 * brightness).square().sum(dim=1, keepdim=True).sqrt()


def transform(
    model: FaceModel,
    photo: Photo | LocatedFace,
    source: Gender | Sequence[Face],
    target: Gender | Sequence[Face],
    *,
    shape: float = 50,
    color: float = 50,
    texture: float = 50,
) -> Image.Image:
    """Return `photo` at full size, with its face moved along `target` minus `source`.

    Args:
        source: `female` or `male` for the model's prototype, or faces to average.
        target: The other gender, or other faces.
        shape: The percentage of the difference in shape, as `color` and `texture` are in theirs.
    """
    steps = [(shape, color, texture)]
    continuum: Continuum
    if isinstance(source, str) and isinstance(target, str):
        continuum = GenderTransform(model, source, target, steps)
    elif isinstance(source, str) or isinstance(target, str):
        raise AgeflowError("source and target must both be genders, or both be lists of faces")
    else:
        verify_faces([*source, *target])
        continuum = GroupTransform(source, target, steps, model.front_end.reference.device)
    return continuum.render_image(find_sitter(model, photo))
