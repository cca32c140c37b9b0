"""Every public name is documented as it is declared, and its examples run."""

import annotationlib
import doctest
import functools
import importlib.util
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest

import hwnoise
import hwnoise.pytorch
from hwnoise.core.entry_points import list_entry_points, load_entry_point

# The classes that users reach through an attribute or a method, and not as the result of a public function.
NESTED_CLASSES = (Path(__file__).parents[2] / "docs/tools/nested_classes.txt").read_text("utf-8")
NEEDS_HARDWARE = {
    "open_nidaqmx_bench",
    "open_pymmcore_bench",
    "open_slmsuite_bench",
    "build_pymeasure_control",
}
WHOLE_STUDIES = {"reproduce_esn", "reproduce_lenet", "EsnStudy", "LenetStudy"}
CANNOT_FAIL = {"bundled_lenet"}
OPEN_ENDED = {"open_device", "compare", "resume"}
"""Their keywords depend on a device or an experiment, which another package may define."""
SECTIONS = ["Parameters", "Attributes", "Returns", "Yields", "Raises", "Examples"]


def get_signature(item):
    return inspect.signature(item, annotation_format=annotationlib.Format.FORWARDREF)


def list_package_classes(annotation):
    if arguments := typing.get_args(annotation):
        return [item for argument in arguments for item in list_package_classes(argument)]
    return (
        [annotation] if inspect.isclass(annotation) and annotation.__module__.startswith("hwnoise.") else []
    )


def collect_public_items():
    modules = [hwnoise, hwnoise.pytorch] if importlib.util.find_spec("torch") else [hwnoise]
    items = [getattr(module, name) for module in modules for name in module.__all__]
    for function in list(filter(inspect.isfunction, items)):
        items += list_package_classes(get_signature(function).return_annotation)
    experiments = {name: load_entry_point("experiment", name) for name in list_entry_points("experiment")}
    items += [result_type for name, result_type in experiments.items() if result_type.kind == name]
    items += [pkgutil.resolve_name(f"hwnoise.{name}") for name in NESTED_CLASSES.split()]
    return {item.__name__: item for item in items if item.__module__.startswith("hwnoise.")}


def collect_members(owner):
    """Return the public methods and properties with their docstrings, without class-level hooks."""
    members = {}
    for name in dir(owner):
        definitions = [(base, vars(base)[name]) for base in owner.__mro__ if name in vars(base)]
        base, member = definitions[0] if definitions else (object, None)
        is_member = inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
        if is_member and name[0] != "_" and base.__module__.startswith("hwnoise."):
            docstring = inspect.cleandoc(next((item.__doc__ for _, item in definitions if item.__doc__), ""))
            if not any(":meta private:" in (item.__doc__ or "") for _, item in definitions):
                members[f"{base.__name__}.{name}"] = member, docstring
    return members


ITEMS = collect_public_items()
MEMBERS = {
    key: x for item in ITEMS.values() if inspect.isclass(item) for key, x in collect_members(item).items()
}
DOCSTRINGS = {name: inspect.cleandoc(item.__doc__ or "") for name, item in ITEMS.items()}
DOCSTRINGS |= {name: docstring for name, (_, docstring) in MEMBERS.items()}
FUNCTIONS = [name for name, item in ITEMS.items() if inspect.isfunction(item)]
CALLABLES = {
    name: ITEMS[name]
    for name in [*FUNCTIONS, "CalibrationPlan", "Device", "Recording", "Reservoir", "Series"]
}
CALLABLES |= {name: member for name, (member, _) in MEMBERS.items() if inspect.isfunction(member)}


def parse_sections(docstring):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring + "\n", flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def parse_parameters(docstring):
    """Return the type and the description of each documented parameter."""
    entries = re.findall(
        r"^(\S.*)\n((?:    .*\n)*)", parse_sections(docstring).get("Parameters", ""), re.MULTILINE
    )
    return {
        name.lstrip("*"): (header.partition(" : ")[2], description.strip())
        for header, description in entries
        for name in header.partition(" : ")[0].split(", ")
    }


def test_the_public_names_are_found():
    assert {"esn_task", "EsnTask", "Device", "Layer", "Sweep"} <= ITEMS.keys()
    assert {"EsnTask.nmse", "TwinResult.save", "ChannelCalibration.d_a"} <= MEMBERS.keys()


def test_every_name_starts_with_a_summary_and_cites_no_repository_path():
    summaries = {name: docstring.partition("\n\n")[0] for name, docstring in DOCSTRINGS.items()}
    assert [name for name, text in summaries.items() if not text.rstrip('" ').endswith(".")] == []
    assert [name for name, docstring in DOCSTRINGS.items() if "docs/" in docstring] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_the_documented_parameters_are_those_of_the_signature(name):
    parameters = dict(get_signature(CALLABLES[name]).parameters)
    parameters.pop("self", None)
    documented = parse_parameters(DOCSTRINGS[name])
    assert list(documented) == list(parameters)
    for key, (type_name, description) in documented.items():
        parameter = parameters[key]
        assert description.rstrip('"').endswith("."), key
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            assert name in OPEN_ENDED or name in MEMBERS
        elif parameter.default is parameter.empty:
            assert type_name, key
            assert not re.search(r", (optional|default .*)$", type_name), key
        elif parameter.default is None:
            assert type_name.endswith(", optional"), key
        elif parameter.default is not ... and "..." not in type_name:
            assert eval(type_name.partition(", default ")[2], {}) == parameter.default, key


@pytest.mark.parametrize("name", ITEMS)
def test_a_docstring_has_its_sections_in_order(name):
    sections, required = list(parse_sections(DOCSTRINGS[name])), {"Examples"}
    if name in FUNCTIONS:
        required |= (
            {"Returns"} if get_signature(ITEMS[name]).return_annotation not in (None, "None") else set()
        )
        required |= set() if name in CANNOT_FAIL else {"Raises"}
    assert sections == [section for section in SECTIONS if section in {*required, *sections}]


def test_docstrings_are_valid_restructured_text():
    napoleon = pytest.importorskip("sphinx.ext.napoleon")
    from docutils.core import publish_doctree

    config = napoleon.Config(napoleon_use_ivar=True, napoleon_use_param=False, napoleon_use_rtype=False)
    problems = {}
    for docstring, name in {text: name for name, text in DOCSTRINGS.items()}.items():
        text = re.sub(r":(py:)?(class|exc|obj):`", "`", str(napoleon.NumpyDocstring(docstring, config)))
        tree = publish_doctree(
            f".. default-role:: code\n\n{text}", settings_overrides={"warning_stream": False}
        )
        if messages := [
            item.astext() for item in (*tree.parse_messages, *tree.transform_messages) if item["level"] > 1
        ]:
            problems[name] = messages
    assert problems == {}


@pytest.mark.parametrize("name", [name for name, docstring in DOCSTRINGS.items() if ">>>" in docstring])
def test_the_example_runs_and_prints_what_it_shows(name, tmp_path, monkeypatch):
    test = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], {}, name, None, None)
    is_skipped = any(example.options.get(doctest.SKIP) for example in test.examples)
    assert is_skipped == (name in NEEDS_HARDWARE | WHOLE_STUDIES)
    for example in test.examples:
        compile(example.source, name, "single")
    if is_skipped:
        pytest.skip("It needs an instrument." if name in NEEDS_HARDWARE else "It runs a whole study.")
    for module_name in re.findall(r">>> (?:from|import) (torch|qcodes)\b", DOCSTRINGS[name]):
        pytest.importorskip(module_name)
    monkeypatch.chdir(tmp_path)
    report = []
    assert doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed == 0, "".join(report)
