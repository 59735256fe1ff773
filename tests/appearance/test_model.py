import pytest
import torch

from ageflow.appearance.front_end import FrontEnd, ShapeTexture
from ageflow.appearance.model import APPEARANCES
from ageflow.errors import AgeflowError


@pytest.mark.parametrize("kind", ["aam", "sam"])
def test_appearance_model_reconstructs_faces_at_full_rank(kind):
    faces = ShapeTexture(torch.randn(50, 4).double() / 100, torch.randn(50, 5).double())
    model = APPEARANCES[kind](shape_components=4, texture_components=5, components=9)
    model.fit(faces, torch.randn(50))
    torch.testing.assert_close(model.decode(model(faces)), faces, atol=1e-5, rtol=0)


def test_appearance_model_balances_shape_and_texture_variance():
    faces = ShapeTexture(torch.randn(50, 4).double() / 100, torch.randn(50, 5).double())
    model = APPEARANCES["aam"](shape_components=4, texture_components=5, components=9).fit(faces)
    torch.testing.assert_close(model(faces).var(0).sum(), 2 * faces.textures.var(0).sum())


def test_appearance_model_reports_maximum_component_count():
    model = APPEARANCES["sam"](shape_components=8, texture_components=8, components=13)
    with pytest.raises(
        AgeflowError, match="6 distinct training photos support at most 5 components"
    ):
        model.fit(ShapeTexture(torch.randn(6, 20), torch.randn(6, 90)), torch.randn(6))


@pytest.mark.parametrize("kind", ["aam", "sam"])
def test_appearance_model_counts_copies_once(kind):
    model = APPEARANCES[kind](shape_components=8, texture_components=8, components=5)
    faces = ShapeTexture(torch.randn(2, 20).repeat(10, 1), torch.randn(2, 900).repeat(10, 1))
    with pytest.raises(AgeflowError, match=r"2 distinct training photos support at most 1 comp"):
        model.fit(faces, torch.tensor([20.0, 40.0]).repeat(10))


def test_front_end_is_invariant_to_lighting_and_translation():
    landmarks = torch.rand(1, 12, 2).double() * 20 + 5
    front_end, image = FrontEnd(size=24).fit(landmarks), torch.rand(1, 3, 30, 30).double()
    changed = torch.nn.functional.pad(0.4 * image + 0.3, (7, 0, 3, 0))
    actual = front_end(changed, landmarks + torch.tensor([7, 3]))
    torch.testing.assert_close(actual, front_end(image, landmarks), atol=1e-4, rtol=0)
