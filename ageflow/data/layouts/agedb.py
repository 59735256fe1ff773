"""The layout of AgeDB."""

from ageflow.data.layouts.base import LAYOUTS, FileNameLayout


@LAYOUTS.register("agedb")
class AgeDBLayout(FileNameLayout):
    """Serial number, subject, age and gender."""

    title = "AgeDB"
    example = "12_MariaCallas_35_f.jpg"
    pattern = r"\d+_(?P<subject>.+)_(?P<age>\d{1,3})_(?P<gender>[fm])"
