"""The pictures of `ageflow render`, as functions that return PIL images.

A `photo` is anything that `predict` takes. To give its landmarks, or to choose a face, pass what
`find_sitter` returns. For landmarks in another scheme than the model's, pass a `LocatedFace`.
"""

from ageflow.rendering.ageing import aged, aged_frames, aged_strip
from ageflow.rendering.average import average
from ageflow.rendering.evidence import evidence
from ageflow.rendering.figures import modes, reconstruction
from ageflow.rendering.images import save
from ageflow.rendering.located_face import LocatedFace, find_sitter
from ageflow.rendering.morph import morph
from ageflow.rendering.transform import transform

__all__ = [
    "LocatedFace",
    "aged",
    "aged_frames",
    "aged_strip",
    "average",
    "evidence",
    "find_sitter",
    "modes",
    "morph",
    "reconstruction",
    "save",
    "transform",
]
