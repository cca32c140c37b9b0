"""A self-contained HTML report of one or more results."""

import base64
import io
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from hwnoise.core.errors import InputError
from hwnoise.plotting.labels import strip_mathtext
from hwnoise.plotting.saving import build_screen_figure
from hwnoise.report.describe import describe_run
from hwnoise.runfile.log import get_versions
from hwnoise.runfile.result import Result
from hwnoise.runfile.storage import create_file_atomically, validate_suffix
from hwnoise.runfile.tables import Table, escape_html

_DOTS_PER_INCH = 170
_CSS_PIXELS_PER_INCH = 110


def write_report(
    results: Result | Sequence[Result],
    path: str | PathLike[str],
    title: str | None = None,
    *,
    intro: str = "",
    tables: Sequence[Table] = (),
    headings: Sequence[str] | None = None,
    figures: Sequence[Figure] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the report: `intro` and `tables` first, then a section for each result under its heading.

    `figures` are those of `build_report_figure` for each result, if the caller already has them.
    """
    runs = [results] if isinstance(results, Result) else list(results)
    if not runs:
        raise InputError("results must hold at least one result.")
    headings = [_format_heading(run) for run in runs] if headings is None else headings
    title = title or (headings[0] if len(runs) == 1 else f"{len(runs)} runs")
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = jinja2.Template(
        source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    output_path = validate_suffix(path, "html", "htm")
    with create_file_atomically(output_path, overwrite) as temporary_path:
        images = map(_render_figure, figures or map(build_report_figure, runs))
        sections = [
            {"heading": heading, "result": run, "figure": image, "details": describe_run(run)}
            for heading, run, image in zip(headings, runs, images, strict=True)
        ]
        content = {"title": title, "intro": intro, "tables": tables, "sections": sections}
        page = template.render(content, escape_html=escape_html, version=get_versions()["hwnoise"])
        temporary_path.write_text(page, encoding="utf-8", errors="replace")
    return output_path


def _format_heading(result: Result) -> str:
    kind = " of ".join(filter(None, (result.kind, result.settings.get("experiment"))))
    kind = re.sub(r"\b[Ee]sn\b", "ESN", re.sub("[_-]", " ", kind).capitalize())
    return f"{kind} on {Path(result.record.device['name']).name}"


def build_report_figure(result: Result) -> Figure:
    return build_screen_figure(result, _DOTS_PER_INCH)


def _render_figure(figure: Figure) -> dict[str, object]:
    """Render `figure` as a PNG, whose size does not grow with the number of points."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=_DOTS_PER_INCH)
    width, height = (round(inches * _CSS_PIXELS_PER_INCH) for inches in figure.get_size_inches())
    captions = (ax.get_title() or ax.get_ylabel() for ax in figure.axes)
    alt = "Figure: " + " ".join(strip_mathtext("; ".join(filter(None, captions))).split())
    return {"data": base64.b64encode(image.getvalue()).decode(), "width": width, "height": height, "alt": alt}
