"""What ages, transforms and morphs share: one face, rendered at each of several steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from PIL import Image
from torch.nn.functional import interpolate

from ageflow.errors import AgeflowError
from ageflow.rendering.images import tile_images
from ageflow.rendering.located_face import LocatedFace

# An age, a percentage, or a percentage each for shape, color and texture.
type Step = tuple[float, ...]
type StepRenderer = Callable[[Step], LocatedFace]
type StimulusSettings = dict[str, str | float]

MAX_STEPS, _MAX_STRIP_STEPS, _FRAME_COUNT = 1001, 32, 20
_MAX_PREVIEW_SIZE = 1024


class Continuum(ABC):
    """A parameterized change of a face, and the `steps` at which to render it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        if not 0 < len(steps) <= MAX_STEPS:
            raise AgeflowError(f"give 1 to {MAX_STEPS} steps, got {len(steps)}")
        self.steps = list(steps)

    @abstractmethod
    def create_renderer(self, face: LocatedFace) -> StepRenderer:
        """Analyze `face` once, and return a function that renders it at a step."""

    @abstractmethod
    def describe_step(self, face: LocatedFace, step: Step) -> StimulusSettings:
        """Return the columns that record how `face` is rendered at `step`."""

    def get_identity_step(self, face: LocatedFace) -> Step:
        """Return the step that leaves `face` unchanged."""
        return (0,) * len(self.steps[0])

    def format_step(self, step: Step) -> str:
        """Format `step` for a caption or a file name."""
        return "_".join(f"{value:g}" for value in (step if len(set(step)) > 1 else step[:1]))

    def render_image(self, face: LocatedFace) -> Image.Image:
        """Render `face` at the first step, at full size."""
        return self.create_renderer(face)(self.steps[0]).photo

    def render_strip(self, face: LocatedFace) -> Image.Image:
        """Render `face` at every step, side by side with captions."""
        if len(self.steps) > _MAX_STRIP_STEPS:
            raise AgeflowError(
                f"a strip holds at most {_MAX_STRIP_STEPS} steps, got {len(self.steps)}: "
                "write them to a directory"
            )
        render = self.create_renderer(face.downscale_photo(_MAX_PREVIEW_SIZE))
        images = [render(step).photo for step in self.steps]
        return tile_images([images], list(map(self.format_step, self.steps)))

    def render_frames(self, face: LocatedFace) -> list[Image.Image]:
        """Render a loop through the steps and back. A single step starts from the photo."""
        render = self.create_renderer(face.downscale_photo(_MAX_PREVIEW_SIZE))
        keyframes = [self.get_identity_step(face)] * (len(self.steps) == 1) + self.steps
        values = torch.tensor(keyframes, dtype=torch.float64).T[None]
        steps = interpolate(values, _FRAME_COUNT, mode="linear", align_corners=True)[0].T
        frames = [render(tuple(step)).photo for step in steps.tolist()]
        return frames + frames[-2:0:-1]
