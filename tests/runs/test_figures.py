"""Figures for print: labels without code names, a set size and resolution, and TrueType fonts."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import FixedLocator, NullLocator

import hwnoise as hw
from hwnoise.core.settings import Settings
from hwnoise.plotting.labels import format_effect, format_quantity, strip_mathtext
from hwnoise.plotting.options import FigureOptions
from hwnoise.plotting.quantities import QUANTITIES
from hwnoise.plotting.saving import build_figure

CODE_NAME = re.compile(r"\w_\w|\b(?:d [a-z]|nmse|mse|ser|snr|adc|dac|narma\d+|gamma|zeta|alpha|sigma|sin2)\b")


def list_labels(figure):
    """Return the titles, axis labels, categories and legend entries of `figure`."""
    texts, legends = [*figure.texts], [*figure.legends]
    for ax in figure.axes:
        texts += [ax.title, ax.xaxis.label, ax.yaxis.label, *ax.get_xticklabels(), *ax.get_yticklabels()]
        legends += filter(None, [ax.get_legend()])
    texts += [text for legend in legends for text in (legend.get_title(), *legend.get_texts())]
    return [text.get_text() for text in texts]


def find_code_names(labels, user_names=()):
    for name in user_names:
        labels = [label.replace(name, "") for label in labels]
    return [label for label in labels if CODE_NAME.search(re.sub(r"(?<!\\)\$[^$]*\$", "", label))]


def test_every_kind_has_labelled_axes_and_no_code_name(stored_run):
    figure = build_figure(stored_run.draw)
    assert figure.axes or not stored_run.complete
    layers = stored_run.record.arrays.get("layer", np.array([])).tolist()
    assert find_code_names(list_labels(figure), [stored_run.source, *layers]) == []
    for ax in figure.axes if stored_run.complete else ():
        for axis in (ax.xaxis, ax.yaxis):
            is_categorical = isinstance(axis.get_major_locator(), FixedLocator | NullLocator)
            assert axis.get_label_text() or is_categorical, f"{axis.axis_name} of {ax.get_title()!r}"
            if re.fullmatch("row|column|channel|node index|step", axis.get_label_text()):
                assert not (axis.get_ticklocs() % 1).any()


def test_every_numeric_device_setting_has_a_readable_label():
    for package in ("hwnoise.device", "hwnoise.emulator", "hwnoise.virtual"):
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    models, names = [Settings], set()
    while models:
        models += (model := models.pop()).__subclasses__()
        if re.match(r"hwnoise\.(physics|device|emulator|virtual)\.(?!pulse_model)", model.__module__):
            names |= set(model.model_fields)
    assert {"d_a", "d_tuning", "adc_bits"} <= names
    assert (
        find_code_names(
            [format_label(name) for name in names for format_label in (format_quantity, format_effect)]
        )
        == []
    )
    for name in QUANTITIES:
        MathTextParser("path").parse(format_quantity(name))


def test_a_swept_setting_reads_as_its_symbol_and_unit():
    grid = {"d_a": [1e-4, 2e-4], "adc_bits": [4, 5], "gamma": [0.5]}
    ax = hw.sweep("esn_noise", "linear", grid, settings={"neurons": 2, "steps": 3}, workers=1).plot(
        Figure().subplots()
    )
    assert strip_mathtext(ax.get_xlabel()) == "additive noise D_A (normalised²)"
    assert ax.get_ylabel() == "mean output variance (normalised²)"
    assert ax.get_legend().get_title().get_text() == "ADC resolution\n(bits)"
    assert ax.get_title().endswith(r"$\gamma$ = 0.5")


@pytest.mark.parametrize(
    ("experiment", "expected"),
    [("noise_tolerance", "tolerated "), ("noise_budget", "NMSE"), ("weight_sweep", "mean accuracy")],
)
def test_a_sweep_names_what_its_metric_measures(experiment, expected, small_sweeps):
    device, grid, options = small_sweeps[experiment]
    sweep = hw.sweep(experiment, device, grid, settings=options, seed=1, workers=1)
    figure = build_figure(sweep.draw)
    assert figure.axes[0].get_ylabel().startswith(expected)
    assert find_code_names(list_labels(figure), [sweep.source]) == []


@pytest.mark.parametrize(
    "name", ["calibration", "esn_budget", "esn_task", "inference_budget", "recording_noise", "sweep"]
)
def test_a_single_column_figure_has_its_width_and_clips_no_label(name, stored_runs, tmp_path):
    figures = []
    with warnings.catch_warnings(action="error", category=UserWarning):  # as for a collapsed layout
        hw.save_figure(
            lambda figure: (figures.append(figure), stored_runs[name].draw(figure)),
            tmp_path / "figure.png",
            size="86mm",
            dpi=127,
        )
    image = imread(tmp_path / "figure.png")
    assert image.shape[1] == 430
    assert (image[:, [0, -1]] == 1).all()
    assert (image[[0, -1]] == 1).all()
    assert {ax.xaxis.label.get_fontsize() for ax in figures[0].axes} == {8}


@pytest.mark.parametrize("suffix", ["pdf", "eps", "ps"])
def test_vector_files_embed_truetype_fonts_and_leave_the_figure_unchanged(suffix, stored_runs, tmp_path):
    ax = stored_runs["esn_tolerance"].plot(Figure().subplots())
    before = list_labels(ax.figure)[:3], ax.figure.get_size_inches().tolist(), ax.get_position().bounds
    hw.save_figure(ax, path := tmp_path / f"figure.{suffix}", size="3.5x2.5in")
    content = path.read_bytes()
    assert re.search(rb"/FontFile2|/FontType 42", content)
    assert not re.search(rb"/Type3|/FontType 3 ", content)
    assert suffix != "pdf" or b"/MediaBox [ 0 0 252 180 ]" in content
    assert before == (
        list_labels(ax.figure)[:3],
        ax.figure.get_size_inches().tolist(),
        ax.get_position().bounds,
    )


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.text(r"$\_^{}% ab", min_size=1, max_size=30))
def test_a_users_name_is_never_parsed_as_mathtext(tmp_path_factory, name):
    def draw(figure):
        figure.subplots().set(title=f"{format_quantity(name)} {format_quantity('d_a')}", xticks=[], yticks=[])

    hw.save_figure(draw, tmp_path_factory.mktemp("figure") / "name.svg", size=1.5)
    assert strip_mathtext(format_quantity(name)).count("$") == name.count("$")


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("127mm", (5, None)),
        ("7 x 4 in", (7, 4)),
        ("5.08cm x 3in", (2, 3)),
        (3.5, (3.5, None)),
        ((3, 2), (3, 2)),
    ],
)
def test_a_size_is_converted_to_inches(size, expected):
    options = FigureOptions.parse(size)
    assert (options.width, options.height) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": "86"}, "unit mm, cm or in.*not '86'"),
        ({"size": 86}, "1 to 50 inches.*not 86"),
        ({"size": (3, 2, 1)}, r"not \(3, 2, 1\)"),
        ({"dpi": 0}, "dpi must be at least 30, not 0"),
        ({"size": (40, 40), "dpi": 2400}, "dpi=2400 gives"),
        ({"source": "run.h5"}, "source must be a result.*not str"),
    ],
)
def test_an_invalid_argument_writes_no_file(arguments, message, stored_runs, tmp_path):
    with pytest.raises(hw.InputError, match=message):
        hw.save_figure(**{"source": stored_runs["esn_noise"], "path": tmp_path / "figure.png"} | arguments)
    assert not any(tmp_path.iterdir())


def test_commands_take_a_size_and_a_resolution(cli, stored_runs, repository, tmp_path):
    options = "--figure-size", "4x5in", "--dpi", 50
    readings = repository / "calibration" / "virtual_readings.csv"
    assert (
        cli("plot", stored_runs["esn_noise"].path, "--out", tmp_path / "plot.png", *options).returncode == 0
    )
    assert (
        cli("calibrate", readings, "--dark", 0.016, "--figure", tmp_path / "fit.png", *options).returncode
        == 0
    )
    assert [imread(path).shape[:2] for path in tmp_path.iterdir()] == [(250, 200)] * 2
    assert "--figure-size 4x5in requires --figure" in cli("calibrate", readings, *options).stderr


@pytest.mark.parametrize("command", [("demo",), ("reproduce", "esn"), ("reproduce", "lenet")])
def test_a_study_rejects_an_invalid_size_before_it_runs(command, cli, tmp_path):
    assert "not 'wide'" in cli(*command, "--out", tmp_path / "study", "--figure-size", "wide").stderr
    assert not any(tmp_path.iterdir())
