"""Changing the age and gender of a face along a model's trajectory, or the shipped one."""

from collections.abc import Callable

import torch

from ageflow.appearance.filters import apply_smoothstep, blur_images
from ageflow.appearance.frame import normalize_shape
from ageflow.errors import AgeflowError
from ageflow.model.face_model import FaceModel
from ageflow.rendering.canvas import Amounts, FaceCanvas, FaceChange
from ageflow.rendering.located_face import LocatedFace
from ageflow.rendering.portrait_editor import PortraitEditor, Traits, has_shipped_scheme
from ageflow.rendering.renderer import AppearanceRenderer

type TraitRenderer = Callable[[Traits, Traits, Amounts], LocatedFace]

_SHIPPED_AGE_RANGE = (0, 90)
_CANVAS_FRAME_SIZE, _FEATHER_FRACTION, _MAX_CONTRAST = 320, 0.04, 0.3


class TrajectoryEditor:
    """Draws with the trajectory that `model` learned, if it has one that varies with `label`.

    Otherwise it draws with the shipped prototypes. They need FG-NET's landmark scheme, and for a
    model in that scheme they also supply wrinkles and hair.

    Attributes:
        age_range: The youngest and the oldest age that can be drawn.
        is_shipped: Whether shape and color come from the shipped prototypes.
    """

    def __init__(self, model: FaceModel, label: str) -> None:
        self._device = model.front_end.reference.device
        self._has_shipped_scheme = has_shipped_scheme(model.front_end.reference)
        self._renderer: AppearanceRenderer | None = None
        self.age_range: tuple[float, float] = _SHIPPED_AGE_RANGE
        own = model.population
        if (
            own is not None
            and len(own.ages)
            and (label == "age" or not torch.allclose(own.paths[0], own.paths[1], atol=1e-4))
        ):
            self._renderer = AppearanceRenderer(model)
            self.age_range = float(own.ages[0]), float(own.ages[-1])
        elif not self._has_shipped_scheme:
            raise AgeflowError(
                f"the model cannot draw a change of {label}: train it with appearance=sam or aam "
                f"on faces that vary in {'age' if label == 'age' else 'age and gender'}"
            )
        self.is_shipped = self._renderer is None

    def create_renderer(self, face: LocatedFace) -> TraitRenderer:
        """Return a function of source traits, target traits and amounts that changes `face`."""
        portrait = PortraitEditor(face, self._device) if self._has_shipped_scheme else None
        if (renderer := self._renderer) is None:
            assert portrait is not None
            return portrait.render_traits

        def render_traits(source: Traits, target: Traits, amounts: Amounts) -> LocatedFace:
            textured = face
            if portrait:
                textured = portrait.render_traits(source, target, Amounts(0, 0, amounts.texture))
            return _apply_trajectory(renderer, textured, source, target, amounts)

        return render_traits


def _apply_trajectory(
    renderer: AppearanceRenderer,
    face: LocatedFace,
    source: Traits,
    target: Traits,
    amounts: Amounts,
) -> LocatedFace:
    reference, inside = renderer.front_end.reference, renderer.front_end.warp.inside.float()
    (start_shape, start_texture), (end_shape, end_texture) = (
        renderer.unflatten_faces(renderer.population(torch.tensor([age]), p_male))
        for age, p_male in (source, target)
    )
    canvas = FaceCanvas(face, normalize_shape(reference), _CANVAS_FRAME_SIZE)
    # The padding lets the mask fall to zero where the mesh touches the edge of its frame.
    margin = len(inside) // 4
    padded = torch.nn.functional.pad(inside, (margin,) * 4)
    feathered = apply_smoothstep(blur_images(padded, _FEATHER_FRACTION * len(inside)), 0.6, 0.98)
    mask = canvas.project_frames(feathered[None, None], len(padded) / len(inside) / 2)
    # Textures have unit variance, so the face's own contrast scales their difference.
    contrast = canvas.colors.mean(dim=1, keepdim=True)[mask > 0].std().clamp(max=_MAX_CONTRAST)
    color = (
        amounts.color * contrast * mask * canvas.project_frames(end_texture - start_texture, 0.5)
    )
    size = (reference.amax(dim=0) - reference.amin(dim=0)).max()
    shape = amounts.shape * (end_shape - start_shape)[0] / size
    return canvas.render_change(
        FaceChange(shape, color.expand(-1, 3, -1, -1), torch.ones_like(mask))
    )
