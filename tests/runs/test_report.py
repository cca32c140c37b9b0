"""The show, report, plot and export commands, including their escaping of special characters in names."""

import base64
import csv
import errno
import json
import xml.etree.ElementTree as ElementTree
from html.parser import HTMLParser

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.report.page import write_report
from hwnoise.runfile.storage import create_file_atomically

SPECIAL_NAMES = ("<script>alert(1)</script>", "=SUM(A1:A9)", r"$\frac{a$ _x", '_"quoted", \x1b[31m')


class PageParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def path(run_samples, tmp_path):
    device = hw.open_device("linear", seed=1)
    device.name = device.details["instruments"] = "<img src=x onerror=alert(1)>"
    run_samples(tmp_path / "run.h5", device, channels=SPECIAL_NAMES, extra_settings={"<b>": "</td><i>"})
    return tmp_path / "run.h5"


def test_the_report_is_self_contained_and_escapes_names(cli, path):
    assert cli("report", path, "--title", "</title><u>").returncode == 0
    page = PageParser(path.with_suffix(".html").read_text(encoding="utf-8"))
    assert not {"script", "b", "i", "u"} & {tag for tag, _ in page.tags}
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")
    ]
    assert all(link.startswith("data:") for link in links)
    (image,) = (attributes["src"] for tag, attributes in page.tags if tag == "img")
    assert base64.b64decode(image.partition(",")[2]).startswith(b"\x89PNG")
    for text in (
        SPECIAL_NAMES[0],
        "<img src=x",
        "</td><i>",
        "emulator",
        "seed 1",
        "[-0.5, 1.5]",
        np.__version__,
    ):
        assert text in page.text


def test_one_page_holds_several_runs_and_marks_a_partial_one(run_samples, interrupt_after, tmp_path):
    with interrupt_after(1):
        run_samples(tmp_path / "partial.h5")
    results = [run_samples(), hw.load_run(tmp_path / "partial.h5")]
    path = write_report(results, tmp_path / "both.html", "Two runs", headings=["First run", "Second run"])
    text = PageParser(path.read_text(encoding="utf-8")).text
    assert text.rindex("First run") < text.rindex("Second run") < text.index("This run is partial: 1 of 4")


def test_the_notebook_display_escapes_names(path):
    page = PageParser(hw.load_run(path)._repr_html_())
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert SPECIAL_NAMES[0] in page.text


def test_show_prints_no_control_characters(cli, path):
    output = cli("show", path).stdout
    assert "complete, 4 of 4 blocks" in output
    assert SPECIAL_NAMES[0] in output
    assert "\x1b" not in output


def test_show_as_json(cli, path):
    output = json.loads(cli("show", path, "--json").stdout)
    assert (output["status"], output["blocks_done"], output["origin"]) == ("complete", 4, "emulator")
    assert output["samples"] == hw.load_run(path).record.arrays["samples"].tolist()


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_export_preserves_precision_and_escapes_formulas(cli, path):
    assert cli("export", path).returncode == 0
    rows = read_csv(path.with_suffix(".csv"))
    assert [row["channel"] for row in rows] == [SPECIAL_NAMES[0], f"'{SPECIAL_NAMES[1]}", *SPECIAL_NAMES[2:]]
    assert [float(row["sample"]) for row in rows] == hw.load_run(path).record.arrays["samples"][:, 0].tolist()
    assert (rows[0]["sample_low"], rows[0]["sample_high"], rows[0]["origin"]) == ("-0.5", "1.5", "emulator")


def test_export_of_a_stored_array(cli, path):
    assert cli("export", path, "--array", "samples").returncode == 0
    rows = read_csv(path.with_suffix(".csv"))
    expected = hw.load_run(path).record.arrays["samples"]
    assert [float(row["samples (V)"]) for row in rows] == expected.ravel().tolist()
    assert (rows[7]["channel"], rows[7]["x"]) == (SPECIAL_NAMES[2], "1")
    assert "did you mean 'samples'" in cli("export", path, "--array", "smples", "--out", "-").stderr


@pytest.mark.parametrize(
    ("suffix", "signature"), [(".png", b"\x89PNG"), (".PDF", b"%PDF"), (".svg", b"<?xml")]
)
def test_a_figure_saves_in_three_formats(cli, path, suffix, signature):
    assert cli("plot", path, "--out", path.with_suffix(suffix)).returncode == 0
    assert path.with_suffix(suffix).read_bytes().startswith(signature)
    if suffix == ".svg":
        ElementTree.parse(path.with_suffix(suffix))


@pytest.mark.parametrize("command", ["report", "plot", "export"])
def test_an_unsupported_suffix_is_rejected(cli, path, command):
    assert "must end in" in cli(command, path, "--out", path.with_suffix(".xlsx")).stderr
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_existing_output_unchanged(tmp_path):
    def write_until_disk_full(path):
        with create_file_atomically(path, overwrite=True) as temporary_path:
            temporary_path.write_text("ha")
            raise OSError(errno.ENOSPC, "")

    (tmp_path / "run.csv").write_text("old")
    with pytest.raises(hw.RunFileError, match=r"run\.csv: the disk is full"):
        write_until_disk_full(tmp_path / "run.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_legend_includes_every_name(path):
    assert len(hw.load_run(path).plot().get_legend().get_texts()) == len(SPECIAL_NAMES)


@pytest.mark.parametrize(("command", "suffix"), [("report", ".html"), ("plot", ".png"), ("export", ".csv")])
def test_an_output_overwrites_only_with_force_and_never_a_run_file(cli, path, command, suffix):
    output_path = path.with_suffix(suffix)
    output_path.write_text("user data")
    assert "already exists" in cli(command, path).stderr
    assert output_path.read_text() == "user data"
    assert cli(command, path, "--force").returncode == 0
    assert output_path.read_bytes() != b"user data"
    output_path.write_bytes(path.read_bytes())
    assert cli(command, path, "--force").returncode == 2
    assert output_path.read_bytes() == path.read_bytes()
