"""The options and outputs of every command that fits a twin."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hwnoise.cli.output import print_line, print_result
from hwnoise.core.errors import InputError

if TYPE_CHECKING:
    from hwnoise.calibration.twin_file import TwinResult
    from hwnoise.runfile.result import Result

TwinOption = Annotated[Path | None, Option(metavar="TWIN.toml", help="Save the twin in this new file.")]
FigureOption = Annotated[Path | None, Option(metavar="FILE", help="Draw the fit in this new file.")]


@dataclass(frozen=True)
class FigureFile:
    """The values of --figure, --figure-size and --dpi."""

    path: Path | None
    size: str | None
    dpi: int | None

    def validate(self) -> None:
        from hwnoise.plotting.options import FIGURE_FORMATS, FigureOptions
        from hwnoise.runfile.storage import validate_suffix

        if self.path:
            validate_suffix(self.path, *FIGURE_FORMATS)
            FigureOptions.parse(self.size, self.dpi)
        elif self.size is not None or self.dpi is not None:
            option = f"--dpi {self.dpi}" if self.size is None else f"--figure-size {self.size}"
            raise InputError(f"{option} requires --figure.")

    def save(self, result: Result) -> None:
        if self.path:
            from hwnoise.plotting.saving import save_figure

            save_figure(result, self.path, size=self.size, dpi=self.dpi)


def check_outputs(
    twin: Path | None, figure: FigureFile, out: Path | None, report: Path | None = None
) -> None:
    from hwnoise.runfile.storage import check_new_file

    paths = [path.expanduser() for path in (twin, figure.path, out, report) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        options = "--twin, --figure, --report" if report else "--twin, --figure"
        raise InputError(f"{options} and --out must name different files, not {', '.join(map(str, paths))}.")
    figure.validate()
    for path in paths:
        check_new_file(path)


def write_outputs(result: TwinResult, twin: Path | None, figure: FigureFile, as_json: bool) -> None:
    if twin:
        print_line(f"The twin is in {result.save(twin)}.", to_stderr=True)
    figure.save(result)
    print_result(result, as_json)
