"""Age progression and regression of the face in an image."""

import math
from collections.abc import Sequence
from typing import override

from PIL import Image

from ageflow.data.photos import Photo
from ageflow.errors import AgeflowError
from ageflow.model.face_model import FaceModel
from ageflow.rendering.canvas import Amounts
from ageflow.rendering.continuum import Continuum, Step, StepRenderer, StimulusSettings
from ageflow.rendering.located_face import LocatedFace, find_sitter
from ageflow.rendering.portrait_editor import Traits
from ageflow.rendering.trajectory_editor import TrajectoryEditor

# The shipped prototypes understate the change: their landmarks were found by a landmarker, which
# regresses to the mean shape, and some of their age labels are estimates.
_SHIPPED_AMOUNTS = Amounts(shape=1.5, color=1.2)


class AgeContinuum(Continuum):
    """A face at each of `ages`, starting from its own `age` and following its `p_male`."""

    def __init__(self, model: FaceModel, ages: Sequence[float]) -> None:
        super().__init__([(age,) for age in ages])
        self._editor = TrajectoryEditor(model, "age")

    def check_ages(self, source_age: float | None = None) -> None:
        """Reject the steps that are outside the trajectory, unless it is towards `source_age`."""
        first, last = self._editor.age_range
        bounds = first, last, first if source_age is None else source_age
        for (age,) in self.steps:
            if not min(bounds) <= age <= max(bounds):
                raise AgeflowError(f"the model draws ages from {first:g} to {last:g}, got {age:g}")

    @override
    def create_renderer(self, face: LocatedFace) -> StepRenderer:
        if math.isnan(face.age):
            raise AgeflowError("the model has no age estimator: give the face's age with --from")
        self.check_ages(face.age)
        render, source = self._editor.create_renderer(face), Traits(face.age, face.p_male)
        amounts = _SHIPPED_AMOUNTS if self._editor.is_shipped else Amounts()
        return lambda step: render(source, Traits(step[0], face.p_male), amounts)

    @override
    def describe_step(self, face: LocatedFace, step: Step) -> StimulusSettings:
        return {"age": step[0], "source_age": round(face.age, 2), "p_male": round(face.p_male, 3)}

    @override
    def get_identity_step(self, face: LocatedFace) -> Step:
        return (face.age,)


def aged(model: FaceModel, photo: Photo | LocatedFace, age: float) -> Image.Image:
    """Return `photo` at full size, with its face moved from its estimated age to `age`."""
    return AgeContinuum(model, [age]).render_image(find_sitter(model, photo))


def aged_strip(model: FaceModel, photo: Photo | LocatedFace, ages: Sequence[float]) -> Image.Image:
    """Return `photo` at each of `ages`, side by side."""
    return AgeContinuum(model, ages).render_strip(find_sitter(model, photo))


def aged_frames(
    model: FaceModel, photo: Photo | LocatedFace, ages: Sequence[float]
) -> list[Image.Image]:
    """Return a loop through `ages` and back. A single age is reached from the face's own."""
    return AgeContinuum(model, ages).render_frames(find_sitter(model, photo))
