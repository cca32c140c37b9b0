"""The Sphinx extension that adds what plain Markdown lacks: navigation, API pages and rendered equations."""

import annotationlib
import functools
import inspect
import re
import shutil
from pathlib import Path
from typing import Any

from api_reference import list_entries, render_entry, render_index
from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx

_API_DIRECTORY = "docs/reference/api"


def _write_api_pages(app: Sphinx) -> None:
    directory = Path(app.srcdir, _API_DIRECTORY)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for name, item in list_entries().items():
        (directory / f"{name}.rst").write_text(render_entry(name, item), "utf-8")


def _build_toctree(markdown: str, caption: str | None = None) -> str:
    """Return a hidden table of contents with the page that starts each table row or list item."""
    targets = re.findall(r"^[|-] \[[^]]*\]\(([^)#]+)\)", markdown, re.M)
    options = [":hidden:", *([f":caption: {caption}"] if caption else [])]
    return "\n".join(["", "```{toctree}", *options, "", *targets, "```", ""]) if targets else ""


def _add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    if name == "docs/reference/api":
        source[0] = render_index(lambda name, _: f"api/{name}.rst")
        source[0] = source[0].replace("\n## ", _build_toctree(source[0]) + "\n## ", 1)
    elif name == app.config.root_doc:
        sections = re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", source[0], re.M | re.S)
        toctrees = "".join(_build_toctree(body, title) for title, body in sections)
        source[0] = source[0].replace("\n## ", toctrees + "\n## ", 1)


def _write_mathml(translator: Any, node: nodes.Element) -> None:
    """Browsers render MathML themselves, so equations also appear on a computer without a network."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    translator.body.append(convert(node.astext(), display=display))
    raise nodes.SkipNode


@functools.cache
def _list_class_variables() -> set[str]:
    classes = {base for item in list_entries().values() if inspect.isclass(item) for base in item.__mro__}
    hints = (annotationlib.get_annotations(item, format=annotationlib.Format.STRING) for item in classes)
    return {name for fields in hints for name, hint in fields.items() if hint.startswith("ClassVar")}


def _skip_subclass_hook(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Class methods and class variables are for authors of experiments, and not for users of results."""
    return True if inspect.ismethod(member) or name in _list_class_variables() else None


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", _write_api_pages)
    app.connect("autodoc-skip-member", _skip_subclass_hook)
    app.connect("source-read", _add_navigation)
    app.add_html_math_renderer("mathml", (_write_mathml, None), (_write_mathml, None))
