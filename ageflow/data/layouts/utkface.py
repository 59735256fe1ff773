"""The layout of UTKFace."""

from typing import ClassVar

from ageflow.data.layouts.base import LAYOUTS, FileNameLayout


@LAYOUTS.register("utkface")
class UTKFaceLayout(FileNameLayout):
    """Age, gender, race and timestamp. The aligned crops add `.chip.jpg`."""

    title = "UTKFace"
    example = "25_0_1_20170116220224657.jpg: age, gender, race and time"
    pattern = r"(?P<age>\d{1,3})_(?P<gender>[01])_(?P<race>[0-4])_\d{14,20} ?(\.?jpg)?(\.chip)?"
    gender_codes: ClassVar = {"0": "male", "1": "female"}
