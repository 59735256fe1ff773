"""dlib's image data set XML, as imglab writes it. Its coordinates are integers.

dlib ignores the EXIF orientation, and neither escapes nor unescapes attribute values.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ageflow.data.formats.record import LandmarkRecord
from ageflow.errors import AgeflowError

_NAME = "ageflow landmarks"
# ageflow 0.1 wrote this name, and upright coordinates.
_UPRIGHT_NAME = "ageflow"


def parse_records(text: str) -> list[LandmarkRecord]:
    """Parse the file content `text`."""
    try:
        # From text, the parser ignores the declared ISO-8859-1, as dlib itself does.
        dataset = ElementTree.fromstring(text.lstrip().replace("&", "&amp;"))
    except (ElementTree.ParseError, ValueError) as error:
        raise AgeflowError(f"is not XML: {error}") from error
    if dataset.tag != "dataset":
        raise AgeflowError(f"is not dlib's XML: its root is <{dataset.tag}>, not <dataset>")
    ignores_exif = dataset.findtext("name") != _UPRIGHT_NAME
    return [
        replace(_parse_record(image, box, f"image {number}"), ignores_exif=ignores_exif)
        for number, image in enumerate(dataset.iterfind("images/image"), start=1)
        for box in image.iterfind("box[part]")
        if box.get("ignore", "0").strip().lower() in {"0", "false"}
    ]


def _parse_record(image: Element, box: Element, location: str) -> LandmarkRecord:
    name, parts = image.get("file"), box.findall("part")
    labels: dict[str, str] = {
        key: box.attrib[key] for key in ("age", "gender") if key in box.attrib
    }
    try:
        points_by_name = {
            _get_sort_key(p.attrib["name"]): [float(p.attrib[xy]) for xy in "xy"] for p in parts
        }
        width, height = (int(image.get(side, 0)) for side in ("width", "height"))
    except KeyError, ValueError:
        return LandmarkRecord(
            [], name, location, error="each part needs a name, and numbers for x and y"
        )
    if len(points_by_name) < len(parts):
        return LandmarkRecord([], name, location, error="two parts of one box have the same name")
    size = (width, height) if width and height else None
    return LandmarkRecord(
        [points_by_name[key] for key in sorted(points_by_name)], name, location, size, labels=labels
    )


def _get_sort_key(name: str) -> str:
    """Zero-pad the numbers in `name`, so that 9 sorts before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name.strip())


def format_records(records: Sequence[LandmarkRecord]) -> str:
    """Return the file content for `records`."""
    dataset = Element("dataset")
    SubElement(dataset, "name").text = _NAME
    images, image_elements = SubElement(dataset, "images"), {}
    for record in records:
        if not (record.size and record.image):
            raise AgeflowError("this format needs each face's image")
        if record.image not in image_elements:
            width, height = map(str, record.size)
            image = SubElement(images, "image", file=record.image, width=width, height=height)
            image_elements[record.image] = image
        xs, ys = ([round(point[axis]) for point in record.points] for axis in (0, 1))
        bounds = {"top": min(ys), "left": min(xs)}
        bounds |= {"width": max(xs) - min(xs) + 1, "height": max(ys) - min(ys) + 1}
        box = SubElement(
            image_elements[record.image], "box", {k: str(v) for k, v in bounds.items()}
        )
        # dlib orders parts by their names as text.
        digits = max(len(str(len(xs) - 1)), 2)
        for index, (x, y) in enumerate(zip(xs, ys, strict=True)):
            SubElement(box, "part", name=f"{index:0{digits}}", x=str(x), y=str(y))
    ElementTree.indent(dataset)
    # `<`, `>` and `"` stay escaped: dlib cannot parse them in a file name either way.
    text = ElementTree.tostring(dataset, "unicode").replace("&amp;", "&")
    return f"<?xml version='1.0' encoding='UTF-8'?>\n{text}\n"
