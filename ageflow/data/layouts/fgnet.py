"""The layout of FG-NET."""

from ageflow.data.layouts.base import LAYOUTS, FileNameLayout


@LAYOUTS.register("fgnet")
class FGNetLayout(FileNameLayout):
    """Subject, `A`, age, and a letter for further images at that age."""

    title = "FG-NET"
    example = "001A02.JPG"
    pattern = r"(?P<subject>\d+)A(?P<age>\d{1,3})[a-z]?"
