"""The layout of MORPH."""

from ageflow.data.layouts.base import LAYOUTS, FileNameLayout


@LAYOUTS.register("morph")
class MorphLayout(FileNameLayout):
    """Subject, image number, gender and age."""

    title = "MORPH"
    example = "074598_2M37.jpg"
    pattern = r"(?P<subject>\d{5,6})_\d{1,2}(?P<gender>[FM])(?P<age>\d{2})"
