"""Runs the examples of a Markdown page, and compares or replaces the results that the page shows.

`tests/core/test_docs.py` and `scripts/update_docs.py` share this module. Readers do not see the markup:

| Markup | Meaning |
|---|---|
| A `python` fence | Runs in the page's namespace |
| An `sh` fence | Its `hwnoise` commands run |
| A `toml file=NAME` fence | Is written to NAME |
| A `text output` fence | The standard output of the preceding example; takes `rtol=` and `atol=` |
| `0.17<!-- = EXPRESSION -->` | A number in prose; a percentage if it ends in `%` |
| `<!-- test: CODE -->` | Hidden code, such as an assertion for a statement in prose |
| `<!-- constants: 0.5, 95% -->` | Numbers in a tutorial's prose that are not results |
| `![...](../figures/PAGE/NAME)` | The file NAME, which an example of PAGE.md writes |

Flags follow the language of a fence. `notest` never runs. `torch` makes the whole page require PyTorch.
`slow` runs only in `update_docs.py`, as does all markup after it, up to the next example without that flag.
"""

import contextlib
import io
import re
import shlex
import sys
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any
from unittest import mock

RELATIVE_TOLERANCE = 0.02
"""For results on another processor. Rounding to the shown digits is allowed in addition."""

NUMBER = r"(?<![\w.])[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?%?"
FENCE = r"^```(?P<info>[^\n]*)\n(?P<body>.*?)^```$"
MARKUP = re.compile(
    rf"{FENCE}|(?P<number>{NUMBER})<!-- = (?P<expression>.*?) -->|<!-- test:\s(?P<code>.*?)\s-->"
    r"|\]\((?P<figure>\.\./figures/[\w-]+/[\w.-]+)\)",
    re.MULTILINE | re.DOTALL,
)


def parse_number(text: str) -> tuple[float, float]:
    """Return the value of `text`, and its largest rounding error."""
    number = Decimal(text.replace(",", "").removesuffix("%"))
    return float(number), 0.5 * 10.0 ** int(number.as_tuple().exponent)


def format_number(value: float, template: str) -> str:
    """Return `value` with the notation and the digit count of `template`."""
    mantissa, _, exponent = template.removesuffix("%").partition("e")
    precision = len(mantissa.partition(".")[2])
    if exponent:
        return re.sub(r"e\+?(-?)0*(?=\d)", r"e\1", f"{value:.{precision}e}")
    return f"{value:{',' * (',' in template)}.{precision}f}" + "%" * template.endswith("%")


def compare_outputs(
    shown: str, actual: str, rtol: float = RELATIVE_TOLERANCE, atol: float = 0.0
) -> list[str]:
    """Return the differences between two outputs. Column widths are ignored, and integers are not rounded."""
    shown_words, actual_words = (re.sub(r"[\s─]", "", re.sub(NUMBER, "#", text)) for text in (shown, actual))
    if shown_words != actual_words:
        return [f"the page shows\n{shown}but the output is\n{actual}"]
    differences = []
    for pair in zip(re.findall(NUMBER, shown), re.findall(NUMBER, actual), strict=True):
        values, errors = zip(*map(parse_number, pair), strict=True)
        rounding_error = sum(
            error for text, error in zip(pair, errors, strict=True) if re.search("[.e%]", text)
        )
        if abs(values[0] - values[1]) > rtol * abs(values[1]) + atol + 1.001 * rounding_error:
            differences.append("the page shows {}, but the output has {}".format(*pair))
    return differences


def find_unchecked_numbers(text: str) -> list[str]:
    """Return the non-integer numbers in prose that have no expression, and occur in no fence or constant."""
    sources = [match["body"] for match in MARKUP.finditer(text) if match["body"]]
    sources += re.findall(r"<!-- constants: (.*?) -->", text)
    known_numbers = set(re.findall(NUMBER, " ".join(sources)))
    prose = re.sub(r"<!--.*?-->|`[^`]*`|\$[^$]*\$|\]\([^)]*\)", " ", MARKUP.sub(" ", text), flags=re.DOTALL)
    return [
        number
        for number in re.findall(NUMBER, prose)
        if re.search("[.e%]", number) and number not in known_numbers
    ]


def is_torch_required(page: Path) -> bool:
    return re.search(r"^```\w+ .*\btorch\b", page.read_text("utf-8"), re.MULTILINE) is not None


def run_commands(script: str) -> None:
    """Run the `hwnoise` commands of a shell script in this process."""
    from hwnoise.cli.app import main

    for line in script.replace("\\\n", " ").splitlines():
        if line.startswith("hwnoise "):
            with mock.patch.object(sys, "argv", shlex.split(line, comments=True)):
                try:
                    main()
                except SystemExit as error:
                    if error.code:
                        raise RuntimeError(f"Exit status {error.code} from: {line}") from None


@dataclass
class PageRun:
    """One run of a page's examples in `directory`."""

    page: Path
    directory: Path
    include_slow: bool = False
    updated_text: str = ""
    """The page with the actual outputs and numbers."""
    mismatches: list[str] = field(default_factory=list)
    figures: dict[Path, Path] = field(default_factory=dict)
    """For each figure of the page, the file that an example wrote."""
    _namespace: dict[str, Any] = field(default_factory=lambda: {"__name__": "example"})
    _output: str = ""
    _is_skipping: bool = False

    def execute(self) -> PageRun:
        text = self.page.read_text("utf-8")
        with contextlib.chdir(self.directory):
            self.updated_text = MARKUP.sub(self._process_markup, text)
        return self

    def _process_markup(self, match: re.Match[str]) -> str:
        language, *flags = (match["info"] or "").split() or [""]
        options = dict(flag.split("=") for flag in flags if "=" in flag)
        if language in ("python", "sh") and "notest" not in flags:
            self._is_skipping = "slow" in flags and not self.include_slow
            if not self._is_skipping:
                self._run_example(language, match)
        elif self._is_skipping:
            pass
        elif "file" in options:
            Path(options["file"]).write_text(match["body"], "utf-8")
        elif "output" in flags:
            tolerances = {name: float(value) for name, value in options.items()}
            self._report_mismatches(match, compare_outputs(match["body"], self._output, **tolerances))
            return f"```{match['info']}\n{self._output}```"
        elif match["code"]:
            self._run_python(match, "code")
        elif match["number"]:
            return self._check_number(match)
        elif match["figure"]:
            self._find_figure(match)
        return match[0]

    def _run_example(self, language: str, match: re.Match[str]) -> None:
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            if language == "sh":
                run_commands(match["body"])
            else:
                self._run_python(match, "body")
        self._output = re.sub(r" +$", "", stream.getvalue(), flags=re.MULTILINE).strip("\n") + "\n"

    def _run_python(self, match: re.Match[str], group: str) -> None:
        padding = "\n" * match.string.count("\n", 0, match.start(group))  # for line numbers in tracebacks
        exec(compile(padding + match[group], self.page, "exec"), self._namespace)

    def _check_number(self, match: re.Match[str]) -> str:
        shown, expression = match["number"], match["expression"]
        actual = float(eval(expression, self._namespace)) * (100 if shown.endswith("%") else 1)
        value, rounding_error = parse_number(shown)
        if not abs(value - actual) <= RELATIVE_TOLERANCE * abs(actual) + rounding_error:
            self._report_mismatches(match, [f"the page states {shown}, but {expression} is {actual:g}"])
        return format_number(actual, shown) + match[0].removeprefix(shown)

    def _find_figure(self, match: re.Match[str]) -> None:
        figure = (self.page.parent / match["figure"]).resolve()
        if figure.parent.name != self.page.stem:
            return
        if paths := sorted(self.directory.rglob(figure.name)):
            self.figures[figure] = paths[0]
        else:
            self._report_mismatches(match, [f"no example wrote {figure.name}"])

    def _report_mismatches(self, match: re.Match[str], messages: list[str]) -> None:
        line_number = match.string.count("\n", 0, match.start()) + 1
        self.mismatches += [f"{self.page.name}:{line_number}: {message}" for message in messages]
