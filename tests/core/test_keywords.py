"""The keywords behind `**options` are visible to editors, `help` and the command line."""

import annotationlib
import ast
import inspect
import pydoc
import re
import typing
from typing import Annotated, Required, TypedDict, Unpack

import pytest
import typer
from pydantic import Field

import hwnoise as hw
from hwnoise.calibration.arrays.result import ArrayPlan
from hwnoise.calibration.cells.acquisition import CharacterisationSettings
from hwnoise.calibration.channels.acquire import ChannelPlan
from hwnoise.calibration.loops.plan import LoopPlan
from hwnoise.cli.app import app
from hwnoise.core.keywords import describe_fields, expand_keywords
from hwnoise.core.settings import Settings
from hwnoise.drivers.arrays.callables import CallableArraySettings
from hwnoise.drivers.bench_file import NeuronSettings
from hwnoise.drivers.controls.ramped import ControlSettings
from hwnoise.drivers.parallel.roles import ChannelSettings

EXPANDED = [
    name for name in hw.__all__ if inspect.isfunction(x := getattr(hw, name)) and "__signature__" in vars(x)
]
WAVEFORM_SETTINGS = {"samples_per_slot", "max_delay", "marker_slots"}
ELEMENT_SETTINGS = {
    *WAVEFORM_SETTINGS,
    "guard_slots",
    "track",
    "track_interval",
    "track_dither",
    "track_reads",
}


def list_keywords(function):
    hints = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
    (options_type,) = [typing.get_args(x)[0] for x in hints.values() if typing.get_origin(x) is Unpack]
    return list(options_type.__annotations__)


class LampSettings(Settings):
    power: float = 2.0
    """The power in watts."""
    colour: str = "red"
    """The colour."""


class BaseOptions(TypedDict, total=False):
    size: Required[int]
    """The size,
    in pixels."""
    gain: Annotated[float, Field(0.5, ge=0, description="The gain.")]


class LampOptions(BaseOptions, total=False):
    power: float
    colour: str
    """By default that of the lamp."""


def test_keywords_take_their_defaults_and_descriptions_from_their_declarations():
    @expand_keywords(LampSettings)
    def open_lamp(name: str, **options: Unpack[LampOptions]) -> dict:
        """Open a lamp.

        Parameters
        ----------
        **options
            Replaced.

        Returns
        -------
        dict
        """
        return options

    defaults = {name: item.default for name, item in inspect.signature(open_lamp).parameters.items()}
    empty = inspect.Parameter.empty
    assert defaults == {"name": empty, "size": empty, "gain": 0.5, "power": 2.0, "colour": ...}
    assert open_lamp.__doc__.splitlines()[4:14] == [
        *("size : int, required", "    The size, in pixels."),
        *("gain : float, default 0.5", "    The gain."),
        *("power : float, default 2.0", "    The power in watts."),
        *("colour : str, optional", "    By default that of the lamp."),
        *("", "Returns"),
    ]
    assert open_lamp("lamp", size=1) == {"size": 1}


def test_a_class_without_source_keeps_the_descriptions_of_its_fields():
    options_type = TypedDict("Generated", {"gain": Annotated[float, Field(description="The gain.")]})  # noqa: UP013
    assert describe_fields(options_type) == {"gain": "The gain."}


@pytest.mark.parametrize("name", EXPANDED)
def test_help_and_the_source_name_every_keyword(name):
    function, keywords = getattr(hw, name), list_keywords(getattr(hw, name))
    text = pydoc.plaintext.docroutine(function)
    assert "**" not in text.partition(">>>")[0]
    assert all(re.search(rf"^ +{keyword} : ", text, re.MULTILINE) for keyword in keywords)
    # An editor shows the docstring as it stands in the source.
    source = ast.get_docstring(ast.parse(inspect.getsource(function)).body[0])
    entry = re.search(r"^\*\*\w+\n((?:    .*\n)+)", source, re.MULTILINE)[1]
    assert sorted(re.findall(r"`(\w+)`", entry)) == sorted(keywords)


@pytest.mark.parametrize(
    ("name", "settings_types", "omitted"),
    [
        ("calibrate", (hw.CalibrationPlan, ChannelPlan, LoopPlan, ArrayPlan), set()),
        ("characterise_cells", (CharacterisationSettings,), set()),
        ("bench_from_callables", (NeuronSettings,), WAVEFORM_SETTINGS),
        ("bench_from_arrays", (ChannelSettings,), {"channel_count", *ELEMENT_SETTINGS}),
        ("crossbar_from_callables", (CallableArraySettings,), {"shape"}),
        ("build_callable_control", (ControlSettings,), set()),
    ],
)
def test_keywords_equal_the_settings_that_validate_them(name, settings_types, omitted):
    fields = {key for settings_type in settings_types for key in settings_type.model_fields}
    assert set(list_keywords(getattr(hw, name))) == fields - omitted


@pytest.mark.parametrize("name", ["open_slmsuite_bench", "open_pymmcore_bench"])
def test_a_camera_bench_has_the_keywords_of_a_bench_of_arrays(name):
    expected = inspect.signature(hw.bench_from_arrays).parameters.keys()
    assert set(list_keywords(getattr(hw, name))) == expected - {"write_frame", "read_frame", "channel_count"}


def list_commands(command, path):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_commands(subcommand, f"{path} {name}")


def test_every_command_argument_and_option_has_help():
    texts = {}
    for path, command in list_commands(typer.main.get_command(app), "hwnoise"):
        texts[path] = command.help
        texts |= {
            f"{path}: {item.name}": item.help for item in command.get_params(command.context_class(command))
        }
    assert "hwnoise esn task: spectral_radius" in texts
    assert [name for name, text in texts.items() if not (text or "").strip().endswith(".")] == []
