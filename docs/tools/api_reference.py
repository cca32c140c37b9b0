"""The index of the Python API, and the autodoc page of each of its entries."""

import inspect
import pkgutil
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from markdown_tables import escape_text, format_table

import hwnoise
import hwnoise.pytorch
from hwnoise.core.entry_points import list_entry_points, load_entry_point

_INTRODUCTION = """\
# Python API

After `import hwnoise as hw`, every function below is `hw.NAME`, except those of `hwnoise.pytorch`. The
classes of devices and results are returned by these functions, so you need not import them.
`help(hw.NAME)` shows the parameters, the result, the errors and an example."""
_TOPICS = {
    "Devices and benches": ("workflows.devices", "device", "drivers"),
    "Calibration and twins": ("calibration", "workflows.comparison"),
    "Reservoirs and tasks": ("experiments.esn", "device.reservoir"),
    "Recordings": ("experiments.recordings", "calibration.recordings"),
    "Weights and crossbars": ("experiments.weights", "inference", "device.programmed_matrix"),
    "PyTorch": ("pytorch",),
    "Files, runs and sweeps": ("tabular", "runfile", "plotting", "workflows"),
    "Errors and intervals": ("core",),
}
"""The modules of each topic. The longest match decides."""
_NESTED_CLASSES = Path(__file__).with_name("nested_classes.txt").read_text("utf-8").split()
"""The classes that users reach through an attribute, and not as the result of a public function."""


def _list_result_types(item: Any) -> list[type]:
    """Return the classes of this package in the return annotation of a function."""
    if not inspect.isfunction(item):
        return []
    annotation = inspect.signature(item, annotation_format=Format.FORWARDREF).return_annotation
    candidates = filter(inspect.isclass, get_args(annotation) or [annotation])
    return [candidate for candidate in candidates if candidate.__module__.startswith("hwnoise.")]


def list_entries() -> dict[str, Any]:
    """Return the public functions and classes, and the classes that they return, by their dotted names."""
    entries = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (hwnoise, hwnoise.pytorch)
        for name in module.__all__
        if callable(getattr(module, name))
    }
    classes = [pkgutil.resolve_name(f"hwnoise.{name}") for name in _NESTED_CLASSES]
    experiments = {name: load_entry_point("experiment", name) for name in list_entry_points("experiment")}
    classes += [result_type for name, result_type in experiments.items() if result_type.kind == name]
    classes += [result_type for item in entries.values() for result_type in _list_result_types(item)]
    for item in classes:
        if item not in entries.values():
            entries[f"{item.__module__}.{item.__name__}"] = item
    return entries


def _find_topic(item: Any) -> str:
    matches = {
        len(module): topic
        for topic, modules in _TOPICS.items()
        for module in modules
        if f"{item.__module__}.".startswith(f"hwnoise.{module}.")
    }
    return matches[max(matches)]


def link_source(name: str, item: Any) -> str:
    return f"../../{item.__module__.replace('.', '/')}.py"


def render_index(build_link: Callable[[str, Any], str] = link_source) -> str:
    entries = sorted(list_entries().items(), key=lambda entry: (inspect.isclass(entry[1]), entry[1].__name__))
    sections = [_INTRODUCTION]
    for topic in _TOPICS:
        rows = [
            [
                f"[`{item.__name__}`]({build_link(name, item)})",
                escape_text(inspect.getdoc(item).split("\n\n")[0]),
            ]
            for name, item in entries
            if _find_topic(item) == topic
        ]
        sections += [f"## {topic}", format_table(["Name", "Purpose"], rows)]
    return "\n\n".join(sections) + "\n"


def render_entry(name: str, item: Any) -> str:
    """Return the reStructuredText page of one entry."""
    directive = "autoclass" if inspect.isclass(item) else "autofunction"
    page = f"{item.__name__}\n{'=' * len(item.__name__)}\n\n.. {directive}:: {name}\n"
    links = [f":class:`~.{result_type.__name__}`" for result_type in _list_result_types(item)]
    return page + (f"\n.. seealso:: {', '.join(links)}\n" if links else "")
