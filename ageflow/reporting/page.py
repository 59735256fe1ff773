"""An HTML builder that escapes all text and embeds all images."""

import base64
import html
import io
import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

from PIL import Image

from ageflow.errors import escape_control_characters
from ageflow.reporting.plots import Plot
from ageflow.utils.files import check_file_signature, write_atomically

_SIGNATURE = "ageflow report"


class Page:
    """Collects the page at `path`, and its plots as PDF and SVG files in `plot_directory`."""

    def __init__(self, path: Path) -> None:
        self.path, self.plot_directory = path, path.with_name(f"{path.stem}-plots")
        self._fragments: list[str] = []
        self._files: dict[Path, bytes] = {}

    def add_text(self, tag: str, text: str) -> None:
        """Add `text` in an element of type `tag`."""
        self._fragments.append(f"<{tag}>{_escape_html(text)}</{tag}>")

    def add_table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Add a table with one cell in each of `rows` for each of `headings`."""
        lines = [("th", headings), *(("td", row) for row in rows)]
        cells = ("".join(f"<{tag}>{_escape_html(c)}</{tag}>" for c in row) for tag, row in lines)
        self._fragments += ["<div><table>", *(f"<tr>{row}</tr>" for row in cells), "</table></div>"]

    def add_portraits(self, portraits: Iterable[tuple[Image.Image, str]]) -> None:
        """Add `(image, caption)` pairs."""
        self._add_gallery("faces", "jpeg", ((_encode_jpeg(x), caption) for x, caption in portraits))

    def add_plots(self, plots: Iterable[Plot], prefix: str) -> None:
        """Add `plots`, whose file names start with `prefix`."""
        images = ((self._export_plot(plot, prefix), plot.caption) for plot in plots)
        self._add_gallery("plots", "svg+xml", images)

    def write_files(self) -> None:
        """Write the page and its plots, or nothing if that would replace another program's file."""
        template = files("ageflow.reporting").joinpath("report.html").read_text("utf-8")
        content = template.replace("<!-- content -->", "\n".join(self._fragments))
        self._files[self.path] = content.encode()
        for path in self._files:
            check_file_signature(path, _SIGNATURE.encode(), "part of a report")
        for path, data in self._files.items():
            write_atomically(path, data)

    def _add_gallery(
        self, css_class: str, mime_subtype: str, images: Iterable[tuple[bytes, str]]
    ) -> None:
        figures = (
            f'<figure><img alt="{_escape_html(caption)}" '
            f'src="data:image/{mime_subtype};base64,{base64.b64encode(data).decode()}">'
            f"<figcaption>{_escape_html(caption)}</figcaption></figure>"
            for data, caption in images
        )
        self._fragments += [f'<div class="{css_class}">', *figures, "</div>"]

    def _export_plot(self, plot: Plot, prefix: str) -> bytes:
        """Queue the plot's files under an unused name, and return the SVG."""
        stem = re.sub(r"[^a-z\d_]+", "-", f"{prefix[:60]} {plot.name[:80]}".lower()).strip("-")
        while self.plot_directory / f"{stem}.svg" in self._files:
            stem += "_"
        for file_format in ("pdf", "svg"):
            buffer = io.BytesIO()
            plot.figure.savefig(buffer, format=file_format, metadata={"Creator": _SIGNATURE})
            self._files[self.plot_directory / f"{stem}.{file_format}"] = buffer.getvalue()
        return buffer.getvalue()


def _encode_jpeg(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return buffer.getvalue()


def _escape_html(value: object) -> str:
    return html.escape(escape_control_characters(str(value)))
